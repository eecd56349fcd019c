//! Flags that more than one subcommand takes.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::time::Duration;

use gpupool_node::Software;
use gpupool_pool::Url;
use gpupool_wire::control::TIMEOUTS;

use crate::pool::Pool;
use crate::{Failure, quantity};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
pub const MAX_SOFT_DEVICES: u32 = 64;
const SOFT_MEMORY: RangeInclusive<u64> = 16 << 20..=1 << 40;

#[derive(clap::Args)]
pub struct SoftOptions {
    /// The GPU that software devices imitate [default: a100]
    #[arg(long, value_name = "NAME", ignore_case = true, value_parser = ["a100", "h100", "gh200", "sm120"])]
    soft_model: Option<String>,
    /// Each software device's memory, such as 8GiB [default: what fits this machine]
    #[arg(long, value_name = "SIZE", value_parser = soft_memory)]
    soft_memory: Option<u64>,
}

impl SoftOptions {
    pub fn any_given(&self) -> bool {
        self.soft_model.is_some() || self.soft_memory.is_some()
    }

    /// The same choices, for another `gpupool` command.
    pub fn flags(&self) -> Vec<OsString> {
        let model = self.soft_model.iter().map(|model| format!("--soft-model={model}"));
        let memory = self.soft_memory.iter().map(|bytes| format!("--soft-memory={bytes}"));
        model.chain(memory).map(OsString::from).collect()
    }

    pub fn software(&self, devices: u32, seed: String) -> Software {
        Software {
            devices,
            model: self.soft_model.as_deref().unwrap_or("a100").to_lowercase(),
            memory_bytes: self.soft_memory,
            seed,
        }
    }
}

#[derive(clap::Args)]
pub struct OriginOptions {
    /// Use this pool [default: GPUPOOL_URL or the last login, and else this machine's own devices]
    #[arg(long, value_name = "URL", conflicts_with_all = ["node", "local"])]
    pool: Option<Url>,
    /// Use this node, with the token in GPUPOOL_TOKEN
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "local")]
    node: Option<String>,
    /// Use this machine's own devices, whatever GPUPOOL_URL or a login says
    #[arg(long)]
    pub local: bool,
    /// How long the other end may be silent before it counts as lost [default: 10s]
    #[arg(long, value_name = "DURATION", env = "GPUPOOL_TIMEOUT", value_parser = timeout)]
    pub timeout: Option<Duration>,
}

/// Whose devices are meant.
pub enum Origin<'a> {
    ThisMachine,
    Node(&'a str),
    Pool(Pool),
}

impl OriginOptions {
    pub fn origin(&self) -> Result<Origin<'_>, Failure> {
        Ok(match &self.node {
            Some(address) => Origin::Node(address),
            None if self.local => Origin::ThisMachine,
            None => Pool::find(self.pool.as_ref())?.map_or(Origin::ThisMachine, Origin::Pool),
        })
    }

    /// The same choices, for another `gpupool` command.
    pub fn flags(&self) -> Vec<String> {
        let flags = [
            self.pool.as_ref().map(|url| format!("--pool={url}")),
            self.node.as_ref().map(|address| format!("--node={address}")),
            self.local.then(|| "--local".into()),
            self.timeout.map(|timeout| format!("--timeout={}ms", timeout.as_millis())),
        ];
        flags.into_iter().flatten().collect()
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }
}

fn soft_memory(text: &str) -> Result<u64, String> {
    let bytes = Some(quantity::size(text)?).filter(|bytes| SOFT_MEMORY.contains(bytes));
    bytes.ok_or_else(|| "it must be from 16MiB to 1TiB".into())
}

fn timeout(text: &str) -> Result<Duration, String> {
    let timeout = quantity::duration(text)?;
    let within = TIMEOUTS.contains(&timeout).then_some(timeout);
    within.ok_or_else(|| "it must be from 100ms to 24h".into())
}
