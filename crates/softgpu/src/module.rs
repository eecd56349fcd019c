//! Loaded code. A library and its kernels belong to no context; a module and its functions are code
//! in one context.

use std::ffi::{CStr, CString, c_int};
use std::sync::{Arc, OnceLock};

use gpupool_api::export::say_once;
use gpupool_api::*;
use gpupool_jit::{Access, CompileError, Footprint, Instance, KernelInfo, Program, VariableSpace};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::context::Context;
use crate::driver::Driver;
use crate::handles::mint;
use crate::image::{self, Rejection};
use crate::memory::{Kind, Location, Region};
use crate::pages::{Pages, pointer, size};

/// A program, and the entry point of each of its kernels.
pub struct Code {
    pub program: Program,
    entries: Vec<Arc<Entry>>,
    /// By its index, each managed variable that has been made. A library's modules share them.
    managed: Mutex<FxHashMap<usize, u64>>,
}

/// One kernel of a program, in whatever context.
pub struct Entry {
    pub program: Program,
    pub index: usize,
    pub name: CString,
    /// Each parameter's offset and size.
    pub layout: Vec<(usize, usize)>,
    /// What `cuKernelSetAttribute` has set for each device.
    pub settings: Mutex<FxHashMap<CUdevice, Settings>>,
}

/// The attributes that a program may set.
#[derive(Clone, Copy, Default)]
pub struct Settings {
    pub max_dynamic_shared_bytes: Option<u32>,
    pub carveout: Option<c_int>,
}

pub struct Module {
    pub handle: CUmodule,
    pub context: Arc<Context>,
    pub code: Arc<Code>,
    /// A library's modules go away only with the library.
    pub in_library: bool,
    instance: Instance,
    /// The address of each variable.
    variables: Vec<u64>,
    functions: Vec<OnceLock<Arc<Function>>>,
}

pub struct Function {
    pub handle: CUfunction,
    pub module: CUmodule,
    pub context: Arc<Context>,
    pub entry: Arc<Entry>,
    pub kernel: gpupool_jit::Kernel,
    /// These override the entry's.
    pub settings: Mutex<Settings>,
}

pub struct Library {
    pub handle: CUlibrary,
    pub code: Arc<Code>,
    kernels: Vec<OnceLock<CUkernel>>,
    /// By the id of each context that has used the library.
    modules: Mutex<Vec<(usize, CUmodule)>>,
}

pub struct Kernel {
    pub library: Arc<Library>,
    pub entry: Arc<Entry>,
}

impl Code {
    pub fn load(driver: &Driver, image: &[u8]) -> Result<Arc<Self>, Rejection> {
        let sm = driver.model().sm();
        let text = image::ptx(image, sm)?;
        let load = if driver.check.is_some() { Program::load_witnessed } else { Program::load };
        let program = load(&text, driver.cache.clone()).map_err(|error| {
            let code = if error.version_too_new {
                CudaError::UNSUPPORTED_PTX_VERSION
            } else {
                CudaError::INVALID_PTX
            };
            Rejection { code, cause: error.to_string() }
        })?;
        if program.target() > sm {
            let cause = format!(
                "the PTX targets sm_{}, which is newer than this device's sm_{sm}",
                program.target()
            );
            return Err(Rejection { code: CudaError::INVALID_PTX, cause });
        }
        let entry = |(index, info): (usize, &KernelInfo)| {
            let name = CString::new(info.name.as_str()).unwrap_or_default();
            let layout =
                info.parameters.iter().map(|it| (it.offset as usize, it.size as usize)).collect();
            Arc::new(Entry {
                program: program.clone(),
                index,
                name,
                layout,
                settings: Mutex::default(),
            })
        };
        let entries = program.kernels().iter().enumerate().map(entry).collect();
        Ok(Arc::new(Self { program, entries, managed: Mutex::default() }))
    }

    pub fn kernel_index(&self, name: &CStr) -> CudaResult<usize> {
        name.to_str()
            .ok()
            .and_then(|name| self.program.kernel_index(name))
            .ok_or(CudaError::NOT_FOUND)
    }

    fn free_managed(&self, driver: &Driver) {
        let addresses = Vec::from_iter(self.managed.lock().drain().map(|(_, address)| address));
        free_where(driver, &addresses, |kind| matches!(kind, Kind::ManagedVariable(_)));
    }

