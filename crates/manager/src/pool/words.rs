//! How the pool puts amounts and demands into its messages.

use gpupool_pool::Demand;
use gpupool_wire::quantity::show_size;

use super::{Millis, Weight, gpus};

pub fn span(time: Millis) -> String {
    let (scale, unit) = match time {
        7_200_000.. => (3_600_000.0, "h"),
        120_000.. => (60_000.0, "min"),
        _ => (1000.0, "s"),
    };
    format!("{} {unit}", (time as f64 / scale * 10.0).round() / 10.0)
}

pub fn weight(weight: Weight) -> String {
    format!("{} GPU{}", gpus(weight), if weight == 1000 { "" } else { "s" })
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// For example, `2 slices of 1g (model H100)`.
pub fn demand(demand: &Demand) -> String {
    let number = demand.gpus as usize;
    let share =
        [demand.memory_bytes.map(show_size), demand.compute_percent.map(|it| format!("{it}%"))];
    let share = Vec::from_iter(share.into_iter().flatten()).join(" and ");
    let what = match &demand.slice {
        Some(profile) => format!("{} of {profile}", count(number, "slice")),
        None if share.is_empty() => count(number, "GPU"),
        None => format!("{} of {share}", count(number, "share")),
    };
    let conditions = [
        demand.model.as_ref().map(|model| format!("model {model}")),
        demand.min_memory_bytes.map(|bytes| format!("at least {}", show_size(bytes))),
        (demand.offload_bytes > 0)
            .then(|| format!("{} of offload", show_size(demand.offload_bytes))),
        demand.soft.then(|| "software".to_owned()),
    ];
    match Vec::from_iter(conditions.into_iter().flatten()).join(", ") {
        conditions if conditions.is_empty() => what,
        conditions => format!("{what} ({conditions})"),
    }
}

/// Whether a character could move a terminal's cursor, or reorder the text around it.
pub fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Another's text, made fit to pass on.
pub fn tidy(text: &str) -> String {
    text.chars().take(400).map(|c| if is_unprintable(c) { ' ' } else { c }).collect()
}
