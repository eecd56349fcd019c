//! `check=SEED`: finds races between streams, reads of uninitialised memory and stray accesses.
//!
//! `gate` decides when work runs, `order` knows what the program has ordered, `footprint` and
//! `tracer` say what work touched, and `races` compares the two. A finding never stops the program.

mod footprint;
mod gate;
mod order;
mod races;
#[cfg(test)]
mod tests;
mod tracer;

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use gpupool_api::export::say;
use gpupool_api::{CudaError, CudaResult};
use gpupool_jit::{Fault, FaultKind, Witness};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use self::footprint::Ranges;
pub use self::footprint::{Footprint, Use};
use self::gate::Gate;
pub use self::gate::Habits;
use self::order::Order;
pub use self::order::{Lane, Stamp};
use self::races::{Deed, History, Race};
use self::tracer::Tracer;
use crate::config::Config;
use crate::context::Context;
use crate::driver::{Driver, driver};
use crate::memory::MemoryMap;
use crate::symbol::plain_name;
use crate::words::Word;
use crate::work::Work;

/// For each process.
const MAX_FINDINGS: usize = 100;
/// Past this many separate ranges, all memory counts as written.
const MAX_WRITTEN: usize = 1 << 20;

pub struct Checker {
    pub order: Order,
    pub gate: Gate,
    history: Mutex<History>,
    /// All that finished work has written.
    written: Mutex<Ranges>,
    /// The causes that have been reported, without their addresses.
    reported: Mutex<FxHashSet<String>>,
    /// Where `gpupool run` collects them. With none, they go to stderr.
    findings: Option<File>,
    is_exiting: AtomicBool,
}

/// Work that has started.
pub struct Account {
    deed: Deed,
    tracer: Option<Arc<Tracer>>,
}

impl Account {
    pub fn trace(&mut self, footprint: Footprint) {
        self.deed.footprint = footprint;
    }

    pub fn witness(&self) -> Option<Arc<dyn Witness>> {
        self.tracer.clone().map(|tracer| tracer as _)
    }
}

/// Runs the work that the program has not waited for, so that it too is checked.
extern "C" fn at_exit() {
    if let Ok(driver @ Driver { check: Some(check), .. }) = driver() {
        check.is_exiting.store(true, Relaxed);
        let contexts = driver.contexts.all();
        check.gate.settle(&Vec::from_iter(contexts.iter().flat_map(|it| it.unfinished(|_| true))));
    }
}

