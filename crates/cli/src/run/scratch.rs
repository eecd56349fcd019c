//! A run's temporary folder, which goes away however the run ends.
//!
//! A sweeper process waits on a pipe from `run` and removes the folder when the pipe closes. It has
//! a process group of its own, so it outlives even a SIGKILL to the whole job.

use std::fs::{self, DirBuilder};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::{env, io};

use gpupool_node::{Error, Installation};
use gpupool_wire::Secret;

use crate::Failure;

const PREFIX: &str = "gpupool-run-";

pub struct Scratch {
    path: PathBuf,
    sweeper: Child,
}

impl Scratch {
    pub fn new(installation: &Installation) -> Result<Self, Failure> {
        let name = format!("{PREFIX}{}", Secret::random()?.public_name("folder"));
        let base = Some(env::temp_dir()).filter(|base| suits_the_loader(base));
        let path = base.unwrap_or_else(|| "/tmp".into()).join(name);
        // The sweeper starts first, so that the folder never exists without it.
        let mut sweeper = installation.helper("sweep");
        sweeper.arg(&path).process_group(0);
        sweeper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let sweeper = sweeper.spawn().map_err(Error::at(installation.command()))?;
        let scratch = Self { path, sweeper };
        // Others may pass through it, since the program may change user and still need its libraries.
        DirBuilder::new().mode(0o711).create(&scratch.path).map_err(|error| {
            format!(
                "cannot make {}: {error}; set TMPDIR to a writable folder",
                scratch.path.display()
            )
        })?;
        Ok(scratch)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Gives `library` a name in this folder, whose path is safe in `LD_PRELOAD`.
    pub fn link(&self, library: &Path, name: impl AsRef<Path>) -> Result<PathBuf, Error> {
        let link = self.path.join(name);
        symlink(library, &link).map_err(Error::at(&link))?;
        Ok(link)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
        // This closes the pipe first.
        let _ = self.sweeper.wait();
    }
}

/// Whether `path` is, or is directly in, some run's folder.
pub fn holds(path: &Path) -> bool {
    path.ancestors().take(2).any(is_scratch)
}

/// The body of the sweeper.
pub fn sweep(folder: &Path) -> Result<(), Failure> {
    if !is_scratch(folder) {
        return Err(format!("{} is not a run's temporary folder", folder.display()).into());
    }
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(fs::remove_dir_all(folder)?)
}

fn is_scratch(folder: &Path) -> bool {
    let suffix = folder.file_name().and_then(|name| name.to_str()?.strip_prefix(PREFIX));
    suffix.is_some_and(|digits| digits.len() == 16 && digits.bytes().all(|b| b.is_ascii_hexdigit()))
}

/// The loader splits its lists at some characters and expands `$`, and has no way to escape them.
fn suits_the_loader(path: &Path) -> bool {
    path.is_absolute() && !path.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte))
}
