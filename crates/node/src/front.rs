//! Which of gpupool's libraries a program is given, and under which names.

use std::path::PathBuf;

use crate::{Error, Installation};

/// The driver that a program is to load.
pub enum Front {
    /// The client, which forwards to workers.
    Client,
    /// The software device, at this path.
    Software(PathBuf),
    /// NVIDIA's, which the program finds by itself.
    Nvidia { wants_nccl: bool },
}

pub struct Library {
    pub file: PathBuf,
    /// What programs ask the loader for.
    pub name: String,
    pub is_preloaded: bool,
}

impl Front {
    /// In the order in which to preload them. `software` tells whether the lease's devices are software devices.
    pub fn libraries(
        &self,
        installation: &Installation,
        software: bool,
    ) -> Result<Vec<Library>, Error> {
        let named = |file, name: &str| Library { file, name: name.into(), is_preloaded: true };
        let as_it_is = |file: PathBuf| {
            named(file.clone(), &file.file_name().unwrap_or_default().to_string_lossy())
        };
        let versioned = |file: PathBuf, name: &str, version: u8| {
            let for_the_linker = Library { is_preloaded: false, ..named(file.clone(), name) };
            [named(file, &format!("{name}.{version}")), for_the_linker]
        };
        let ours = match self {
            Self::Client => Some((
                installation.client()?,
                installation.client_nvml()?,
                Some(installation.client_math()?),
            )),
            // The software device's driver is also its NVML.
            Self::Software(driver) => {
                Some((driver.clone(), driver.clone(), installation.software_math().ok()))
            }
            Self::Nvidia { .. } => None,
        };
        let mut libraries = Vec::new();
        if let Some((driver, nvml, math)) = ours {
            libraries.extend(versioned(driver, "libcuda.so", 1));
            libraries.extend(versioned(nvml, "libnvidia-ml.so", 1));
            // NVIDIA's runtime runs only on NVIDIA's driver. If a program loads it by its full path,
            // imports still bind to ours, which the loader met first.
            libraries.extend(installation.runtime()?.map(as_it_is));
            // NVIDIA's math libraries stay loaded behind this one, since they need each other's private functions.
            libraries.extend(math.map(|math| named(math, "libgpupool-math.so")));
        }
        // NVIDIA's NCCL runs only on NVIDIA's driver.
        if !matches!(self, Self::Nvidia { wants_nccl: false }) {
            libraries.extend(versioned(installation.nccl()?, "libnccl.so", 2));
        }
        if software {
            libraries.extend(installation.compiler_stand_ins()?.map(as_it_is));
        }
        Ok(libraries)
    }
}