impl Checker {
    pub fn start(config: &Config, seed: u64) -> CudaResult<&'static Self> {
        let check = &*Box::leak(Box::new(Self {
            order: Order::default(),
            gate: Gate::new(seed),
            history: Mutex::default(),
            written: Mutex::default(),
            reported: Mutex::default(),
            findings: config
                .file("findings")
                .and_then(|it| File::options().append(true).open(it).ok()),
            is_exiting: AtomicBool::new(false),
        }));
        let thread = std::thread::Builder::new().name("soft-check".into());
        thread.spawn(|| check.gate.run(&check.order)).map_err(|_| CudaError::OPERATING_SYSTEM)?;
        // SAFETY: the library is never unloaded.
        unsafe { libc::atexit(at_exit) };
        Ok(check)
    }

    /// Whether the program's own code has ended, and so cannot be called.
    pub fn is_exiting(&self) -> bool {
        self.is_exiting.load(Relaxed)
    }

    /// Takes down a finding, unless one with the same cause already is.
    pub fn report(&self, cause: String, finding: &str) {
        let mut reported = self.reported.lock();
        if reported.len() < MAX_FINDINGS && reported.insert(cause) {
            let line = finding.replace(char::is_control, " ") + "\n";
            if self
                .findings
                .as_ref()
                .is_none_or(|mut file| file.write_all(line.as_bytes()).is_err())
            {
                say(&format!("check: {finding}"));
            }
        }
    }

    pub fn report_fault(&self, fault: &Fault, memory: &MemoryMap) {
        let finding = match (fault.kind, memory.trespass(fault.address, 1)) {
            (FaultKind::IllegalAddress, Some(trespass)) => format!("{trespass}: {fault}"),
            (FaultKind::IllegalAddress, None) => match memory.find(fault.address) {
                // It began within the allocation, so it is too wide, or the memory is not its to use.
                Some(_) => format!("bad access at {}: {fault}", memory.describe(fault.address)),
                None => format!("out of bounds: {fault}"),
            },
            (FaultKind::Misaligned | FaultKind::Deadlock, _) => fault.to_string(),
            _ => return,
        };
        self.report(format!("fault {} {}", fault.kernel, fault.line), &finding);
    }

    /// Looks into a range that a copy or a fill was refused.
    pub fn report_refusal(&self, (start, len): (u64, u64), memory: &MemoryMap) {
        if let Some(trespass) = memory.trespass(start, len) {
            let finding = format!("{trespass}: a copy or fill of {len} bytes at {start:#x}");
            self.report(format!("refusal {start} {len}"), &finding);
        }
    }

    /// How the gate should treat some work, unless it passes freely.
    pub fn habits(work: &Work, context: &Context) -> Option<Habits> {
        let memory = context.driver.memory.read();
        let is_public = |address| memory.find(address).is_some_and(|it| it.is_public());
        Some(match work {
            Work::Kernel(launch) => {
                let mut words = launch.parameters.as_chunks().0.iter().copied();
                let is_seen = words.any(|word| is_public(u64::from_ne_bytes(word)));
                Habits { is_seen, polls: launch.kernel.polls().unwrap_or(true) }
            }
            Work::Transfer(transfer) => {
                Habits { is_seen: transfer.addresses().any(is_public), polls: false }
            }
            Work::Word(Word::Memory { operation, .. }) if !operation.is_wait() => {
                Habits { is_seen: is_public(operation.address), polls: false }
            }
            Work::Routine(_) => Habits { is_seen: false, polls: false },
            Work::Host(_) => Habits { is_seen: true, polls: true },
            Work::Word(_) | Work::Mark(_) | Work::Chore(_) | Work::Free(_) => return None,
        })
    }

    pub fn begin(&self, stamp: Arc<Stamp>, work: &Work, context: &Context) -> Account {
        let (mut deed, mut tracer) = (Deed::new(stamp, self.order.serial()), None);
        deed.name = match work {
            Work::Kernel(launch) => {
                let heap = context.system.heap.get().map(|heap| heap.start);
                tracer = Some(Arc::new(Tracer::new(launch.kernel.polls().unwrap_or(true), heap)));
                format!("kernel {}", plain_name(&launch.kernel.info().name))
            }
            Work::Transfer(transfer) => {
                deed.is_copy = true;
                transfer.trace(&mut deed.footprint).into()
            }
            Work::Routine(routine) => routine.name().into(),
            Work::Free(retired) => {
                deed.footprint.add(Use::Write, retired.range());
                "a free".into()
            }
            Work::Word(Word::Memory { operation, .. }) => {
                let word = operation.address..operation.address + operation.bytes() as u64;
                deed.footprint.add(if operation.is_wait() { Use::Poll } else { Use::Signal }, word);
                String::new()
            }
            Work::Word(Word::Event(..)) | Work::Host(_) | Work::Chore(_) | Work::Mark(_) => {
                deed.tells = matches!(work, Work::Host(_) | Work::Chore(_));
                deed.hears = matches!(work, Work::Host(_) | Work::Word(_));
                String::new()
            }
        };
        // A wait may last for ever, and releases nothing until it ends.
        self.history.lock().begin(&mut deed, !matches!(work, Work::Word(_)));
        Account { deed, tracer }
    }

    pub fn end(&self, Account { mut deed, tracer }: Account, context: &Context) {
        let memory = context.driver.memory.read();
        let mut written = self.written.lock();
        if let Some(tracer) = tracer {
            let suspects = tracer.finish(&mut deed.footprint).into_iter();
            for (touch, _) in suspects.filter(|(it, sure)| *sure || !written.contains(it.address)) {
                let (name, place) = (&deed.name, memory.describe(touch.address));
                let gpupool_jit::Touch { size, block, thread, line, .. } = touch;
                let finding = format!(
                    "uninitialised read: {size} bytes at {place}, in {name}, block {block:?}, \
                     thread {thread:?}, PTX line {line}"
                );
                self.report(format!("read {name} {line}"), &finding);
            }
        }
        if context.check().is_err() {
            // The work was cut short or dropped.
            deed.footprint = Footprint::default();
        }
        deed.footprint.settle();
        deed.footprint.changed().for_each(|range| written.add(range.clone()));
        if written.len() > MAX_WRITTEN {
            written.add(0..u64::MAX);
            written.settle();
        }
        drop(written);
        let is_public = |range: &std::ops::Range<u64>| {
            memory
                .overlapping(range.start, range.end - range.start)
                .is_some_and(|it| it.is_public())
        };
        deed.tells |= deed.footprint.changed().any(is_public);
        deed.hears |= deed.footprint.of(Use::Poll).iter().any(is_public);

        let mut history = self.history.lock();
        let (serial, oldest) = self.order.finish(&deed.stamp);
        for Race { first, second, address } in history.end(deed, serial, oldest) {
            let finding = format!(
                "race between streams: {first}, and {second}, at {}; no event or wait orders them",
                memory.describe(address)
            );
            self.report(format!("race {} {}", first.name, second.name), &finding);
        }
    }
}
