//! Explains a crash or an error that comes of the host's using a device pointer, as MPI does with a device buffer.
//!
//! MPI touches a small message itself, which is a segmentation fault. It has the kernel copy a large one between two
//! processes, which is `EFAULT`. Either way one line is added, and the outcome stays what it would have been.
//!
//! No handler is wholly harmless: a runtime that installs its own later, such as a JVM, takes ours for the program's
//! and leaves crashes to it. So only MPI's processes are watched.

use std::ffi::{c_int, c_long, c_ulong, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, fs};

use libc::{SIGSEGV, iovec, pid_t, sigaction, siginfo_t};

use super::space::QUIET;

const EXPLANATION: &str = "gpupool: the host tried to read or write device memory directly. MPI does that with a \
    device buffer, and not even a CUDA-aware MPI can reach a pooled GPU. Use gpupool.Communicator.from_mpi(comm) in \
    Python or NCCL in C, or copy the buffer to the host first.\n";

/// Set by the launchers of MPICH and its kin, of Open MPI, and of Slurm and Cray when they start MPI.
const RANK_VARIABLES: [&str; 3] = ["PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"];

struct Watch {
    ranges: Vec<Range<u64>>,
    /// What would have handled a segmentation fault.
    next: sigaction,
}

static WATCH: OnceLock<Watch> = OnceLock::new();

/// A launcher shows even before MPI is loaded, and a single process needs no launcher.
fn uses_mpi() -> bool {
    RANK_VARIABLES.iter().any(|name| env::var_os(name).is_some())
        || fs::read("/proc/self/maps").is_ok_and(|maps| {
            let maps = String::from_utf8_lossy(&maps);
            ["/libmpi.", "/libmpi_", "/libmpich"].iter().any(|name| maps.contains(name))
        })
}

/// Starts to watch the devices' ranges. A handler that the program installs later replaces this one.
pub fn watch(ranges: Vec<Range<u64>>) {
    if !uses_mpi() {
        return;
    }
    // SAFETY: zeros are a valid action, and the handler has the signature that its flags announce.
    unsafe {
        let mut next: sigaction = std::mem::zeroed();
        if sigaction(SIGSEGV, std::ptr::null(), &mut next) != 0
            || WATCH.set(Watch { ranges, next }).is_err()
            // A handler would interrupt system calls, and `exec` would not pass the setting on.
            || next.sa_sigaction == libc::SIG_IGN
        {
            return;
        }
        // The next handler runs inside this one, so it keeps its mask and flags, and with them its stack.
        let sa_flags = next.sa_flags | libc::SA_SIGINFO;
        let ours = sigaction { sa_sigaction: on_fault as *const () as usize, sa_flags, ..next };
        sigaction(SIGSEGV, &ours, std::ptr::null_mut());
    }
}

impl Watch {
    fn has(&self, address: *mut c_void) -> bool {
        self.ranges.iter().any(|range| range.contains(&(address as u64)))
    }
}

/// It is safe in a signal handler, and keeps `errno`.
fn explain() {
    static SAID: AtomicBool = AtomicBool::new(false);
    if !SAID.swap(true, Relaxed) {
        // SAFETY: the text is static, and `errno` is this thread's.
        unsafe {
            let errno = *libc::__errno_location();
            libc::write(libc::STDERR_FILENO, EXPLANATION.as_ptr().cast(), EXPLANATION.len());
            *libc::__errno_location() = errno;
        }
    }
}

/// The next handler may throw a C++ exception, hence the ABI.
unsafe extern "C-unwind" fn on_fault(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    type Plain = unsafe extern "C-unwind" fn(c_int);
    type Informed = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);
    let Some(watch @ Watch { next, .. }) = WATCH.get() else { return };
    // SAFETY: `info` is the kernel's, or null from a later handler that calls this one. The next handler is called as
    // its flags say.
    unsafe {
        let fault = info.as_ref().filter(|info| info.si_code > 0);
        if fault.is_some_and(|fault| watch.has(fault.si_addr())) {
            explain();
        }
        match next.sa_sigaction {
            libc::SIG_DFL => {
                // A fault happens again on return, but a signal that was sent does not.
                libc::signal(signal, libc::SIG_DFL);
                if fault.is_none() {
                    libc::raise(signal);
                }
            }
            handler if next.sa_flags & libc::SA_SIGINFO != 0 => {
                std::mem::transmute::<usize, Informed>(handler)(signal, info, context)
            }
            handler => std::mem::transmute::<usize, Plain>(handler)(signal),
        }
    }
}

/// The start of a transfer's first buffer, read through the kernel, since the list itself may be what was invalid.
fn first_buffer(list: *const iovec) -> *mut c_void {
    let mut start = std::ptr::null_mut::<c_void>();
    let [to, from] = [(&raw mut start).cast(), list.cast_mut().cast()]
        .map(|iov_base| iovec { iov_base, iov_len: size_of::<*mut c_void>() });
    // SAFETY: it writes only `start`.
    unsafe {
        libc::syscall(
            libc::SYS_process_vm_readv,
            c_long::from(libc::getpid()),
            &to,
            1usize,
            &from,
            1usize,
            0usize,
        )
    };
    start
}

macro_rules! pass_through {
    ($($name:ident = $number:ident;)*) => {$(
        /// The system call, as libc would make it. Preloading puts this in libc's place.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            process: pid_t,
            local: *const iovec,
            local_count: c_ulong,
            remote: *const iovec,
            remote_count: c_ulong,
            flags: c_ulong,
        ) -> c_long {
            // SAFETY: the arguments are the caller's, and `errno` is this thread's.
            unsafe {
                let process = c_long::from(process);
                let result = libc::syscall(libc::$number, process, local, local_count, remote, remote_count, flags);
                if result < 0 && *libc::__errno_location() == libc::EFAULT && let Some(watch) = WATCH.get() {
                    // The other process has its own ranges, of which only the neighbourhood is known here.
                    if watch.has(first_buffer(local)) || QUIET.contains(&(first_buffer(remote) as u64)) {
                        explain();
                    }
                    *libc::__errno_location() = libc::EFAULT;
                }
                result
            }
        }
    )*};
}

pass_through! {
    process_vm_readv = SYS_process_vm_readv;
    process_vm_writev = SYS_process_vm_writev;
}
