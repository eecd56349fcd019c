//! Turns the client's names into the worker's objects. A stale or forged name is an error, found here.

use std::collections::hash_map::Entry;
use std::sync::{Arc, OnceLock};

use gpupool_api::*;
use gpupool_wire::session::Id;
use gpupool_wire::session::question::Kind;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::context::Context;
use crate::driver;
use crate::link::Options;
use crate::managed::Mirrored;

/// The most live events, mapping handles, or modules and functions.
pub const MAX_OBJECTS: usize = 1 << 20;

/// Objects of one type. Whoever uses one holds it, so it is destroyed only after its last use.
pub struct Table<T> {
    entries: FxHashMap<Id, Arc<T>>,
    limit: usize,
}

impl<T> Table<T> {
    pub fn new(limit: usize) -> Self {
        Self { entries: FxHashMap::default(), limit }
    }

    pub fn insert(&mut self, id: Id, object: &Arc<T>) -> CudaResult<()> {
        if self.entries.len() >= self.limit {
            return Err(CudaError::OUT_OF_MEMORY);
        }
        let Entry::Vacant(entry) = self.entries.entry(id) else {
            return Err(CudaError::INVALID_HANDLE);
        };
        entry.insert(object.clone());
        Ok(())
    }

    pub fn get(&self, id: Id) -> CudaResult<Arc<T>> {
        self.entries.get(&id).cloned().ok_or(CudaError::INVALID_HANDLE)
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.entries.values().cloned().collect()
    }

    /// The caller drops the result after unlocking the table, since destroying may block.
    pub fn remove(&mut self, id: Id) -> CudaResult<Arc<T>> {
        self.entries.remove(&id).ok_or(CudaError::INVALID_HANDLE)
    }

    pub fn filter(&self, wanted: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        self.entries.values().filter(|object| wanted(object)).cloned().collect()
    }

    pub fn remove_where(&mut self, doomed: impl Fn(&T) -> bool) -> Vec<(Id, Arc<T>)> {
        self.entries.extract_if(|_, object| doomed(object)).collect()
    }
}

/// A module, library, function or kernel.
pub struct Object {
    pub kind: Kind,
    pub raw: usize,
    /// The loaded module or library that this is part of. `None` for that itself.
    pub root: Option<Arc<Object>>,
    /// `None` for libraries and kernels, which serve every context.
    pub context: Option<Arc<Context>>,
    /// Set once a function is ready to launch.
    pub layout: OnceLock<Vec<(usize, usize)>>,
    /// The managed variables of a root that the program has looked up.
    pub mirrored: Mutex<Vec<Mirrored>>,
    /// What it was loaded with. A driver that loads lazily may write to these logs later.
    _options: Option<Options>,
}

impl Object {
    pub fn loaded(
        kind: Kind,
        raw: usize,
        context: Option<Arc<Context>>,
        options: Options,
    ) -> Arc<Self> {
        Arc::new(Self {
            kind,
            raw,
            root: None,
            context,
            layout: OnceLock::new(),
            mirrored: Mutex::default(),
            _options: Some(options),
        })
    }

    pub fn belongs_to(&self, context: &Context) -> bool {
        self.context.as_deref().is_some_and(|own| std::ptr::eq(own, context))
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        self.mirrored.get_mut().clear();
        // SAFETY: the handle is the driver's, and nothing else holds it.
        _ = unsafe {
            match (&self.root, &self.context) {
                (Some(_), _) => Ok(()),
                (None, Some(context)) => {
                    context.enter().and_then(|()| driver().cuModuleUnload(CUmodule(self.raw)))
                }
                (None, None) => driver().cuLibraryUnload(CUlibrary(self.raw)),
            }
        };
    }
}

/// The code objects, each with one name however often the driver returns it.
pub struct Objects {
    table: Table<Object>,
    names: FxHashMap<(Kind, usize), Id>,
}

impl Default for Objects {
    fn default() -> Self {
        Self { table: Table::new(MAX_OBJECTS), names: FxHashMap::default() }
    }
}

impl Objects {
    /// A kernel may stand in for a function, as in CUDA.
    pub fn get(&self, id: Id, kind: Kind) -> CudaResult<Arc<Object>> {
        let object = self.table.get(id)?;
        let fits = object.kind == kind || (object.kind, kind) == (Kind::Kernel, Kind::Function);
        if fits { Ok(object) } else { Err(CudaError::INVALID_HANDLE) }
    }

    pub fn insert(&mut self, id: Id, object: &Arc<Object>) -> CudaResult<()> {
        self.table.insert(id, object)?;
        self.names.insert((object.kind, object.raw), id);
        Ok(())
    }

    pub fn name_of(&self, object: &Object) -> CudaResult<Id> {
        self.names.get(&(object.kind, object.raw)).copied().ok_or(CudaError::INVALID_HANDLE)
    }

    /// The name of a handle that the driver found through `source`, which is `proposed` if it had none.
    pub fn name(
        &mut self,
        (kind, raw): (Kind, usize),
        source: &Arc<Object>,
        current: Option<&Arc<Context>>,
        proposed: Id,
    ) -> CudaResult<Id> {
        if let Some(&id) = self.names.get(&(kind, raw)) {
            return Ok(id);
        }
        let root = source.root.as_ref().unwrap_or(source);
        self.name_of(root)?;
        let context = source
            .context
            .as_ref()
            .or(current)
            .filter(|_| matches!(kind, Kind::Module | Kind::Function));
        let part = Object {
            kind,
            raw,
            root: Some(root.clone()),
            context: context.cloned(),
            layout: OnceLock::new(),
            mirrored: Mutex::default(),
            _options: None,
        };
        self.insert(proposed, &Arc::new(part)).map(|()| proposed)
    }

    pub fn remove_where(&mut self, doomed: impl Fn(&Object) -> bool) -> Vec<(Id, Arc<Object>)> {
        let removed = self.table.remove_where(doomed);
        for (_, object) in &removed {
            self.names.remove(&(object.kind, object.raw));
        }
        removed
    }
}
