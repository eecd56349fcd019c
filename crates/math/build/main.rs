//! Generates this crate's repetitive code from the math libraries' part of the API table.

mod calls;
mod constants;
mod coverage;
mod exports;
mod table;

use std::path::{Path, PathBuf};
use std::{env, fs};

const TABLE: &str = "../apigen/table/math";

fn main() {
    println!("cargo::rerun-if-changed={TABLE}");
    let read = |name| fs::read_to_string(Path::new(TABLE).join(name)).expect("the table is there");
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let write =
        |name, text: String| fs::write(folder.join(name), text).expect("OUT_DIR is writable");

    let (rows, refused) = (table::rows(&read("calls.txt")), table::refused(&read("refused.txt")));
    write("constants.rs", constants::generate(&read("constants.txt")));
    write("calls.rs", calls::structs(&rows));
    write("native.rs", calls::native(&rows));
    write("entries.rs", exports::entries(&rows));
    write("exports.rs", exports::exports(&rows, &refused));
    write("coverage.md", coverage::generate(&rows, &refused));
}
