//! Libraries and kernels, which belong to no context.

use super::modules::{MIXED_LAYOUT, function_attribute};
use crate::kit::*;

cases![
    kernel_handle_launches,
    load_from_file,
    kernel_facts,
    kernel_attributes,
    one_library_on_two_devices
];

pub struct Library(pub CUlibrary);

impl Library {
    pub fn load(image: *const c_void) -> Self {
        Self(get!(|out| cuLibraryLoadData(
            out,
            image,
            null_mut(),
            null_mut(),
            0,
            null_mut(),
            null_mut(),
            0
        )))
    }

    fn kernels() -> Self {
        Self::load(KERNELS.as_ptr().cast())
    }

    fn kernel(&self, name: &CStr) -> CUkernel {
        get!(|kernel| cuLibraryGetKernel(kernel, self.0, name.as_ptr()))
    }

    /// A kernel's own handle, as launches take it.
    pub fn launchable(&self, name: &CStr) -> CUfunction {
        CUfunction(self.kernel(name).0)
    }

    fn counter(&self) -> CUdeviceptr {
        get!(|address| cuLibraryGetGlobal(address, null_mut(), self.0, c"counter".as_ptr()))
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        cu!(cuLibraryUnload(self.0));
    }
}

fn kernel_handle_launches() {
    let library = in_thread(Library::kernels);
    check_add(library.launchable(c"add"));
    check_add(get!(|function| cuKernelGetFunction(function, library.kernel(c"add"))));
    let module: CUmodule = get!(|module| cuLibraryGetModule(module, library.0));
    check_add(get!(|function| cuModuleGetFunction(function, module, c"add".as_ptr())));
    same!(
        get!(|address| cuModuleGetGlobal_v2(address, null_mut(), module, c"counter".as_ptr())),
        library.counter()
    );
}

fn load_from_file() {
    let (_file, path) = ptx_file(KERNELS);
    let (path, none) = (path.as_ptr(), null_mut());
    let library = Library(get!(|out| cuLibraryLoadFromFile(
        out,
        path,
        null_mut(),
        none,
        0,
        null_mut(),
        none,
        0
    )));
    check_add(library.launchable(c"add"));
}

fn kernel_facts() {
    needs_version(12050);
    let library = Library::kernels();
    let kernel = library.kernel(c"mixed");
    same!(get!(|count| cuLibraryGetKernelCount(count, library.0)), KERNEL_COUNT);
    same!(get!(|owner| cuKernelGetLibrary(owner, kernel)), library.0);
    same!(kept_text(get!(|name| cuKernelGetName(name, kernel))), "mixed");
    let (mut offset, mut size) = (0, 0);
    cu!(cuKernelGetParamInfo(kernel, 4, &mut offset, &mut size));
    same!((offset, size), MIXED_LAYOUT[4]);
    same!(
        get!(|bytes| cuLibraryGetGlobal(null_mut(), bytes, library.0, c"counter".as_ptr())),
        4usize
    );
    refused!(
        NOT_FOUND,
        cuLibraryGetKernel(&mut CUkernel::default(), library.0, c"absent".as_ptr())
    );
    refused!(NOT_FOUND, cuLibraryGetGlobal(&mut 0, &mut 0, library.0, c"absent".as_ptr()));
}

fn kernel_attributes() {
    const SHARED: CUfunction_attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    let library = Library::kernels();
    let (bounded, reverse) = (library.kernel(c"bounded"), library.kernel(c"reverse"));
    same!(
        get!(|threads| cuKernelGetAttribute(
            threads,
            CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
            bounded,
            0
        )),
        64
    );

    let allowed = || -> i32 { get!(|bytes| cuKernelGetAttribute(bytes, SHARED, reverse, 0)) };
    same!(allowed(), 48 << 10);
    cu!(cuKernelSetAttribute(SHARED, 60 << 10, reverse, 0));
    same!(allowed(), 60 << 10);
    same!(
        function_attribute(get!(|function| cuKernelGetFunction(function, reverse)), SHARED),
        60 << 10
    );
    cu!(cuKernelSetCacheConfig(reverse, CU_FUNC_CACHE_PREFER_SHARED, 0));
    super::launches::check_reverse(library.launchable(c"reverse"), 60 << 10);
}

fn one_library_on_two_devices() {
    needs_two_devices();
    let library = Library::kernels();
    let bump = library.launchable(c"bump");
    launch(bump, 1, 1, CUstream::NULL, &mut []);
    let stream = on(1, || {
        check_add(library.launchable(c"add"));
        launch(bump, 1, 1, CUstream::NULL, &mut []);
        Stream::blocking()
    });
    // The stream, and not the current context, chooses where a kernel handle runs.
    launch(bump, 1, 1, stream.0, &mut []);
    same!([0, 1].map(|device| on(device, || read(library.counter(), 1)[0])), [107, 207]);
}
