//! The methods of [`crate::Backend`] that have an answer, as values that travel. An answer is an encoded `Outcome` of what
//! the method returns.

use std::sync::Arc;

use crate::calls::Query;
use crate::graph::Node;
use crate::travel::variants_travel;
use crate::{Library, Search};

pub enum Question {
    Version(Library),
    Open(Library),
    Size(Query),
    Search(Search),
    Describe((Arc<Node>, Vec<i32>)),
}

variants_travel!(Question: 0 Version 1 Open 2 Size 3 Search 4 Describe);

/// The most that a question, or either part of a queued call, takes when encoded.
pub const MAX_BYTES: usize = crate::graph::MAX_NODE_BYTES + (16 << 10);
