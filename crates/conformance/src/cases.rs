//! The cases, in groups. Their expectations come from the documentation in `cuda.h` and from CUDA's rules for the
//! synchronisation of its API. Where those allow several outcomes, so does the case.

use crate::driver;
use crate::kit::*;

/// Lists a group's cases: `function`, `function.alone()`, `function.gpupool_only()` and so on.
macro_rules! cases {
    ($($body:ident $(.$option:ident())*),* $(,)?) => {
        pub const CASES: &[super::Case] = &[$(super::Case::new(module_path!(), stringify!($body), $body)$(.$option())*),*];
    };
}

macro_rules! groups {
    ($($group:ident)*) => {
        /// Every case, in the order in which they run.
        pub fn all() -> impl Iterator<Item = Case> {
            [$($group::CASES),*].into_iter().flatten().copied()
        }
    };
}

mod capture;
mod contexts;
mod copies;
mod devices;
mod errors;
mod events;
mod exchanges;
mod fills;
mod graph_nodes;
mod graphs;
mod green;
mod implicit_order;
mod init;
mod interprocess;
mod launches;
mod libraries;
mod linking;
mod managed;
mod memory;
mod modules;
mod peers;
mod pinned;
mod pools;
mod processes;
mod sequences;
mod streams;
mod virtual_memory;
mod words;

groups!(init devices contexts modules libraries linking launches streams implicit_order events memory pinned managed
    copies fills peers exchanges pools virtual_memory green words capture graphs graph_nodes sequences processes interprocess errors);

/// What a case needs of the process that it runs in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Process {
    /// Device 0's primary context is current. The case leaves it so, and usable.
    Shared,
    /// The same, but the case may leave any state behind.
    Alone,
    /// No driver call has been made.
    Fresh,
}

#[derive(Clone, Copy)]
pub struct Case {
    module: &'static str,
    function: &'static str,
    body: fn(),
    pub process: Process,
    gpupool_only: bool,
}

impl Case {
    const fn new(module: &'static str, function: &'static str, body: fn()) -> Self {
        Self { module, function, body, process: Process::Shared, gpupool_only: false }
    }

    const fn alone(self) -> Self {
        Self { process: Process::Alone, ..self }
    }

    const fn fresh(self) -> Self {
        Self { process: Process::Fresh, ..self }
    }

    /// NVIDIA leaves the outcome undefined, or the promise is gpupool's own.
    const fn gpupool_only(self) -> Self {
        Self { gpupool_only: true, ..self }
    }

    pub fn name(&self) -> String {
        format!("{}/{}", self.module.rsplit("::").next().unwrap_or_default(), self.function)
    }

    /// Returns if the case passes.
    pub fn run(&self) {
        if self.gpupool_only && !driver::is_gpupool() {
            skip("NVIDIA's driver does not define this");
        }
        if self.process != Process::Fresh {
            cu!(cuInit(0));
            cu!(cuCtxSetCurrent(primary(0)));
        }
        (self.body)();
        if self.process == Process::Shared {
            same!(current(), primary(0));
            cu!(cuCtxSynchronize());
        }
    }
}

/// A case, or the part of one that runs in a process of its own.
pub fn find(name: &str) -> Option<Case> {
    let parts = [processes::PARTS, interprocess::PARTS].into_iter().flatten().copied();
    all().chain(parts).find(|case| case.name() == name)
}
