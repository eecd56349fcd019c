//! Finds the machine's cuBLAS, cuBLASLt and cuDNN. Each is loaded in a process of its own, as the driver is.

use std::ffi::{CStr, OsStr};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{env, fs};

use gpupool_placement::Versions;
use serde::{Deserialize, Serialize};

use crate::{Installation, probe};

/// The oldest CUDA whose libraries have the interface that is forwarded.
const OLDEST_CUDA: u32 = 12;

#[derive(Clone, Debug)]
pub struct Math {
    /// Of cuBLAS, cuBLASLt and cuDNN.
    pub paths: [Option<PathBuf>; 3],
    pub versions: Versions,
}

#[derive(Serialize, Deserialize)]
struct Found {
    path: PathBuf,
    version: u32,
    /// The major version of the CUDA that it was built for, or 0.
    cuda: u32,
}

/// The body of the probing process. `prefix` starts the names of the library's functions.
pub fn main(library: &OsStr, prefix: &str) -> serde_json::Result<()> {
    // SAFETY: this only sets a timer, whose signal ends the process.
    unsafe { libc::alarm(probe::LIMIT_SECONDS) };
    let number = |name: &str| {
        let symbol = format!("{prefix}{name}");
        // SAFETY: both libraries declare these functions so.
        let value = unsafe {
            probe::load(library).ok()?.get::<extern "C" fn() -> usize>(symbol.as_bytes())
        };
        u32::try_from(value.ok()?()).ok()
    };
    let found = || {
        let symbol = format!("{prefix}GetVersion\0");
        let path =
            probe::find_file(library, CStr::from_bytes_with_nul(symbol.as_bytes()).ok()?).ok()?;
        let version = number("GetVersion").filter(|&version| version > 0)?;
        Some(Found { path, version, cuda: number("GetCudartVersion").unwrap_or(0) / 1000 })
    };
    println!("\n{}", serde_json::to_string(&found())?);
    Ok(())
}

fn inspect(
    installation: &Installation,
    library: &Path,
    prefix: &str,
    path: &OsStr,
) -> Option<Found> {
    let mut command = installation.helper("library");
    command.arg(library).arg(prefix).env("LD_LIBRARY_PATH", path);
    let output = command.stdin(Stdio::null()).stderr(Stdio::null()).output().ok()?;
    String::from_utf8_lossy(&output.stdout).lines().find_map(|line| serde_json::from_str(line).ok())
}

/// Where pip and conda put NVIDIA's libraries, in the environment that gpupool is installed in.
fn own_folders(prefix: &Path) -> Vec<PathBuf> {
    let entries =
        |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path());
    let packages =
        entries(prefix.join("lib")).flat_map(|python| entries(python.join("site-packages/nvidia")));
    let mut folders = Vec::from_iter(packages.map(|package| package.join("lib")));
    folders.sort();
    folders.push(prefix.join("lib"));
    folders
}

impl Math {
    fn of(driver_version: i32, lt: Option<(PathBuf, Found)>, dnn: Option<Found>) -> Self {
        let driver = driver_version.unsigned_abs();
        let versions = Versions {
            cuda: driver / 1000 * 10_000 + driver % 1000 * 10,
            cublas: lt.as_ref().map_or(0, |(_, found)| found.version),
            cudnn: dnn.as_ref().map_or(0, |found| found.version),
        };
        let (blas, lt) = lt.map(|(blas, found)| (blas, found.path)).unzip();
        Self { paths: [blas, lt, dnn.map(|found| found.path)], versions }
    }

    /// The software device's, which are all in one file.
    pub fn software(installation: &Installation, driver_version: i32) -> Self {
        let file = installation.software_math().ok();
        let find = |prefix| inspect(installation, file.as_ref()?, prefix, OsStr::new(""));
        Self::of(driver_version, find("cublasLt").map(|it| (it.path.clone(), it)), find("cudnn"))
    }

    /// NVIDIA's, of the newest CUDA that the driver can run. `library_path` is searched first, then gpupool's own
    /// environment, and then the system's places.
    pub fn nvidia(installation: &Installation, library_path: &OsStr, driver_version: i32) -> Self {
        let newest = driver_version.unsigned_abs() / 1000;
        let folders = env::split_paths(library_path).chain(own_folders(installation.prefix()));
        let folders = Vec::from_iter(folders.filter(|folder| folder.is_absolute()));
        let find = |name: &str, prefix| {
            let files =
                folders.iter().map(|folder| folder.join(name)).filter(|file| file.is_file());
            let found = files
                .chain([name.into()])
                .filter_map(|file| inspect(installation, &file, prefix, library_path));
            found.into_iter().find(|found| found.cuda <= newest)
        };
        let lt = (OLDEST_CUDA..=newest).rev().find_map(|major| {
            let found = find(&format!("libcublasLt.so.{major}"), "cublasLt")?;
            let blas = found.path.with_file_name(format!("libcublas.so.{major}"));
            blas.is_file().then_some((blas, found))
        });
        Self::of(driver_version, lt, find("libcudnn.so.9", "cudnn"))
    }

    /// Why a worker has no cuBLAS, cuBLASLt or cuDNN, in place of each path that is missing.
    pub(crate) fn orders(&self, is_software: bool) -> [Result<PathBuf, String>; 3] {
        let mut titles = ["cuBLAS", "cuBLAS", "cuDNN"].into_iter();
        self.paths.clone().map(|path| {
            let title = titles.next().unwrap_or_default();
            let remedy = if is_software {
                "reinstall its gpupool".into()
            } else {
                self.versions.remedy(title)
            };
            path.ok_or_else(|| format!("the node has no {title}; {remedy}"))
        })
    }
}
