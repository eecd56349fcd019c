//! Shares a routine's work among the host's cores.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use crate::device::Memory;
use crate::{Failure, Outcome};

/// About as many multiplications as it costs to start a thread several times.
const WORTH_A_THREAD: usize = 1 << 22;

/// How many threads suit work with this product of multiplications.
pub fn threads_for(factors: &[usize]) -> usize {
    static CORES: OnceLock<usize> = OnceLock::new();
    let cost = factors.iter().fold(1, |cost: usize, &factor| cost.saturating_mul(factor));
    let cores = CORES.get_or_init(|| thread::available_parallelism().map_or(1, usize::from));
    (cost / WORTH_A_THREAD).clamp(1, *cores)
}

/// Runs each of `count` tasks once. It stops early at an error, or when the context does.
pub fn each(
    memory: &Memory,
    threads: usize,
    count: usize,
    task: &(dyn Fn(usize) -> Outcome<()> + Sync),
) -> Outcome<()> {
    let next = AtomicUsize::new(0);
    let work = || {
        let mut indices =
            std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&it| it < count);
        let outcome = indices.try_for_each(|index| memory.check().and_then(|()| task(index)));
        outcome.inspect_err(|_| next.store(count, Relaxed))
    };
    thread::scope(|scope| {
        let spawn =
            |_| thread::Builder::new().name("soft-math".into()).spawn_scoped(scope, work).ok();
        let helpers = Vec::from_iter((1..threads.min(count)).filter_map(spawn));
        let outcomes = helpers
            .into_iter()
            .map(|it| it.join().unwrap_or(Err(Failure::from(gpupool_math::Kind::Failed))));
        outcomes.fold(work(), Result::and)
    })
}
