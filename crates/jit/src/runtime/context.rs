//! What machine code reads and writes of the run time. All else is reached from here.

use std::mem::offset_of;

use super::{MAX_CARRIED, MAX_THREADS};
use crate::ir::{Input, small};

/// Addresses are plain numbers, since it is machine code that follows them.
#[repr(C)]
#[derive(Default)]
pub struct Context {
    // Set for a grid.
    pub grid_size: [u32; 3],
    pub block_size: [u32; 3],
    pub dynamic_shared_bytes: u32,
    pub multiprocessors: u32,
    pub grid_id: u64,
    pub shared_bytes: u64,
    /// The size of each thread's local memory.
    pub local_bytes: u64,
    pub parameters: u64,
    pub variables: u64,
    /// What a cooperative grid's barrier counts in; else 0.
    pub workspace: u64,
    pub routines: u64,
    pub compute: u64,
    pub service: u64,
    pub service_stub: u64,
    /// A [`Coordinates`] for each thread.
    pub coordinates: u64,
    /// A [`Window`] for each request.
    pub windows: u64,
    /// Room for a [`Record`] for each thread.
    pub records: u64,
    /// [`MAX_CARRIED`] words for each exit.
    pub carried_out: u64,

    // Set for a block.
    pub block_index: [u32; 3],
    pub multiprocessor: u32,
    pub shared: u64,
    pub local: u64,
    pub exchange: u64,

    // Set for a group.
    /// The offset of the function's frame in local memory.
    pub frame: u64,
    /// The function's first slot of each size.
    pub slots: [u64; 2],
    pub carried: [u64; MAX_CARRIED],

    // Changed while a segment runs.
    pub fuel: i64,
    pub reply: u64,
    /// Written and never read.
    pub anchor: u64,
    pub record_count: u64,
    pub last_exit: u32,
    /// Not zero once a request has ended the grid.
    pub stopped: u32,
}

/// `%ntid` along an axis.
pub fn block_size(axis: usize) -> Input {
    let offset = small(offset_of!(Context, block_size) + 4 * axis);
    Input::Field { offset, max: MAX_THREADS.into() }
}

#[repr(C, align(16))]
#[derive(Clone, Copy, Default)]
pub struct Coordinates {
    pub x: u16,
    pub y: u16,
    pub z: u16,
    pub in_plane: u16,
    /// How many threads follow this one in its row, and in its plane.
    pub rest_of_row: u16,
    pub rest_of_plane: u16,
}

impl Coordinates {
    pub fn of_block(size: [u32; 3]) -> impl Iterator<Item = Self> {
        let [width, height, depth] = size.map(|extent| u16::try_from(extent).unwrap_or(0));
        let rows = (0..depth).flat_map(move |z| (0..height).map(move |y| (y, z)));
        rows.flat_map(move |(y, z)| {
            (0..width).map(move |x| {
                let in_plane = y * width + x;
                let (rest_of_row, rest_of_plane) = (width - 1 - x, width * height - 1 - in_plane);
                Self { x, y, z, in_plane, rest_of_row, rest_of_plane }
            })
        })
    }
}

/// Memory that one instruction may access: `count` elements of its size, from `base`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Window {
    pub base: u64,
    pub count: u64,
}

/// From this thread up to the next record's, all left by one exit.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Record {
    pub thread: u32,
    pub exit: u32,
}

pub fn address_of<T>(items: &[T]) -> u64 {
    items.as_ptr().expose_provenance() as u64
}

/// The address of items that machine code writes.
pub fn address_of_mut<T>(items: &mut [T]) -> u64 {
    items.as_mut_ptr().expose_provenance() as u64
}
