//! Generates `docs/library-coverage.md`.

use crate::table::{Refused, Row};

const INTRODUCTION: &str = "\
# Math library coverage

Generated from `crates/apigen/table/math` by `cargo run -p gpupool-math > docs/library-coverage.md`.

These calls are [forwarded](libraries.md) on the `shm` and `tcp` routes. The
[software device](software-math.md) computes only some of them.

| Class | What it costs |
|---|---|
| local | Nothing: it is answered in the program's own process. |
| cached | A round trip, the first time that a context is asked that question. |
| queued | It is sent without waiting. A result that goes to host memory still waits, as it does in cuBLAS. |
";

fn quoted(symbols: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(symbols.into_iter().map(|symbol| format!("`{symbol}`"))).join(" ")
}

pub fn generate(rows: &[Row], refused: &[Refused]) -> String {
    let mut page = String::from(INTRODUCTION);
    for group in rows.chunk_by(|one, other| one.title == other.title) {
        page += &format!("\n## {}\n\n| Calls | Class |\n|---|---|\n", group[0].title);
        for row in group {
            let symbols = quoted(row.symbols().into_iter().map(|(symbol, _)| symbol));
            page += &format!("| {symbols} | {} |\n", row.class.replace("custom", "cached"));
        }
    }
    page += "\n## Refused\n\nEach is named once on stderr and returns its library's status for what is not supported.\n";
    for Refused { title, symbols, .. } in refused {
        page += &format!("\n### {title}\n\n");
        page.extend(symbols.chunks(5).map(|line| quoted(line.iter().cloned()) + "\n"));
    }
    page
}
