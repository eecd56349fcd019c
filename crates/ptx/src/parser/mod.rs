//! A recursive-descent parser that resolves names as it reads. This file holds the module level.

mod body;
mod check;
mod constant;
mod cursor;
mod debug;
mod function;
mod header;
mod initializer;
mod instruction;
mod lazy;
mod scope;
mod variable;

use rustc_hash::{FxHashMap, FxHashSet};

use self::cursor::{Cursor, invalid};
pub use self::lazy::LazyModule;
use self::lazy::Unread;
use self::scope::{Frame, Scope};
use crate::outline::{Mention, Outline, Span};
use crate::{FunctionId, Linkage, Module, ParseError, Prototype, Target};

type Result<T> = std::result::Result<T, ParseError>;

/// Parses one module, within the [`limits`](crate::limits).
///
/// A module that parses is not thereby valid: the combinations of modifiers and the types of
/// operands are checked only where one rule covers all variants of an instruction.
pub fn parse(text: &str) -> Result<Module> {
    Ok(Parser::open(text)?.run()?.module)
}

pub(crate) fn parse_with_outline(text: &str) -> Result<(Module, Outline)> {
    let parser = Parser { outline: Some(Outline::default()), ..Parser::open(text)? }.run()?;
    Ok((parser.module, parser.outline.unwrap_or_default()))
}

/// Reads no further than the header.
pub(crate) fn target_of(text: &str) -> Result<Target> {
    Ok(header::read(&mut Cursor::new(text)?)?.target)
}

struct Parser<'a> {
    cursor: Cursor<'a>,
    module: Module,
    /// Parallel to the module's functions.
    prototypes: Vec<Prototype>,
    /// The module's own scope first, then one for each open block.
    scopes: Vec<Scope<'a>>,
    frame: Frame<'a>,
    file_numbers: FxHashSet<u32>,
    initializer_bytes: usize,
    outline: Option<Outline>,
    /// The kernels whose bodies were passed over, if any may be.
    unread: Option<FxHashMap<FunctionId, Unread>>,
    /// How far the last search for a body's end went.
    skimmed: usize,
}

impl<'a> Parser<'a> {
    /// Reads the header.
    fn open(text: &'a str) -> Result<Self> {
        let mut cursor = Cursor::new(text)?;
        let module = header::read(&mut cursor)?;
        Ok(Self::new(cursor, module))
    }

    fn new(cursor: Cursor<'a>, module: Module) -> Self {
        Parser {
            module,
            cursor,
            prototypes: Vec::new(),
            scopes: vec![Scope::default()],
            frame: Frame::default(),
            file_numbers: FxHashSet::default(),
            initializer_bytes: 0,
            outline: None,
            unread: None,
            skimmed: 0,
        }
    }

    fn run(mut self) -> Result<Self> {
        while !self.cursor.at_end() {
            self.module_statement()?;
        }
        self.check_definitions()?;
        Ok(self)
    }

    fn module_statement(&mut self) -> Result<()> {
        match self.cursor.peek().text {
            ".file" => self.file(),
            ".section" => self.section(),
            ".loc" => self.location().map(drop),
            ".pragma" => self.pragma(),
            ".alias" => self.alias(),
            _ => self.declaration(),
        }
    }

    fn declaration(&mut self) -> Result<()> {
        let linkage = match self.cursor.peek().text {
            ".extern" => Linkage::Extern,
            ".visible" => Linkage::Visible,
            ".weak" => Linkage::Weak,
            ".common" => Linkage::Common,
            _ => Linkage::Internal,
        };
        if linkage != Linkage::Internal {
            self.cursor.advance();
        }
        match self.cursor.peek().text {
            ".entry" | ".func" => self.function(linkage),
            _ => self.variables(linkage),
        }
    }

    /// Pragmas are hints to an optimiser, and none changes a program's meaning.
    fn pragma(&mut self) -> Result<()> {
        self.cursor.advance();
        self.separated(|parser| parser.cursor.quoted().map(drop))?;
        self.cursor.expect(";")
    }

    /// Reads one or more items with commas between.
    fn separated(&mut self, mut item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        loop {
            item(self)?;
            if !self.cursor.eat(",") {
                return Ok(());
            }
        }
    }

    /// Reads any number of items with commas between, and then `close`.
    fn list<T>(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        if !self.cursor.at(close) {
            self.separated(|parser| item(parser).map(|item| items.push(item)))?;
        }
        if !self.cursor.eat(close) {
            return Err(self.cursor.unexpected(&format!("`,` or `{close}`")));
        }
        Ok(items)
    }

    fn mention(&mut self, span: Span, mention: Mention) {
        if let Some(outline) = &mut self.outline {
            outline.mentions.push((span, mention));
        }
    }

    fn check_definitions(&self) -> Result<()> {
        for function in &self.module.functions {
            let problem = match function.alias_of {
                Some(id) if self.module.functions[id.index()].body.is_none() => {
                    "is an alias of a function that has no body in this module"
                }
                None if function.body.is_none() && function.linkage != Linkage::Extern => {
                    "is declared without `.extern` but never defined"
                }
                _ => continue,
            };
            return Err(invalid(function.line, format!("`{}` {problem}", function.name)));
        }
        Ok(())
    }
}

/// The id that the next element of `items` gets.
fn next_id<T>(items: &[T]) -> u32 {
    u32::try_from(items.len()).expect("the limit on text bounds every count")
}
