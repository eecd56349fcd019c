//! A loaded PTX module: what it declares, and its kernels' machine code once compiled.

use std::sync::{Arc, OnceLock};

use gpupool_ptx::{self as ptx, FunctionId, LazyModule, Space, Symbol, VariableId};
use parking_lot::{RwLock, RwLockWriteGuard};
use rustc_hash::FxHashMap;

use crate::cache::Key;
use crate::compile::compile;
use crate::layout::{self, Locals, Packer, Reach};
use crate::runtime::Executable;
use crate::source::{Footprint, Source, within};
use crate::{CompileError, DiskCache, LoadError};

/// Where one kernel parameter lies in the packed parameter buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Parameter {
    pub offset: u32,
    pub size: u32,
}

/// What is known of a kernel from its declaration.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KernelInfo {
    pub name: String,
    pub parameters: Vec<Parameter>,
    /// The end of the last parameter.
    pub parameter_bytes: u32,
    /// The module's `.const` variables.
    pub const_bytes: u32,
    /// `.maxntid`: the product bounds the block's size.
    pub max_threads: Option<[u32; 3]>,
    /// `.reqntid`: the block must have exactly this shape.
    pub required_threads: Option<[u32; 3]>,
}

/// The state spaces whose variables live in memory that the caller supplies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum VariableSpace {
    Global,
    Const,
}

/// A `.global` or `.const` variable. [`crate::Instance::initial_bytes`] gives its contents.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Variable {
    pub name: String,
    pub space: VariableSpace,
    pub size: u64,
    pub alignment: u64,
    /// Declared with `.attribute(.managed)`.
    pub managed: bool,
}

struct Entry {
    function: FunctionId,
    footprint: OnceLock<Result<Footprint, CompileError>>,
    code: OnceLock<Result<Arc<Executable>, CompileError>>,
}

struct Loaded {
    /// Written only to read a kernel's body.
    source: RwLock<Source>,
    version: ptx::Version,
    target: u32,
    kernels: Vec<KernelInfo>,
    entries: Vec<Entry>,
    by_name: FxHashMap<String, usize>,
    variables: Vec<Variable>,
    variable_ids: Vec<VariableId>,
    cache: Option<(DiskCache, blake3::Hash)>,
}

/// A PTX module. Clones and instances share its compiled kernels.
#[derive(Clone)]
pub struct Program(Arc<Loaded>);

impl Program {
    /// Parses and checks linked PTX. Nothing is compiled yet. In a text of over
    /// [`ptx::limits::EAGER_BYTES`], a kernel's body is parsed and checked only when it is used.
    pub fn load(ptx: &str, cache: Option<DiskCache>) -> Result<Self, LoadError> {
        Self::load_as(ptx, cache, false)
    }

    /// As [`Self::load`], for much slower kernels that report to their launch's [`crate::Witness`].
    pub fn load_witnessed(ptx: &str, cache: Option<DiskCache>) -> Result<Self, LoadError> {
        Self::load_as(ptx, cache, true)
    }

    fn load_as(ptx: &str, cache: Option<DiskCache>, is_witnessed: bool) -> Result<Self, LoadError> {
        let lazy = LazyModule::parse(ptx)?;
        let module = lazy.module();
        if module.address_bits != 64 {
            return Err(LoadError::new("the module needs `.address_size 64`".into()));
        }
        let (variable_ids, variables): (Vec<_>, Vec<_>) = (0..)
            .zip(&module.variables)
            .filter_map(|(id, variable)| Some((VariableId(id), describe_variable(variable)?)))
            .unzip();
        let mut constants = Packer::default();
        for variable in variables.iter().filter(|v| v.space == VariableSpace::Const) {
            constants.place(variable.size, variable.alignment);
        }
        let (version, target) = (module.version, module.target.sm);
        let source = Source::new(lazy, &variable_ids, is_witnessed)?;
        let functions = (0..).map(FunctionId).zip(&source.module().functions);
        let describe = |(function, kernel)| {
            let footprint = match source.reach(function) {
                Some(reach) => Ok(source.footprint(&reach)?).into(),
                None => OnceLock::new(),
            };
            let entry = Entry { function, footprint, code: OnceLock::new() };
            Ok((describe_kernel(kernel, constants.end)?, entry))
        };
        let (kernels, entries): (Vec<_>, Vec<_>) = functions
            .filter(|(_, function)| function.is_kernel && function.body.is_some())
            .map(describe)
            .collect::<Result<_, CompileError>>()
            .map_err(|error| LoadError::new(error.to_string()))?;
        let by_name = kernels.iter().map(|kernel| kernel.name.clone()).zip(0..).collect();
        let hash = || blake3::keyed_hash(&[is_witnessed.into(); 32], ptx.as_bytes());
        let cache = cache.map(|cache| (cache, hash()));
        Ok(Self(Arc::new(Loaded {
            source: RwLock::new(source),
            version,
            target,
            kernels,
            entries,
            by_name,
            variables,
            variable_ids,
            cache,
        })))
    }

    /// The `.version` directive, as major and minor.
    pub fn ptx_version(&self) -> (u32, u32) {
        (self.0.version.major, self.0.version.minor)
    }

