//! Nodes that the program describes.

use std::ptr::null_mut;
use std::sync::Arc;

use gpupool_api::export::refuse;
use gpupool_api::*;

use crate::forest::Action;
use crate::{Library, Work, executable, state, valid};

/// The work of the one call that `queue` makes, in a context or the current one. `None` if the call has nothing to do.
unsafe fn capture<L: Library>(
    context: CUcontext,
    queue: impl FnOnce(CUstream) -> CudaResult<()>,
) -> CudaResult<Option<Arc<L::Work>>> {
    let in_stream = |handle| {
        let stream = L::identify(&L::stream(handle)?);
        state::<L>()?.begin(stream, CU_STREAM_CAPTURE_MODE_RELAXED, None)?;
        queue(handle)?;
        let mut state = state::<L>()?;
        let graph = state.end(stream)?;
        let work = match state.forest.graph(graph)?.nodes.values().next().map(|it| &it.action) {
            Some(Action::Work(work)) => Some(work.clone()),
            _ => None,
        };
        state.forest.destroy(graph);
        Ok(work)
    };
    let in_context = || unsafe {
        let mut stream = CUstream::NULL;
        (L::CALLS.create_stream)(&raw mut stream, CU_STREAM_NON_BLOCKING)?;
        let work = in_stream(stream);
        (L::CALLS.destroy_stream)(stream).and(work)
    };
    if context.is_null() {
        return in_context();
    }
    unsafe { (L::CALLS.push_context)(context) }?;
    let work = in_context();
    unsafe { (L::CALLS.pop_context)(null_mut()) }.and(work)
}

unsafe fn kernel<L: Library>(params: *const CUDA_KERNEL_NODE_PARAMS) -> CudaResult<Arc<L::Work>> {
    let params = unsafe { ffi::get(params) }?;
    let (function, context) = match params.func {
        CUfunction::NULL => (CUfunction(params.kern.0), params.ctx),
        function => (function, CUcontext::NULL),
    };
    let launch = |stream| {
        let config = CUlaunchConfig {
            gridDimX: params.gridDimX,
            gridDimY: params.gridDimY,
            gridDimZ: params.gridDimZ,
            blockDimX: params.blockDimX,
            blockDimY: params.blockDimY,
            blockDimZ: params.blockDimZ,
            sharedMemBytes: params.sharedMemBytes,
            ..CUlaunchConfig::default()
        };
        unsafe {
            (L::CALLS.launch)(
                &raw const config,
                function,
                params.kernelParams,
                params.extra,
                stream,
            )
        }
    };
    unsafe { capture::<L>(context, launch) }?.ok_or(CudaError::INVALID_VALUE)
}

/// Where a new node goes: its handle's place, its graph, and its dependencies.
type Site = (*mut CUgraphNode, CUgraph, *const CUgraphNode, usize);

unsafe fn add<L: Library>(
    (node, graph, dependencies, count): Site,
    action: Action<L::Work>,
) -> CudaResult<()> {
    let mut state = state::<L>()?;
    ffi::require(node)?;
    unsafe { ffi::put(node, state.forest.add(graph, ffi::slice(dependencies, count)?, action)?) }
}

unsafe fn add_call<L: Library>(
    site: Site,
    context: CUcontext,
    queue: impl FnOnce(CUstream) -> CudaResult<()>,
) -> CudaResult<()> {
    let work = unsafe { capture::<L>(context, queue) }?.ok_or(CudaError::INVALID_VALUE)?;
    unsafe { add::<L>(site, Action::Work(work)) }
}

pub unsafe fn cuGraphAddEmptyNode<L: Library>(
    node: *mut CUgraphNode,
    graph: CUgraph,
    dependencies: *const CUgraphNode,
    count: usize,
) -> CudaResult<()> {
    unsafe { add::<L>((node, graph, dependencies, count), Action::Empty) }
}

