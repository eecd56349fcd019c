//! Who gets which device, as pure functions.
//!
//! It must not know about processes, sockets, clocks or storage.
//!
//! A caller keeps a [`Node`] for each machine and one [`Mix`]. It shows each new [`Demand`] to
//! [`Mix::observe`], asks [`place`], and records the answer with [`Node::hold`]. When there is no
//! room, [`check`] tells whether waiting could help.

#![forbid(unsafe_code)]

mod demand;
mod device;
mod fragmentation;
mod mix;
mod node;
mod pieces;
mod place;
mod refusal;
mod room;
mod topology;
mod versions;

pub use demand::{Allotment, Claim, Demand, Hold, Host, Portion};
pub use device::{Device, Instance, Profile, Status};
pub use mix::Mix;
pub use node::{Conflict, Node};
pub use pieces::pieces;
pub use place::{available, least_weight, place};
pub use refusal::{Impossible, check};
pub use versions::Versions;

/// One device, in the thousandths that compute and idle capacity are counted in.
pub const WHOLE: u32 = 1000;
