//! Generates the exports, the error names and `cudaDeviceProp` from the files in `table/`.

use gpupool_apigen::emit;

const CALLS: &str = include_str!("table/calls.txt");
const UNSUPPORTED: &str = include_str!("table/unsupported.txt");
const ERRORS: &str = include_str!("table/errors.txt");
const PROPERTIES: &str = include_str!("table/properties.txt");

fn main() {
    emit("exports.rs", &rows(CALLS).chain(rows(UNSUPPORTED)).map(exports).collect::<String>());
    emit("errors.rs", &format!("[{}]", rows(ERRORS).map(error).collect::<String>()));
    emit("properties.rs", &(properties("12") + &properties("13")));
    // Programs' exit handlers call it, so it must never be unloaded.
    println!(
        "cargo::rustc-cdylib-link-arg=-Wl,-soname,libgpupool-runtime.so,-Bsymbolic,-z,nodelete"
    );
}

fn rows(table: &str) -> impl Iterator<Item = &str> {
    table.lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
}

/// A C type in Rust. A type that is only passed on behind a pointer needs no name here.
fn rust_type(c: &str) -> String {
    let c = c.trim();
    if let Some(pointee) = c.strip_suffix('*').map(str::trim) {
        let constant = match pointee.contains('*') {
            true => pointee.strip_suffix("const"),
            false => pointee.strip_prefix("const "),
        };
        let kind = if constant.is_some() { "const" } else { "mut" };
        return format!("*{kind} {}", rust_type(constant.unwrap_or(pointee)));
    }
    let name = match c.trim_start_matches("struct ") {
        "int" => "c_int",
        "char" => "c_char",
        "float" => "f32",
        "size_t" => "usize",
        "unsigned long long" => "u64",
        "unsigned int" | "cudaError_t" => "c_uint",
        name if name.starts_with("enum ") => "c_uint",
        "cudaStream_t" => "CUstream",
        "cudaKernel_t" => "CUkernel",
        "cudaFunction_t" => "CUfunction",
        "cudaMemPool_t" => "CUmemoryPool",
        "cudaGraph_t" => "CUgraph",
        "cudaGraphExec_t" => "CUgraphExec",
        "cudaExecutionContext_t" => "CUgreenCtx",
        "cudaEvent_t" | "cudaGraphNode_t" | "cudaLibrary_t" | "cudaUserObject_t" => "usize",
        "cudaDevResourceDesc_t" | "cudaHostFn_t" | "cudaStreamCallback_t" => "usize",
        "cudaIpcMemHandle_t" => "CUipcMemHandle",
        "cudaIpcEventHandle_t" => "CUipcEventHandle",
        "cudaMemLocation" => "CUmemLocation",
        "cudaGraphInstantiateParams" => "CUDA_GRAPH_INSTANTIATE_PARAMS",
        name @ ("dim3" | "cudaExtent" | "cudaPitchedPtr" | "cudaChannelFormatDesc") => name,
        name @ ("cudaMemcpy3DParms" | "cudaMemcpy3DPeerParms" | "cudaMemcpyAttributes") => name,
        name @ ("cudaLaunchConfig_t" | "cudaKernelNodeParams") => name,
        name @ ("cudaFuncAttributes" | "cudaPointerAttributes") => name,
        _ => "c_void",
    };
    name.to_owned()
}

