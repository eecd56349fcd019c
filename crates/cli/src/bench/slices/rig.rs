//! A node with one GPU, and runs of the command under its leases, taken as a user would take them.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use gpupool_advisor::slices::Gpu;
use gpupool_node::{Installation, Inventory, visible};
use gpupool_wire::control::{Description, Profile, Reply, Request};
use gpupool_wire::{Channel, Token};
use rustix::process::{self, Pid, Signal};
use serde_json::Value;
use tempfile::TempDir;

use super::Options;
use crate::Failure;
use crate::run::environment::callers_library_path;
use crate::tie::tied;

const TIMEOUT: Duration = Duration::from_secs(60);
/// How much of the end of a log is searched for the cause of a failure.
const LOG_TAIL: u64 = 4096;

pub struct Rig {
    pub gpu: Gpu,
    pub profiles: Vec<Profile>,
    program: PathBuf,
    command: Vec<OsString>,
    node_flags: Vec<OsString>,
    /// The GPU to serve, if it is a real one.
    visible: Option<String>,
    state: PathBuf,
    node: Option<Node>,
    _folder: TempDir,
}

/// One run of the command.
pub struct Trial {
    pub seconds: f64,
    pub occupancy: Option<f64>,
    pub resident_bytes: u64,
    /// Of the whole GPU.
    pub energy_joules: Option<f64>,
}

impl Rig {
    pub fn start(
        installation: &Installation,
        options: &Options,
        command: Vec<OsString>,
    ) -> Result<Self, Failure> {
        let folder = tempfile::tempdir()?;
        let real = match options.soft {
            true => None,
            false => Inventory::nvidia(installation, &callers_library_path())?,
        };
        let visible = real.as_ref().and_then(|gpus| gpus.devices.first()).map(visible::spell);
        let mut node_flags = options.software.flags();
        node_flags.extend(options.manage_mig.then(|| "--manage-mig".into()));
        // A folder that lasts lets the next run remove the instances that a crash left on a GPU.
        let state = match real {
            Some(_) => crate::node::default_state()?.with_file_name("bench"),
            None => {
                node_flags.extend(["--soft", "1"].map(OsString::from));
                folder.path().join("state")
            }
        };
        let program = installation.command().to_owned();
        let node = Node::start(&program, &node_flags, visible.as_deref(), &state)?;
        let Description { devices, sms, profiles, .. } = node.describe()?;
        let device = devices.into_iter().next().ok_or("the node has no GPU")?;
        let sms = sms.ok_or("the driver does not say how many SMs the GPU has")?;
        let gpu = Gpu { name: device.name, sms, memory_bytes: device.memory_bytes };
        Ok(Self {
            gpu,
            profiles,
            program,
            command,
            node_flags,
            visible,
            state,
            node: Some(node),
            _folder: folder,
        })
    }

    pub fn restart_with_mps(&mut self) -> Result<(), Failure> {
        let visible = self.visible.as_deref().ok_or("the software device has no MPS")?;
        self.node = None;
        self.node_flags.push("--mps".into());
        self.node = Some(Node::start(&self.program, &self.node_flags, Some(visible), &self.state)?);
        Ok(())
    }

    pub fn alone(&self, flags: &[String]) -> Result<Trial, Failure> {
        self.side_by_side(flags, 1)?.pop().ok_or("no copy ran".into())
    }

    /// The copies start together, once each has its lease.
    pub fn side_by_side(&self, flags: &[String], copies: u32) -> Result<Vec<Trial>, Failure> {
        let mut copies = (0..copies).map(|_| self.lease(flags)).collect::<Result<Vec<_>, _>>()?;
        copies.iter_mut().try_for_each(|copy| copy.line().map(drop))?;
        for cue in copies.iter_mut().filter_map(|copy| copy.child.stdin.as_mut()) {
            // A copy that has died says why when it is finished.
            let _ = cue.write_all(b"\n");
        }
        copies.iter_mut().map(Copy::finish).collect()
    }

