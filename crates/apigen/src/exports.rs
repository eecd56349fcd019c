//! Generates the C exports of a driver library, and its `cuGetProcAddress` table.
//!
//! The library has a module `calls` with one function for each implemented row, named as its symbol, taking its
//! parameters and returning `CudaResult<()>`. Where a call has a per-thread variant, a null stream has been replaced
//! by `CUstream::LEGACY` or `CUstream::PER_THREAD`; a call with no stream parameter gets that as a last argument.

use crate::row::Capture;
use crate::{Class, Glue, Row, Table};

/// Calls that are the same in every library, and so are served by `gpupool_api::export`.
const SHARED: [&str; 3] = ["cuGetErrorName", "cuGetErrorString", "cuGetExportTable"];

/// Which library the exports are for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Library {
    /// Calls with generated glue go to `crate::forward`, and all pass through `crate::observer`.
    Client,
    /// Every call goes to `crate::calls`.
    Device,
}

/// Writes `exports.rs` and has the library linked as `libcuda.so.1`.
pub fn build(library: Library) {
    crate::emit("exports.rs", &generate(&crate::table(), library));
    // Binding symbols locally keeps `cuGetProcAddress` right when a process holds two drivers. Threads of ours outlive
    // any `dlclose`, so the library stays loaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete");
}

fn generate(table: &Table, library: Library) -> String {
    let mut source = String::from(
        "#[allow(non_snake_case, clippy::all, clippy::undocumented_unsafe_blocks, unused_unsafe, unused_variables, reason = \"generated\")]\n\
         mod exports {\nuse std::ffi::*;\nuse gpupool_api::{*, export::{self, Entry}};\n",
    );
    let mut entries = String::new();
    for (index, row) in table.rows.iter().enumerate() {
        let legacy = (row.symbol.clone(), row.version, false);
        let per_thread = row
            .per_thread
            .as_ref()
            .map(|it| (format!("{}_{}", row.symbol, it.suffix), it.version, true));
        for (symbol, version, per_thread) in std::iter::once(legacy).chain(per_thread) {
            let (declaration, body) = (row.declaration(), body(row, index, library, per_thread));
            source += &format!(
                "#[unsafe(no_mangle)] pub unsafe extern \"C\" fn {symbol}({declaration}) -> CUresult {{ {body} }}\n"
            );
            entries += &format!(
                "Entry {{ name: \"{}\", version: {version}, per_thread: {per_thread}, address: {symbol} as *const c_void }},\n",
                row.name()
            );
        }
    }
    source + &format!("static ENTRIES: &[Entry] = &[\n{entries}];\n}}\n")
}

/// The checks that keep a call out of a capture. Only a call that is known to be captured goes without.
fn guards(row: &Row, default: &str) -> String {
    let Capture { captured, observes, is_unsafe } = row.capture;
    if captured || row.group.starts_with("Graphs") {
        return String::new();
    }
    let named = |c_type: &'static str| {
        row.params.iter().filter(move |param| param.c_type == c_type).map(|param| &param.name)
    };
    let mut guards = Vec::new();
    if observes || matches!(row.class, Class::Queued | Class::Blocking) {
        let check = if row.group == "Memory pools" { "allocation" } else { "stream" };
        guards.extend(named("CUstream").map(|name| (check, format!("{name}.or({default})"))));
        guards.extend(row.takes_default_stream().then(|| ("stream", default.to_owned())));
    }
    if observes {
        guards.extend(named("CUevent").map(|name| ("event", name.clone())));
    }
    if observes && guards.is_empty() {
        guards
            .push(("context", named("CUcontext").next().map_or("CUcontext::NULL", |it| it).into()));
    }
    guards.extend(is_unsafe.then(|| ("mode", String::new())));
    let check = |(what, argument)| {
        format!("gpupool_graph::guard::{what}::<crate::graph::Host>({argument})?; ")
    };
    guards.into_iter().map(check).collect()
}

fn body(row: &Row, index: usize, library: Library, per_thread: bool) -> String {
    if row.class == Class::Unsupported || (row.class, library) == (Class::Direct, Library::Client) {
        return format!("export::refuse(\"{}\").code()", row.symbol);
    }
    let default = if per_thread { "CUstream::PER_THREAD" } else { "CUstream::LEGACY" };
    let mut arguments = row.list(|param| match param.c_type.as_str() {
        "CUstream" if row.per_thread.is_some() => format!("{}.or({default})", param.name),
        _ => param.rust_name(),
    });
    if row.takes_default_stream() {
        arguments += &format!(", {default}");
    }
    let symbol = row.same_as.as_deref().unwrap_or(&row.symbol);
    let call = if row.group.starts_with("Graphs") {
        format!("gpupool_graph::calls::{symbol}::<crate::graph::Host>({arguments})")
    } else if row.group == "Managed memory: hints" {
        format!("managed::{symbol}::<crate::calls::Managed>({arguments})")
    } else if row.group == "The error log" {
        format!("logs::{symbol}({arguments})")
    } else if row.name() == "cuGetProcAddress" {
        format!("export::{symbol}(ENTRIES, {arguments})")
    } else if SHARED.contains(&symbol) {
        format!("export::{symbol}({arguments})")
    } else if library == Library::Client && row.glue == Glue::Generated {
        format!("crate::forward::{symbol}({arguments})")
    } else {
        format!("crate::calls::{symbol}({arguments})")
    };
    let call = guards(row, default) + &call;
    let is_local = row.class == Class::Local;
    match library {
        Library::Client => format!(
            "export::guard(|| crate::observer::watch({index}, \"{}\", {is_local}, || unsafe {{ {call} }}))",
            row.symbol
        ),
        Library::Device => format!("export::guard(|| unsafe {{ {call} }})"),
    }
}
