//! The environment that leads a program to its devices.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpupool_node::{Front, Installation, SOFT_CONFIG, visible};
use gpupool_pool::granted::Granted;
use gpupool_wire::Ticket;
use gpupool_wire::control::Driver;

use super::scratch::{self, Scratch};
use crate::{Failure, voice};

/// A variable that holds a list, and the characters at which the loader splits it.
type List = (&'static str, &'static [u8]);
const LIBRARY_PATH: List = ("LD_LIBRARY_PATH", b":;");
const PRELOAD: List = ("LD_PRELOAD", b": ");

/// A copy of the `CUDA_VISIBLE_DEVICES` that a direct run sets, by which a run inside it can tell
/// that the value is not the user's choice.
const DIRECT_DEVICES: &str = "GPUPOOL_DIRECT_DEVICES";

pub enum Access<'a> {
    Direct(&'a Driver),
    Worker(Ticket),
}

pub struct Setting<'a> {
    pub installation: &'a Installation,
    pub scratch: &'a Scratch,
    pub granted: &'a Granted,
    /// Which of the lease's devices the program sees, as `CUDA_VISIBLE_DEVICES` spells it.
    pub choice: Option<OsString>,
    pub wants_nccl: bool,
}

impl Setting<'_> {
    pub fn apply(&self, access: &Access<'_>, command: &mut Command) -> Result<(), Failure> {
        let choice = self.choice.clone();
        let shown = visible::pick(choice.as_deref(), &self.granted.devices());
        if let (Some(choice), []) = (&choice, &shown[..]) {
            voice::say(format_args!(
                "{}={choice:?} hides every device of the lease",
                visible::VARIABLE
            ));
        }
        for name in Ticket::device_variables() {
            command.env_remove(name);
        }
        let front = match access {
            Access::Worker(ticket) => {
                command.env(Ticket::VARIABLE, ticket.to_string()).env_remove(DIRECT_DEVICES);
                set_or_remove(command, visible::VARIABLE, choice);
                Front::Client
            }
            Access::Direct(driver) => {
                let devices = visible::value(&shown);
                command.env(visible::VARIABLE, &devices).env(DIRECT_DEVICES, devices);
                command.env_remove(Ticket::VARIABLE);
                let nvidia = Front::Nvidia { wants_nccl: self.wants_nccl };
                direct_library(driver, command)?.map_or(nvidia, Front::Software)
            }
        };

        // Preloading beats a program's RPATH and a script that resets the library path. The
        // library path is for those who ask for `libcuda.so`, or who search for the file.
        let libraries = front.libraries(self.installation, self.granted.software)?;
        let mut preload = Vec::new();
        for library in &libraries {
            let link = self.scratch.link(&library.file, &library.name)?;
            preload.extend(library.is_preloaded.then_some(link));
        }
        let folder = Vec::from_iter(libraries.first().map(|_| self.scratch.path().to_owned()));
        // The caller's preloads stay first: a sanitizer's runtime insists on that.
        set_or_remove(command, PRELOAD.0, join([callers(PRELOAD), preload]));
        set_or_remove(command, LIBRARY_PATH.0, join([folder, callers(LIBRARY_PATH)]));
        Ok(())
    }
}

/// The library to put in the program's way, unless it will find the right one by itself.
fn direct_library(driver: &Driver, command: &mut Command) -> Result<Option<PathBuf>, Failure> {
    let Some(config) = &driver.soft_config else {
        return Ok(None);
    };
    File::open(config).map_err(|error| {
        format!(
            "the direct route to a node's software devices is only for the node's own user \
             ({}: {error}); use --route shm",
            config.display()
        )
    })?;
    command.env(SOFT_CONFIG, config);
    Ok(Some(driver.library.clone()))
}

/// `CUDA_VISIBLE_DEVICES`, unless an enclosing run set it.
pub fn callers_choice() -> Option<OsString> {
    env::var_os(visible::VARIABLE)
        .filter(|choice| env::var_os(DIRECT_DEVICES).as_ref() != Some(choice))
}

/// `LD_LIBRARY_PATH` without what an enclosing run put there.
pub fn callers_library_path() -> OsString {
    join([callers(LIBRARY_PATH)]).unwrap_or_default()
}

fn callers((name, separators): List) -> Vec<PathBuf> {
    let Some(value) = env::var_os(name).filter(|value| !value.is_empty()) else {
        return Vec::new();
    };
    let entries = value.as_bytes().split(|byte| separators.contains(byte));
    let paths = entries.map(|entry| Path::new(OsStr::from_bytes(entry)));
    paths.filter(|path| !scratch::holds(path)).map(Path::to_owned).collect()
}

fn join<const N: usize>(lists: [Vec<PathBuf>; N]) -> Option<OsString> {
    let entries: Vec<_> = lists.into_iter().flatten().map(PathBuf::into_os_string).collect();
    (!entries.is_empty()).then(|| entries.join(OsStr::new(":")))
}

fn set_or_remove(command: &mut Command, name: &str, value: Option<OsString>) {
    match value {
        Some(value) => command.env(name, value),
        None => command.env_remove(name),
    };
}
