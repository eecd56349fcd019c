//! Generates the functions that turn C arguments into a call's struct, and the macro that exports them.

use crate::calls::{expression, field, fields};
use crate::table::{Refused, Row};

pub fn entries(rows: &[Row]) -> String {
    rows.iter().filter(|row| !row.is_local()).map(entry).collect()
}

fn entry(row: &Row) -> String {
    // Scalars come last, since the other arguments say where they are.
    let (mut first, mut last) = (String::new(), String::new());
    let fields: String = fields(row).iter().map(|(name, _)| format!("{name}, ")).collect();
    let call = format!("{0}({0} {{ {fields} }})", row.name);
    let mut finish = format!("submit(backend, Call::{call})");
    for param in &row.params {
        let name = &param.name;
        match (param.role.as_str(), field(param)) {
            ("null", _) => first += &format!("absent({name}, {name:?})?;\n"),
            ("info", _) => first += &format!("unsafe {{ ffi::put({name} as *mut i32, 0) }}?;\n"),
            ("out", _) => {
                finish = format!(
                    "Ok(unsafe {{ ffi::put({name} as *mut usize, measure(backend, Query::{call})?) }}?)"
                )
            }
            ("device", _) => first += &format!("let {name} = Address({name} as u64);\n"),
            ("result", _) => {
                finish = format!(
                    "unsafe {{ with_result(handle, {name}, {}, |handle, {name}| {finish}) }}",
                    expression(param)
                )
            }
            ("scalar", _) => {
                last += &format!(
                    "let {name} = unsafe {{ Scalar::read({name}, {}) }}?;\n",
                    expression(param)
                )
            }
            ("pack", _) => {
                first += &format!("let {name} = unsafe {{ pack({name}, &executionPlan) }}?;\n")
            }
            (_, Some(kind)) if param.object().is_some() => {
                first += &format!("let {name} = unsafe {{ <{kind}>::find({name}) }}?;\n")
            }
            _ => {}
        }
    }
    let element = if row.letters.is_empty() { "" } else { "element: Element, " };
    format!(
        "pub unsafe fn {}(backend: &dyn Backend, {element}{}) -> Outcome<()> {{\n{first}{last}{finish}\n}}\n",
        row.name,
        row.declaration()
    )
}

pub fn exports(rows: &[Row], refused: &[Refused]) -> String {
    let mut source = String::new();
    for row in rows {
        for (index, (symbol, letter)) in (row.first..).zip(row.symbols()) {
            let function = match row.is_local() {
                true => format!("local::{symbol}"),
                false => format!("entries::{}", row.name),
            };
            let backend = if row.class == "local" { "" } else { "BACKEND, " };
            let element = letter.map_or(String::new(), |letter| format!("Element::{letter}, "));
            let (result, finish) = match row.result {
                Some(result) => (result, "unwrap_or_default()"),
                None => ("i32", "err().unwrap_or(0)"),
            };
            source += &format!(
                "#[unsafe(no_mangle)] unsafe extern \"C\" fn {symbol}({}) -> {result} {{\n\
                 guard({index}, &mut || unsafe {{ {function}({backend}{element}{}) }}).{finish}\n}}\n",
                row.declaration(),
                row.list(|param| param.name.clone()),
            );
        }
    }
    // A C caller cleans up after its own arguments, so one signature serves for all.
    for Refused { title, status, symbols } in refused {
        for symbol in symbols {
            source += &format!(
                "#[unsafe(no_mangle)] extern \"C\" fn {symbol}() -> i32 {{ refuse(BACKEND, {title:?}, {symbol:?}); {status} }}\n"
            );
        }
    }
    format!(
        "/// Exports every call of the table, those that are refused too, over a `&'static dyn Backend`.\n\
         #[macro_export] macro_rules! export {{ ($backend:expr) => {{\n\
         const BACKEND: &dyn $crate::Backend = $backend;\n\
         #[allow(non_snake_case, unused_unsafe, clippy::all, clippy::undocumented_unsafe_blocks, reason = \"generated\")]\n\
         mod exports {{\nuse super::BACKEND;\n\
         use $crate::{{Element, Heuristic, entries, local, guard::{{guard, refuse}}}};\n{source}}}\n}} }}\n"
    )
}
