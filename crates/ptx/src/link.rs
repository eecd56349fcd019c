//! Joins modules into one text, by copying their parts with names changed where they clash.

mod symbols;

use std::fmt::Write;

use rustc_hash::{FxHashMap, FxHashSet};

use self::symbols::Symbols;
use crate::outline::{Item, Mention, Outline, Role, Span};
use crate::parser::parse_with_outline;
use crate::{Features, LinkError, Linkage, Module, Symbol, Target, limits, parse};

/// The functions that a driver supplies, and so need no definition. NVIDIA has the last two in
/// `libcudadevrt.a`.
pub const DRIVER_FUNCTIONS: [&str; 6] =
    ["vprintf", "malloc", "free", "__assertfail", "cudaCGGetIntrinsicHandle", "cudaCGSynchronize"];

/// One text to link, and the name that errors call it by.
#[derive(Clone, Copy, Debug)]
pub struct LinkInput<'a> {
    pub name: &'a str,
    pub text: &'a str,
}

/// Joins modules into the text of one, which [`parse`] accepts.
///
/// A `.visible` definition beats `.common` ones, of which the largest wins, and those beat `.weak`
/// ones, of which the first wins. A symbol that nothing defines is an error if a kernel or a
/// variable leads to it. A single input comes back unchanged, so its line numbers still hold. From
/// several, source positions are kept, and pragmas at module level and DWARF sections are dropped.
pub fn link(inputs: &[LinkInput]) -> Result<String, LinkError> {
    let units = inputs.iter().map(Unit::new).collect::<Result<Vec<_>, _>>()?;
    let header = header(&units)?;
    let symbols = Symbols::resolve(&units)?;
    if let [only] = inputs {
        return Ok(only.text.to_owned());
    }
    let mut writer = Writer {
        out: header,
        symbols: &symbols,
        declared: FxHashSet::default(),
        files: FxHashMap::default(),
    };
    for (index, unit) in units.iter().enumerate() {
        writer.unit(index, unit);
    }
    let text = writer.out;
    parse(&text).map_err(|error| LinkError::Parse { input: "the linked module".into(), error })?;
    Ok(text)
}

struct Unit<'a> {
    input: LinkInput<'a>,
    module: Module,
    outline: Outline,
}

impl<'a> Unit<'a> {
    fn new(input: &LinkInput<'a>) -> Result<Self, LinkError> {
        let (module, outline) = parse_with_outline(input.text)
            .map_err(|error| LinkError::Parse { input: input.name.to_owned(), error })?;
        Ok(Unit { input: *input, module, outline })
    }

    fn mentions(&self, span: &Span) -> &[(Span, Mention)] {
        let all = &self.outline.mentions;
        let first_at = |offset| all.partition_point(|(mention, _)| mention.start < offset);
        &all[first_at(span.start)..first_at(span.end)]
    }

    fn mismatch(&self, other: &Unit, what: String) -> LinkError {
        let (first, second) = (self.input.name.to_owned(), other.input.name.to_owned());
        LinkError::Mismatch { what, first, second }
    }
}

/// The least version and target that cover every input.
fn header(units: &[Unit]) -> Result<String, LinkError> {
    let newest = units.iter().max_by_key(|unit| unit.module.target.sm).ok_or(LinkError::NoInput)?;
    let Module { mut version, address_bits, target: Target { sm, .. }, .. } = newest.module;
    let mut features = Features::Portable;
    for unit in units {
        let module = &unit.module;
        if module.address_bits != address_bits {
            return Err(unit.mismatch(newest, "the address size".into()));
        }
        if !module.target.runs_on(sm) {
            let what = format!("the target: {} and {}", module.target, newest.module.target);
            return Err(unit.mismatch(newest, what));
        }
        version = version.max(module.version);
        features = features.max(module.target.features);
    }
    let target = Target { sm, features, debug: false };
    Ok(format!(".version {version}\n.target {target}\n.address_size {address_bits}\n"))
}

struct Writer<'a> {
    out: String,
    symbols: &'a Symbols<'a>,
    /// The names with linkage that the output has declared so far.
    declared: FxHashSet<&'a str>,
    /// The new number of each input's file number.
    files: FxHashMap<(usize, u32), usize>,
}

impl<'a> Writer<'a> {
    fn unit(&mut self, index: usize, unit: &'a Unit) {
        for item in &unit.outline.items {
            // Names that share a statement each get a copy of its start, so the output can outgrow
            // the input. Past the limit it is refused anyway.
            if self.out.len() > limits::TEXT_BYTES {
                return;
            }
            self.item(index, unit, item);
        }
        for file in &unit.module.files {
            let number = self.file_number(index, file.number);
            _ = writeln!(self.out, ".file {number} \"{}\"", file.name);
        }
    }

    /// A name must be declared before its first use, so an item that loses to another input's is
    /// kept as a declaration if it comes first.
    fn item(&mut self, index: usize, unit: &'a Unit, item: &Item) {
        let (name, linkage) = symbols::describe(&unit.module, item.symbol);
        let (owner, symbol) = self.symbols.chosen(index, item.symbol);
        let (_, chosen_linkage) = symbols::describe(&self.symbols.units[owner].module, symbol);
        let is_first = linkage == Linkage::Internal || self.declared.insert(name);
        let defines = item.role != Role::Declaration && owner == index;
        let is_variable = matches!(item.symbol, Symbol::Variable(_));
        if item.role == Role::Alias {
            if defines {
                self.copy(index, unit, &item.tail);
                self.out.push('\n');
            }
            return;
        }
        // Declarations of dynamic shared memory may each ask for a different alignment.
        let adds_alignment = is_variable && chosen_linkage == Linkage::Extern;
        if !(defines || is_first || adds_alignment) {
            return;
        }
        self.out.push_str(match chosen_linkage {
            _ if is_variable && !defines => ".extern ",
            Linkage::Internal => "",
            Linkage::Extern => ".extern ",
            Linkage::Visible => ".visible ",
            Linkage::Weak => ".weak ",
            Linkage::Common => ".common ",
        });
        if is_variable {
            self.copy(index, unit, &item.prefix);
            self.out.push(' ');
        }
        if is_variable && !defines && chosen_linkage == Linkage::Common {
            // The chosen definition may be larger than this one.
            _ = write!(self.out, "{name}[]");
        } else {
            self.copy(index, unit, &item.head);
        }
        if defines {
            self.copy(index, unit, &item.tail);
        }
        self.out.push_str(if defines && !is_variable { "\n" } else { ";\n" });
    }

    fn copy(&mut self, index: usize, unit: &Unit, span: &Span) {
        let text = unit.input.text;
        let mut copied = span.start;
        for (place, mention) in unit.mentions(span) {
            self.out.push_str(&text[copied..place.start]);
            copied = place.end;
            match *mention {
                Mention::Symbol(symbol) => {
                    self.out.push_str(&text[place.clone()]);
                    self.symbols.write_suffix(&mut self.out, index, symbol);
                }
                Mention::Location(at) => {
                    let file = self.file_number(index, at.file);
                    _ = write!(self.out, ".loc {file} {} {}", at.line, at.column);
                }
            }
        }
        self.out.push_str(&text[copied..span.end]);
    }

    fn file_number(&mut self, index: usize, number: u32) -> usize {
        let next = self.files.len() + 1;
        *self.files.entry((index, number)).or_insert(next)
    }
}