pub unsafe fn cuGraphAddChildGraphNode<L: Library>(
    node: *mut CUgraphNode,
    graph: CUgraph,
    dependencies: *const CUgraphNode,
    count: usize,
    child: CUgraph,
) -> CudaResult<()> {
    unsafe { add::<L>((node, graph, dependencies, count), Action::Child(child)) }
}

pub unsafe fn cuGraphAddKernelNode_v2<L: Library>(
    node: *mut CUgraphNode,
    graph: CUgraph,
    dependencies: *const CUgraphNode,
    count: usize,
    params: *const CUDA_KERNEL_NODE_PARAMS,
) -> CudaResult<()> {
    unsafe { add::<L>((node, graph, dependencies, count), Action::Work(kernel::<L>(params)?)) }
}

pub unsafe fn cuGraphKernelNodeSetParams_v2<L: Library>(
    node: CUgraphNode,
    params: *const CUDA_KERNEL_NODE_PARAMS,
) -> CudaResult<()> {
    let work = unsafe { kernel::<L>(params) }?;
    let mut state = state::<L>()?;
    let node = state.forest.node_mut(node)?;
    valid(node.kind() == work.kind()).map(|()| node.action = Action::Work(work))
}

pub unsafe fn cuGraphExecKernelNodeSetParams_v2<L: Library>(
    handle: CUgraphExec,
    node: CUgraphNode,
    params: *const CUDA_KERNEL_NODE_PARAMS,
) -> CudaResult<()> {
    executable::find::<L>(handle)?.set_work(node, unsafe { kernel::<L>(params) }?)
}

pub unsafe fn cuGraphAddHostNode<L: Library>(
    node: *mut CUgraphNode,
    graph: CUgraph,
    dependencies: *const CUgraphNode,
    count: usize,
    params: *const CUDA_HOST_NODE_PARAMS,
) -> CudaResult<()> {
    let params = unsafe { ffi::get(params) }?;
    let call = |stream| unsafe { (L::CALLS.host_function)(stream, params.r#fn, params.userData) };
    unsafe { add_call::<L>((node, graph, dependencies, count), CUcontext::NULL, call) }
}

pub unsafe fn cuGraphAddMemsetNode<L: Library>(
    node: *mut CUgraphNode,
    graph: CUgraph,
    dependencies: *const CUgraphNode,
    count: usize,
    params: *const CUDA_MEMSET_NODE_PARAMS,
    context: CUcontext,
) -> CudaResult<()> {
    let CUDA_MEMSET_NODE_PARAMS { dst, pitch, value, elementSize, width, height } =
        unsafe { ffi::get(params) }?;
    let ([low, high, ..], (bytes, shorts, words)) = (value.to_le_bytes(), L::CALLS.fill);
    let fill = |stream| unsafe {
        match elementSize {
            1 => bytes(dst, pitch, low, width, height, stream),
            2 => shorts(dst, pitch, u16::from_le_bytes([low, high]), width, height, stream),
            4 => words(dst, pitch, value, width, height, stream),
            _ => Err(CudaError::INVALID_VALUE),
        }
    };
    unsafe { add_call::<L>((node, graph, dependencies, count), context, fill) }
}

pub unsafe fn cuGraphAddMemcpyNode<L: Library>(
    node: *mut CUgraphNode,
    graph: CUgraph,
    dependencies: *const CUgraphNode,
    count: usize,
    params: *const CUDA_MEMCPY3D,
    context: CUcontext,
) -> CudaResult<()> {
    let given = unsafe { ffi::get(params) }?;
    valid(given.Depth > 0 && given.srcLOD == 0 && given.dstLOD == 0)?;
    if given.Depth > 1 {
        return Err(refuse("a copy node of more than one layer"));
    }
    let flat = copy2d::layer(&given, 0)?;
    let copy = |stream| unsafe { (L::CALLS.copy)(&raw const flat, stream) };
    unsafe { add_call::<L>((node, graph, dependencies, count), context, copy) }
}
