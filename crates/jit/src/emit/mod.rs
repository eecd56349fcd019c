//! Machine code for a kernel's segments, through Cranelift.
//!
//! A segment is a function `(context, first thread, end) -> records`. It runs those threads from
//! its root to their exits, and writes a record wherever the exit differs from the thread before.
//! It returns how many it wrote, or 0 once the grid has faulted or been cancelled. The code has no
//! relocations: everything outside it is reached through the context.

mod access;
mod atomic;
mod fallback;
mod flow;
mod guard;
mod lanes;
mod value;
mod vector;

use std::mem::offset_of;
use std::sync::LazyLock;

use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{self as clif, AbiParam, InstBuilder, MemFlagsData, Signature};
use cranelift_codegen::isa::{CallConv, OwnedTargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext, Variable};
use rustc_hash::FxHashMap;

use crate::CompileError;
use crate::artifact::Exit;
use crate::ir::{BlockId, Value, small};
use crate::passes::Plan;
use crate::passes::shape::Spans;
use crate::runtime::Context;

static HOST: LazyLock<Result<OwnedTargetIsa, String>> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    if !is_x86_feature_detected!("sse4.2") {
        return Err("the software device needs a processor with SSE 4.2".into());
    }
    let mut flags = settings::builder();
    let verify = if cfg!(debug_assertions) { "true" } else { "false" };
    for (name, value) in
        [("opt_level", "speed"), ("enable_verifier", verify), ("unwind_info", "false")]
    {
        flags.set(name, value).map_err(|error| error.to_string())?;
    }
    cranelift_native::builder()?.finish(settings::Flags::new(flags)).map_err(|e| e.to_string())
});

fn host() -> Result<&'static OwnedTargetIsa, CompileError> {
    HOST.as_ref().map_err(|error| CompileError::Backend(error.clone()))
}

/// Names all that machine code depends on besides its PTX and this crate.
pub fn host_description() -> Result<String, CompileError> {
    let isa = host()?;
    let features: Vec<_> = isa.isa_flags().iter().map(ToString::to_string).collect();
    Ok(format!("{} {} {}", cranelift_codegen::VERSION, isa.triple(), features.join(" ")))
}

pub fn host_has_fma() -> Result<bool, CompileError> {
    Ok(host()?.has_native_fma())
}

/// A function of so many 64-bit words, and with a result of this type if any.
fn signature(convention: CallConv, words: usize, result: Option<clif::Type>) -> Signature {
    let mut signature = Signature::new(convention);
    signature.params.resize(words, AbiParam::new(I64));
    signature.returns.extend(result.map(AbiParam::new));
    signature
}

/// The context, the request, the first thread with the count of further ones above bit 32, and two
/// operands.
const SERVICE_WORDS: usize = 5;

/// Gathers a kernel's code.
pub struct Assembler {
    isa: &'static OwnedTargetIsa,
    context: cranelift_codegen::Context,
    scratch: FunctionBuilderContext,
    pub code: Vec<u8>,
}

impl Assembler {
    pub fn new() -> Result<Self, CompileError> {
        let (context, scratch) = (cranelift_codegen::Context::new(), FunctionBuilderContext::new());
        Ok(Self { isa: host()?, context, scratch, code: Vec::new() })
    }

