//! Generates a struct for each cached or queued row, its encoding, and the code that makes it on a real library.

use crate::table::{Param, Row};

/// The type of a parameter's field, if it has one.
pub fn field(param: &Param) -> Option<String> {
    Some(match (param.role.as_str(), param.object()) {
        ("null" | "info" | "out", _) => return None,
        ("device" | "result", _) => "Address".into(),
        ("scalar", _) => "Scalar".into(),
        ("optional", Some(object)) => format!("Option<{object}>"),
        (_, Some(object)) => object.into(),
        _ => {
            assert!(!param.is_pointer, "the pointer `{}` has no role", param.name);
            param.c_base().into()
        }
    })
}

/// Where a scalar is, or how large a result, in terms of the row's other fields.
pub fn expression(param: &Param) -> &str {
    let default =
        if param.role == "scalar" { "handle.place(element.bytes())" } else { "element.bytes()" };
    param.expression.as_deref().unwrap_or(default)
}

pub fn fields(row: &Row) -> Vec<(String, String)> {
    let element = (!row.letters.is_empty()).then(|| ("element".into(), "Element".into()));
    let params = row.params.iter().filter_map(|param| Some((param.name.clone(), field(param)?)));
    element.into_iter().chain(params).collect()
}

fn each<T>(items: impl IntoIterator<Item = T>, text: impl Fn(T) -> String) -> String {
    items.into_iter().map(text).collect()
}

/// The place of a call's symbol among all, given its `element`.
fn symbol_index(row: &Row, element: &str) -> String {
    if row.letters.is_empty() {
        return row.first.to_string();
    }
    format!("{} + {element}.among({:?})?", row.first, row.letters)
}

pub fn structs(rows: &[Row]) -> String {
    let symbols = rows.iter().flat_map(|row| row.symbols().into_iter().map(move |it| (row, it.0)));
    let mut source = format!(
        "/// Every call that is implemented.\npub const SYMBOLS: &[(Library, &str)] = &[\n{}];\n",
        each(symbols, |(row, symbol)| format!("(Library::{}, {symbol:?}),\n", row.library))
    );
    for row in rows.iter().filter(|row| !row.is_local()) {
        let (name, fields) = (&row.name, fields(row));
        source += &format!(
            "/// The arguments of `{}`.\npub struct {name} {{ {} }}\n\
             impl Travel for {name} {{\n\
             fn put(&self, writer: &mut Writer) {{ {} }}\n\
             fn take(reader: &mut Reader) -> Option<Self> {{ Some(Self {{ {} }}) }}\n}}\n",
            row.pattern,
            each(&fields, |(name, kind)| format!("pub {name}: {kind}, ")),
            each(&fields, |(name, _)| format!("self.{name}.put(writer); ")),
            each(&fields, |(name, _)| format!("{name}: Travel::take(reader)?, ")),
        );
    }
    for (kind, class) in [("Call", "queued"), ("Query", "cached")] {
        let rows = Vec::from_iter(rows.iter().filter(|row| row.class == class));
        let arms = |body: &dyn Fn(&Row) -> String| {
            each(&rows, |row| format!("Self::{}(it) => {},\n", row.name, body(row)))
        };
        let stream = |row: &Row| {
            let param = row.params.iter().find(|param| param.object() == Some("Stream"));
            param.map_or("it.handle.stream.0".into(), |param| format!("it.{}.0", param.name))
        };
        source += &format!(
            "/// Any {class} call.\npub enum {kind} {{ {} }}\n\
             impl {kind} {{\n\
             fn index(&self) -> Option<usize> {{ Some(match self {{ {} }}) }}\n\
             pub fn library(&self) -> Library {{ match self {{ {} }} }}\n\
             /// As the program gave it. It does not travel.\n\
             pub fn stream(&self) -> CUstream {{ match self {{ {} }} }}\n\
             pub fn name(&self) -> &'static str {{ self.index().map_or(\"an unknown call\", |it| SYMBOLS[it].1) }}\n}}\n\
             impl Travel for {kind} {{\n\
             fn put(&self, writer: &mut Writer) {{ match self {{ {} }} }}\n\
             fn take(reader: &mut Reader) -> Option<Self> {{ Some(match i32::take(reader)? {{ {} _ => return None }}) }}\n}}\n",
            each(&rows, |row| format!("{0}({0}), ", row.name)),
            arms(&|row| symbol_index(row, "it.element")),
            arms(&|row| format!("Library::{}", row.library)),
            arms(&stream),
            arms(&|row| format!("{{ {}i32.put(writer); it.put(writer) }}", row.first)),
            each(&rows, |row| format!(
                "{} => Self::{}(Travel::take(reader)?),\n",
                row.first, row.name
            )),
        );
    }
    source
}

