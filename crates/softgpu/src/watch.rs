//! The thread that, while a process uses its devices, reports on its long kernels and looks out for
//! a device's loss. It sleeps for good once the process is idle.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::{self, Thread};
use std::time::Duration;

use gpupool_api::{CudaError, CudaResult};

use crate::config::Config;
use crate::driver::Driver;
use crate::faults::FaultFile;

pub const PERIOD: Duration = Duration::from_millis(20);

/// Each period with no call and no work takes the state one down.
const CALLED: u8 = 2;
const ASLEEP: u8 = 0;

pub struct Watch {
    state: AtomicU8,
    faults: FaultFile,
    /// `None` where no other process could see the reports or cause a loss.
    thread: Option<Thread>,
}

impl Watch {
    /// `driver` waits for the driver that this becomes part of.
    pub fn start(config: &Config, driver: fn() -> Option<&'static Driver>) -> CudaResult<Self> {
        let body = move || driver().into_iter().for_each(|driver| driver.watch.run(driver));
        let spawn = |_| thread::Builder::new().name("soft-watch".into()).spawn(body);
        let thread = config.file("faults").map(spawn).transpose();
        let thread = thread.map_err(|_| CudaError::OPERATING_SYSTEM)?.map(|it| it.thread().clone());
        Ok(Self { state: ASLEEP.into(), faults: FaultFile::open(config), thread })
    }

    /// Notes that the devices are in use. The caller may hold any of the driver's locks.
    #[inline]
    pub fn rouse(&self, driver: &Driver) {
        if self.state.load(Relaxed) != CALLED
            && self.state.swap(CALLED, SeqCst) == ASLEEP
            && let Some(thread) = &self.thread
        {
            self.look(driver);
            thread.unpark();
        }
    }

    fn look(&self, driver: &Driver) {
        let faults = self.faults.read();
        for device in driver.devices.iter().filter(|device| faults[device.index].lost) {
            device.lost.store(true, Relaxed);
        }
    }

    fn run(&self, driver: &Driver) {
        loop {
            while self.state.load(SeqCst) == ASLEEP {
                thread::park();
            }
            thread::sleep(PERIOD);
            self.look(driver);
            driver.devices.iter().for_each(|device| device.pacer.report());
            let mut working = false;
            for context in driver.contexts.all() {
                if let Err(error) = context.device.check() {
                    context.stop(error, Some("the device is lost"));
                }
                working |= context.unfinished(|_| true).iter().any(|point| !point.reached());
            }
            if !working {
                self.state.fetch_sub(1, SeqCst);
            }
        }
    }
}
