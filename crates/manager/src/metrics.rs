//! The pool in Prometheus's text format. No label names a user.

use std::fmt;

use gpupool_pool::{DeviceState, DeviceStatus, NodeState, Sample, Status};
use gpupool_wire::telemetry::{MEASURES, Telemetry};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use serde::Serialize;

use crate::pool::Counts;

type Labels = Vec<(&'static str, String)>;

/// What is counted outside the pool's state.
pub struct Meters {
    requests: Family<Labels, Counter>,
    pub grants: Histogram,
    pub saves: Histogram,
}

impl Default for Meters {
    fn default() -> Self {
        let seconds = || Histogram::new(exponential_buckets(0.0005, 2.0, 14));
        Self { requests: Family::default(), grants: seconds(), saves: seconds() }
    }
}

impl Meters {
    pub fn count_request(&self, route: &str, status: u16) {
        let labels = vec![("route", route.to_owned()), ("status", status.to_string())];
        self.requests.get_or_create(&labels).inc();
    }

    pub fn text(&self, snapshot: Snapshot) -> Result<String, fmt::Error> {
        let mut registry = Registry::with_prefix("gpupool");
        registry.register("http_requests", "Requests that were answered", self.requests.clone());
        let help = "Time to answer a request that was granted without queueing";
        registry.register("grant_seconds", help, self.grants.clone());
        registry.register("save_seconds", "Time to commit to the disk", self.saves.clone());
        registry.register_collector(Box::new(snapshot));
        let mut text = String::new();
        text::encode(&mut text, &registry).map(|()| text)
    }
}

pub struct Snapshot {
    pub status: Status,
    pub sample: Sample,
    pub counts: Counts,
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Snapshot")
    }
}

impl Collector for Snapshot {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        use MetricType::{Counter, Gauge};
        let Self { status, sample, counts } = self;
        let singles = [
            ("allotted_gpus", "GPUs that are leased, with fractions", Gauge, sample.allotted),
            ("leases", "Leases that are starting or active", Gauge, sample.leases.into()),
            ("queue_length", "Requests that wait", Gauge, sample.waiting.into()),
            (
                "disk_failing",
                "1 while nothing can be saved",
                Gauge,
                status.storage_error.is_some().into(),
            ),
            ("leases_granted", "Leases that became active", Counter, counts.granted as f64),
        ];
        for (name, help, kind, value) in singles {
            encode(&mut out, name, help, kind, [(&Vec::new(), value)].into_iter())?;
        }

        let ended =
            counts.ended.iter().map(|(cause, count)| (label("cause", cause), *count as f64));
        let ended = Vec::from_iter(ended);
        encode(&mut out, "leases_ended", "Leases and requests that ended", Counter, rows(&ended))?;
        let nodes = {
            use NodeState::*;
            tally(
                &[Joining, Ready, Draining, Drained, Lost],
                status.nodes.iter().map(|it| it.state),
            )
        };
        encode(&mut out, "nodes", "Nodes in each state", Gauge, rows(&nodes))?;
        let devices = {
            use DeviceState::*;
            let states =
                [Free, Leased, Releasing, Outside, Spare, Reserved, Drained, Failed, Offline];
            tally(&states, status.devices.iter().map(|device| device.state))
        };
        encode(&mut out, "devices", "Devices in each state", Gauge, rows(&devices))?;

        let online = || status.devices.iter().filter(|it| it.state != DeviceState::Offline);
        let gpus = Vec::from_iter(online().map(|device| (place(device), &device.telemetry)));
        let allotted = gpus.iter().zip(online()).map(|((labels, _), it)| (labels, it.allotted));
        encode(
            &mut out,
            "gpu_allotted_ratio",
            "Fraction of the GPU that is leased",
            Gauge,
            allotted,
        )?;
        readings(&mut out, "gpu", &gpus)?;
        readings(&mut out, "slice", &Vec::from_iter(online().flat_map(slices)))
    }
}

fn readings(out: &mut DescriptorEncoder, of: &str, all: &[(Labels, &Telemetry)]) -> fmt::Result {
    MEASURES.iter().try_for_each(|measure| {
        let kind = if measure.is_counter { MetricType::Counter } else { MetricType::Gauge };
        let values = all.iter().filter_map(|(labels, it)| Some((labels, (measure.read)(it)?)));
        encode(out, &format!("{of}_{}", measure.metric), measure.help, kind, values)
    })
}

/// Writes one metric, or nothing if it has no values.
fn encode<'a>(
    out: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    kind: MetricType,
    values: impl Iterator<Item = (&'a Labels, f64)>,
) -> fmt::Result {
    let write = |value: f64, to: MetricEncoder<'_>| match kind {
        MetricType::Counter => ConstCounter::new(value).encode(to),
        _ => ConstGauge::new(value).encode(to),
    };
    let mut values = values.peekable();
    let Some(&(labels, first)) = values.peek() else { return Ok(()) };
    let mut metric = out.encode_descriptor(name, help, None, kind)?;
    if labels.is_empty() {
        return write(first, metric);
    }
    values.try_for_each(|(labels, value)| write(value, metric.encode_family(labels)?))
}

fn rows(values: &[(Labels, f64)]) -> impl Iterator<Item = (&Labels, f64)> {
    values.iter().map(|(labels, value)| (labels, *value))
}

fn tally<State: PartialEq + Serialize>(
    states: &[State],
    found: impl Iterator<Item = State> + Clone,
) -> Vec<(Labels, f64)> {
    let count = |state: &State| found.clone().filter(|it| it == state).count() as f64;
    states.iter().map(|state| (label("state", state), count(state))).collect()
}

/// A variant by the name that it has in JSON.
fn label(key: &'static str, variant: &impl Serialize) -> Labels {
    let name = serde_json::to_value(variant).unwrap_or_default();
    vec![(key, name.as_str().unwrap_or_default().to_owned())]
}

fn place(device: &DeviceStatus) -> Labels {
    vec![("node", escape(&device.node)), ("gpu", device.index.to_string())]
}

fn slices(device: &DeviceStatus) -> impl Iterator<Item = (Labels, &Telemetry)> {
    device.tenants.iter().filter_map(|tenant| {
        let mut labels = place(device);
        labels.push(("slice", escape(tenant.slice.as_ref()?)));
        labels.push(("start", tenant.start?.to_string()));
        Some((labels, tenant.telemetry.as_ref()?))
    })
}

/// The encoder writes a label's value as it is. Names have no line breaks.
fn escape(name: &str) -> String {
    name.replace('\\', "\\\\").replace('"', "\\\"")
}
