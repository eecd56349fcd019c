//! Loads a driver and its NVML and reports what they find.
//!
//! This runs in a process of its own, so a driver that crashes or hangs cannot take the node with
//! it, and the node never has a driver loaded.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, PathBuf};

use gpupool_wire::control::Device;
use libloading::Library;
use nvml_wrapper::error::NvmlError;
use serde::{Deserialize, Serialize};

use crate::nvml::{Session, parse_uuid};
use crate::sight::Sight;

/// The most that a driver may take to list its devices.
pub(crate) const LIMIT_SECONDS: u32 = 60;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    #[error("{0} was not found")]
    Absent(String),
    #[error("{0}")]
    Broken(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listing {
    /// NVIDIA's name for the driver, such as `580.65.06`.
    pub release: String,
    /// As `cuDriverGetVersion` counts.
    pub driver_version: i32,
    pub devices: Vec<Device>,
    /// One for each device.
    pub(crate) sights: Vec<Sight>,
    /// How close each device is to each.
    pub(crate) links: Vec<Vec<u8>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// Where the driver was found.
    pub driver: Result<PathBuf, Failure>,
    pub nvml: Result<Listing, Failure>,
}

impl Report {
    /// Whether no part of a driver is installed, as opposed to one that does not work.
    pub fn is_absent(&self) -> bool {
        matches!((&self.driver, &self.nvml), (Err(Failure::Absent(_)), Err(Failure::Absent(_))))
    }
}

/// The body of the probing process. Each library is a path, or a name for the loader to look up.
pub fn main(driver: &OsStr, nvml: &OsStr) -> serde_json::Result<()> {
    // SAFETY: this only sets a timer, whose signal ends the process.
    unsafe { libc::alarm(LIMIT_SECONDS) };
    let report = Report {
        driver: find_file(driver, c"cuInit"),
        nvml: load(nvml).and_then(|_| list_devices(nvml)),
    };
    // On a line of its own, whatever the libraries have printed.
    println!("\n{}", serde_json::to_string(&report)?);
    Ok(())
}

pub(crate) fn load(name: &OsStr) -> Result<&'static Library, Failure> {
    let shown = name.display().to_string();
    // SAFETY: a library's initialisers may do anything, and this process exists to absorb that.
    match unsafe { Library::new(name) }.map_err(|error| error.to_string()) {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        // The loader has no error codes. When a dependency is missing it names that one instead.
        Err(why) if why.starts_with(&format!("{shown}: ")) && why.contains("No such file") => {
            Err(Failure::Absent(shown))
        }
        Err(why) => Err(Failure::Broken(why)),
    }
}

/// The file that the loader takes for a name, if it has this symbol.
pub(crate) fn find_file(name: &OsStr, symbol: &CStr) -> Result<PathBuf, Failure> {
    let broken = |why: &dyn ToString| Failure::Broken(why.to_string());
    // SAFETY: the symbol is used only as an address.
    let entry = unsafe { load(name)?.get::<*const c_void>(symbol.to_bytes_with_nul()) }
        .map_err(|e| broken(&e))?;
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success `dladdr` fills `info`, whose file name is a C string that lives as long as
    // the library, which is never unloaded.
    let file = unsafe {
        if libc::dladdr(*entry, info.as_mut_ptr()) == 0 {
            return Err(broken(&format!("the loader cannot say which file holds {symbol:?}")));
        }
        CStr::from_ptr(info.assume_init().dli_fname)
    };
    path::absolute(OsStr::from_bytes(file.to_bytes())).map_err(|e| broken(&e))
}

/// The compute instances of a GPU instance each report all of its memory.
fn memory_in_slices(sight: Sight) -> u64 {
    let sizes = sight.slices.iter().map(|slice| (slice.gpu_instance, slice.memory_bytes));
    BTreeMap::from_iter(sizes).values().sum()
}

fn list_devices(name: &OsStr) -> Result<Listing, Failure> {
    let broken = |error| Failure::Broken(format!("{}: {error}", name.display()));
    let session = Session::open(name).map_err(broken)?;
    let nvml = &session.nvml;
    let describe = |index| {
        let device = nvml.device_by_index(index).map_err(broken)?;
        let uuid = device.uuid().map_err(broken)?;
        let uuid = parse_uuid(&uuid)
            .ok_or_else(|| Failure::Broken(format!("device {index} has the UUID `{uuid}`")))?;
        Ok(Device {
            uuid,
            slice: None,
            name: device.name().map_err(broken)?,
            memory_bytes: match device.memory_info() {
                // A GPU that shares the host's memory reports none of its own.
                Err(NvmlError::NotSupported) => 0,
                // In MIG mode only a privileged caller is told of the whole GPU.
                Err(NvmlError::NoPermission) => memory_in_slices(session.look(uuid)),
                memory => memory.map_err(broken)?.total,
            },
        })
    };
    let count = nvml.device_count().map_err(broken)?;
    let is_there = |&index: &u32| {
        let is_lost = matches!(
            nvml.device_by_index(index).and_then(|gpu| gpu.memory_info()),
            Err(NvmlError::GpuLost)
        );
        if is_lost {
            eprintln!("gpupool: GPU {index} has fallen off the bus, and is left out");
        }
        !is_lost
    };
    let devices: Vec<Device> =
        (0..count).filter(is_there).map(describe).collect::<Result<_, _>>()?;
    let closeness = |one: &Device, other: &Device| {
        if one == other { 0 } else { session.closeness(one.uuid, other.uuid) }
    };
    Ok(Listing {
        sights: devices.iter().map(|device| session.look(device.uuid)).collect(),
        links: devices
            .iter()
            .map(|one| devices.iter().map(|other| closeness(one, other)).collect())
            .collect(),
        release: nvml.sys_driver_version().map_err(broken)?,
        driver_version: nvml.sys_cuda_driver_version().map_err(broken)?,
        devices,
    })
}
