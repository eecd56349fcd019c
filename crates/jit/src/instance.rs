//! A program bound to one address space, and launches of its kernels.

use std::sync::Arc;

use crate::runtime::{GridState, Placement, System, Target, Timeline, Usage};
use crate::{AddressSpace, CompileError, Failure, KernelInfo, LaunchError, Program, Witness};

/// A program with its own copy of the variables, in one address space. Clones share it.
#[derive(Clone)]
pub struct Instance(Arc<Target>);

impl Instance {
    /// Binds `program` to `space`, with variable `i` of [`Program::variables`] at `addresses[i]`.
    ///
    /// The caller allocates each variable, fills it from [`Self::initial_bytes`] and maps it.
    ///
    /// # Panics
    /// If there is not one address for each variable.
    pub fn new(program: &Program, space: &AddressSpace, addresses: &[u64]) -> Self {
        assert_eq!(addresses.len(), program.variables().len(), "one address for each variable");
        let (program, space, variables) = (program.clone(), space.clone(), addresses.into());
        Self(Arc::new(Target { program, space, variables }))
    }

    pub fn program(&self) -> &Program {
        &self.0.program
    }

    /// The first bytes of variable `index`, with addresses filled in. The rest of it is zero.
    pub fn initial_bytes(&self, index: usize) -> Vec<u8> {
        self.0.program.initial_bytes(index, &self.0.variables)
    }

    pub fn kernel(&self, name: &str) -> Option<Kernel> {
        self.kernel_at(self.program().kernel_index(name)?)
    }

    /// The kernel at `index` of [`Program::kernels`].
    pub fn kernel_at(&self, index: usize) -> Option<Kernel> {
        (index < self.program().kernels().len()).then(|| Kernel { instance: self.clone(), index })
    }
}

/// The shape and arguments of one grid.
#[derive(Debug, Clone, Copy)]
pub struct Launch<'a> {
    pub grid: [u32; 3],
    /// At most 1,024 threads in all.
    pub block: [u32; 3],
    /// With the static part, at most 1 MiB. The device's own lower limit is the caller's to check.
    pub dynamic_shared_bytes: u32,
    /// At least [`KernelInfo::parameter_bytes`], laid out by [`KernelInfo::parameters`]. Copied.
    pub parameters: &'a [u8],
    /// Every block can be resident at once. The caller bounds the size of such a grid.
    pub cooperative: bool,
    /// The value of `%nsmid`.
    pub multiprocessors: u32,
    /// With none, its blocks never wait for room.
    pub placement: Option<Placement<'a>>,
    /// That of the grid's stream. With none, the grid's time counts from when it gets a thread.
    pub timeline: Option<&'a Timeline>,
    /// With none, `printf` writes nowhere and `malloc` gives null.
    pub system: Option<&'a Arc<System>>,
    pub witness: Option<&'a Arc<dyn Witness>>,
}

impl<'a> Launch<'a> {
    /// An ordinary launch with no dynamic shared memory.
    pub fn new(grid: [u32; 3], block: [u32; 3], parameters: &'a [u8]) -> Self {
        let (dynamic_shared_bytes, cooperative, multiprocessors) = (0, false, 1);
        Self {
            grid,
            block,
            dynamic_shared_bytes,
            parameters,
            cooperative,
            multiprocessors,
            placement: None,
            timeline: None,
            system: None,
            witness: None,
        }
    }
}

/// One kernel of an instance, which it keeps alive.
#[derive(Clone)]
pub struct Kernel {
    instance: Instance,
    index: usize,
}

impl Kernel {
    pub fn info(&self) -> &KernelInfo {
        &self.instance.program().kernels()[self.index]
    }

    /// See [`Program::compile`].
    pub fn compile(&self) -> Result<(), CompileError> {
        self.instance.program().compile(self.index)
    }

    /// Whether it may call `malloc`, and so needs a heap. It is compiled to find out.
    pub fn allocates(&self) -> bool {
        self.instance.program().executable(self.index).is_ok_and(|code| code.allocates)
    }

    /// Whether its threads can tell what other grids are doing, and so may wait for one.
    pub fn polls(&self) -> Result<bool, CompileError> {
        Ok(self.instance.program().executable(self.index)?.artifact.observes_others)
    }

    /// Compiles the kernel if needed, queues a grid on the process's thread pool and returns.
    ///
    /// Unless this returns an error, `done` is called exactly once, on a thread of the pool, after
    /// the grid's last memory access. It may launch again or unmap, but must not wait for a grid.
    pub fn launch(
        &self,
        launch: &Launch<'_>,
        done: impl FnOnce(Result<(), Failure>) + Send + 'static,
    ) -> Result<Grid, LaunchError> {
        GridState::start(&self.instance.0, self.index, launch, None, Box::new(done)).map(Grid)
    }

    /// As [`Self::launch`], but when the last block has run, `pace` is told what the grid used. It
    /// gives a time before which the grid is not complete, and which is waited out on no core.
    pub fn launch_paced(
        &self,
        launch: &Launch<'_>,
        pace: impl FnOnce(Usage) -> u64 + Send + 'static,
        done: impl FnOnce(Result<(), Failure>) + Send + 'static,
    ) -> Result<Grid, LaunchError> {
        let (target, done) = (&self.instance.0, Box::new(done));
        GridState::start(target, self.index, launch, Some(Box::new(pace)), done).map(Grid)
    }

    /// Launches a grid and waits for it.
    pub fn run(&self, launch: &Launch<'_>) -> Result<Result<(), Failure>, LaunchError> {
        let (sender, receiver) = std::sync::mpsc::sync_channel(1);
        self.launch(launch, move |outcome| drop(sender.send(outcome)))?;
        Ok(receiver.recv().unwrap_or(Err(Failure::Cancelled)))
    }
}

/// A launched grid. Dropping this does not stop it.
#[derive(Clone)]
pub struct Grid(Arc<GridState>);

impl Grid {
    /// Stops the grid soon, even in an endless loop or a `nanosleep`, and does not wait.
    ///
    /// Its callback gets [`Failure::Cancelled`], unless the grid has already ended or faulted.
    pub fn cancel(&self) {
        self.0.stop(Failure::Cancelled);
    }
}
