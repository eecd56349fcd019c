//! Cuts text into tokens. What cannot be a token becomes one of kind [`Kind::Invalid`], so that
//! the parser reports it with the rest of its errors.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Name,
    /// A dot and a word: a directive, a type or a modifier.
    Dotted,
    Number,
    Quoted,
    Punctuation,
    Invalid,
    End,
}

#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    pub kind: Kind,
    pub text: &'a str,
    pub start: usize,
    pub line: u32,
}

impl Token<'_> {
    pub fn span(&self) -> std::ops::Range<usize> {
        self.start..self.start + self.text.len()
    }
}

#[derive(Clone)]
pub struct Lexer<'a> {
    text: &'a str,
    at: usize,
    line: u32,
}

fn in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'$'
}

impl<'a> Lexer<'a> {
    /// `line` is the number of the text's first line.
    pub fn new(text: &'a str, line: u32) -> Self {
        Lexer { text, at: 0, line }
    }

    pub fn text(&self) -> &'a str {
        self.text
    }

    /// Goes on at a later offset, which is so many lines further down.
    pub fn skip(&mut self, to: usize, lines: usize) {
        self.at = to;
        self.line += u32::try_from(lines).expect("the limit on text bounds every count");
    }

    pub fn token(&mut self) -> Token<'a> {
        self.skip_blanks();
        let start = self.at;
        let kind = self.scan();
        Token { kind, text: &self.text[start..self.at], start, line: self.line }
    }

    /// Zero past the end, which no token contains.
    fn byte(&self, ahead: usize) -> u8 {
        self.text.as_bytes().get(self.at + ahead).copied().unwrap_or(0)
    }

    fn skip_while(&mut self, accept: impl Fn(u8) -> bool) {
        let rest = &self.text.as_bytes()[self.at..];
        self.at += rest.iter().position(|&b| !accept(b)).unwrap_or(rest.len());
    }

    fn skip_blanks(&mut self) {
        loop {
            match self.byte(0) {
                b' ' | b'\t' | b'\r' | 0x0b | 0x0c => self.at += 1,
                b'\n' => {
                    self.at += 1;
                    self.line += 1;
                }
                b'/' if self.byte(1) == b'/' => self.skip_while(|b| b != b'\n'),
                b'/' if self.byte(1) == b'*' => {
                    let inside = &self.text[self.at + 2..];
                    let Some(length) = inside.find("*/") else { return };
                    inside[..length].matches('\n').for_each(|_| self.line += 1);
                    self.at += length + 4;
                }
                _ => return,
            }
        }
    }

    fn scan(&mut self) -> Kind {
        match (self.byte(0), self.byte(1)) {
            _ if self.at == self.text.len() => Kind::End,
            (b'a'..=b'z' | b'A'..=b'Z', _) => self.name(),
            (b'_' | b'$' | b'%', next) if in_word(next) => self.name(),
            (b'0'..=b'9', _) => self.number(),
            (b'.', next) if in_word(next) => self.dotted(),
            (b'"', _) => self.quoted(),
            (b'/', b'*') => self.take(2, Kind::Invalid),
            (b'<', b'<') | (b'>', b'>') | (b'&', b'&') | (b'|', b'|') => {
                self.take(2, Kind::Punctuation)
            }
            (b'<' | b'>' | b'=' | b'!', b'=') => self.take(2, Kind::Punctuation),
            (first, _) if b",;[]{}()+-@!|_:<>=*/%&^~?".contains(&first) => {
                self.take(1, Kind::Punctuation)
            }
            _ => {
                let width = self.text[self.at..].chars().next().map_or(0, char::len_utf8);
                self.take(width, Kind::Invalid)
            }
        }
    }

    fn take(&mut self, bytes: usize, kind: Kind) -> Kind {
        self.at += bytes;
        kind
    }

    fn name(&mut self) -> Kind {
        self.at += 1;
        self.skip_while(in_word);
        Kind::Name
    }

    /// A modifier may start with a digit (`.2d`, `.32x32b`), and so may a fraction (`.5`).
    fn dotted(&mut self) -> Kind {
        if self.byte(1).is_ascii_digit() {
            let mut number = self.clone();
            number.fraction();
            if !in_word(number.byte(0)) {
                *self = number;
                return Kind::Number;
            }
        }
        self.name();
        let mut qualified = false;
        while self.byte(0) == b':' {
            match self.byte(1) {
                b':' => self.at += 2,
                // The ratio in `.sp::2:4`.
                b'0'..=b'9' if qualified => self.at += 1,
                _ => break,
            }
            qualified = true;
            self.skip_while(in_word);
        }
        Kind::Dotted
    }

    fn number(&mut self) -> Kind {
        self.skip_while(|b| b.is_ascii_digit());
        self.fraction();
        self.skip_while(in_word);
        Kind::Number
    }

    /// An optional point with its digits, then an optional exponent.
    fn fraction(&mut self) {
        if self.byte(0) == b'.' {
            self.at += 1;
            self.skip_while(|b| b.is_ascii_digit());
        }
        let sign = usize::from(matches!(self.byte(1), b'+' | b'-'));
        if matches!(self.byte(0), b'e' | b'E') && self.byte(1 + sign).is_ascii_digit() {
            self.at += 1 + sign;
            self.skip_while(|b| b.is_ascii_digit());
        }
    }

    fn quoted(&mut self) -> Kind {
        let rest = &self.text.as_bytes()[self.at..];
        let mut escaped = false;
        for (index, &byte) in rest.iter().enumerate().skip(1) {
            match byte {
                b'\n' => break,
                b'"' if !escaped => return self.take(index + 1, Kind::Quoted),
                _ => escaped = byte == b'\\' && !escaped,
            }
        }
        self.take(1, Kind::Invalid)
    }
}
