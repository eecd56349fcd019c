//! The finder of hidden waits: a Python program's host waits by file and line, each with its usual remedy.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::env;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use gpupool_wire::observation::sites::{Site, Sites, Waits};
use serde::Serialize;

use crate::pool::table::Table;

/// The report has them all.
const ROWS_SHOWN: usize = 10;

/// What tells one row from another. The waits that have no line have none of it.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Cause {
    file: Option<String>,
    line: Option<u32>,
    /// The library's function that the line called, if it is written in Python.
    function: Option<String>,
    call: Option<String>,
    remedy: Option<&'static str>,
}

#[derive(Serialize)]
pub struct Row {
    #[serde(flatten)]
    cause: Cause,
    count: u64,
    waited_us: f64,
}

/// Numba's functions that take in another library's array, and wait for its stream.
const IMPORTS: [&str; 2] = ["from_cuda_array_interface", "_to_strided_memory_view"];

fn remedy(site: &Site) -> &'static str {
    let passes =
        |functions: &[&str]| site.through.iter().any(|it| functions.contains(&it.as_str()));
    let is = |words: &[&str]| words.iter().any(|word| site.call.contains(word));
    let is_launch = site.through.first().is_some_and(|function| function == "__call__");
    if passes(&IMPORTS) && is(&["Synchronize"]) {
        "take the array once with gpupool.view, which orders by event"
    } else if is_launch && (passes(&["copy_to_host"]) || is(&["HtoD", "DtoH"])) {
        "a host array is copied at each launch: keep it on the device"
    } else if passes(&["__setitem__", "_do_setitem"]) {
        "assign on a stream, or copy between views"
    } else if passes(&["__getitem__", "_do_getitem"]) || is(&["DtoH"]) {
        "read back less often, or into pinned memory on a stream"
    } else if is(&["HtoD"]) {
        "upload once, or from pinned memory on a stream"
    } else if is(&["Memcpy", "Memset"]) {
        "copy on a stream, with pinned memory on the host's side"
    } else if is(&["Synchronize"]) {
        "order streams by events, and wait only where the host needs a result"
    } else if is(&["Free", "Unmap", "Unregister"]) {
        "allocate once, and use the buffer again"
    } else {
        "do this once, outside the loop"
    }
}

impl From<Site> for Cause {
    fn from(site: Site) -> Self {
        let remedy = Some(remedy(&site));
        let Site { file, line, through, call } = site;
        let function = through.into_iter().next();
        Self { file: Some(file), line: Some(line), function, call: Some(call), remedy }
    }
}

/// Summed over processes, the costliest first.
pub fn rows(sites: &Sites) -> Vec<Row> {
    let mut totals = BTreeMap::<Cause, (u64, u64)>::new();
    let placed = sites.iter().map(|(site, waits)| (site.into(), waits));
    for (cause, Waits { count, nanoseconds }) in placed.chain([(Cause::default(), &sites.unplaced)])
    {
        let total = totals.entry(cause).or_default();
        total.0 = total.0.saturating_add(count.load(Relaxed));
        total.1 = total.1.saturating_add(nanoseconds.load(Relaxed));
    }
    let mut totals = Vec::from_iter(totals.into_iter().filter(|(_, (count, _))| *count > 0));
    totals.sort_by_key(|&(_, (count, nanoseconds))| Reverse((nanoseconds, count)));
    let row =
        |(cause, (count, nanoseconds))| Row { cause, count, waited_us: nanoseconds as f64 / 1e3 };
    totals.into_iter().map(row).collect()
}

/// For people. `None` if the program is not Python's, or never waited.
pub fn table(rows: &[Row]) -> Option<String> {
    let here = env::current_dir().unwrap_or_default();
    let cells = |Row { cause, count, waited_us }: &Row| {
        let place = cause.file.as_deref().map(Path::new).zip(cause.line).map(|(file, line)| {
            format!("{}:{line}", file.strip_prefix(&here).unwrap_or(file).display())
        });
        [
            place.unwrap_or_else(|| "(no line)".into()),
            count.to_string(),
            format!("{:.1} ms", waited_us / 1e3),
            cause.call.clone().unwrap_or_default(),
            cause.remedy.unwrap_or_default().into(),
        ]
    };
    let shown = rows.iter().take(ROWS_SHOWN).map(cells);
    let table = Table::new(["LINE", "WAITS", "LOST", "CALL", "REMEDY"], shown);
    let rest = match rows.len().saturating_sub(ROWS_SHOWN) {
        0 => String::new(),
        more => format!("and {more} more in the report"),
    };
    (!rows.is_empty()).then(|| format!("host waits by line:\n{table}{rest}").trim_end().into())
}