/// A row's functions. Each is exported as `gpupool[MAJOR]_NAME`, to which the fronts jump.
fn exports(row: &str) -> String {
    let (declaration, target) = row.split_once(" = ").unwrap_or((row, ""));
    let (declaration, returned) = declaration.split_once(" -> ").unwrap_or((declaration, ""));
    let (head, parameters) = declaration.split_once('(').unwrap_or((declaration, ""));
    let words: Vec<_> = head.split(' ').collect();
    let (needs, name) = (words[0], words[words.len() - 1]);
    let flag = |choices: [&'static str; 2]| choices.into_iter().find(|word| words.contains(word));
    let (major, suffix) = (flag(["12", "13"]).unwrap_or(""), flag(["ptds", "ptsz"]));
    let parameters: Vec<_> = (parameters.trim_end_matches(')').split_terminator(", "))
        .map(|text| text.split_at(text.rfind([' ', '*']).expect("a type and a name") + 1))
        .map(|(c, name)| (if name == "fn" || name == "type" { "it" } else { name }, rust_type(c)))
        .collect();
    assert!(parameters.iter().all(|(_, rust)| rust != "c_void"), "an unknown type in: {row}");
    let signature: String = parameters.iter().map(|(name, to)| format!("{name}: {to},")).collect();
    let stream = parameters.iter().find(|(_, rust)| rust == "CUstream").map(|(name, _)| *name);
    let returned = match returned {
        "" => "c_uint".to_owned(),
        "void" => "()".to_owned(),
        other => rust_type(other),
    };

    let function = |symbol: String, default: &str| {
        let mut arguments: Vec<_> = parameters.iter().map(|(name, _)| name.to_string()).collect();
        let mut setup = String::new();
        match (suffix, stream) {
            (None, _) => {}
            (Some(_), Some(stream)) => setup = format!("let {stream} = {stream}.or({default});"),
            (Some("ptds"), None) => arguments.push(format!("Order::Blocking({default})")),
            (Some(_), None) => arguments.push(default.to_owned()),
        }
        let call = match target {
            _ if target.contains('(') => format!("call!({target})"),
            _ if target.contains("::") => format!("{target}({})", arguments.join(",")),
            _ => format!("call!({target}({}))", arguments.join(",")),
        };
        let body = match needs {
            "unsupported" => format!("error::guard(|| Err(error::refuse(\"{name}\")))"),
            "raw" => format!("error::contain(|| unsafe {{ {call} }})"),
            "nothing" => format!("error::guard(|| unsafe {{ {call} }})"),
            "driver" | "context" => format!("context::with_{needs}(&|| unsafe {{ {call} }})"),
            _ => panic!("an unknown first word in: {row}"),
        };
        format!(
            "#[unsafe(no_mangle)] unsafe extern \"C\" fn gpupool{major}_{symbol}({signature}) \
             -> {returned} {{ {setup} {body} }}\n"
        )
    };
    let own = suffix.map(|suffix| function(format!("{name}_{suffix}"), "CUstream::PER_THREAD"));
    function(name.to_owned(), "CUstream::NULL") + &own.unwrap_or_default()
}

fn error(row: &str) -> String {
    let fields: Vec<_> = row.splitn(3, ' ').collect();
    let (code, name) = (fields[0], fields[1]);
    let mut words = String::new();
    let mut follows_lowercase = false;
    for letter in name.trim_start_matches("cudaError").chars() {
        if letter.is_uppercase() && follows_lowercase {
            words.push(' ');
        }
        follows_lowercase = letter.is_lowercase();
        words.push(letter.to_ascii_lowercase());
    }
    format!("({code}, c\"{name}\", c\"{}\"),\n", fields.get(2).unwrap_or(&words.as_str()))
}

/// One version's fields, each as whether it is a `size_t`, and its attribute. An array is so many fields.
fn properties(major: &str) -> String {
    let mut fields = String::new();
    for row in rows(PROPERTIES) {
        let row = row.strip_prefix(major).unwrap_or(row).trim_start();
        let words: Vec<_> = row.split(' ').collect();
        if words[0].parse::<u8>().is_err() {
            for attribute in &words[2..] {
                fields +=
                    &format!("({}, CU_DEVICE_ATTRIBUTE_{attribute}),\n", words[0] == "size_t");
            }
        }
    }
    format!("const FIELDS_{major}: &[(bool, CUdevice_attribute)] = &[{fields}];\n")
}
