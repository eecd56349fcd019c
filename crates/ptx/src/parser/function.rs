//! The declarations of kernels and functions.

use std::mem;

use super::cursor::invalid;
use super::scope::{Binding, declared_twice};
use super::{Parser, Result, next_id};
use crate::lexer::{Kind, Token};
use crate::outline::{Item, Mention, Role};
use crate::{
    Function, FunctionId, Linkage, Parameter, Prototype, Slot, Space, Symbol, Tuning, Variable,
};

type Parameters<'a> = Vec<(Token<'a>, Variable)>;

impl<'a> Parser<'a> {
    pub(super) fn function(&mut self, linkage: Linkage) -> Result<()> {
        let keyword = self.cursor.advance();
        let is_kernel = keyword.text == ".entry";
        if linkage == Linkage::Common {
            return Err(self.cursor.error("a function cannot be `.common`"));
        }
        if self.cursor.at(".attribute") {
            self.attributes()?;
        }
        let returns = if is_kernel { Vec::new() } else { self.parameters()? };
        let name = self.cursor.name()?;
        let parameters = self.parameters()?;
        let is_flexible = |(_, v): &&(Token, Variable)| v.is_unsized || v.space == Space::Reg;
        if let (true, Some((name, _))) = (is_kernel, parameters.iter().find(is_flexible)) {
            let message = format!("the kernel parameter `{}` must be a sized `.param`", name.text);
            return Err(invalid(name.line, message));
        }
        let prototype = prototype(&returns, &parameters);
        let signature_end = self.cursor.offset();
        let mut function = Function {
            name: name.text.to_owned(),
            is_kernel,
            linkage,
            returns: Vec::new(),
            parameters: Vec::new(),
            tuning: self.tuning()?,
            registers: Vec::new(),
            locals: Vec::new(),
            body: None,
            alias_of: None,
            line: name.line,
        };
        // A kernel's tuning belongs to its definition, and a function's to every declaration.
        let head = keyword.start..if is_kernel { signature_end } else { self.cursor.offset() };
        let nested = self.frame.id.is_some();
        let defines = !nested && linkage != Linkage::Extern && self.cursor.at("{");
        let (id, is_first) = self.declare_function(name, &function, prototype, defines)?;

        let outer = mem::take(&mut self.frame);
        self.open_scope()?;
        function.returns = self.bind_parameters(returns)?;
        function.parameters = self.bind_parameters(parameters)?;
        if defines {
            self.frame.id = Some(id);
            let deferred = if is_kernel { self.defer(id, keyword) } else { None };
            function.body = Some(deferred.map_or_else(|| self.body(), Ok)?);
        } else {
            self.cursor.expect(";")?;
        }
        self.close_scope();
        let frame = mem::replace(&mut self.frame, outer);
        (function.registers, function.locals) = (frame.registers, frame.locals);

        if is_first || defines {
            let entry = &mut self.module.functions[id.index()];
            if linkage == Linkage::Internal && entry.linkage != Linkage::Extern {
                function.linkage = entry.linkage;
            }
            *entry = function;
        }
        if let (false, Some(outline)) = (nested, &mut self.outline) {
            outline.items.push(Item {
                symbol: Symbol::Function(id),
                prefix: head.start..head.start,
                tail: head.end..self.cursor.offset(),
                head,
                role: if defines { Role::Definition } else { Role::Declaration },
            });
        }
        Ok(())
    }

    /// Also returns whether this is the name's first declaration.
    fn declare_function(
        &mut self,
        name: Token<'a>,
        function: &Function,
        prototype: Prototype,
        defines: bool,
    ) -> Result<(FunctionId, bool)> {
        let known = self.scopes[0].names.get(name.text).copied();
        let id = match known {
            None => {
                let id = FunctionId(next_id(&self.module.functions));
                self.module.functions.push(function.clone());
                self.prototypes.push(prototype);
                self.scopes[0].names.insert(name.text, Binding::Symbol(Symbol::Function(id)));
                id
            }
            Some(Binding::Symbol(Symbol::Function(id))) => {
                let earlier = &self.module.functions[id.index()];
                if defines && earlier.is_defined() {
                    return Err(invalid(name.line, format!("`{}` is defined twice", name.text)));
                }
                if earlier.is_kernel != function.is_kernel
                    || !self.prototypes[id.index()].agrees_with(&prototype)
                {
                    let (text, line) = (name.text, earlier.line);
                    let message = format!("the signature of `{text}` differs from line {line}");
                    return Err(invalid(name.line, message));
                }
                id
            }
            Some(_) => return Err(declared_twice(name)),
        };
        self.mention(name.span(), Mention::Symbol(Symbol::Function(id)));
        Ok((id, known.is_none()))
    }

