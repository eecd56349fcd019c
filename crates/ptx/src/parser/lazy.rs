//! A module whose kernels' bodies are read only when they are wanted.
//!
//! A framework's module has tens of megabytes of kernels, of which a program uses a few. Their
//! text is set aside, compressed. All that kernels share is parsed at once, so ids never change.

use std::mem;

use memchr::{memchr, memchr_iter, memchr3, memmem};
use rustc_hash::FxHashMap;

use super::cursor::Cursor;
use super::scope::Binding;
use super::{Parser, Result};
use crate::lexer::{Kind, Lexer, Token};
use crate::{Body, FunctionId, Module, Prototype, limits};

/// The text of a kernel's definition, from its `.entry` on.
pub(super) struct Unread {
    packed: Box<[u8]>,
    line: u32,
}

pub struct LazyModule {
    module: Module,
    unread: FxHashMap<FunctionId, Unread>,
    prototypes: Vec<Prototype>,
    names: FxHashMap<Box<str>, Binding>,
}

impl LazyModule {
    /// As [`parse`](crate::parse), except that in a text of over [`limits::EAGER_BYTES`] the bodies
    /// of kernels are left for [`Self::read`] to parse, and to find fault with.
    pub fn parse(text: &str) -> Result<Self> {
        let mut parser = Parser::open(text)?;
        parser.unread = (text.len() > limits::EAGER_BYTES).then(FxHashMap::default);
        let Parser { module, prototypes, scopes, unread, .. } = parser.run()?;
        let unread = unread.unwrap_or_default();
        let names = scopes[0].names.iter().filter(|_| !unread.is_empty());
        let names = names.map(|(&name, &binding)| (name.into(), binding)).collect();
        Ok(Self { module, unread, prototypes, names })
    }

    /// A kernel that has not been read has an empty body here.
    pub fn module(&self) -> &Module {
        &self.module
    }

    pub fn is_read(&self, function: FunctionId) -> bool {
        !self.unread.contains_key(&function)
    }

    /// Gives a kernel its body, and adds the variables that it declares to the module's.
    pub fn read(&mut self, kernel: FunctionId) -> Result<()> {
        let Some(Unread { packed, line }) = self.unread.get(&kernel) else { return Ok(()) };
        let text = lz4_flex::decompress_size_prepended(packed).ok();
        let text = text.and_then(|bytes| String::from_utf8(bytes).ok()).expect("packed by `defer`");
        let mut lexer = Lexer::new(&text, *line);
        let cursor = Cursor::over(lexer.clone());
        let (variables, functions) =
            (mem::take(&mut self.module.variables), mem::take(&mut self.module.functions));
        let mut parser =
            Parser::new(cursor, Module { variables, functions, files: Vec::new(), ..self.module });
        parser.prototypes = mem::take(&mut self.prototypes);
        let tokens = std::iter::repeat_with(|| lexer.token()).take_while(|t| t.kind != Kind::End);
        let names = tokens.filter(|token| token.kind == Kind::Name);
        let known = names.filter_map(|name| Some((name.text, *self.names.get(name.text)?)));
        parser.scopes[0].names.extend(known);

        let function = &mut parser.module.functions[kernel.index()];
        function.body = None;
        let linkage = function.linkage;
        let outcome = parser.function(linkage);
        parser.module.functions[kernel.index()].body.get_or_insert_default();
        self.module.variables = parser.module.variables;
        self.module.functions = parser.module.functions;
        self.prototypes = parser.prototypes;
        outcome.inspect(|()| _ = self.unread.remove(&kernel))
    }
}

impl Parser<'_> {
    /// Passes over the body of the kernel that starts with `keyword`, if that may be put off.
    pub(super) fn defer(&mut self, kernel: FunctionId, keyword: Token) -> Option<Body> {
        // Members of `name<10>` come into being when they are used.
        let unread = self.unread.as_mut().filter(|_| !self.scopes[0].has_ranges())?;
        let (text, start) = (self.cursor.text().as_bytes(), self.cursor.peek().start);
        // A search that a string led astray is not repeated over the same text.
        if start < self.skimmed {
            return None;
        }
        let length = block_length(&text[start..]);
        self.skimmed = length.map_or(text.len(), |length| start + length);
        let body = &text[start..start + length?];
        if !has_plain_strings(body) || declares_memory(body) {
            return None;
        }
        let end = start + body.len();
        let packed = lz4_flex::compress_prepend_size(&text[keyword.start..end]).as_slice().into();
        unread.insert(kernel, Unread { packed, line: keyword.line });
        self.cursor.skip(end, memchr_iter(b'\n', body).count());
        Some(Body::default())
    }
}

/// How far it is to the end of the block that `text` starts with. It takes no notice of strings.
fn block_length(text: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (0, 0_usize);
    loop {
        at += memchr3(b'{', b'}', b'/', &text[at..])?;
        at += match &text[at..] {
            [b'/', b'/', ..] => memchr(b'\n', &text[at..])?,
            [b'/', b'*', rest @ ..] => memmem::find(rest, b"*/")? + 4,
            [b'}', ..] if depth == 1 => return Some(at + 1),
            rest => {
                depth = depth + usize::from(rest[0] == b'{') - usize::from(rest[0] == b'}');
                1
            }
        };
    }
}

/// Whether no string can have misled [`block_length`].
fn has_plain_strings(body: &[u8]) -> bool {
    let quotes: Vec<_> = memchr_iter(b'"', body).collect();
    let is_plain = |text: &[u8]| !text.iter().any(|byte| b"{}/\\\n".contains(byte));
    quotes.chunks(2).all(|pair| matches!(*pair, [open, close] if is_plain(&body[open..close])))
}

/// Whether a `.global` or `.const` variable may be declared here. It needs memory from the load on.
fn declares_memory(body: &[u8]) -> bool {
    [&b".global"[..], b".const"].into_iter().any(|space| {
        memmem::find_iter(body, space).any(|at| {
            // In an instruction the word follows an opcode or a modifier. It may also follow the
            // number of an `.align`.
            let word = body[..at].iter().rev().take_while(|byte| byte.is_ascii_alphanumeric());
            word.last().is_none_or(u8::is_ascii_digit)
        })
    })
}
