//! Managed variables. The driver chooses their addresses, so this process takes the same ones and mirrors them, on any
//! route. A library has one on each part, and all are mirrors of the one here.

use std::ffi::{CStr, CString};
use std::ops::Range;
use std::sync::Arc;

use gpupool_api::managed::Advice;
use gpupool_api::*;
use gpupool_wire::session::question::{FindManaged, MirrorManaged};
use gpupool_wire::session::{Id, addresses};

use super::{Home, Origin, Region};
use crate::context::Context;
use crate::handles::size;
use crate::part::Part;
use crate::session::Session;

pub(super) struct Variable {
    /// The loaded module or library that it goes away with.
    root: Id,
    /// That of a module.
    context: Option<Id>,
    name: CString,
    address: u64,
    bytes: usize,
    advice: Arc<Advice>,
    /// Each part that mirrors it, with its address there.
    mirrors: Vec<(&'static Part, u64)>,
}

impl Variable {
    fn pages(&self) -> Range<u64> {
        let page = addresses::page_bytes();
        self.address / page * page..(self.address + self.bytes as u64).next_multiple_of(page)
    }

    /// Its pages, less those at its ends that others have too.
    fn own_pages(&self, others: &[Self]) -> Option<(u64, usize)> {
        let (Range { start, end }, page) = (self.pages(), addresses::page_bytes());
        let shared = |at| page * u64::from(others.iter().any(|it| it.pages().contains(&at)));
        let (start, end) = (start + shared(start), end - shared(end - page));
        (start < end).then(|| (start, size(end - start)))
    }

    /// Only the first part's contents count, since the others' are as they were loaded.
    fn mirror(&mut self, part: &'static Part, there: u64, name: FindManaged) -> CudaResult<()> {
        let question = MirrorManaged { variable: name, cleared: !self.mirrors.is_empty() };
        // SAFETY: the mirror is removed before the pages are given up.
        unsafe { part.start_mirror(self.address, there, self.bytes, question) }?;
        self.mirrors.push((part, there));
        Ok(())
    }

    fn is_on(&self, part: &Part) -> bool {
        self.mirrors.iter().any(|(known, _)| *known == part)
    }

    fn release(self, others: &[Self]) {
        self.mirrors.iter().for_each(|(part, there)| _ = part.mirrors.remove(*there));
        if let Some((start, bytes)) = self.own_pages(others) {
            // SAFETY: they were reserved for it, and no mirror or other variable has them.
            unsafe { addresses::unreserve(start, bytes) };
        }
    }
}

impl Session {
    /// The address and size of a module's or library's variable, if it has a managed one of this name.
    pub fn managed_variable(
        &'static self,
        object: Id,
        name: &CStr,
        context: &Arc<Context>,
    ) -> CudaResult<Option<(u64, usize)>> {
        let part = context.part;
        self.bring(object, part)?;
        let asked = FindManaged { object, context: context.id, name: name.to_owned() };
        let Some((root, there, bytes @ 1..)) = part.ask(asked.clone())? else { return Ok(None) };

        let mut all = self.memory.variables.lock();
        let is_it = |variable: &Variable| variable.root == root && *variable.name == *name;
        if !all.iter().any(is_it) {
            let mut variable = Variable {
                root,
                context: self.code.owner(root).map(|owner| owner.id),
                name: name.to_owned(),
                address: there,
                bytes,
                advice: Arc::default(),
                mirrors: Vec::new(),
            };
            variable.own_pages(&all).map_or(Ok(()), take_pages)?;
            if let Err(error) = variable.mirror(part, there, asked) {
                variable.release(&all);
                return Err(error);
            }
            all.push(variable);
        }
        let variable = all.iter().find(|it| is_it(it)).ok_or(CudaError::NOT_FOUND)?;
        let (address, first, advice) =
            (variable.address, variable.mirrors[0].0, variable.advice.clone());
        drop(all);

        if first == part {
            let (home, origin) = (Home::Device(context.ordinal), Origin::Global { owner: root });
            let region = Region::new(address, bytes, home, Some(context.clone()), origin);
            part.globals.insert_if_free(Region { managed: Some(advice), ..region });
        }
        self.parts_with(root).into_iter().try_for_each(|part| self.share_variables(root, part))?;
        Ok(Some((address, bytes)))
    }

    /// Has a part that has a library mirror those of its managed variables that have been looked up.
    pub fn share_variables(&'static self, library: Id, part: &'static Part) -> CudaResult<()> {
        let lacks = |variable: &Variable| variable.root == library && !variable.is_on(part);
        if !self.memory.variables.lock().iter().any(lacks) {
            return Ok(());
        }
        let context = match self.contexts.working() {
            Ok(current) if current.part == part => current,
            _ => {
                let ordinal = self.devices().iter().position(|device| device.part == part);
                self.context_on(ordinal.ok_or(CudaError::INVALID_DEVICE)?)?
            }
        };
        self.memory.variables.lock().iter_mut().filter(|it| lacks(it)).try_for_each(|variable| {
            let name = variable.name.clone();
            let asked = FindManaged { object: library, context: context.id, name };
            let (_, there, _) = part.ask(asked.clone())?.ok_or(CudaError::NOT_FOUND)?;
            variable.mirror(part, there, asked)
        })
    }

    /// Ends the managed variables of a module, library or context.
    pub fn release_variables(&self, holder: Id) {
        let mut all = self.memory.variables.lock();
        let goes =
            |variable: &Variable| variable.root == holder || variable.context == Some(holder);
        while let Some(index) = all.iter().position(goes) {
            all.swap_remove(index).release(&all);
        }
    }
}

fn take_pages((start, bytes): (u64, usize)) -> CudaResult<()> {
    addresses::reserve(start, bytes).map_err(|_| {
        export::say(&format!(
            "the driver put a managed variable at {start:#x}, which this process uses; run the program again"
        ));
        CudaError::ALREADY_MAPPED
    })?;
    // SAFETY: reserved just above, and not handed out.
    unsafe {
        addresses::back(start, bytes, None).inspect_err(|_| addresses::unreserve(start, bytes))
    }
}
