//! The spec files of the claims that are prepared on this node. Their names are the plugin's only record.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use gpupool_node::Error;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::DRIVER;

pub struct Specs(pub PathBuf);

#[derive(Debug, PartialEq)]
pub struct Entry {
    /// The claim's.
    pub uid: String,
    /// Its order's.
    pub key: String,
}

impl Specs {
    pub fn entries(&self) -> Result<Vec<Entry>, Error> {
        let entry = |file: fs::DirEntry| {
            let name = file.file_name().into_string().ok()?;
            let (driver, rest) = name.strip_suffix(".json")?.split_once('_')?;
            let (uid, key) = rest.split_once('_').filter(|_| driver == DRIVER)?;
            Some(Entry { uid: uid.into(), key: key.into() })
        };
        let files = fs::read_dir(&self.0).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        Ok(files.map_err(Error::at(&self.0))?.into_iter().filter_map(entry).collect())
    }

    /// The file has mode 0600, and appears whole. Returns whether it has changed.
    pub fn write(&self, entry: &Entry, spec: &Value) -> Result<bool, Error> {
        let (path, text) = (self.path(entry), format!("{spec:#}\n"));
        if fs::read_to_string(&path).is_ok_and(|old| old == text) {
            return Ok(false);
        }
        let write = || {
            let mut draft = NamedTempFile::new_in(&self.0)?;
            draft.write_all(text.as_bytes())?;
            draft.persist(&path).map(|_| true).map_err(io::Error::from)
        };
        write().map_err(Error::at(&path))
    }

    pub fn remove(&self, uid: &str) -> Result<(), Error> {
        for entry in self.entries()?.iter().filter(|entry| entry.uid == uid) {
            let path = self.path(entry);
            fs::remove_file(&path).map_err(Error::at(&path))?;
        }
        Ok(())
    }

    fn path(&self, Entry { uid, key }: &Entry) -> PathBuf {
        self.0.join(format!("{DRIVER}_{uid}_{key}.json"))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn specs_are_private_and_other_drivers_files_are_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let theirs = folder.path().join("other.example_uid_key.json");
        fs::write(&theirs, "{}").unwrap();
        let specs = Specs(folder.path().into());
        let entry = Entry { uid: "uid".into(), key: "key".into() };
        let changed = [1, 1, 2].map(|spec| specs.write(&entry, &spec.into()).unwrap());
        assert_eq!(changed, [true, false, true]);
        assert_eq!(specs.path(&entry).metadata().unwrap().mode() & 0o777, 0o600);
        assert_eq!(specs.entries().unwrap(), [entry]);
        (0..2).for_each(|_| specs.remove("uid").unwrap());
        assert!(specs.entries().unwrap().is_empty() && theirs.exists());
    }
}