    pub fn kernel_count(&self) -> u32 {
        self.entries.len().try_into().unwrap_or(u32::MAX)
    }
}

impl Entry {
    pub fn info(&self) -> &KernelInfo {
        &self.program.kernels()[self.index]
    }

    /// Nothing, for a kernel that proves invalid. [`Self::compile`] says why.
    pub fn footprint(&self) -> Footprint {
        self.program.footprint(self.index).unwrap_or_default()
    }

    pub fn settings_on(&self, device: CUdevice) -> Settings {
        self.settings.lock().get(&device).copied().unwrap_or_default()
    }

    /// Makes sure that there is machine code. A failure is this kernel's alone, and is not sticky.
    pub fn compile(&self) -> CudaResult<()> {
        self.program.compile(self.index).map_err(|error| {
            let code = match error {
                CompileError::Unsupported { .. } => CudaError::NOT_SUPPORTED,
                CompileError::Invalid { .. } => CudaError::INVALID_PTX,
                CompileError::Backend(_) => CudaError::LAUNCH_OUT_OF_RESOURCES,
            };
            say_once(&format!("kernel {}: {error} ({code})", self.info().name));
            code
        })
    }
}

impl Module {
    /// Gives `code` its own variables in a context. The caller first waits for that context, as
    /// every load does.
    pub fn create(
        context: &Arc<Context>,
        code: Arc<Code>,
        in_library: bool,
    ) -> CudaResult<Arc<Self>> {
        let (mut variables, mut managed) = (Vec::new(), code.managed.lock());
        let earlier = managed.clone();
        for (index, variable) in code.program.variables().iter().enumerate() {
            let access = if variable.space == VariableSpace::Const {
                Access::Read
            } else {
                Access::ReadWrite
            };
            let len = variable.size.max(1);
            let address = match earlier.get(&index) {
                Some(&address) => Ok(address),
                None if variable.managed => allocate_managed(context, len, in_library)
                    .inspect(|&address| _ = managed.insert(index, address)),
                None => context.allocate(len, variable.alignment, Kind::Variable(access)),
            };
            match address {
                Ok(address) => variables.push(address),
                Err(error) => {
                    let new = managed.extract_if(|index, _| !earlier.contains_key(index));
                    let new = Vec::from_iter(new.map(|(_, address)| address));
                    free_where(context.driver, &new, |_| true);
                    free_variables(context.driver, &variables);
                    return Err(error);
                }
            }
        }
        drop(managed);
        let instance = Instance::new(&code.program, &context.space, &variables);
        for (index, (variable, &address)) in
            code.program.variables().iter().zip(&variables).enumerate()
        {
            if earlier.contains_key(&index) {
                continue;
            }
            let bytes = instance.initial_bytes(index);
            // SAFETY: at most the variable's size, into memory that nothing else has the address of
            // yet.
            unsafe {
                pointer(address)
                    .cast::<u8>()
                    .copy_from(bytes.as_ptr(), bytes.len().min(size(variable.size)))
            };
        }
        let (handle, functions) =
            (CUmodule(mint()), code.entries.iter().map(|_| OnceLock::new()).collect());
        let module = Arc::new(Self {
            handle,
            context: context.clone(),
            code,
            in_library,
            instance,
            variables,
            functions,
        });
        context.driver.modules.insert(handle.0, module.clone());
        Ok(module)
    }

    /// Waits for the module's context, then frees its functions and variables.
    pub fn unload(driver: &Driver, handle: CUmodule) -> CudaResult<()> {
        let module = driver.modules.remove(handle.0)?;
        for function in module.functions.iter().filter_map(OnceLock::get) {
            _ = driver.functions.remove(function.handle.0);
        }
        module.context.drain();
        free_variables(driver, &module.variables);
        if !module.in_library {
            module.code.free_managed(driver);
        }
        Ok(())
    }

    pub fn function(&self, index: usize) -> CudaResult<Arc<Function>> {
        let kernel = self.instance.kernel_at(index).ok_or(CudaError::NOT_FOUND)?;
        let create = || {
            let (handle, context, entry) =
                (CUfunction(mint()), self.context.clone(), self.code.entries[index].clone());
            let function = Arc::new(Function {
                handle,
                module: self.handle,
                context,
                entry,
                kernel,
                settings: Mutex::default(),
            });
            self.context.driver.functions.insert(handle.0, function.clone());
            function
        };
        Ok(self.functions[index].get_or_init(create).clone())
    }

