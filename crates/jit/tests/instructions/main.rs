//! PTX instructions against plain Rust. Each form of an instruction is one kernel, launched once
//! over seeded random and edge inputs. The expected values follow the PTX ISA's text, and where
//! that leaves a result open, so do they.

#![expect(clippy::cast_possible_truncation, reason = "narrowing is what registers do")]

mod atomic;
mod bits;
mod compare;
mod convert;
mod exact;
mod expect;
mod float;
mod harness;
mod inputs;
mod integer;
mod matrix;
mod sizes;
mod warp;
