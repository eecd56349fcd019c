//! Copies of gpupool's libraries on the host, where the container engine can mount them.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use gpupool_node::{Error, Front, Installation, Library};

pub struct Libraries {
    pub folder: PathBuf,
    /// The names to preload, in order.
    pub preloaded: Vec<String>,
}

impl Libraries {
    /// The folder is named by what it holds, so an upgrade never changes a file that a container has mapped.
    pub fn install(
        installation: &Installation,
        under: &Path,
        software: bool,
    ) -> Result<Self, Error> {
        let libraries = Front::Client.libraries(installation, software)?;
        let mut hasher = blake3::Hasher::new();
        for Library { file, name, .. } in &libraries {
            hasher.update(name.as_bytes());
            File::open(file)
                .and_then(|it| hasher.update_reader(it).map(drop))
                .map_err(Error::at(file))?;
        }
        let folder = under.join(&hasher.finalize().to_hex()[..16]);
        if !folder.exists() {
            copy(&libraries, under, &folder).map_err(Error::at(&folder))?;
        }
        let preloaded = libraries.into_iter().filter(|it| it.is_preloaded).map(|it| it.name);
        Ok(Self { folder, preloaded: preloaded.collect() })
    }
}

/// The folder appears whole or not at all.
fn copy(libraries: &[Library], under: &Path, folder: &Path) -> io::Result<()> {
    fs::create_dir_all(under)?;
    let draft = tempfile::tempdir_in(under)?;
    let open_to_all = || Permissions::from_mode(0o755);
    for (index, library) in libraries.iter().enumerate() {
        let path = draft.path().join(&library.name);
        // The loader would take a second copy for another library.
        if let Some(same) = libraries[..index].iter().find(|it| it.file == library.file) {
            symlink(&same.name, path)?;
        } else {
            fs::copy(&library.file, &path)?;
            fs::set_permissions(&path, open_to_all())?;
            File::open(path)?.sync_all()?;
        }
    }
    fs::set_permissions(&draft, open_to_all())?;
    fs::rename(draft.keep(), folder)
}

/// Removes earlier releases' folders. No container may be using one.
pub fn remove_all_but(under: &Path, kept: &[Libraries]) -> io::Result<()> {
    for entry in fs::read_dir(under)? {
        let path = entry?.path();
        if kept.iter().all(|libraries| libraries.folder != path) {
            fs::remove_dir_all(path)?;
        }
    }
    Ok(())
}
