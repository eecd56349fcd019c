//! The JSON of `--report`.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use gpupool_api::visible::spell_uuid;
use gpupool_wire::control::Device;
use gpupool_wire::observation::tally::{CallTally, Tally};
use gpupool_wire::session::Placement;
use gpupool_wire::telemetry::Usage;
use serde_json::{Value, json};

use super::wait_sites;

/// Rises when a key is removed or changes its meaning.
const FORMAT_VERSION: u32 = 1;

pub struct Setting<'a> {
    pub route: &'a str,
    pub devices: &'a [Device],
    /// One for each device.
    pub usage: &'a [Option<Usage>],
    pub added_rtt: Duration,
    pub elapsed: Duration,
}

fn read(counter: &AtomicU64) -> u64 {
    counter.load(Ordering::Relaxed)
}

fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

fn telemetry(usage: &Usage) -> Value {
    json!({
        "gpu": spell_uuid(&usage.gpu),
        "leases_peak": usage.leases_peak,
        "own": usage.own,
        "whole_gpu": usage.whole_gpu,
    })
}

fn describe_offload(placement: Placement) -> Value {
    let touched = placement.touched_on_device.saturating_add(placement.touched_on_host);
    json!({
        "bytes_moved_in": placement.moved_in,
        "bytes_moved_out": placement.moved_out,
        "bytes_touched": touched,
        "touched_on_device": (touched > 0).then(|| placement.touched_on_device as f64 / touched as f64),
    })
}

pub fn summarise(tally: &Tally, sites: &[wait_sites::Row], setting: &Setting) -> Value {
    let total = |field: fn(&CallTally) -> &AtomicU64| {
        tally.calls.iter().map(|call| read(field(call))).sum::<u64>()
    };
    let mut waited: Vec<_> = tally
        .calls
        .iter()
        .filter(|call| read(&call.host_waits) + read(&call.round_trips) > 0)
        .collect();
    waited.sort_by_key(|call| Reverse(read(&call.waited_nanoseconds)));
    let describe = |call: &CallTally| {
        json!({
            "call": call.name(),
            "calls": read(&call.count),
            "host_waits": read(&call.host_waits),
            "round_trips": read(&call.round_trips),
            "waited_us": microseconds(Duration::from_nanos(read(&call.waited_nanoseconds))),
        })
    };
    let offload = tally.offload.total();
    json!({
        "format_version": FORMAT_VERSION,
        "route": setting.route,
        "devices": Vec::from_iter(setting.devices.iter().map(|device| &device.name)),
        "added_rtt_us": microseconds(setting.added_rtt),
        "elapsed_us": microseconds(setting.elapsed),
        "processes": read(&tally.processes),
        "calls": total(|call| &call.count),
        "kernels_launched": read(&tally.kernels_launched),
        "host_waits": total(|call| &call.host_waits),
        "round_trips": total(|call| &call.round_trips),
        "stream_holds": read(&tally.stream_holds),
        "bytes_to_device": read(&tally.bytes_to_device),
        "bytes_to_host": read(&tally.bytes_to_host),
        "image_bytes_sent": read(&tally.image_bytes_sent),
        "device_bytes_peak": offload.map_or(read(&tally.device_bytes_peak), |it| it.device_peak),
        "offloaded_bytes_peak": offload.map_or(0, |it| it.host_peak),
        "offload": offload.map(describe_offload),
        "telemetry": Vec::from_iter(setting.usage.iter().map(|it| it.as_ref().map(telemetry))),
        "waits": Vec::from_iter(waited.into_iter().map(describe)),
        "wait_sites": sites,
    })
}
