//! The flags that say what a run wants, whoever grants it.

use std::time::Duration;

use gpupool_pool::Demand;
use gpupool_wire::control::{Cut, Portion, Terms};

use crate::quantity;

const LONGEST_NAME: usize = 64;

#[derive(clap::Args)]
#[group(id = "demand")]
pub struct Options {
    /// How many devices to lease: all of them, or none
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    pub gpus: u32,
    /// Make each device a MIG slice of this profile, such as 1g.10gb or just 1g
    #[arg(long, value_name = "PROFILE", value_parser = profile, conflicts_with_all = ["memory", "compute"])]
    pub slice: Option<String>,
    /// Make each device a share of a GPU with this much memory, such as 8GiB
    #[arg(long, value_name = "SIZE", value_parser = quantity::some_memory)]
    memory: Option<u64>,
    /// Make each device a share of a GPU with at most this part of its SMs, such as 25
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    compute: Option<u8>,
    /// Let each device's allocations overflow into this much of the node's host memory
    #[arg(long, value_name = "SIZE", value_parser = quantity::offload)]
    offload: Option<u64>,
    /// Take only GPUs of this model, such as A100
    #[arg(long, value_name = "NAME", value_parser = name)]
    model: Option<String>,
    /// Take only GPUs that have at least this much memory
    #[arg(long, value_name = "SIZE", value_parser = quantity::size)]
    min_memory: Option<u64>,
    /// Take only nodes with this software, at these versions or later, such as cuda=12.9,cublas,cudnn=9.10
    #[arg(long, value_name = "LIST", value_parser = needs)]
    needs: Option<String>,
    /// If the devices are busy, queue for up to this long, such as 10min
    #[arg(long, value_name = "DURATION", value_parser = quantity::duration)]
    pub wait: Option<Duration>,
    /// Use software devices, even where there are GPUs
    #[arg(long)]
    pub soft: bool,
}

impl Options {
    pub fn terms(&self, timeout: Duration) -> Terms {
        let cut = match (&self.slice, self.memory, self.compute) {
            (Some(profile), ..) => Cut::Slice { profile: profile.clone() },
            (None, None, None) => Cut::Whole,
            (None, memory_bytes, compute_percent) => Cut::Share { memory_bytes, compute_percent },
        };
        Terms {
            devices: self.gpus,
            portion: Portion { cut, offload_bytes: self.offload.unwrap_or(0) },
            model: self.model.clone(),
            least_memory_bytes: self.min_memory.unwrap_or(0),
            needs: self.needs.clone(),
            wait: self.wait.unwrap_or_default(),
            software_only: self.soft,
            timeout,
        }
    }

    pub fn of_a_pool(&self) -> Demand {
        Demand {
            gpus: self.gpus,
            model: self.model.clone(),
            min_memory_bytes: self.min_memory,
            needs: self.needs.clone(),
            slice: self.slice.clone(),
            memory_bytes: self.memory,
            compute_percent: self.compute,
            offload_bytes: self.offload.unwrap_or(0),
            soft: self.soft,
            machine: None,
        }
    }

    /// The first flag that was given of those that only a worker can honour.
    pub fn needs_worker(&self) -> Option<&'static str> {
        let flags = [
            ("--memory", self.memory.is_some()),
            ("--compute", self.compute.is_some()),
            ("--offload", self.offload.is_some_and(|bytes| bytes > 0)),
            ("more than one --slice", self.slice.is_some() && self.gpus > 1),
        ];
        flags.into_iter().find_map(|(flag, given)| given.then_some(flag))
    }
}

/// Whoever grants the lease knows which names exist, and lists them if this is not one.
fn name(text: &str) -> Result<String, String> {
    let text = text.trim();
    let fits = (1..=LONGEST_NAME).contains(&text.len()) && !text.contains(char::is_control);
    let why = || format!("it must be 1 to {LONGEST_NAME} printable characters");
    fits.then(|| text.to_owned()).ok_or_else(why)
}

fn needs(text: &str) -> Result<String, String> {
    text.parse::<gpupool_placement::Versions>().and_then(|_| name(text))
}

fn profile(text: &str) -> Result<String, String> {
    name(&text.to_lowercase())
}

fn percent(text: &str) -> Result<u8, String> {
    let number = text.trim().strip_suffix('%').unwrap_or(text).trim().parse().ok();
    let within = number.filter(|percent| (1..=100).contains(percent));
    within.ok_or_else(|| "it must be a whole number from 1 to 100, such as 25 or 25%".into())
}
