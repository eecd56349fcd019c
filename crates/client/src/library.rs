//! Which worker has a module, function, library or kernel.
//!
//! The first two belong to a context, and so to its part. The others belong to none, and are loaded under the same name
//! on each worker that comes to need them.

use gpupool_api::*;
use gpupool_wire::session::question::{Call, Load, Settings};
use gpupool_wire::session::{Id, Packed};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use std::sync::Arc;

use crate::part::Part;
use crate::session::Session;

/// A library in a process that has several workers.
pub struct Library {
    /// Where it was loaded first. Its kernels are named there.
    pub first: &'static Part,
    image: Vec<u8>,
    settings: Settings,
    /// The index of each other part that has it or one of its kernels, with that one's name.
    copies: Mutex<FxHashSet<(usize, Id)>>,
}

impl Library {
    pub fn new(first: &'static Part, image: &[u8], settings: Settings) -> Self {
        Self { first, image: image.to_vec(), settings, copies: Mutex::default() }
    }
}

impl Session {
    /// The part of the current context or, with none, the first.
    pub fn current_part(&self) -> &'static Part {
        self.only_part()
            .or_else(|| self.contexts.current().ok().map(|context| context.part))
            .unwrap_or(self.parts[0])
    }

    /// Where a call on an object goes, unless the call itself names a device.
    pub fn part_for(&self, object: Id) -> &'static Part {
        self.only_part()
            .or_else(|| self.code.owner(object).map(|context| context.part))
            .unwrap_or_else(|| self.current_part())
    }

    /// Every part that has a loaded module or library.
    pub fn parts_with(&self, object: Id) -> Vec<&'static Part> {
        let Ok(library) = self.code.libraries.get(object) else {
            return vec![self.part_for(object)];
        };
        let copies = library.copies.lock();
        let has = |part: &&Part| *part == library.first || copies.contains(&(part.index, object));
        self.parts.iter().copied().filter(has).collect()
    }

    /// The library that an object is or is a kernel of, with its name and the call that finds the kernel.
    fn library_of(&self, object: Id) -> Option<(Arc<Library>, Id, Option<Packed>)> {
        let (name, lookup) = self.code.kernels.lock().get(&object).cloned().unzip();
        let name = name.unwrap_or(object);
        Some((self.code.libraries.get(name).ok()?, name, lookup))
    }

    /// Makes sure that a part has an object, if that is a library or a kernel.
    pub fn bring(&'static self, object: Id, part: &'static Part) -> CudaResult<()> {
        let elsewhere = self.library_of(object).filter(|(library, ..)| library.first != part);
        let Some((library, name, lookup)) = elsewhere else { return Ok(()) };
        let mut copies = library.copies.lock();
        if !copies.contains(&(part.index, name)) {
            let load = |image| Load {
                object: name,
                context: None,
                image,
                settings: library.settings.clone(),
            };
            CudaError::check(part.ask_with_image(&library.image, load)?.status)?;
            copies.insert((part.index, name));
            self.share_variables(name, part)?;
        }
        if let Some(inputs) = lookup.filter(|_| !copies.contains(&(part.index, object))) {
            part.ask(Call { context: None, inputs })?;
            copies.insert((part.index, object));
        }
        Ok(())
    }
}
