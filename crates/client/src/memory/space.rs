//! Agrees with the workers on address ranges that are free in every process.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use gpupool_api::*;
use gpupool_wire::SHARED_MEMORY_BYTES;
use gpupool_wire::session::addresses;
use gpupool_wire::session::question::{Reserve, Unreserve};

use super::Home;
use crate::handles::size;
use crate::observer::{self, Awaited};
use crate::part::Part;
use crate::session::Session;

/// Where neither Linux nor a driver puts things unasked, with 47 or 48 bits of address.
pub const QUIET: Range<u64> = 0x2000_0000_0000..0x5000_0000_0000;
const ATTEMPTS: usize = 16;
/// A device's range is this many times its memory, so that addresses do not run out before memory does.
const HEADROOM: usize = 4;
const LEAST_RANGE_BYTES: usize = 16 << 30;
/// Of every proposal, and so a multiple of any granularity.
const ALIGNMENT: usize = 1 << 30;

impl Session {
    /// Reserves one range for each device's allocations, and one for pinned memory.
    pub fn agree_on_addresses(&'static self) -> CudaResult<()> {
        let devices = self.devices().iter().enumerate().map(|(ordinal, device)| {
            (
                Home::Device(ordinal),
                device.part,
                device.facts.memory_bytes.saturating_mul(HEADROOM).max(LEAST_RANGE_BYTES)
                    / ALIGNMENT
                    * ALIGNMENT,
            )
        });
        let mut device_ranges = Vec::new();
        for (home, part, bytes) in
            devices.chain([(Home::Host, self.parts[0], size(SHARED_MEMORY_BYTES))])
        {
            let address = self.agree(part, bytes, 0, 0, home == Home::Host).inspect_err(
                |error| match *error {
                    CudaError::OUT_OF_MEMORY => export::say(&format!(
                        "cannot reserve {} GiB of addresses; is `ulimit -v` set?",
                        bytes >> 30
                    )),
                    CudaError::NOT_SUPPORTED => export::say(
                        "the node's device lacks virtual memory management, which workers need",
                    ),
                    _ => {}
                },
            )?;
            self.memory.add_arena(home, address..address + bytes as u64);
            device_ranges.extend((home != Home::Host).then_some(address..address + bytes as u64));
        }
        super::trespass::watch(device_ranges);
        Ok(())
    }

    /// Reserves a range in every process, at `hint` if that is possible and not 0. The driver of `first` may choose
    /// another place.
    pub fn agree(
        &'static self,
        first: &'static Part,
        bytes: usize,
        alignment: usize,
        hint: u64,
        pinned: bool,
    ) -> CudaResult<u64> {
        let (random, step) = (RandomState::new(), alignment.max(ALIGNMENT) as u64);
        let guesses = (0..ATTEMPTS).map(|attempt| {
            (QUIET.start + random.hash_one(attempt) % (QUIET.end - QUIET.start)) / step * step
        });
        for proposal in [hint].into_iter().chain(guesses).filter(|&address| address != 0) {
            let proposal = Reserve { hint: proposal, bytes, alignment, pinned };
            if let Some(hint) = propose(first, &proposal)?
                && self.confirm(first, &Reserve { hint, ..proposal })?
            {
                return Ok(hint);
            }
        }
        Err(CudaError::OUT_OF_MEMORY)
    }

    /// Has the other workers reserve exactly what this process and `first` have. If one cannot, all let go of it.
    fn confirm(&'static self, first: &'static Part, range: &Reserve) -> CudaResult<bool> {
        let others = self.parts.iter().filter(|part| **part != first);
        let asked = others
            .map(|&part| Ok((part, part.put(range.clone())?)))
            .collect::<CudaResult<Vec<_>>>()?;
        if asked.is_empty() {
            return Ok(true);
        }
        let answers = observer::blocked(Awaited::Answer, || {
            Vec::from_iter(asked.into_iter().map(|(part, asked)| (part, asked.answer())))
        });
        let (mut holders, mut failure) = (vec![first], Ok(false));
        for (part, answer) in answers {
            match answer {
                Ok(address) if address == range.hint => holders.push(part),
                Ok(address) => part.ask(Unreserve { address, bytes: range.bytes })?,
                Err(CudaError::OUT_OF_MEMORY) => {}
                Err(error) => failure = Err(error),
            }
        }
        if holders.len() == self.parts.len() {
            return Ok(true);
        }
        // SAFETY: the range was just reserved, and has not been handed out.
        unsafe { self.release_range(&holders, range.hint, range.bytes) }.and(failure)
    }

    /// Gives up a range here and on some workers.
    ///
    /// # Safety
    /// This process has reserved the range, and nothing uses it.
    pub unsafe fn release_range(
        &self,
        holders: &[&'static Part],
        address: u64,
        bytes: usize,
    ) -> CudaResult<()> {
        holders.iter().try_for_each(|part| part.ask(Unreserve { address, bytes }))?;
        // SAFETY: the caller's promise.
        unsafe { addresses::unreserve(address, bytes) };
        Ok(())
    }
}

/// Tries once to reserve a range here and on one worker.
fn propose(part: &'static Part, proposal: &Reserve) -> CudaResult<Option<u64>> {
    let Reserve { hint, bytes, .. } = *proposal;
    if addresses::reserve(hint, bytes).is_err() {
        return Ok(None);
    }
    let answer = part.ask(proposal.clone());
    if answer == Ok(hint) {
        return Ok(Some(hint));
    }
    // SAFETY: reserved just above, and not handed out.
    unsafe { addresses::unreserve(hint, bytes) };
    match answer {
        // A driver may ignore the hint, and its own choice may be free here too.
        Ok(address) if addresses::reserve(address, bytes).is_ok() => Ok(Some(address)),
        Ok(address) => part.ask(Unreserve { address, bytes }).map(|()| None),
        Err(CudaError::OUT_OF_MEMORY) => Ok(None),
        Err(error) => Err(error),
    }
}
