//! Generates the constants, and for each group of attributes a function that says how one may be set.

use crate::table::lines;

pub fn generate(text: &str) -> String {
    let mut source = String::new();
    for group in Vec::from_iter(lines(text)).chunk_by(|one, other| one.0 == other.0) {
        let mut arms = String::new();
        for entry in group.iter().flat_map(|(_, line)| line.split(' ')) {
            let (name, rest) =
                entry.split_once('=').unwrap_or_else(|| panic!("`{entry}` has no ="));
            let parts = Vec::from_iter(rest.split(':'));
            source += &format!("pub const {name}: i32 = {};\n", parts[0]);
            let form = match parts[1..] {
                [] => continue,
                [bytes, default] => {
                    format!("Form::Number {{ bytes: {bytes}, default: {default} }}")
                }
                [word] => format!("Form::{}{}", word[..1].to_uppercase(), &word[1..]),
                _ => panic!("`{entry}` is malformed"),
            };
            arms += &format!("{name} => {form},\n");
        }
        if let Some(kind) = group[0].0.strip_suffix(" attributes") {
            source += &format!(
                "pub(crate) fn {}_form(attribute: i32) -> Option<Form> {{\n\
                 Some(match attribute {{\n{arms}_ => return None,\n}})\n}}\n",
                kind.to_lowercase()
            );
        }
    }
    source
}
