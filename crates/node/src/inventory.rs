//! A machine's devices and the driver that runs them.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{self, Path};
use std::process::{Command, Stdio};

use gpupool_wire::control::{Device, Driver};

use crate::math::Math;
use crate::probe::{self, Failure, Listing, Report};
use crate::sight::{Sight, Uuid};
use crate::state::write_private;
use crate::{Error, Installation, visible};

/// The variable that points the software device at its configuration.
pub const SOFT_CONFIG: &str = "GPUPOOL_SOFT_CONFIG";

/// Further lines for that configuration, with commas between them.
const SOFT_SETTINGS: &str = "GPUPOOL_SOFT_SETTINGS";

/// Which software devices to make.
#[derive(Clone, Debug)]
pub struct Software {
    pub devices: u32,
    pub model: String,
    /// Per device. By default, what fits the host.
    pub memory_bytes: Option<u64>,
    /// Hex digits from which the UUIDs are made.
    pub seed: String,
}

#[derive(Clone, Debug)]
pub struct Inventory {
    pub driver: Driver,
    /// As `cuDriverGetVersion` counts.
    pub driver_version: i32,
    pub math: Math,
    pub devices: Vec<Device>,
    /// All that the probe saw, hidden GPUs too.
    listing: Listing,
    libraries: Libraries,
}

/// How a helper process finds a driver and its NVML.
#[derive(Clone, Debug)]
struct Libraries {
    installation: Installation,
    driver: OsString,
    nvml: OsString,
    variable: (&'static str, OsString),
}

impl Libraries {
    fn nvidia(installation: &Installation, library_path: &OsStr) -> Self {
        Self {
            installation: installation.clone(),
            driver: "libcuda.so.1".into(),
            nvml: "libnvidia-ml.so.1".into(),
            variable: ("LD_LIBRARY_PATH", library_path.into()),
        }
    }

    fn helper(&self, name: &str) -> Command {
        let mut command = self.installation.helper(name);
        command.envs(driver_settings()).env(self.variable.0, &self.variable.1);
        command
    }
}

impl Inventory {
    /// The NVIDIA GPUs that `CUDA_VISIBLE_DEVICES` shows, or `None` if no driver is installed.
    /// `library_path` is searched first, and then the system's own places.
    pub fn nvidia(
        installation: &Installation,
        library_path: &OsStr,
    ) -> Result<Option<Self>, Error> {
        let report = Self::probe_nvidia(installation, library_path)?;
        if report.is_absent() {
            return Ok(None);
        }
        let libraries = Libraries::nvidia(installation, library_path);
        let mut found = Self::from_report(report, None, libraries)
            .map_err(|why| Error::BrokenDriver(why.to_string()))?;
        let (choice, installed) = (std::env::var_os(visible::VARIABLE), found.devices.len());
        found.devices = visible::pick(choice.as_deref(), &found.devices);
        if found.devices.is_empty() {
            return Err(Error::NoneVisible { choice: choice.unwrap_or_default(), installed });
        }
        Ok(Some(found))
    }

    /// What [`Self::nvidia`] is based on, library by library.
    pub fn probe_nvidia(
        installation: &Installation,
        library_path: &OsStr,
    ) -> Result<Report, Error> {
        let mut report = run_probe(&Libraries::nvidia(installation, library_path))?;
        // A worker that drove our own client would call back into the node without end.
        let real = |path: &Path| fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        if let Ok(found) = &report.driver
            && real(found).ends_with("gpupool/client/libcuda.so.1")
        {
            let why = format!("{} is gpupool's client, not a driver", found.display());
            report.driver = Err(Failure::Broken(why));
        }
        Ok(report)
    }

    /// Software devices, whose shared files are made afresh in `folder`.
    pub fn software(
        installation: &Installation,
        wanted: &Software,
        folder: &Path,
    ) -> Result<Self, Error> {
        let library = installation.software()?;
        let folder = &path::absolute(folder).map_err(Error::at(folder))?;
        let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
        made.map_err(Error::at(folder))?;
        let Software { devices, model, memory_bytes, seed } = wanted;
        let memory = memory_bytes.map_or(String::new(), |bytes| format!("memory={bytes}\n"));
        let config = folder.join("config");
        let text = format!("version=1\ndevices={devices}\nmodel={model}\n{memory}seed={seed}\n");
        let settings = std::env::var(SOFT_SETTINGS).unwrap_or_default();
        write_private(&config, &(text + &settings.replace(',', "\n") + "\n"))?;
        write_private(&folder.join("accounts"), "")?;
        let libraries = Libraries {
            installation: installation.clone(),
            driver: library.clone().into(),
            nvml: library.into(),
            variable: (SOFT_CONFIG, config.clone().into()),
        };
        Self::from_report(run_probe(&libraries)?, Some(&config), libraries)
            .map_err(|why| Error::BrokenSoftware(why.to_string()))
    }