    fn lease(&self, flags: &[String]) -> Result<Copy, Failure> {
        let (node, folder) =
            (self.node.as_ref().ok_or("the node has ended")?, tempfile::tempdir()?);
        let mut run = Command::new(&self.program);
        run.args(["run", "--node", &node.address])
            .args(flags)
            .arg("--report")
            .arg(folder.path().join("report"));
        run.arg("--").arg(&self.program).args(["bench", "copy", "--"]).args(&self.command);
        run.env("GPUPOOL_TOKEN", &node.token)
            .env_remove("GPUPOOL_URL")
            .env_remove("CUDA_VISIBLE_DEVICES");
        run.stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(folder.path().join("log"))?);
        let mut child = tied(&mut run, Signal::TERM).spawn()?;
        let lines = BufReader::new(child.stdout.take().ok_or("the copy has no output")?);
        Ok(Copy { child, lines, folder })
    }
}

struct Copy {
    child: Child,
    lines: BufReader<ChildStdout>,
    folder: TempDir,
}

impl Copy {
    fn line(&mut self) -> Result<String, Failure> {
        let mut line = String::new();
        if self.lines.read_line(&mut line)? == 0 {
            self.child.wait()?;
            return Err(last_words(&self.folder.path().join("log"))?.into());
        }
        Ok(line)
    }

    fn finish(&mut self) -> Result<Trial, Failure> {
        let seconds = self.line()?.trim().parse()?;
        if !self.child.wait()?.success() {
            return Err(last_words(&self.folder.path().join("log"))?.into());
        }
        let report: Value = serde_json::from_slice(&fs::read(self.folder.path().join("report"))?)?;
        if report["kernels_launched"] == 0 {
            return Err("it launched no kernel".into());
        }
        let readings = &report["telemetry"][0];
        Ok(Trial {
            seconds,
            occupancy: readings["own"]["sm_occupancy"]["mean"].as_f64(),
            resident_bytes: report["device_bytes_peak"]
                .as_u64()
                .ok_or("the report has no peak of memory")?,
            energy_joules: readings["whole_gpu"]["energy_joules"].as_f64(),
        })
    }
}

impl Drop for Copy {
    fn drop(&mut self) {
        // Waiting closes its input, which calls off a copy that has not begun.
        let _ = self.child.wait();
    }
}

struct Node {
    child: Child,
    address: String,
    token: String,
}

impl Node {
    fn start(
        program: &Path,
        flags: &[OsString],
        visible: Option<&str>,
        state: &Path,
    ) -> Result<Self, Failure> {
        let log = tempfile::NamedTempFile::new()?;
        let mut node = Command::new(program);
        node.args(["node", "--listen", "127.0.0.1:0", "--state"]).arg(state).args(flags);
        node.envs(visible.map(|gpu| ("CUDA_VISIBLE_DEVICES", gpu)));
        node.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log.reopen()?);
        let mut node = Self {
            child: tied(&mut node, Signal::TERM).spawn()?,
            address: String::new(),
            token: String::new(),
        };
        let mut line = String::new();
        BufReader::new(node.child.stdout.as_mut().ok_or("the node has no output")?)
            .read_line(&mut line)?;
        let Some(address) = line.trim().strip_prefix("listening on ") else {
            node.child.wait()?;
            return Err(format!("the node did not start: {}", last_words(log.path())?).into());
        };
        node.address = address.into();
        node.token = fs::read_to_string(state.join("admin.token"))?.trim().into();
        Ok(node)
    }

    fn describe(&self) -> Result<Description, Failure> {
        let Token { secret, fingerprint } = self.token.parse()?;
        let (mut channel, _) = Channel::connect(&self.address, fingerprint, TIMEOUT)?;
        match channel.ask(&Request::Describe { token: secret })? {
            Reply::Description(description) => Ok(description),
            other => Err(other.unexpected().into()),
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = process::kill_process(Pid::from_child(&self.child), Signal::TERM);
            let _ = self.child.wait();
        }
    }
}

/// The log's last line, and before it the command's own last one if it was the command that failed.
fn last_words(log: &Path) -> Result<String, Failure> {
    let (mut file, mut tail) = (File::open(log)?, Vec::new());
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LOG_TAIL)))?;
    file.read_to_end(&mut tail)?;
    let tail = String::from_utf8_lossy(&tail);
    let mut lines = tail.lines().rev().filter(|line| !line.trim().is_empty());
    let last = lines.next().unwrap_or("it ended without a word").trim_start_matches("gpupool: ");
    let own = lines
        .find(|line| !line.starts_with("gpupool: "))
        .filter(|_| last.starts_with("it ended with "));
    let words = own.map_or_else(|| last.into(), |own| format!("{last} ({})", own.trim()));
    Ok(words.replace(char::is_control, "\u{fffd}"))
}
