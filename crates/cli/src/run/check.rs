//! `--check`: has the software device look for the program's mistakes, and reports them at the end.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use super::route::Choice;
use crate::{Failure, voice};

/// The status of a program that succeeded in spite of a finding.
pub const FOUND: u8 = 66;

/// How many findings are shown.
const SHOWN: usize = 20;

#[derive(clap::Args)]
#[group(id = "checking")]
pub struct Options {
    /// On software devices, find races between streams, uninitialised reads and accesses out of bounds.
    /// A seed repeats an earlier run's order
    #[arg(long, value_name = "SEED", num_args = 0..=1, require_equals = true)]
    #[arg(conflicts_with_all = ["pool", "node", "lease", "slurm"])]
    #[expect(clippy::option_option, reason = "clap's form for a flag whose value is optional")]
    check: Option<Option<u64>>,
}

pub struct Check {
    seed: u64,
    findings: PathBuf,
}

impl Options {
    pub fn is_given(&self) -> bool {
        self.check.is_some()
    }

    /// A worker carves allocations out of blocks, and adds streams and waits of its own.
    pub fn route(&self, asked: Choice, needs_worker: Option<&str>) -> Result<Choice, Failure> {
        let refuse = |flag| {
            format!(
                "--check cannot be used with {flag}: that needs a worker, which would hide the \
                 program's own allocations and waits from the device"
            )
        };
        match (asked, needs_worker) {
            _ if !self.is_given() => Ok(asked),
            (_, Some(flag)) => Err(refuse(flag).into()),
            (Choice::Shm, _) => Err(refuse("--route shm").into()),
            (Choice::Tcp, _) => Err(refuse("--route tcp").into()),
            (Choice::Auto | Choice::Direct, None) => Ok(Choice::Direct),
        }
    }

    /// Turns checking on in the configuration of a private node's software devices.
    pub fn start(&self, config: Option<&Path>) -> Result<Option<Check>, Failure> {
        let Some(seed) = self.check else { return Ok(None) };
        let config = config.ok_or("--check needs software devices")?;
        let seed = seed.unwrap_or_else(|| fastrand::u32(..).into());
        let findings = config.with_file_name("findings");
        File::create(&findings)
            .and_then(|_| writeln!(File::options().append(true).open(config)?, "check={seed}"))
            .map_err(|error| format!("cannot write beside {}: {error}", config.display()))?;
        voice::say(format_args!("checking with seed {seed}; --check={seed} repeats this order"));
        Ok(Some(Check { seed, findings }))
    }
}

impl Check {
    /// Shows what was found, and says whether there was anything.
    pub fn finish(self) -> Result<bool, Failure> {
        let text = fs::read(&self.findings)
            .map_err(|error| format!("cannot read {}: {error}", self.findings.display()))?;
        let text = String::from_utf8_lossy(&text);
        text.lines().take(SHOWN).for_each(|line| voice::say(format_args!("check: {line}")));
        let (count, seed) = (text.lines().count(), self.seed);
        match count {
            0 => voice::say(format_args!("check: nothing found with seed {seed}")),
            1 => voice::say(format_args!("check: 1 finding with seed {seed}")),
            _ => voice::say(format_args!("check: {count} findings with seed {seed}")),
        }
        Ok(count > 0)
    }
}
