//! `libcuda.so.1` for a program whose devices are behind workers: one for each [`part`] of its lease.
//!
//! It must not know which driver a worker has. It answers what it can itself, sends the rest in one order for each worker, and waits
//! only where CUDA would. The functions in [`calls`] convert arguments and apply each call's rules; the other modules
//! hold the state.
//!
//! Whichever thread is reading a link handles notices, and must neither send nor wait for a lock that is held while
//! sending: the worker may not be able to read until its own notices are taken. Locks are otherwise taken in this
//! order: a device's primary context, `Library::copies`, `Memory::variables`, `Memory::mapping`,
//! `Mirrors::sending`, `Stream::sent`, the `Outbox`.

mod bridge;
mod calls;
mod carriage;
mod code;
mod connection;
mod context;
mod crossing;
mod deputy;
mod device;
mod event;
mod finder;
mod forward;
mod graph;
mod green;
mod handles;
mod hold;
mod lanes;
mod library;
mod memory;
mod notice;
mod observer;
mod outbox;
mod part;
mod session;
mod shared_event;
mod stream;
mod thread;
mod transfer;

include!(concat!(env!("OUT_DIR"), "/exports.rs"));
