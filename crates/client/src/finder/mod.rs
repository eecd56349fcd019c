//! Finds the line of Python behind each host wait, for `--report`.

mod blame;
mod interpreter;
mod reader;

use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;

use gpupool_wire::observation::sites::{Site, Sites, Waits};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

static KNOWN: LazyLock<Mutex<FxHashMap<Site, &'static Waits>>> = LazyLock::new(Mutex::default);

/// Counts a wait that this thread has just made in `call`. It does nothing outside Python.
pub fn count(sites: &'static Sites, call: &str, nanoseconds: u64) {
    let Some(interpreter) = interpreter::running() else { return };
    let site = reader::stack(interpreter).and_then(|stack| blame::site(&stack, call));
    let waits = site.and_then(|site| {
        let mut known = KNOWN.lock();
        known
            .get(&site)
            .copied()
            .or_else(|| sites.add(&site).inspect(|&waits| _ = known.insert(site, waits)))
    });
    let waits = waits.unwrap_or(&sites.unplaced);
    waits.count.fetch_add(1, Relaxed);
    waits.nanoseconds.fetch_add(nanoseconds, Relaxed);
}