pub fn native(rows: &[Row]) -> String {
    let mut source = format!("impl Libraries {{\n{}}}\n", each(rows, entry));
    source += &each(rows.iter().filter(|row| !row.is_local()), make);
    for (kind, class) in [("Call", "queued"), ("Query", "cached")] {
        let arms = each(rows.iter().filter(|row| row.class == class), |row| {
            format!("Self::{}(it) => it.make(scope),\n", row.name)
        });
        source += &format!(
            "impl {kind} {{ pub(super) fn make(&self, scope: &mut Scope) -> Outcome<usize> {{ match self {{ {arms} }} }} }}\n"
        );
    }
    source
}

/// A method that calls the real library.
fn entry(row: &Row) -> String {
    let (name, element) = match (row.is_local(), row.letters.is_empty()) {
        (true, _) => (&row.pattern, ""),
        (false, is_single) => (&row.name, if is_single { "" } else { "element: Element, " }),
    };
    let (c_result, result, finish) = match row.result {
        Some(result) => (result, result, "Ok"),
        None => ("i32", "()", "Failure::check"),
    };
    format!(
        "pub(super) unsafe fn {name}(&self, {element}{}) -> Outcome<{result}> {{\n\
         let entry: unsafe extern \"C\" fn({}) -> {c_result} = unsafe {{ std::mem::transmute(self.entry(|| Some({}))?) }};\n\
         {finish}(unsafe {{ entry({}) }})\n}}\n",
        row.declaration(),
        row.list(|param| row.c_type(param)),
        symbol_index(row, "element"),
        row.list(|param| param.name.clone()),
    )
}

/// Turns a row's fields into C arguments, and calls.
fn make(row: &Row) -> String {
    let bind = |(name, kind): (String, String)| {
        let borrow =
            if kind.starts_with(char::is_uppercase) && kind != "Element" { "&" } else { "" };
        format!("let {name} = {borrow}self.{name}; ")
    };
    let argument = |param: &Param| {
        let name = &param.name;
        match param.role.as_str() {
            "null" => "0".into(),
            "info" => "&raw mut bad_argument as usize".into(),
            "out" => "&raw mut answer as usize".into(),
            "device" => format!("{name}.raw()"),
            "result" => format!("handle.result({name})?"),
            "scalar" => format!("{name}.raw({})?", expression(param)),
            "pack" => format!("scope.pack({name}, executionPlan)?"),
            _ if param.object().is_some() => format!("{name}.lower(scope)?"),
            _ => name.clone(),
        }
    };
    format!(
        "impl {0} {{ fn make(&self, scope: &mut Scope) -> Outcome<usize> {{\n\
         {1}\nlet (libraries, mut bad_argument, mut answer) = (scope.libraries, 0i32, 0usize);\n\
         unsafe {{ libraries.{0}({2}{3}) }}?;\n\
         if bad_argument == 0 {{ Ok(answer) }} else {{ Err(Failure::invalid(format!(\"argument {{}} is bad\", bad_argument.unsigned_abs()))) }}\n}} }}\n",
        row.name,
        each(fields(row), bind),
        if row.letters.is_empty() { "" } else { "element, " },
        row.list(argument),
    )
}