    /// The number in the `.target` directive: 80 for `sm_80`, 90 for `sm_90a`.
    pub fn target(&self) -> u32 {
        self.0.target
    }

    /// The kernels in the order of the text. A kernel's index here identifies it.
    pub fn kernels(&self) -> &[KernelInfo] {
        &self.0.kernels
    }

    pub fn kernel_index(&self, name: &str) -> Option<usize> {
        self.0.by_name.get(name).copied()
    }

    /// The variables that each instance needs memory for.
    pub fn variables(&self) -> &[Variable] {
        &self.0.variables
    }

    /// Compiles a kernel, or reads it from the disk cache, unless that has been done.
    ///
    /// # Panics
    /// If there is no kernel at `index`.
    pub fn compile(&self, index: usize) -> Result<(), CompileError> {
        self.executable(index).map(drop)
    }

    /// The memory that a kernel needs. It fails if the kernel's body was not parsed at the load, and
    /// proves invalid.
    ///
    /// # Panics
    /// If there is no kernel at `index`.
    pub fn footprint(&self, index: usize) -> Result<Footprint, CompileError> {
        let measure = || self.with_reach(index, Source::footprint);
        self.0.entries[index].footprint.get_or_init(measure).clone()
    }

    /// Reads as much of the text as a kernel depends on, unless that has been done.
    fn with_reach<T>(
        &self,
        index: usize,
        then: impl FnOnce(&Source, &Reach) -> Result<T, CompileError>,
    ) -> Result<T, CompileError> {
        let kernel = self.0.entries[index].function;
        let source = self.0.source.read();
        if let Some(reach) = source.reach(kernel) {
            return then(&source, &reach);
        }
        drop(source);
        let mut source = self.0.source.write();
        let reach = source.read(kernel)?;
        then(&RwLockWriteGuard::downgrade(source), &reach)
    }

    pub(crate) fn executable(&self, index: usize) -> Result<&Arc<Executable>, CompileError> {
        let build = || self.with_reach(index, compile);
        let code = self.0.entries[index].code.get_or_init(|| {
            self.footprint(index)?;
            let artifact = match &self.0.cache {
                Some((cache, text)) => cache.get_or_build(&Key::new(text, index)?, build)?,
                None => build()?,
            };
            Executable::new(artifact).map(Arc::new)
        });
        code.as_ref().map_err(Clone::clone)
    }

    /// The file and line that a line of a kernel's PTX was compiled from.
    pub(crate) fn origin_of(&self, index: usize, line: u32) -> Option<String> {
        self.with_reach(index, |source, reach| Ok(source.origin(reach, line))).ok()?
    }

    pub(crate) fn initial_bytes(&self, index: usize, addresses: &[u64]) -> Vec<u8> {
        let source = self.0.source.read();
        let variable = &source.module().variables[self.0.variable_ids[index].index()];
        let Some(initializer) = &variable.initializer else { return Vec::new() };
        let mut bytes = initializer.bytes.clone();
        for relocation in &initializer.relocations {
            let address = match relocation.symbol {
                Symbol::Variable(id) => addresses[source.variable_indices[&id]],
                Symbol::Function(id) => layout::function_pointer(source.module().resolve_alias(id)),
                Symbol::Local(_) => 0,
            };
            let value = address.wrapping_add_signed(relocation.addend) >> relocation.shift;
            let place = bytes.iter_mut().skip(relocation.offset.try_into().unwrap_or(usize::MAX));
            let value = value.to_le_bytes().into_iter().take(relocation.size.into());
            place.zip(value).for_each(|(byte, value)| *byte = value);
        }
        bytes
    }
}

/// `None` for a variable that has no memory of its own in global space.
fn describe_variable(variable: &ptx::Variable) -> Option<Variable> {
    let space = match variable.space {
        _ if variable.linkage == ptx::Linkage::Extern || variable.ty.is_opaque() => return None,
        Space::Global => VariableSpace::Global,
        Space::Const => VariableSpace::Const,
        _ => return None,
    };
    // Variables of different functions may share a name, which the host must not find.
    let name = match variable.owner {
        Some(owner) => format!("{} of function {}", variable.name, owner.0),
        None => variable.name.clone(),
    };
    let (size, alignment, managed) = (variable.size, variable.align.into(), variable.managed);
    Some(Variable { name, space, size, alignment, managed })
}

fn describe_kernel(kernel: &ptx::Function, constants: u64) -> Result<KernelInfo, CompileError> {
    let locals = Locals::of(kernel);
    let parameter = |bytes| within(kernel, bytes, layout::MAX_PARAMETER_BYTES, "parameters");
    let parameters = kernel.parameters.iter().zip(&locals.formals).map(|(&formal, &offset)| {
        let size = parameter(layout::parameter_size(kernel, formal))?;
        Ok(Parameter { offset: parameter(offset)?, size })
    });
    Ok(KernelInfo {
        name: kernel.name.clone(),
        parameter_bytes: parameter(locals.parameter_bytes)?,
        parameters: parameters.collect::<Result<_, CompileError>>()?,
        const_bytes: constants.try_into().unwrap_or(u32::MAX),
        max_threads: kernel.tuning.max_threads,
        required_threads: kernel.tuning.required_threads,
    })
}
