//! Managed variables, which the driver places and the program mirrors.

use std::sync::Arc;

use gpupool_api::*;
use gpupool_wire::session::question::{FindManaged, Kind, MirrorManaged};
use gpupool_wire::session::{Answers, Id};

use crate::context::Context;
use crate::device::attribute;
use crate::objects::Object;
use crate::{Worker, driver};

/// A variable's mirror. Its module or library drops it before unloading.
pub struct Mirrored {
    worker: &'static Worker,
    address: u64,
    /// A driver may free a library's variables with the last context that loaded it.
    _context: Arc<Context>,
}

impl Drop for Mirrored {
    fn drop(&mut self) {
        self.worker.pinned.mirrors.lock().remove(self.address);
    }
}

struct Found {
    root: Arc<Object>,
    context: Arc<Context>,
    address: u64,
    bytes: usize,
}

impl Worker {
    fn find_managed(&self, variable: FindManaged) -> CudaResult<Option<Found>> {
        let FindManaged { object, context, name } = variable;
        let context = self.enter(context)?;
        let objects = self.objects.lock();
        let object = objects.get(object, Kind::Module).or(objects.get(object, Kind::Library))?;
        drop(objects);
        self.variables.before_use(&object, &context)?;
        let (mut address, mut bytes, mut is_managed) = (0, 0, 0_u64);
        let (to, size, name) = (&raw mut address, &raw mut bytes, name.as_ptr());
        // SAFETY: the object is held, the name ends with NUL, and the results are locals.
        let status = unsafe {
            match object.kind {
                Kind::Module => driver().cuModuleGetGlobal_v2(to, size, CUmodule(object.raw), name),
                _ => driver().cuLibraryGetManaged(to, size, CUlibrary(object.raw), name),
            }
            .map(|()| {
                let answer = (&raw mut is_managed).cast();
                _ = driver().cuPointerGetAttribute(
                    answer,
                    CU_POINTER_ATTRIBUTE_IS_MANAGED,
                    address,
                );
            })
        };
        if status == Err(CudaError::NOT_FOUND) || status.map(|()| is_managed)? == 0 {
            return Ok(None);
        }
        // A mirror is read while kernels run.
        let device = context.overhead.account().device;
        if attribute(device, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) != Some(1) {
            return Err(export::refuse(
                "a managed variable on a node whose device lacks concurrent managed access",
            ));
        }
        Ok(Some(Found { root: object.root.clone().unwrap_or(object), context, address, bytes }))
    }
}

impl Answers<FindManaged> for Worker {
    fn answer(&'static self, question: FindManaged) -> CudaResult<Option<(Id, u64, usize)>> {
        let Some(found) = self.find_managed(question)? else { return Ok(None) };
        let root = self.objects.lock().name_of(&found.root)?;
        Ok(Some((root, found.address, found.bytes)))
    }
}

impl Answers<MirrorManaged> for Worker {
    fn answer(&'static self, MirrorManaged { variable, cleared }: MirrorManaged) -> CudaResult<()> {
        let Found { root, context, address, bytes } =
            self.find_managed(variable)?.ok_or(CudaError::NOT_FOUND)?;
        let mut mirrors = self.pinned.mirrors.lock();
        if mirrors.contains(address) {
            return Err(CudaError::ALREADY_MAPPED);
        }
        // SAFETY: the driver says that this is managed memory, and the root removes the mirror before it frees that.
        unsafe {
            if cleared {
                (address as *mut u8).write_bytes(0, bytes);
            }
            mirrors.insert(address, address, address, bytes);
        }
        drop(mirrors);
        root.mirrored.lock().push(Mirrored { worker: self, address, _context: context });
        self.refresh_mirrors();
        Ok(())
    }
}
