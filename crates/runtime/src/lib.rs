//! The CUDA runtime API, on the public driver API alone. It knows nothing of routes or of which driver it has.
//!
//! One library serves both major versions. `libcudart.so.12` and `.13` are fronts that `scripts/fronts.py` makes from
//! `table/`: they carry the version nodes, which a Rust library cannot define, and jump here. Streams, events, graphs
//! and pools are the driver's own handles, so a program may mix the two APIs.
#![expect(
    clippy::undocumented_unsafe_blocks,
    reason = "each relies on pointers being as `cuda_runtime_api.h` asks"
)]

#[macro_use]
mod driver;

mod context;
mod copy;
mod error;
mod fill;
mod function;
mod image;
mod launch;
mod memory;
mod properties;
mod registry;
mod structs;
mod version;

#[allow(non_snake_case, unused_unsafe, clippy::all, reason = "generated")]
mod exports {
    use std::ffi::*;

    use gpupool_api::*;

    use crate::driver::Order;
    use crate::structs::*;
    use crate::{
        context, copy, error, fill, function, launch, memory, properties, registry, version,
    };

    include!(concat!(env!("OUT_DIR"), "/exports.rs"));
}
