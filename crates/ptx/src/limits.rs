//! The bounds on input. Anything past one is refused with an error that names it.

/// The longest PTX text, and the most that reading one image may decompress.
pub const TEXT_BYTES: usize = 512 << 20;

/// The longest text whose kernels [`LazyModule`](crate::LazyModule) parses at once.
pub const EAGER_BYTES: usize = 2 << 20;

/// How deep blocks, parentheses and operators may nest.
pub const NESTING: usize = 200;

/// The most dimensions that an array may have.
pub const DIMENSIONS: usize = 32;

/// The size of one variable.
pub const VARIABLE_BYTES: u64 = 1 << 40;

/// The initial contents of all variables of a module together, less their trailing zeros.
pub const INITIALIZER_BYTES: usize = 512 << 20;

/// The length of a name. C++ templates make names of several kilobytes.
pub const NAME_BYTES: usize = 1 << 20;
