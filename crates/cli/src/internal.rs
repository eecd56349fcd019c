//! Helper processes that the command starts for itself. They are no part of its interface.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::run::{holding, scratch, witness};
use crate::{Failure, doctor};

#[derive(clap::Subcommand)]
pub enum Helper {
    Probe { driver: OsString, nvml: OsString },
    Library { file: OsString, prefix: String },
    Monitor { nvml: OsString },
    Nvml { library: OsString, errand: String },
    Sweep { folder: PathBuf },
    Witness,
    Keep,
    Calls,
    Kernel,
}

pub fn run(helper: Helper) -> Result<(), Failure> {
    match helper {
        Helper::Probe { driver, nvml } => Ok(gpupool_node::probe::main(&driver, &nvml)?),
        Helper::Library { file, prefix } => Ok(gpupool_node::math::main(&file, &prefix)?),
        Helper::Monitor { nvml } => Ok(gpupool_node::monitor::sampler::main(nvml)?),
        Helper::Nvml { library, errand } => Ok(gpupool_node::nvml::main(&library, &errand)?),
        Helper::Sweep { folder } => scratch::sweep(&folder),
        Helper::Witness => Ok(witness::testify()?),
        Helper::Keep => holding::keep(),
        Helper::Calls => crate::bench::calls::probe::run(),
        Helper::Kernel => doctor::kernel::run(),
    }
}
