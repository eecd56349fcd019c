//! The parser's place in the token stream, and its errors.

use super::Result;
use crate::lexer::{Kind, Lexer, Token};
use crate::{ParseError, ParseErrorKind, limits};

/// A hostile or binary input must not make a message as long as itself.
const MESSAGE_CHARS: usize = 400;

pub fn invalid(line: u32, message: impl Into<String>) -> ParseError {
    let mut message = message.into();
    if let Some((cut, _)) = message.char_indices().nth(MESSAGE_CHARS) {
        let tail = message.floor_char_boundary(message.len() - MESSAGE_CHARS / 4).max(cut);
        message.replace_range(cut..tail, "…");
    }
    ParseError { line, kind: ParseErrorKind::Invalid, message }
}

pub struct Cursor<'a> {
    lexer: Lexer<'a>,
    next: Token<'a>,
    previous: Token<'a>,
    depth: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Result<Self> {
        if text.len() > limits::TEXT_BYTES {
            let (length, limit) = (text.len(), limits::TEXT_BYTES);
            return Err(invalid(1, format!("the text has {length} bytes; the limit is {limit}")));
        }
        Ok(Self::over(Lexer::new(text, 1)))
    }

    pub fn over(mut lexer: Lexer<'a>) -> Self {
        let next = lexer.token();
        Cursor { lexer, next, previous: next, depth: 0 }
    }

    pub fn text(&self) -> &'a str {
        self.lexer.text()
    }

    /// Passes over all from the next token to an offset that is so many lines further down.
    pub fn skip(&mut self, to: usize, lines: usize) {
        self.lexer.skip(to, lines);
        self.advance();
    }

    pub fn peek(&self) -> &Token<'a> {
        &self.next
    }

    pub fn peek_second(&self) -> Token<'a> {
        self.lexer.clone().token()
    }

    pub fn advance(&mut self) -> Token<'a> {
        self.previous = std::mem::replace(&mut self.next, self.lexer.token());
        self.previous
    }

    /// Where the last token that was read ends.
    pub fn offset(&self) -> usize {
        self.previous.span().end
    }

    pub fn at_end(&self) -> bool {
        self.next.kind == Kind::End
    }

    #[inline]
    pub fn at(&self, text: &str) -> bool {
        self.next.text == text
    }

    #[inline]
    pub fn eat(&mut self, text: &str) -> bool {
        let found = self.at(text);
        if found {
            self.advance();
        }
        found
    }

    #[inline]
    pub fn expect(&mut self, text: &str) -> Result<()> {
        if self.eat(text) { Ok(()) } else { Err(self.unexpected(&format!("`{text}`"))) }
    }

    pub fn expect_kind(&mut self, kind: Kind, wanted: &str) -> Result<Token<'a>> {
        if self.next.kind == kind { Ok(self.advance()) } else { Err(self.unexpected(wanted)) }
    }

    pub fn name(&mut self) -> Result<Token<'a>> {
        let token = self.expect_kind(Kind::Name, "a name")?;
        if token.text.len() > limits::NAME_BYTES {
            return Err(self.error(format!("a name is over {} bytes long", limits::NAME_BYTES)));
        }
        Ok(token)
    }

    /// A string's contents, with escapes left as written.
    pub fn quoted(&mut self) -> Result<&'a str> {
        let text = self.expect_kind(Kind::Quoted, "a string")?.text;
        Ok(&text[1..text.len() - 1])
    }

    /// Reads the next token if it is a dotted word that `lookup` knows.
    pub fn word<T>(&mut self, lookup: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let found = (self.next.kind == Kind::Dotted).then(|| lookup(&self.next.text[1..]))??;
        self.advance();
        Some(found)
    }

    /// Every recursion of the parser is between an `enter` and a `leave`.
    pub fn enter(&mut self) -> Result<()> {
        self.depth += 1;
        if self.depth > limits::NESTING {
            return Err(self.error(format!("nesting is over {} levels deep", limits::NESTING)));
        }
        Ok(())
    }

    pub fn leave(&mut self) {
        self.depth -= 1;
    }

    /// An error about what was last read.
    #[cold]
    pub fn error(&self, message: impl Into<String>) -> ParseError {
        invalid(self.previous.line, message)
    }

    /// An error about what comes next.
    #[cold]
    pub fn unexpected(&self, wanted: &str) -> ParseError {
        let found = match (self.next.kind, self.next.text) {
            (Kind::End, _) => "the end of the text".to_owned(),
            (Kind::Invalid, "/*") => "a comment that is never closed".to_owned(),
            (Kind::Invalid, "\"") => "a string that is never closed".to_owned(),
            (Kind::Invalid, text) => format!("the character `{}`", text.escape_debug()),
            (_, text) => format!("`{text}`"),
        };
        invalid(self.next.line, format!("expected {wanted}, found {found}"))
    }
}
