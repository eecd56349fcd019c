//! PTX as text: parsing it, linking it, and finding it inside fatbins and cubins.
//!
//! This crate knows the language's syntax and names. It must not know what an instruction does,
//! which instructions anything implements, or the driver API.

#![forbid(unsafe_code)]

mod archive;
pub mod ast;
mod error;
mod image;
mod lexer;
pub mod limits;
mod link;
mod outline;
mod parser;
mod types;
mod words;

pub use archive::{Archive, link_with_archives};
pub use ast::*;
pub use error::{ImageError, LinkError, ParseError, ParseErrorKind};
pub use image::{image, variable_bytes};
pub use link::{DRIVER_FUNCTIONS, LinkInput, link};
pub use parser::{LazyModule, parse};
pub use types::{Space, Type};
pub use words::{Modifier, Opcode, SpecialRegister};

/// The newest PTX ISA that [`parse`] accepts.
pub const NEWEST_VERSION: Version = Version { major: 9, minor: 5 };
