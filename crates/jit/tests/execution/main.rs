//! Whole kernels: control flow, waiting, calls, faults, launches and the cache.

mod barriers;
mod cache;
mod calls;
mod control;
mod faults;
mod harness;
mod in_step;
mod large_modules;
mod launches;
mod memory;
mod random_programs;
mod spinning;
mod system;