    /// Compiles the function that `build` writes, and gives its offset.
    fn assemble<T>(
        &mut self,
        signature: Signature,
        build: impl FnOnce(&mut FunctionBuilder<'_>, &[clif::Value]) -> T,
    ) -> Result<(usize, T), CompileError> {
        self.context.clear();
        self.context.func.signature = signature;
        let mut builder = FunctionBuilder::new(&mut self.context.func, &mut self.scratch);
        let entry = builder.create_block();
        builder.append_block_params_for_function_params(entry);
        builder.switch_to_block(entry);
        let params = builder.block_params(entry).to_vec();
        let built = build(&mut builder, &params);
        builder.seal_all_blocks();
        builder.finalize(self.isa.frontend_config());
        let compiled = (self.context.compile(&**self.isa, &mut ControlPlane::default()))
            .map_err(|error| CompileError::Backend(format!("{:?}", error.inner)))?;
        if !compiled.buffer.relocs().is_empty() {
            return Err(CompileError::Backend("the processor lacks a needed instruction".into()));
        }
        let offset = self.code.len().next_multiple_of(64);
        self.code.resize(offset, 0);
        self.code.extend(compiled.code_buffer());
        Ok((offset, built))
    }

    /// A way into the run time that keeps every register, so that rare calls cost hot paths nothing.
    pub fn service_stub(&mut self) -> Result<usize, CompileError> {
        let native = signature(self.isa.default_call_conv(), SERVICE_WORDS, None);
        let stub = signature(CallConv::PreserveAll, SERVICE_WORDS, None);
        let (offset, ()) = self.assemble(stub, |b, params| {
            let at: i32 = small(offset_of!(Context, service));
            let service = b.ins().load(I64, MemFlagsData::trusted(), params[0], at);
            let native = b.import_signature(native);
            b.ins().call_indirect(native, service, params);
            b.ins().return_(&[]);
        })?;
        Ok(offset)
    }

    /// Gives the code's offset and its exits, which number segments within the function.
    pub fn segment(
        &mut self,
        plan: &Plan,
        segment: usize,
    ) -> Result<(usize, Vec<Exit>), CompileError> {
        let native = self.isa.default_call_conv();
        self.assemble(signature(native, 3, Some(I32)), |b, params| {
            let (context, thread) = (params[0], params[1]);
            let mut emitter = Emitter {
                plan,
                segment,
                spans: plan.spans[segment].as_ref(),
                context,
                thread,
                further: thread,
                routine_signature: b.import_signature(signature(native, 4, Some(I64))),
                service_signature: b.import_signature(signature(
                    CallConv::PreserveAll,
                    SERVICE_WORDS,
                    None,
                )),
                stop: b.create_block(),
                next: b.create_block(),
                blocks: FxHashMap::default(),
                firsts: FxHashMap::default(),
                strides: FxHashMap::default(),
                variables: FxHashMap::default(),
                retreats: Vec::new(),
                nearby: FxHashMap::default(),
                lane: None,
                exits: Vec::new(),
                exit_numbers: FxHashMap::default(),
                b,
            };
            emitter.run_threads(params[1], params[2]);
            emitter.exits
        })
    }
}

/// Writes one segment. A segment that cannot run threads in step has spans of one thread.
struct Emitter<'a, 'f> {
    b: &'a mut FunctionBuilder<'f>,
    plan: &'a Plan,
    segment: usize,
    /// `None` while writing code that runs one thread at a time. Every value is then uniform.
    spans: Option<&'a Spans>,
    context: clif::Value,
    /// The span's first thread, and how many more it has.
    thread: clif::Value,
    further: clif::Value,
    routine_signature: clif::SigRef,
    service_signature: clif::SigRef,
    /// Returns 0.
    stop: clif::Block,
    /// Takes the number of an exit, and goes on to the next span.
    next: clif::Block,
    blocks: FxHashMap<BlockId, clif::Block>,
    /// Values as the span's first thread has them.
    firsts: FxHashMap<Value, clif::Value>,
    /// The strides of affine values.
    strides: FxHashMap<Value, clif::Value>,
    /// In the second form of a segment that speculates, the values that a thread may enter with.
    variables: FxHashMap<Value, Variable>,
    /// The places at which spans stop running in step, each with the block for doing so.
    retreats: Vec<(fallback::Resume, clif::Block)>,
    /// Values that are at hand only in the block or the loop over lanes that is being written.
    nearby: FxHashMap<Value, clif::Value>,
    /// Inside a loop over the span, the thread's place in it.
    lane: Option<clif::Value>,
    exits: Vec<Exit>,
    exit_numbers: FxHashMap<(crate::artifact::Wait, usize, Vec<Value>), usize>,
}
