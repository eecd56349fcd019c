//! The test kernels, and ways to launch them.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::*;

macro_rules! ptx {
    ($file:literal) => {
        match CStr::from_bytes_with_nul(
            concat!(include_str!(concat!("../../ptx/", $file)), "\0").as_bytes(),
        ) {
            Ok(text) => text,
            Err(_) => panic!("PTX has no NUL in it"),
        }
    };
}

pub const KERNELS: &CStr = ptx!("kernels.ptx");
pub const CALLER: &CStr = ptx!("caller.ptx");
pub const CALLEE: &CStr = ptx!("callee.ptx");
pub const MANAGED: &CStr = ptx!("managed.ptx");
/// The number of entries in [`KERNELS`].
pub const KERNEL_COUNT: u32 = 10;
pub const MALFORMED: &CStr = c".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry broken()\n{\n add.u32 %r1, ;\n}\n";

/// The array of pointers that a launch takes, to the named variables.
macro_rules! arguments {
    ($($value:ident),*) => {
        [$(std::ptr::from_ref(&$value).cast::<std::ffi::c_void>().cast_mut()),*]
    };
}
pub(crate) use arguments;

pub struct Module(pub CUmodule);

impl Module {
    pub fn load(ptx: &CStr) -> Self {
        Self(get!(|module| cuModuleLoadData(module, ptx.as_ptr().cast())))
    }

    pub fn function(&self, name: &CStr) -> CUfunction {
        get!(|function| cuModuleGetFunction(function, self.0, name.as_ptr()))
    }

    pub fn global(&self, name: &CStr) -> CUdeviceptr {
        get!(|address| cuModuleGetGlobal_v2(address, null_mut(), self.0, name.as_ptr()))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        cu!(cuModuleUnload(self.0));
    }
}

/// A function of the current context's copy of [`KERNELS`].
///
/// Loading a kernel may wait for all earlier work. So the first call in a context, which must come before any stream
/// is held, loads the kernels that cases launch while one is.
pub fn kernel(name: &'static CStr) -> CUfunction {
    type Loaded = (Module, BTreeMap<&'static CStr, CUfunction>);
    static LOADED: Mutex<BTreeMap<CUcontext, Loaded>> = Mutex::new(BTreeMap::new());
    let load = |module: &Module, name| {
        let function = module.function(name);
        cu!(cuFuncLoad(function));
        function
    };
    let mut loaded = LOADED.lock().expect("a panic ends the process");
    let (module, functions) = loaded.entry(current()).or_insert_with(|| {
        let module = Module::load(KERNELS);
        let functions =
            [c"nothing", c"add", c"spin"].map(|name| (name, load(&module, name))).into();
        (module, functions)
    });
    *functions.entry(name).or_insert_with(|| load(module, name))
}

pub fn try_launch(
    function: CUfunction,
    ([gx, gy, gz], [bx, by, bz]): ([u32; 3], [u32; 3]),
    shared_bytes: u32,
    stream: CUstream,
    arguments: &mut [*mut c_void],
) -> CudaResult<()> {
    let list = if arguments.is_empty() { null_mut() } else { arguments.as_mut_ptr() };
    attempt!(cuLaunchKernel(
        function,
        gx,
        gy,
        gz,
        bx,
        by,
        bz,
        shared_bytes,
        stream,
        list,
        null_mut()
    ))
}

/// Launches a one-dimensional grid.
pub fn launch(
    function: CUfunction,
    blocks: u32,
    threads: u32,
    stream: CUstream,
    arguments: &mut [*mut c_void],
) {
    if let Err(error) =
        try_launch(function, ([blocks, 1, 1], [threads, 1, 1]), 0, stream, arguments)
    {
        crate::verdict::fail(format_args!("cuLaunchKernel gave {error}"));
    }
}

/// Queues `to[i] = from[i] + value` over `words` words, with a given copy of the kernel `add`.
pub fn add_with(
    function: CUfunction,
    to: CUdeviceptr,
    from: CUdeviceptr,
    words: usize,
    value: u32,
    stream: CUstream,
) {
    let count = u32::try_from(words).expect("cases use small buffers");
    launch(function, count.div_ceil(128), 128, stream, &mut arguments![to, from, count, value]);
}

pub fn add(to: CUdeviceptr, from: CUdeviceptr, words: usize, value: u32, stream: CUstream) {
    add_with(kernel(c"add"), to, from, words, value, stream);
}

/// Checks that a copy of the kernel `add` gives the right answer in the current context.
pub fn check_add(function: CUfunction) {
    let buffer = Buffer::of(&[1, 2, 3]);
    add_with(function, buffer.address, buffer.address, 3, 10, CUstream::NULL);
    same!(buffer.read(), [11, 12, 13]);
}

/// Checks that the current context can still allocate, copy and launch.
pub fn check_context_works() {
    check_add(kernel(c"add"));
}

/// A temporary file that holds some PTX, and its path.
pub fn ptx_file(ptx: &CStr) -> (tempfile::NamedTempFile, CString) {
    let file = tempfile::NamedTempFile::with_suffix(".ptx").expect("a temporary file can be made");
    std::fs::write(&file, ptx.to_bytes()).expect("a temporary file can be written");
    let path = CString::new(file.path().as_os_str().as_encoded_bytes()).expect("a path has no NUL");
    (file, path)
}

/// JIT options that ask for the error log.
pub struct ErrorLog {
    buffer: Vec<u8>,
    pub options: [CUjit_option; 2],
    pub values: [*mut c_void; 2],
}

impl ErrorLog {
    /// Offers `size` bytes, which are followed by others that must stay as they are.
    pub fn new(size: usize) -> Self {
        let mut buffer = [vec![0; size], vec![0xff; 64]].concat();
        let values = [buffer.as_mut_ptr().cast(), std::ptr::without_provenance_mut(size)];
        Self {
            buffer,
            options: [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES],
            values,
        }
    }

    pub fn text(&self) -> String {
        let (log, guard) = self.buffer.split_at(self.buffer.len() - 64);
        check!(guard.iter().all(|&byte| byte == 0xff), "the log ran past its buffer");
        CStr::from_bytes_until_nul(log)
            .expect("the log ends with NUL")
            .to_string_lossy()
            .into_owned()
    }
}
