//! A parsed module, and what its kernels need to know of it.

use gpupool_ptx::{self as ptx, FunctionId, LazyModule, Module, Space, Symbol, VariableId};
use rustc_hash::FxHashMap;

use crate::layout::{CallGraph, MAX_SHARED_BYTES, Packer, Reach};
use crate::{CompileError, LoadError};

/// The memory that a kernel needs, with all that it may call.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Footprint {
    /// Static shared memory of each block.
    pub shared_bytes: u32,
    /// Local memory of each thread.
    pub local_bytes: u32,
    /// Where the static shared memory ends, and the dynamic starts.
    static_end: u64,
    dynamic_start: u64,
    shared_alignment: u64,
}

impl Footprint {
    /// All of a block's shared memory. Compilers widen a load to the whole of an aligned vector, so
    /// it ends where one does.
    pub(crate) fn block_bytes(self, dynamic_bytes: u32) -> u64 {
        let end = match dynamic_bytes {
            0 => self.static_end,
            _ => self.dynamic_start + u64::from(dynamic_bytes),
        };
        end.next_multiple_of(self.shared_alignment.max(1))
    }
}

pub(crate) struct Source {
    lazy: LazyModule,
    pub calls: CallGraph,
    /// The index in [`crate::Program::variables`] of each variable that is there.
    pub variable_indices: FxHashMap<VariableId, usize>,
    /// Whether every function's address that any kernel takes is known.
    knows_pointers: bool,
    pub is_witnessed: bool,
}

impl Source {
    /// `variables` are those that the caller supplies memory for.
    pub fn new(
        lazy: LazyModule,
        variables: &[VariableId],
        is_witnessed: bool,
    ) -> Result<Self, LoadError> {
        let calls = CallGraph::of(lazy.module());
        let knows_pointers = functions(lazy.module()).all(|id| lazy.is_read(id));
        let variable_indices = variables.iter().copied().zip(0..).collect();
        let source = Self { lazy, calls, variable_indices, knows_pointers, is_witnessed };
        variables.iter().try_for_each(|id| source.check_initializer(*id))?;
        Ok(source)
    }

    pub fn module(&self) -> &Module {
        self.lazy.module()
    }

    fn check_initializer(&self, id: VariableId) -> Result<(), LoadError> {
        let variables = &self.module().variables;
        let variable = &variables[id.index()];
        for relocation in variable.initializer.iter().flat_map(|init| &init.relocations) {
            if let Symbol::Variable(target) = relocation.symbol
                && !self.variable_indices.contains_key(&target)
            {
                let (line, target) = (variable.line, &variables[target.index()].name);
                return Err(LoadError::new(format!(
                    "line {line}: `{target}` is not a defined .global or .const variable"
                )));
            }
        }
        Ok(())
    }

    /// `None` if that depends on text that has not been read.
    pub fn reach(&self, kernel: FunctionId) -> Option<Reach> {
        let reach = self.lazy.is_read(kernel).then(|| self.calls.reach(self.module(), kernel));
        reach.filter(|reach| self.knows_pointers || !reach.calls_pointers)
    }

    /// Reads the text that a kernel depends on. A pointer that it calls may come from any kernel.
    pub fn read(&mut self, kernel: FunctionId) -> Result<Reach, CompileError> {
        self.read_body(kernel)?;
        if self.reach(kernel).is_none() {
            // A kernel that is invalid never runs, and so takes no address.
            functions(self.module()).for_each(|other| _ = self.read_body(other));
            self.knows_pointers = true;
        }
        Ok(self.calls.reach(self.module(), kernel))
    }

    fn read_body(&mut self, kernel: FunctionId) -> Result<(), CompileError> {
        if !self.lazy.is_read(kernel) {
            (self.lazy.read(kernel))
                .map_err(|it| CompileError::Invalid { line: it.line, what: it.message })?;
            self.calls.note(self.lazy.module(), kernel);
        }
        Ok(())
    }

    fn reached(&self, reach: &Reach) -> impl Iterator<Item = &ptx::Function> {
        reach.functions.iter().map(|id| &self.module().functions[id.index()])
    }

    pub fn footprint(&self, reach: &Reach) -> Result<Footprint, CompileError> {
        let kernel = &self.module().functions[reach.functions[0].index()];
        let mut local = Packer::default();
        for variable in self.reached(reach).flat_map(|function| &function.locals) {
            if variable.space == Space::Local {
                local.place(variable.size, variable.align.into());
            }
        }
        let shared = reach.shared_bytes - reach.reserved_shared_bytes;
        Ok(Footprint {
            shared_bytes: within(kernel, shared, MAX_SHARED_BYTES, "shared memory")?,
            local_bytes: local.end.try_into().unwrap_or(u32::MAX),
            static_end: reach.shared_bytes,
            dynamic_start: reach.dynamic_shared_offset,
            shared_alignment: reach.shared_alignment,
        })
    }

    /// `FILE:LINE` of the source that a line of the PTX was compiled from.
    pub fn origin(&self, reach: &Reach, line: u32) -> Option<String> {
        let bodies = self.reached(reach).filter_map(|function| function.body.as_ref());
        let instruction = bodies.flat_map(|body| &body.instructions).find(|it| it.line == line)?;
        // Line 0 marks code that comes from no one line.
        let location = instruction.source.filter(|location| location.line > 0)?;
        let file = self.module().file_name(location)?.replace(char::is_control, " ");
        Some(format!("{file}:{}", location.line))
    }
}

fn functions(module: &Module) -> impl Iterator<Item = FunctionId> + use<> {
    (0..).map(FunctionId).take(module.functions.len())
}

/// A size of a kernel's, unless it is over its limit.
pub(crate) fn within(
    kernel: &ptx::Function,
    bytes: u64,
    limit: u64,
    what: &str,
) -> Result<u32, CompileError> {
    u32::try_from(bytes).ok().filter(|_| bytes <= limit).ok_or_else(|| CompileError::Invalid {
        line: kernel.line,
        what: format!("`{}` has {bytes} bytes of {what}; the limit is {limit}", kernel.name),
    })
}
