//! Where gpupool's own files are, relative to the running command.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Error;

#[derive(Clone, Debug)]
pub struct Installation {
    command: PathBuf,
    libraries: PathBuf,
}

impl Installation {
    /// The command is `<prefix>/bin/gpupool`, and the rest is under `<prefix>/lib/gpupool`.
    pub fn locate() -> Result<Self, Error> {
        let command = env::current_exe().map_err(Error::at(Path::new("/proc/self/exe")))?;
        let prefix = command.ancestors().nth(2).unwrap_or(Path::new("/"));
        let libraries = prefix.join("lib/gpupool");
        Ok(Self { command, libraries })
    }

    pub fn command(&self) -> &Path {
        &self.command
    }

    /// One of the command's hidden helper processes, with an empty environment.
    pub fn helper(&self, name: &str) -> Command {
        let mut command = Command::new(&self.command);
        command.args(["internal", name]).env_clear();
        command
    }

    pub fn worker(&self) -> Result<PathBuf, Error> {
        self.file("gpupool-worker")
    }

    pub fn client(&self) -> Result<PathBuf, Error> {
        self.file("client/libcuda.so.1")
    }

    pub fn client_nvml(&self) -> Result<PathBuf, Error> {
        self.file("client/libnvidia-ml.so.1")
    }

    pub fn nccl(&self) -> Result<PathBuf, Error> {
        self.file("nccl/libnccl.so.2")
    }

    /// Both versions of libcudart, and the library that does their work.
    pub fn runtime(&self) -> Result<[PathBuf; 3], Error> {
        let file = |name| self.file(&format!("runtime/{name}"));
        Ok([file("libcudart.so.13")?, file("libcudart.so.12")?, file("libgpupool-runtime.so")?])
    }

    /// Stands in front of cuBLAS, cuBLASLt and cuDNN, and forwards their calls.
    pub fn client_math(&self) -> Result<PathBuf, Error> {
        self.file("client/libgpupool-math.so")
    }

    /// The software device's cuBLAS, cuBLASLt and cuDNN.
    pub fn software_math(&self) -> Result<PathBuf, Error> {
        self.file("soft/libgpupool-softmath.so")
    }

    pub(crate) fn prefix(&self) -> &Path {
        self.libraries.ancestors().nth(2).unwrap_or(Path::new("/"))
    }

    /// The software device's driver, which is also its NVML.
    pub fn software(&self) -> Result<PathBuf, Error> {
        self.file("soft/libcuda.so.1")
    }

    /// The stand-ins that make a program hand PTX to the software device.
    pub fn compiler_stand_ins(&self) -> Result<[PathBuf; 3], Error> {
        let version = |major: u8| self.file(&format!("nvjitlink/libnvJitLink.so.{major}"));
        Ok([version(12)?, version(13)?, self.file("nvrtc/libgpupool-nvrtc.so")?])
    }

    fn file(&self, name: &str) -> Result<PathBuf, Error> {
        let path = self.libraries.join(name);
        if path.is_file() { Ok(path) } else { Err(Error::NotInstalled(path)) }
    }
}