    /// A variable's address and size.
    pub fn variable(&self, name: &CStr) -> CudaResult<(u64, usize)> {
        let mut variables = self.code.program.variables().iter().zip(&self.variables);
        let (variable, &address) = variables
            .find(|(it, _)| it.name.as_bytes() == name.to_bytes())
            .ok_or(CudaError::NOT_FOUND)?;
        Ok((address, size(variable.size)))
    }
}

/// A library's outlasts every context.
fn allocate_managed(context: &Context, len: u64, in_library: bool) -> CudaResult<u64> {
    let (location, kind) =
        (Location::Device(context.device.ordinal), Kind::ManagedVariable(Arc::default()));
    let charge = context.driver.charge(location, len)?;
    let mut region = Region::adopt(Pages::secluded(len)?, len, kind, location);
    (region.owner, region.charge) = ((!in_library).then(|| context.owner()), Some(charge));
    context.driver.memory.write().insert(region)
}

fn free_variables(driver: &Driver, addresses: &[u64]) {
    free_where(driver, addresses, |kind| matches!(kind, Kind::Variable(_)));
}

fn free_where(driver: &Driver, addresses: &[u64], frees: fn(&Kind) -> bool) {
    let mut map = driver.memory.write();
    let retired = addresses.iter().filter_map(|&start| map.retire(start, frees)).collect();
    drop(map);
    driver.free(retired);
}

impl Function {
    /// The function that a handle names in `context`. It may be a `CUkernel`, as many calls allow.
    pub fn resolve(
        driver: &Driver,
        handle: CUfunction,
        context: impl FnOnce() -> CudaResult<Arc<Context>>,
    ) -> CudaResult<Arc<Self>> {
        driver.functions.get(handle.0).or_else(|_| {
            let kernel = driver.kernels.get(handle.0)?;
            kernel.library.module(&context()?)?.function(kernel.entry.index)
        })
    }

    pub fn settings(&self) -> Settings {
        let (own, inherited) =
            (*self.settings.lock(), self.entry.settings_on(self.context.device.ordinal));
        Settings {
            max_dynamic_shared_bytes: own
                .max_dynamic_shared_bytes
                .or(inherited.max_dynamic_shared_bytes),
            carveout: own.carveout.or(inherited.carveout),
        }
    }
}

impl Library {
    pub fn create(driver: &Driver, code: Arc<Code>) -> CUlibrary {
        let (handle, kernels) =
            (CUlibrary(mint()), code.entries.iter().map(|_| OnceLock::new()).collect());
        driver
            .libraries
            .insert(handle.0, Arc::new(Self { handle, code, kernels, modules: Mutex::default() }));
        handle
    }

    pub fn unload(driver: &Driver, handle: CUlibrary) -> CudaResult<()> {
        let library = driver.libraries.remove(handle.0)?;
        for kernel in library.kernels.iter().filter_map(OnceLock::get) {
            _ = driver.kernels.remove(kernel.0);
        }
        // A module that is missing went with its context.
        let modules = std::mem::take(&mut *library.modules.lock());
        modules.into_iter().for_each(|(_, module)| _ = Module::unload(driver, module));
        library.code.free_managed(driver);
        Ok(())
    }

    pub fn kernel(self: &Arc<Self>, driver: &Driver, name: &CStr) -> CudaResult<CUkernel> {
        let index = self.code.kernel_index(name)?;
        let create = || {
            CUkernel(
                driver
                    .kernels
                    .add(Kernel { library: self.clone(), entry: self.code.entries[index].clone() }),
            )
        };
        Ok(*self.kernels[index].get_or_init(create))
    }

    /// The library's module in a context. The first use there is a load, and so waits for that
    /// context.
    pub fn module(&self, context: &Arc<Context>) -> CudaResult<Arc<Module>> {
        let live = &context.driver.modules;
        let find = |modules: &[(usize, CUmodule)]| {
            live.get(modules.iter().find(|it| it.0 == context.id)?.1.0).ok()
        };
        if let Some(module) = find(&self.modules.lock()) {
            return Ok(module);
        }
        context.prepare_load()?;
        let mut modules = self.modules.lock();
        if let Some(module) = find(&modules) {
            return Ok(module);
        }
        let module = Module::create(context, self.code.clone(), true)?;
        modules.retain(|(_, module)| live.get(module.0).is_ok());
        modules.push((context.id, module.handle));
        Ok(module)
    }
}
