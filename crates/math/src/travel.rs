//! How calls, questions and answers are encoded.
//!
//! A queued call has two parts. Its *shape* is what a library chooses kernels by. Its *arguments* are the addresses and
//! factors, in whole words as a kernel's are, so that whatever looks for pointers in a launch can look here too.

use std::collections::BTreeMap;

pub trait Travel: Sized {
    fn put(&self, writer: &mut Writer);
    /// `None` if the bytes are no such value. It allocates in proportion to the bytes that it has read.
    fn take(reader: &mut Reader) -> Option<Self>;
}

pub struct Writer {
    shape: Vec<u8>,
    /// `None` if they go among the rest.
    arguments: Option<Vec<u8>>,
}

impl Writer {
    pub(crate) fn bytes(&mut self, bytes: &[u8]) {
        self.shape.extend_from_slice(bytes);
    }

    pub(crate) fn blob(&mut self, bytes: &[u8]) {
        bytes.len().put(self);
        self.bytes(bytes);
    }

    pub(crate) fn argument(&mut self, word: u64) {
        self.arguments.as_mut().unwrap_or(&mut self.shape).extend_from_slice(&word.to_le_bytes());
    }
}

pub struct Reader<'a> {
    shape: &'a [u8],
    arguments: Option<&'a [u8]>,
    /// How many values that hold their own kind this one lies in.
    depth: usize,
}

/// cuDNN's deepest chain, from a plan to a tensor in a subgraph, is about ten descriptors.
pub(crate) const MAX_DEPTH: usize = 16;

impl<'a> Reader<'a> {
    pub(crate) fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.shape.split_off(..N)?.try_into().ok()
    }

    pub(crate) fn blob(&mut self) -> Option<&'a [u8]> {
        let length = usize::take(self)?;
        self.shape.split_off(..length)
    }

    pub(crate) fn argument(&mut self) -> Option<u64> {
        let bytes = self.arguments.as_mut().unwrap_or(&mut self.shape).split_off(..8)?;
        bytes.try_into().ok().map(u64::from_le_bytes)
    }

    /// Reads the whole of a blob, one level further in.
    pub(crate) fn within<T>(
        &self,
        blob: &[u8],
        read: impl FnOnce(&mut Reader) -> Option<T>,
    ) -> Option<T> {
        let depth = Some(self.depth + 1).filter(|&depth| depth <= MAX_DEPTH)?;
        Reader { shape: blob, arguments: None, depth }.finish(read)
    }

    fn finish<T>(mut self, read: impl FnOnce(&mut Reader) -> Option<T>) -> Option<T> {
        read(&mut self)
            .filter(|_| self.shape.is_empty() && self.arguments.is_none_or(<[u8]>::is_empty))
    }
}

pub(crate) fn write(put: impl FnOnce(&mut Writer)) -> Vec<u8> {
    let mut writer = Writer { shape: Vec::with_capacity(256), arguments: None };
    put(&mut writer);
    writer.shape
}

pub fn encode(value: &impl Travel) -> Vec<u8> {
    write(|writer| value.put(writer))
}

pub fn decode<T: Travel>(bytes: &[u8]) -> Option<T> {
    Reader { shape: bytes, arguments: None, depth: 0 }.finish(T::take)
}

/// The shape, and the arguments.
pub fn split(value: &impl Travel) -> (Vec<u8>, Vec<u8>) {
    let mut writer =
        Writer { shape: Vec::with_capacity(512), arguments: Some(Vec::with_capacity(128)) };
    value.put(&mut writer);
    (writer.shape, writer.arguments.unwrap_or_default())
}

pub fn join<T: Travel>(shape: &[u8], arguments: &[u8]) -> Option<T> {
    Reader { shape, arguments: Some(arguments), depth: 0 }.finish(T::take)
}

macro_rules! integers {
    ($($type:ty)*) => {$(
        impl Travel for $type {
            fn put(&self, writer: &mut Writer) {
                writer.bytes(&self.to_le_bytes());
            }

            fn take(reader: &mut Reader) -> Option<Self> {
                reader.array().map(Self::from_le_bytes)
            }
        }
    )*};
}

integers!(u8 i32 i64 u64);

