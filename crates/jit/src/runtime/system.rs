//! The requests that a kernel makes one thread at a time: CUDA's device system calls, and accesses
//! that are too wide for the host to make at once.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::{fmt, ptr};

use parking_lot::Mutex;

use super::Heap;
use super::engine::{Engine, Stopped};
use super::printf::{self, Memory};
use crate::artifact::{Region, SystemCall, Wide};
use crate::layout::ARGUMENT_ALIGNMENT;
use crate::{Fault, FaultKind};

/// The most bytes of a string that a fault repeats.
const MAX_TEXT: usize = 1024;

type Print = dyn Fn(&[u8]) + Send + Sync;

/// What `printf` and `malloc` work on. It outlives grids, as a context does.
pub struct System {
    /// Is given the text of each `printf` whole, while the kernel waits.
    pub print: Box<Print>,
    /// Without one, `malloc` gives null. See [`crate::Kernel::allocates`].
    pub heap: OnceLock<Heap>,
}

impl fmt::Debug for System {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("System").finish_non_exhaustive()
    }
}

impl Engine<'_> {
    /// Gives the call's result.
    pub(super) fn system_call(
        &mut self,
        call: SystemCall,
        [a, b]: [u64; 2],
        thread: usize,
        line: u32,
    ) -> Result<u64, Stopped> {
        let system = self.grid.system.as_deref();
        let heap = system.and_then(|system| system.heap.get());
        let outcome = match call {
            SystemCall::Assert => {
                let fault = self.describe(FaultKind::Assert, thread, 0, line);
                self.grid.stop(Fault { message: Some(self.assertion(a)), ..fault }.into());
                return Err(Stopped);
            }
            SystemCall::Print if a == 0 => Ok(u64::MAX),
            SystemCall::Print => printf::format(self, a, b).map(|(text, count)| {
                system.inspect(|system| (system.print)(&text));
                count.unsigned_abs().into()
            }),
            SystemCall::Allocate => Ok(heap.and_then(|heap| heap.allocate(a)).unwrap_or(0)),
            SystemCall::Free if a == 0 || heap.is_some_and(|heap| heap.free(a)) => Ok(0),
            SystemCall::Free => return Err(self.fault(FaultKind::InvalidFree, thread, a, line)),
            SystemCall::Wide(access) => self.wide(access, a, b),
        };
        outcome.map_err(|address| self.fault(FaultKind::IllegalAddress, thread, address, line))
    }

    /// The bytes from a generic address on, for as far as the kernel could read them.
    fn bytes(&self, start: u64) -> impl Iterator<Item = u8> {
        let mut range = 0..0;
        (start..u64::MAX).map_while(move |address| {
            if !range.contains(&address) {
                range = self.range_around(address, Region::Generic, false)?;
            }
            let pointer = ptr::with_exposed_provenance::<u8>(address.try_into().ok()?);
            // SAFETY: the range is the block's, the grid's, or mapped while the engine runs.
            Some(unsafe { pointer.read_volatile() })
        })
    }

    /// The message of `__assertfail(condition, file, line, ..)`.
    fn assertion(&self, arguments: u64) -> String {
        let argument = |index: u64, size| {
            self.number(arguments + ARGUMENT_ALIGNMENT * index, size).unwrap_or(0)
        };
        let text = |index| {
            let bytes = self.bytes(argument(index, 8)).take(MAX_TEXT).take_while(|&byte| byte != 0);
            String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).replace(char::is_control, " ")
        };
        format!("{}:{}: `{}`", text(1), argument(2, 4), text(0))
    }

    /// The 16 bytes at a generic address.
    fn pair(&self, address: u64, write: bool) -> Result<&[AtomicU64; 2], u64> {
        let range = self.range_around(address, Region::Generic, write).ok_or(address)?;
        let fits = address.is_multiple_of(16) && range.end - address >= 16;
        let start = usize::try_from(address).ok().filter(|_| fits).ok_or(address)?;
        // SAFETY: aligned bytes of a range that is the block's, or mapped while the engine runs.
        Ok(unsafe { &*ptr::with_exposed_provenance(start) })
    }

    /// Locks make these atomic with respect to each other, within this process.
    fn wide(&self, access: Wide, address: u64, operands: u64) -> Result<u64, u64> {
        static LOCKS: [Mutex<()>; 64] = [const { Mutex::new(()) }; 64];
        let read = |pair: &[AtomicU64; 2]| pair.each_ref().map(|word| word.load(SeqCst));
        let write = |pair: &[AtomicU64; 2], [low, high]: [u64; 2]| {
            pair[0].store(low, SeqCst);
            pair[1].store(high, SeqCst);
        };
        let (target, first) =
            (self.pair(address, access != Wide::Load)?, self.pair(operands, true)?);
        let _lock = LOCKS[(address / 16 % 64) as usize].lock();
        let old = read(target);
        match access {
            Wide::Exchange => write(target, read(first)),
            Wide::CompareAndSwap if old == read(first) => {
                write(target, read(self.pair(operands + 16, false)?));
            }
            Wide::CompareAndSwap | Wide::Load => {}
        }
        write(first, old);
        Ok(old[0])
    }
}

impl Memory for Engine<'_> {
    fn number(&self, address: u64, size: u64) -> Result<u64, u64> {
        let mut bytes = self.bytes(address);
        (0..size).try_fold(0, |number, place| {
            Ok(number | (u64::from(bytes.next().ok_or(address + place)?) << (8 * place)))
        })
    }

    fn string(&self, address: u64, most: usize) -> Result<Vec<u8>, u64> {
        let (mut bytes, mut string) = (self.bytes(address), Vec::new());
        while string.len() < most {
            match bytes.next().ok_or(address + string.len() as u64)? {
                0 => break,
                byte => string.push(byte),
            }
        }
        Ok(string)
    }
}
