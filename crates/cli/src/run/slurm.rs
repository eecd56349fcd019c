//! `--slurm`: the job's `gpupool` licenses say how many devices it leases, and each task sees its part of them.

use std::env;
use std::ops::Range;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::Failure;

const LICENSE: &str = "gpupool";
/// Slurm starts a job as soon as its licenses are free, which can be before the pool has taken the devices back.
pub const DEFAULT_WAIT: Duration = Duration::from_secs(300);

pub struct Job {
    pub gpus: u32,
    pub lease: String,
    /// This task's devices, by their numbers in the lease.
    pub devices: Range<u32>,
}

impl Job {
    pub fn current() -> Result<Self, Failure> {
        let id = number("SLURM_JOB_ID")?
            .ok_or("--slurm works only in a Slurm job, and SLURM_JOB_ID is not set")?;
        let gpus = count(&licenses(id)?).map_err(|why| format!("Slurm job {id} {why}"))?;
        // A batch script is no task of a step, and sees every device.
        let devices = match (number("SLURM_PROCID")?, number("SLURM_STEP_NUM_TASKS")?) {
            (Some(task), Some(tasks)) if task < tasks => part(gpus, task, tasks),
            (Some(task), Some(tasks)) => {
                return Err(format!("SLURM_PROCID is {task} in a step of {tasks} tasks").into());
            }
            _ => 0..gpus,
        };
        let cluster = env::var("SLURM_CLUSTER_NAME").unwrap_or_default();
        let cluster = String::from_iter(cluster.chars().take(40));
        Ok(Self { gpus, lease: format!("slurm-{cluster}-{id}"), devices })
    }

    /// As `CUDA_VISIBLE_DEVICES` spells them.
    pub fn visible(&self) -> String {
        Vec::from_iter(self.devices.clone().map(|device| device.to_string())).join(",")
    }
}

fn number(name: &str) -> Result<Option<u32>, String> {
    let parse = |text: std::ffi::OsString| {
        let number = text.to_str().and_then(|text| text.parse().ok());
        number.ok_or_else(|| format!("{name} is {text:?}, which is not a number"))
    };
    env::var_os(name).map(parse).transpose()
}

/// Asks the controller, since not every Slurm puts a job's licenses in its environment.
fn licenses(job: u32) -> Result<String, Failure> {
    let mut squeue = Command::new("squeue");
    squeue.args(["--noheader", "--format=%W", &format!("--jobs={job}")]).stdin(Stdio::null());
    // These are the user's own filters and formats.
    for (name, _) in
        env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SQUEUE_"))
    {
        squeue.env_remove(name);
    }
    let output = squeue.output().map_err(|error| format!("--slurm cannot run squeue: {error}"))?;
    let text = String::from_utf8_lossy(&output.stdout);
    // The number of an array's last job also names the whole array, whose jobs have the same licenses.
    match text.lines().next().filter(|_| output.status.success()) {
        Some(line) => Ok(line.trim().into()),
        None => {
            let said = String::from_utf8_lossy(&output.stderr);
            Err(format!("squeue does not list job {job}. {}", said.trim()).trim_end().into())
        }
    }
}

/// Reads a list such as `matlab,gpupool@db:2`.
fn count(licenses: &str) -> Result<u32, String> {
    if licenses.contains('|') {
        return Err(format!(
            "asks for a choice of licenses ({licenses}); ask for {LICENSE}:N outright"
        ));
    }
    let mut total = 0u32;
    for entry in licenses.split([',', ';']) {
        let (name, amount) = entry.split_once([':', '*', '=']).unwrap_or((entry, "1"));
        if name.split('@').next() == Some(LICENSE) {
            let amount =
                amount.parse().map_err(|_| format!("has the unreadable license {entry:?}"))?;
            total = total.saturating_add(amount);
        }
    }
    match total {
        0 => Err(format!("has no pooled GPUs; submit it with --licenses={LICENSE}:N")),
        _ => Ok(total),
    }
}

/// Tasks get neighbouring devices, as evenly as can be, and share them if there are too few.
fn part(gpus: u32, task: u32, tasks: u32) -> Range<u32> {
    let start = |task: u32| {
        u32::try_from(u64::from(task) * u64::from(gpus) / u64::from(tasks)).unwrap_or(gpus)
    };
    start(task)..start(task + 1).max(start(task) + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn licenses_are_counted_in_each_of_slurms_spellings() {
        for (text, gpus) in
            [("gpupool", 1), ("gpupool:4", 4), ("gpupool*3", 3), ("a:9,gpupool@db:2", 2)]
        {
            assert_eq!(count(text), Ok(gpus), "{text}");
        }
        for (text, why) in [
            ("(null)", "--licenses=gpupool:N"),
            ("gpupools:2", "--licenses=gpupool:N"),
            ("gpupool:x", "unreadable"),
            ("gpupool:2|a:1", "a choice"),
        ] {
            assert!(count(text).unwrap_err().contains(why), "{text}");
        }
    }

    #[test]
    fn every_task_has_a_device_and_every_device_a_task() {
        for (gpus, tasks) in (1..12).flat_map(|gpus| (1..12).map(move |tasks| (gpus, tasks))) {
            let parts = Vec::from_iter((0..tasks).map(|task| part(gpus, task, tasks)));
            assert!(parts.iter().all(|part| !part.is_empty()));
            let mut seen = Vec::from_iter(parts.into_iter().flatten());
            if tasks > gpus {
                seen.dedup();
            }
            assert_eq!(seen, Vec::from_iter(0..gpus));
        }
    }
}