    pub fn is_software(&self) -> bool {
        self.driver.soft_config.is_some()
    }

    pub(crate) fn position(&self, gpu: Uuid) -> Option<usize> {
        self.devices.iter().position(|device| device.uuid == gpu)
    }

    /// A GPU as it was when it was found.
    pub(crate) fn first_sight(&self, gpu: Uuid) -> Sight {
        self.listed(gpu).map(|index| self.listing.sights[index].clone()).unwrap_or_default()
    }

    /// How close each device is to each. Higher is better.
    pub(crate) fn links(&self) -> Vec<Vec<u8>> {
        let shown =
            Vec::from_iter(self.devices.iter().filter_map(|device| self.listed(device.uuid)));
        let row =
            |&one: &usize| shown.iter().map(|&other| self.listing.links[one][other]).collect();
        shown.iter().map(row).collect()
    }

    fn listed(&self, gpu: Uuid) -> Option<usize> {
        self.listing.devices.iter().position(|device| device.uuid == gpu)
    }

    /// `gpupool internal NAME NVML`, in an environment where the library `NVML` shows these devices. A call to NVML can
    /// hang or crash, so the node makes none itself.
    pub fn nvml_helper(&self, name: &str) -> Command {
        let mut command = self.libraries.helper(name);
        command.arg(&self.libraries.nvml);
        command
    }

    fn from_report(
        report: Report,
        soft_config: Option<&Path>,
        libraries: Libraries,
    ) -> Result<Self, Failure> {
        let driver =
            Driver { library: report.driver?, soft_config: soft_config.map(Path::to_owned) };
        let listing = report.nvml?;
        let (devices, driver_version) = (listing.devices.clone(), listing.driver_version);
        if devices.is_empty() {
            return Err(Failure::Broken("NVML lists no devices".into()));
        }
        let math = match soft_config {
            Some(_) => Math::software(&libraries.installation, driver_version),
            None => Math::nvidia(&libraries.installation, &libraries.variable.1, driver_version),
        };
        Ok(Self { driver, driver_version, math, devices, listing, libraries })
    }
}

/// The variables of this process that tune a driver or a math library, and so are passed to those who load one.
pub(crate) fn driver_settings() -> impl Iterator<Item = (OsString, OsString)> {
    const NAMES: [&str; 5] =
        ["HOME", "XDG_CACHE_HOME", "GPUPOOL_CACHE_DIR", SOFT_CONFIG, "RUST_BACKTRACE"];
    const STARTS: [&str; 5] = ["CUDA_", "CUBLAS_", "CUBLASLT_", "CUDNN_", "NVIDIA_TF32_OVERRIDE"];
    std::env::vars_os().filter(|(name, _)| {
        let name = name.to_str().unwrap_or_default();
        let is_nvidias = STARTS.iter().any(|start| name.starts_with(start));
        NAMES.contains(&name) || (is_nvidias && name != visible::VARIABLE)
    })
}

fn run_probe(libraries: &Libraries) -> Result<Report, Error> {
    let mut command = libraries.helper("probe");
    command.args([&libraries.driver, &libraries.nvml]);
    let output = command.stdin(Stdio::null()).stderr(Stdio::inherit()).output();
    let output = output.map_err(Error::at(libraries.installation.command()))?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    let report = stdout.lines().find_map(|line| serde_json::from_str(line).ok());
    Ok(report.unwrap_or_else(|| {
        let failure = Failure::Broken(match output.status.signal() {
            Some(libc::SIGALRM) => format!("it gave no answer in {} s", probe::LIMIT_SECONDS),
            _ => format!("the process that loaded it ended with {}", output.status),
        });
        Report { driver: Err(failure.clone()), nvml: Err(failure) }
    }))
}
