//! `gpupool doctor`: checks each thing that a run depends on, and says how to fix what fails.

pub mod kernel;
mod libraries;
mod pool;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::{Command, ExitCode, Stdio};

use gpupool_node::probe::Failure as Fault;
use gpupool_node::{Installation, Inventory, visible};
use gpupool_placement::Versions;
use gpupool_wire::control::Description;

use crate::options::{Origin, OriginOptions};
use crate::remote::Remote;
use crate::run::environment::callers_library_path;
use crate::{Failure, voice};

const REINSTALL: &str = "reinstall gpupool's wheel with `pip install --force-reinstall`";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    from: OriginOptions,
}

struct Checkup<'a> {
    installation: Installation,
    options: &'a OriginOptions,
    failed: bool,
}

pub fn run(options: &Options) -> Result<ExitCode, Failure> {
    let mut checkup =
        Checkup { installation: Installation::locate()?, options: &options.from, failed: false };
    if checkup.files() {
        match options.from.origin()? {
            Origin::ThisMachine => checkup.this_machine()?,
            Origin::Node(address) => checkup.node(address),
            Origin::Pool(pool) => checkup.pool(&pool),
        }
    }
    Ok(ExitCode::from(u8::from(checkup.failed)))
}

impl Checkup<'_> {
    /// Prints a check's outcome, and says whether it passed.
    fn report(
        &mut self,
        check: &str,
        outcome: Result<impl Display, impl Display>,
        remedy: &str,
    ) -> bool {
        match &outcome {
            Ok(detail) => print("ok", check, detail),
            Err(cause) => {
                print("FAIL", check, cause);
                print("", "remedy", remedy);
                self.failed = true;
            }
        }
        outcome.is_ok()
    }

    fn files(&mut self) -> bool {
        let files = &self.installation;
        let clients =
            files.client().and(files.client_nvml()).and(files.nccl()).and(files.runtime());
        let clients = clients.and(files.client_math());
        let all = files.worker().and(clients).and(files.software()).and(files.compiler_stand_ins());
        let found =
            all.map(|_| format!("{} at {}", env!("CARGO_PKG_VERSION"), files.command().display()));
        self.report("gpupool", found, REINSTALL)
    }

    fn this_machine(&mut self) -> Result<(), Failure> {
        let found = Inventory::probe_nvidia(&self.installation, &callers_library_path())?;
        if found.is_absent() {
            print("none", "NVIDIA driver", "not installed, so `gpupool run` uses software devices");
        } else {
            let remedy = |library, fault: Option<&Fault>| match fault {
                Some(Fault::Absent(_)) => format!(
                    "install the part of NVIDIA's driver that holds {library}; in a container, \
                     set NVIDIA_DRIVER_CAPABILITIES=compute,utility"
                ),
                _ => format!(
                    "get `nvidia-smi` to work (after a driver upgrade, reboot), and keep stub or \
                     stray copies of {library} out of LD_LIBRARY_PATH"
                ),
            };
            let driver = found.driver.as_ref().map(|path| path.display());
            let loads = self.report(
                "NVIDIA driver",
                driver,
                &remedy("libcuda.so.1", found.driver.as_ref().err()),
            );
            let nvml = found.nvml.as_ref().map(|listing| {
                format!("driver {}, {}", listing.release, voice::summary(&listing.devices))
            });
            if self.report("NVML", nvml, &remedy("libnvidia-ml.so.1", found.nvml.as_ref().err()))
                && loads
            {
                if let Ok(listing) = &found.nvml {
                    let (path, driver) = (callers_library_path(), listing.driver_version);
                    let math = gpupool_node::math::Math::nvidia(&self.installation, &path, driver);
                    libraries::report(&[("this machine", math.versions)]);
                }
                let remedy = "check that this user can open /dev/nvidia*, that CUDA_VISIBLE_DEVICES \
                              shows a GPU, and that the driver supports CUDA 12.4 or later";
                self.kernel("kernel on a GPU", &["--local", "--route=shm"], remedy);
            }
        }
        for (route, remedy) in [
            ("shm", REINSTALL),
            (
                "tcp",
                "bring the loopback interface up and let the firewall pass it; if shm failed too, fix that first",
            ),
        ] {
            self.kernel(
                &format!("software kernel, {route}"),
                &["--local", "--soft", "--route", route],
                remedy,
            );
        }
        Ok(())
    }

    fn node(&mut self, address: &str) {
        let description =
            Remote::connect(address, self.options.timeout()).and_then(|mut node| node.describe());
        let shown = description.as_ref().map(|node| {
            format!("{} has {}; {} free", node.name, voice::summary(&node.devices), node.free)
        });
        let remedy = "check that the node listens on an address that this machine can reach \
                      (its default is loopback), and that GPUPOOL_TOKEN holds its admin.token";
        self.report("node", shown, remedy);
        if let Ok(Description { name, versions: [cuda, cublas, cudnn], .. }) = &description {
            libraries::report(&[(name, Versions { cuda: *cuda, cublas: *cublas, cudnn: *cudnn })]);
        }
        match description.map(|node| node.free) {
            Ok(0) => print("skip", "kernel on the node", "every device is leased"),
            Ok(_) => {
                let remedy = "read the node's log, and run `gpupool doctor` on its machine";
                self.kernel("kernel on the node", &["--route=tcp", "--node", address], remedy);
            }
            Err(_) => {}
        }
    }

    /// Runs a kernel just as a user would: in a program under `gpupool run`.
    fn kernel(&mut self, check: &str, flags: &[&str], remedy: &str) {
        let gpupool = self.installation.command();
        let mut run = Command::new(gpupool);
        run.arg("run")
            .args(flags)
            .arg(format!("--timeout={}ms", self.options.timeout().as_millis()));
        run.arg("--").arg(gpupool).args(["internal", "kernel"]).stdin(Stdio::null());
        if flags.contains(&"--soft") || !flags.contains(&"--local") {
            // The caller's choice is about this machine's GPUs.
            run.env_remove(visible::VARIABLE);
        }
        let one_line = |bytes: &[u8]| {
            let text = String::from_utf8_lossy(bytes);
            Vec::from_iter(text.lines().map(|line| line.trim_start_matches("gpupool: "))).join("; ")
        };
        let outcome = match run.output() {
            Ok(output) if output.status.success() => Ok(one_line(&output.stdout)),
            Ok(output) => Err(format!("{} ({})", one_line(&output.stderr), output.status)),
            Err(error) => Err(error.to_string()),
        };
        match outcome.as_ref().err().and_then(|why| slice_offered_in(why)) {
            Some(profile) if !flags.contains(&"--slice") => {
                self.kernel(check, &[flags, &["--slice", profile]].concat(), remedy)
            }
            _ => _ = self.report(check, outcome, remedy),
        }
    }
}

/// The first profile that a refusal lists, if it says that every GPU is in MIG mode.
fn slice_offered_in(refusal: &str) -> Option<&str> {
    let (_, listed) = refusal.split_once("only in slices; the possible ones are ")?;
    listed.split(' ').next().filter(|&profile| profile != "none")
}

fn print(mark: &str, check: &str, detail: impl Display) {
    let detail = voice::printable(&detail.to_string());
    let _ = writeln!(io::stdout(), "{mark:<5} {check}: {detail}");
}