    /// An optional list in parentheses.
    fn parameters(&mut self) -> Result<Parameters<'a>> {
        if self.cursor.eat("(") { self.list(")", Self::parameter) } else { Ok(Vec::new()) }
    }

    fn bind_parameters(&mut self, parameters: Parameters<'a>) -> Result<Vec<Parameter>> {
        let bind = |(name, variable)| match self.bind(name, variable)? {
            Binding::Register(id) => Ok(Parameter::Register(id)),
            Binding::Symbol(Symbol::Local(id)) => Ok(Parameter::Memory(id)),
            Binding::Symbol(_) => unreachable!("a parameter is in `.reg` or `.param`"),
        };
        parameters.into_iter().map(bind).collect()
    }

    /// What follows `.callprototype`.
    pub(super) fn call_prototype(&mut self) -> Result<Prototype> {
        let returns = self.parameters()?;
        self.cursor.expect("_")?;
        let parameters = self.parameters()?;
        self.tuning()?;
        Ok(prototype(&returns, &parameters))
    }

    fn tuning(&mut self) -> Result<Tuning> {
        let mut tuning = Tuning::default();
        while self.cursor.peek().kind == Kind::Dotted {
            if self.cursor.at(".pragma") {
                self.pragma()?;
                continue;
            }
            match self.cursor.advance().text {
                ".maxntid" => tuning.max_threads = Some(self.extent()?),
                ".reqntid" => tuning.required_threads = Some(self.extent()?),
                ".reqnctapercluster" => tuning.required_cluster = Some(self.extent()?),
                ".minnctapersm" | ".maxnctapersm" => {
                    tuning.min_blocks_per_sm = Some(self.cursor.count()?);
                }
                ".maxnreg" => tuning.max_registers = Some(self.cursor.count()?),
                ".maxclusterrank" => tuning.max_cluster_rank = Some(self.cursor.count()?),
                ".explicitcluster" | ".blocksareclusters" => tuning.explicit_cluster = true,
                ".noreturn" => tuning.no_return = true,
                ".abi_preserve" | ".abi_preserve_control" => _ = self.cursor.count::<u32>()?,
                ".language" => self.separated(|parser| match parser.cursor.peek().kind {
                    Kind::Quoted => parser.cursor.quoted().map(drop),
                    _ => parser.cursor.count::<u32>().map(drop),
                })?,
                other => {
                    return Err(self
                        .cursor
                        .error(format!("`{other}` does not apply to a function")));
                }
            }
        }
        if tuning.max_threads.is_some() && tuning.required_threads.is_some() {
            return Err(self.cursor.error("`.maxntid` and `.reqntid` exclude each other"));
        }
        Ok(tuning)
    }

    fn extent(&mut self) -> Result<[u32; 3]> {
        let mut extent = [1; 3];
        for (axis, size) in extent.iter_mut().enumerate() {
            if axis > 0 && !self.cursor.eat(",") {
                break;
            }
            *size = self.cursor.count::<u32>()?;
            if *size == 0 {
                return Err(self.cursor.error("a block or cluster dimension cannot be 0"));
            }
        }
        Ok(extent)
    }

    /// `.alias name, aliasee;`
    pub(super) fn alias(&mut self) -> Result<()> {
        let start = self.cursor.advance().start;
        let alias = self.function_name()?;
        self.cursor.expect(",")?;
        let aliasee = self.function_name()?;
        self.cursor.expect(";")?;
        let functions = &mut self.module.functions;
        let (a, b) = (&functions[alias.index()], &functions[aliasee.index()]);
        let agree = self.prototypes[alias.index()].agrees_with(&self.prototypes[aliasee.index()]);
        if a.is_defined() || a.is_kernel || b.is_kernel || !agree {
            return Err(self.cursor.error(format!(
                "`{}` must be an undefined `.func` with the signature of `{}` to be its alias",
                a.name, b.name
            )));
        }
        functions[alias.index()].alias_of = Some(aliasee);
        if let Some(outline) = &mut self.outline {
            outline.items.push(Item {
                symbol: Symbol::Function(alias),
                prefix: start..start,
                head: start..start,
                tail: start..self.cursor.offset(),
                role: Role::Alias,
            });
        }
        Ok(())
    }
}

fn prototype(returns: &Parameters, parameters: &Parameters) -> Prototype {
    let slots = |list: &Parameters| list.iter().map(|(_, variable)| Slot::of(variable)).collect();
    Prototype { returns: slots(returns), parameters: slots(parameters) }
}