/// Seven bits to a byte, since most are short lengths.
impl Travel for usize {
    fn put(&self, writer: &mut Writer) {
        let rest = self >> 7;
        writer.bytes(&[self.to_le_bytes()[0] & 0x7f | u8::from(rest > 0) << 7]);
        if rest > 0 {
            rest.put(writer);
        }
    }

    fn take(reader: &mut Reader) -> Option<Self> {
        let mut value = 0;
        for shift in (0..Self::BITS).step_by(7) {
            let byte = u8::take(reader)?;
            value |= Self::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }
}

impl Travel for f64 {
    fn put(&self, writer: &mut Writer) {
        writer.argument(self.to_bits());
    }

    fn take(reader: &mut Reader) -> Option<Self> {
        reader.argument().map(Self::from_bits)
    }
}

impl Travel for () {
    fn put(&self, writer: &mut Writer) {
        0u8.put(writer);
    }

    fn take(reader: &mut Reader) -> Option<Self> {
        u8::take(reader).map(drop)
    }
}

impl<T: Travel> Travel for Option<T> {
    fn put(&self, writer: &mut Writer) {
        u8::from(self.is_some()).put(writer);
        self.iter().for_each(|value| value.put(writer));
    }

    fn take(reader: &mut Reader) -> Option<Self> {
        if u8::take(reader)? == 0 { Some(None) } else { T::take(reader).map(Some) }
    }
}

impl<T: Travel, E: Travel> Travel for Result<T, E> {
    fn put(&self, writer: &mut Writer) {
        u8::from(self.is_ok()).put(writer);
        match self {
            Ok(value) => value.put(writer),
            Err(error) => error.put(writer),
        }
    }

    fn take(reader: &mut Reader) -> Option<Self> {
        if u8::take(reader)? == 0 { E::take(reader).map(Err) } else { T::take(reader).map(Ok) }
    }
}

impl<A: Travel, B: Travel> Travel for (A, B) {
    fn put(&self, writer: &mut Writer) {
        self.0.put(writer);
        self.1.put(writer);
    }

    fn take(reader: &mut Reader) -> Option<Self> {
        Some((A::take(reader)?, B::take(reader)?))
    }
}

impl<T: Travel> Travel for Vec<T> {
    fn put(&self, writer: &mut Writer) {
        self.len().put(writer);
        self.iter().for_each(|item| item.put(writer));
    }

    fn take(reader: &mut Reader) -> Option<Self> {
        (0..usize::take(reader)?).map(|_| T::take(reader)).collect()
    }
}

impl<T: Travel> Travel for BTreeMap<i32, T> {
    fn put(&self, writer: &mut Writer) {
        self.len().put(writer);
        for (key, value) in self {
            key.put(writer);
            value.put(writer);
        }
    }

    fn take(reader: &mut Reader) -> Option<Self> {
        (0..usize::take(reader)?).map(|_| Travel::take(reader)).collect()
    }
}

/// Has a struct travel as these fields, in order. Any others take their defaults.
macro_rules! travels {
    ($name:ident: $($field:ident)* $(; $($staying:ident)*)?) => {
        impl $crate::travel::Travel for $name {
            fn put(&self, writer: &mut $crate::travel::Writer) {
                $($crate::travel::Travel::put(&self.$field, writer);)*
            }

            fn take(reader: &mut $crate::travel::Reader) -> Option<Self> {
                Some(Self {
                    $($field: $crate::travel::Travel::take(reader)?,)*
                    $($($staying: Default::default(),)*)?
                })
            }
        }
    };
}

/// Has an enum travel as a number and the one value that each variant holds.
macro_rules! variants_travel {
    ($name:ident: $($number:literal $variant:ident)*) => {
        impl $crate::travel::Travel for $name {
            fn put(&self, writer: &mut $crate::travel::Writer) {
                match self {
                    $(Self::$variant(value) => {
                        writer.bytes(&[$number]);
                        $crate::travel::Travel::put(value, writer);
                    })*
                }
            }

            fn take(reader: &mut $crate::travel::Reader) -> Option<Self> {
                match reader.array()? {
                    $([$number] => $crate::travel::Travel::take(reader).map(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

pub(crate) use {travels, variants_travel};
