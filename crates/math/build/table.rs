//! Reads the table's text. `calls.txt` starts with the grammar, and a malformed row fails the build.

pub struct Row {
    /// The variant of `Library`.
    pub library: &'static str,
    pub title: String,
    pub class: String,
    /// That of its struct. Empty for a row that has a function in `local`.
    pub name: String,
    /// The Rust type of what it returns, if that is not a status.
    pub result: Option<&'static str>,
    pub letters: String,
    pub pattern: String,
    pub params: Vec<Param>,
    /// The place of its first symbol among all.
    pub first: usize,
}

pub struct Param {
    pub role: String,
    /// The C type less its `const` and stars.
    pub base: String,
    pub is_const: bool,
    pub is_pointer: bool,
    pub name: String,
    pub expression: Option<String>,
}

/// The calls of one library that are refused.
pub struct Refused {
    pub title: String,
    pub status: String,
    pub symbols: Vec<String>,
}

/// Each line that is not a comment, with the title of its group.
pub fn lines(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let mut group = "";
    text.lines().filter_map(move |line| {
        group = line.strip_prefix("## ").unwrap_or(group);
        (!line.is_empty() && !line.starts_with('#')).then_some((group, line))
    })
}

pub fn rows(text: &str) -> Vec<Row> {
    let mut rows: Vec<Row> = Vec::new();
    for (title, line) in lines(text) {
        let first = rows.last().map_or(0, |last| last.first + last.symbols().len());
        rows.push(row(title, line, first).unwrap_or_else(|| panic!("`{line}` is malformed")));
    }
    rows
}

pub fn refused(text: &str) -> Vec<Refused> {
    let lines = Vec::from_iter(lines(text));
    let group = |lines: &[(&str, &str)]| {
        let (title, status) = lines[0].0.split_once(' ').expect("a title and a status");
        let symbols = lines.iter().flat_map(|(_, line)| line.split(' ')).map(String::from);
        Refused { title: title.into(), status: status.into(), symbols: symbols.collect() }
    };
    lines.chunk_by(|one, other| one.0 == other.0).map(group).collect()
}

fn row(title: &str, line: &str, first: usize) -> Option<Row> {
    let (head, params) = line.strip_suffix(')')?.split_once('(')?;
    let words = Vec::from_iter(head.split(' '));
    let (name, letters, result) = match words[..words.len() - 1] {
        ["local" | "custom"] => ("", "", None),
        ["local" | "custom", "size_t"] => ("", "", Some("usize")),
        ["local" | "custom", "void"] => ("", "", Some("()")),
        ["cached" | "queued", name] => (name, "", None),
        ["queued", name, letters] => (name, letters, None),
        _ => return None,
    };
    let libraries = [("cuBLAS", "Blas"), ("cuBLASLt", "Lt"), ("cuDNN", "Dnn")];
    Some(Row {
        library: libraries.iter().find(|(known, _)| *known == title)?.1,
        title: title.into(),
        class: words[0].into(),
        name: name.into(),
        result,
        letters: letters.into(),
        pattern: (*words.last()?).into(),
        params: params.split(", ").filter(|it| !it.is_empty()).map(param).collect::<Option<_>>()?,
        first,
    })
}

fn param(text: &str) -> Option<Param> {
    const ROLES: [&str; 9] =
        ["device", "scalar", "result", "info", "out", "optional", "null", "plan", "pack"];
    let (text, expression) = match text.strip_suffix(']').and_then(|text| text.split_once('[')) {
        Some((text, expression)) => (text, Some(expression.to_owned())),
        None => (text, None),
    };
    let (role, text) =
        text.split_once(' ').filter(|it| ROLES.contains(&it.0)).unwrap_or(("", text));
    let (base, declarator) = text.rsplit_once(' ')?;
    Some(Param {
        role: role.into(),
        base: base.trim_start_matches("const ").into(),
        is_const: base.starts_with("const "),
        is_pointer: declarator.starts_with('*'),
        name: match declarator.rsplit('*').next()? {
            "type" => "r#type".into(),
            name => name.into(),
        },
        expression,
    })
}

impl Row {
    /// Each call that the row stands for, with its letter.
    pub fn symbols(&self) -> Vec<(String, Option<char>)> {
        if self.letters.is_empty() {
            return vec![(self.pattern.clone(), None)];
        }
        let symbol = |letter: char| (self.pattern.replace('?', &letter.to_string()), Some(letter));
        self.letters.chars().map(symbol).collect()
    }

    pub fn is_local(&self) -> bool {
        self.name.is_empty()
    }

    pub fn list(&self, item: impl Fn(&Param) -> String) -> String {
        self.params.iter().map(|param| item(param) + ", ").collect()
    }

    /// The parameters as a C function has them. Only a local call follows pointers that are not scalars.
    pub fn declaration(&self) -> String {
        self.list(|param| format!("{}: {}", param.name, self.c_type(param)))
    }

    pub fn c_type(&self, param: &Param) -> String {
        match (param.is_pointer, self.is_local(), param.is_const) {
            (false, ..) => param.c_base().into(),
            (true, false, _) => "usize".into(),
            (true, true, true) => format!("*const {}", param.c_base()),
            (true, true, false) => format!("*mut {}", param.c_base()),
        }
    }
}

impl Param {
    /// The value that a handle or descriptor of this type stands for.
    pub fn object(&self) -> Option<&'static str> {
        Some(match self.base.as_str() {
            "cublasHandle_t" => "Blas",
            "cublasLtHandle_t" => "Lt",
            "cudnnHandle_t" => "Dnn",
            "cublasLtMatrixLayout_t" => "Layout",
            "cublasLtMatmulDesc_t" => "MatmulDesc",
            "cublasLtMatmulPreference_t" => "Preference",
            "cublasLtMatmulAlgo_t" => "Algo",
            "cudnnTensorDescriptor_t" => "Tensor",
            "cudnnBackendDescriptor_t" if self.role == "pack" => "Pack",
            "cudnnBackendDescriptor_t" => "Plan",
            "cudaStream_t" => "Stream",
            _ => return None,
        })
    }

    pub fn c_base(&self) -> &'static str {
        match self.base.as_str() {
            _ if self.object().is_some() || self.role == "null" => "usize",
            "size_t" => "usize",
            "long long" | "int64_t" => "i64",
            "uint64_t" => "u64",
            "double" => "f64",
            "char" => "std::ffi::c_char",
            "void" => "std::ffi::c_void",
            "cublasLtMatmulHeuristicResult_t" => "Heuristic",
            // `int`, and the enumerations.
            _ => "i32",
        }
    }
}
