//! The format of a kernel's `printf`: `%[flags][width][.precision][size]type`.
//!
//! As on a GPU, the host's C library writes each value. It never sees the kernel's own format.

use std::ffi::{CString, c_int};

/// CUDA's limit. Specifications after this many arguments are printed as they stand.
const MAX_ARGUMENTS: i32 = 32;
/// The most bytes of a format or a string, and the largest width or precision.
pub const MAX_FIELD: usize = 1 << 20;

/// The kernel's memory. An error is the address that could not be read.
pub trait Memory {
    /// A little-endian number of `size` bytes.
    fn number(&self, address: u64, size: u64) -> Result<u64, u64>;
    /// The bytes before a NUL, or the first `most`.
    fn string(&self, address: u64, most: usize) -> Result<Vec<u8>, u64>;
}

/// The text, and how many arguments it took from the packed list at `arguments`.
pub fn format(memory: &impl Memory, format: u64, arguments: u64) -> Result<(Vec<u8>, i32), u64> {
    let format = memory.string(format, MAX_FIELD)?;
    let mut arguments = Arguments { memory, next: arguments, count: 0 };
    let (mut rest, mut text) = (&format[..], Vec::new());
    while let Some((&byte, after)) = rest.split_first() {
        rest = after;
        let parsed = if byte == b'%' { Specification::parse(after) } else { None };
        match parsed {
            Some((Specification { kind: b'%', .. }, after)) => {
                text.push(b'%');
                rest = after;
            }
            Some((specification, after)) if arguments.count < MAX_ARGUMENTS => {
                text.extend(specification.write(&mut arguments)?);
                rest = after;
            }
            _ => text.push(byte),
        }
    }
    Ok((text, arguments.count))
}

struct Arguments<'a, M> {
    memory: &'a M,
    next: u64,
    count: i32,
}

impl<M: Memory> Arguments<'_, M> {
    /// Each argument is aligned to its own size.
    fn take(&mut self, size: u64) -> Result<u64, u64> {
        let address = self.next.checked_next_multiple_of(size).ok_or(self.next)?;
        (self.next, self.count) = (address.saturating_add(size), self.count + 1);
        self.memory.number(address, size)
    }

    /// A width or precision, which is an argument if it is `*`.
    fn amount(&mut self, text: &[u8]) -> Result<c_int, u64> {
        let limit = MAX_FIELD as i64;
        let amount = match text {
            b"*" => (self.take(4)? << 32).cast_signed() >> 32,
            digits => digits.iter().fold(0, |n, digit| limit.min(10 * n + i64::from(digit - b'0'))),
        };
        Ok(amount.clamp(-limit, limit).try_into().unwrap_or(0))
    }
}

struct Specification<'a> {
    flags: &'a [u8],
    width: &'a [u8],
    precision: Option<&'a [u8]>,
    size: &'a [u8],
    kind: u8,
}

fn take_while<'a>(text: &mut &'a [u8], among: &[u8]) -> &'a [u8] {
    let taken;
    (taken, *text) = text.split_at(text.iter().take_while(|byte| among.contains(byte)).count());
    taken
}

fn take_amount<'a>(text: &mut &'a [u8]) -> &'a [u8] {
    match text.strip_prefix(b"*") {
        Some(rest) => {
            *text = rest;
            b"*"
        }
        None => take_while(text, b"0123456789"),
    }
}

/// `snprintf` of one value, with a width and a precision.
macro_rules! c_format {
    ($format:expr, $($value:expr),*) => {{
        let mut text = Vec::<u8>::new();
        loop {
            let (buffer, room) = (text.as_mut_ptr().cast(), text.len());
            // SAFETY: `room` bytes may be written, and the format takes exactly these values.
            let needed = unsafe { libc::snprintf(buffer, room, $format.as_ptr(), $($value),*) };
            let needed = usize::try_from(needed).unwrap_or(0);
            if needed < room {
                text.truncate(needed);
                break text;
            }
            text.resize(needed + 1, 0);
        }
    }};
}

impl<'a> Specification<'a> {
    /// Reads what follows a `%`, and gives what follows that.
    fn parse(mut text: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (flags, width) = (take_while(&mut text, b"#0 +-"), take_amount(&mut text));
        let precision = text.strip_prefix(b".").map(|rest| {
            text = rest;
            take_amount(&mut text)
        });
        let size = take_while(&mut text, b"hlzjt");
        let (&kind, rest) = text.split_first()?;
        let specification = Self { flags, width, precision, size, kind };
        b"%cdiouxXpeEfFgGaAs".contains(&kind).then_some((specification, rest))
    }

    fn write(&self, arguments: &mut Arguments<'_, impl Memory>) -> Result<Vec<u8>, u64> {
        let width = arguments.amount(self.width)?;
        let precision = self.precision.map_or(Ok(-1), |text| arguments.amount(text))?;
        let format = |middle: &[u8]| {
            CString::new([b"%", self.flags, middle, &[self.kind]].concat()).unwrap_or_default()
        };
        Ok(match self.kind {
            b'c' => {
                let character = c_int::from(arguments.take(4)?.to_le_bytes()[0]);
                c_format!(format(b"*"), width, character)
            }
            b'p' => {
                let address = arguments.take(8)?.try_into().unwrap_or(usize::MAX);
                c_format!(format(b"*"), width, std::ptr::without_provenance::<u8>(address))
            }
            b's' => {
                let most = usize::try_from(precision).unwrap_or(MAX_FIELD);
                let string = match arguments.take(8)? {
                    0 => b"(null)".to_vec(),
                    address => arguments.memory.string(address, most)?,
                };
                let string = CString::new(string).unwrap_or_default();
                c_format!(format(b"*"), width, string.as_ptr())
            }
            b'd' | b'i' | b'o' | b'u' | b'x' | b'X' => {
                let (size, spare) = match self.size {
                    b"hh" => (4, 56),
                    b"h" => (4, 48),
                    b"" => (4, 32),
                    _ => (8, 0),
                };
                let top = arguments.take(size)? << spare;
                let value = match self.kind {
                    b'd' | b'i' => top.cast_signed() >> spare,
                    _ => (top >> spare).cast_signed(),
                };
                c_format!(format(b"*.*ll"), width, precision, value)
            }
            _ => {
                let value = f64::from_bits(arguments.take(8)?);
                c_format!(format(b"*.*"), width, precision, value)
            }
        })
    }
}
