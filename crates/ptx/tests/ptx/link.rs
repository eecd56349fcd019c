//! Linking, judged by what the output parses to.

use gpupool_ptx::*;

use crate::{TOUR, function, module, variable};

const CALLER: &str = ".extern .func f(); .visible .entry k() { call f; }";

fn link_texts(texts: &[impl AsRef<str>]) -> Result<String, LinkError> {
    let inputs = ["a", "b", "c", "d"].into_iter().zip(texts);
    link(&inputs.map(|(name, text)| LinkInput { name, text: text.as_ref() }).collect::<Vec<_>>())
}

fn linked(items: &[&str]) -> Result<Module, LinkError> {
    let texts: Vec<_> = items.iter().map(|items| module(items)).collect();
    Ok(parse(&link_texts(&texts)?).unwrap())
}

fn instructions<'a>(module: &'a Module, name: &str) -> &'a [Instruction] {
    &function(module, name).body.as_ref().unwrap().instructions
}

fn first_byte(variable: &Variable) -> u8 {
    variable.initializer.as_ref().unwrap().bytes[0]
}

#[test]
fn one_input_is_unchanged() {
    assert_eq!(link_texts(&[TOUR]).unwrap(), TOUR);
}

#[test]
fn every_construct_survives() {
    let (before, after) =
        (parse(TOUR).unwrap(), parse(&link_texts(&[TOUR, &module("")]).unwrap()).unwrap());
    let code = |module| {
        let lineless = |i: &Instruction| Instruction { line: 0, ..i.clone() };
        instructions(module, "tour").iter().map(lineless).collect::<Vec<_>>()
    };
    let data = |module: &Module| {
        module.variables.iter().map(|v| Variable { line: 0, ..v.clone() }).collect::<Vec<_>>()
    };
    assert_eq!(code(&before), code(&after));
    assert_eq!(data(&before), data(&after));
    assert_eq!(function(&after, "double").alias_of, Some(FunctionId(1)));
}

#[test]
fn the_strongest_definition_wins_in_any_order() {
    let weak = ".weak .func f() { trap; } .weak .global .u8 v = 1;";
    let strong = ".visible .func f() { exit; } .visible .global .u8 v = 2;";
    for order in [[CALLER, weak, strong], [strong, weak, CALLER], [weak, CALLER, strong]] {
        let module = linked(&order).unwrap();
        assert_eq!(instructions(&module, "f")[0].mnemonic(), "exit");
        assert_eq!(first_byte(variable(&module, "v")), 2);
        assert_eq!((module.functions.len(), module.variables.len()), (2, 1));
    }
}

#[test]
fn the_first_weak_and_the_largest_common_definitions_win() {
    let first = ".weak .global .u8 w = 1; .common .global .u32 c[2];";
    let module = linked(&[first, ".weak .global .u8 w = 2; .common .global .u32 c[5];"]).unwrap();
    assert_eq!((first_byte(variable(&module, "w")), variable(&module, "c").size), (1, 20));
}

#[test]
fn private_names_stay_apart() {
    let user = |name: &str, linkage: &str, value: u8| {
        format!(
            "{linkage} .global .u8 v = {value};
             .visible .entry {name}() {{ .reg .b64 a; mov.u64 a, v; {{ .reg .b64 v; mov.u64 a, v; }} }}"
        )
    };
    let module =
        linked(&[&user("k1", "", 1), &user("k2", "", 2), &user("k3", ".visible", 3)]).unwrap();
    for (name, value) in [("k1", 1), ("k2", 2), ("k3", 3)] {
        let [global, shadowed] = instructions(&module, name) else { panic!("{module:?}") };
        let Operand::Symbol(Symbol::Variable(id), 0) = global.operands[1] else {
            panic!("{global:?}")
        };
        assert_eq!(first_byte(&module.variables[id.index()]), value);
        assert_eq!(shadowed.operands[1], Operand::Register(RegisterId(1)));
    }
    assert_eq!(first_byte(variable(&module, "v")), 3, "the visible one keeps its name");
}

#[test]
fn source_positions_keep_their_files() {
    let input = |name| format!(".entry {name}() {{ .loc 1 7 1\n ret; }} .file 1 \"{name}.cu\"");
    let module = linked(&[&input("x"), &input("y")]).unwrap();
    let file = |name| module.file_name(instructions(&module, name)[0].source.unwrap());
    assert_eq!((file("x"), file("y")), (Some("x.cu"), Some("y.cu")));
}

#[test]
fn the_header_covers_every_input() {
    let newer = ".version 8.0\n.target sm_90a\n.address_size 64\n";
    let text = link_texts(&[&module(""), newer]).unwrap();
    assert_eq!(text, ".version 8.5\n.target sm_90a\n.address_size 64\n");
    let error = link_texts(&[newer, ".version 8.8 .target sm_100 .address_size 64"]).unwrap_err();
    assert_eq!(error.to_string(), "a and b disagree on the target: sm_90a and sm_100");
}

#[test]
fn some_symbols_need_no_definition() {
    let provided = ".extern .func free(.param .b64 p); .extern .shared .align 4 .b8 s[];
                    .entry k() { .param .b64 p; st.shared.u8 [s], 0; call free, (p); }";
    let unreachable = ".extern .func f(); .visible .func unused() { call f; }";
    let module = linked(&[provided, unreachable, ".extern .shared .align 16 .b8 s[];"]).unwrap();
    assert_eq!(variable(&module, "s").align, 16);
}

#[test]
fn errors_name_the_symbol_and_the_inputs() {
    let f = ".visible .func f() {}";
    let cases: [(&[&str], &str); 8] = [
        (&[], "there is nothing to link"),
        (&[CALLER], "`f` is used by a but no input defines it"),
        (
            &[CALLER, ".extern .global .u8 v; .visible .func f() { st.global.u8 [v], 0; }"],
            "`v` is used by b but no input defines it",
        ),
        (&[f, CALLER, f], "`f` is defined in both a and c"),
        (
            &[CALLER, ".visible .func f(.param .b32 x) {}"],
            "b and a disagree on the signature of `f`",
        ),
        (&[CALLER, ".visible .global .u8 f;"], "b and a disagree on the kind of `f`"),
        (
            &[".visible .global .u8 v;", ".extern .global .u32 v;"],
            "a and b disagree on the size or state space of `v`",
        ),
        (&[f, "nonsense"], "b: line 4: expected a declaration, found `nonsense`"),
    ];
    for (inputs, message) in cases {
        assert_eq!(linked(inputs).unwrap_err().to_string(), message);
    }
}

/// An `ar` archive, whose members have short names.
fn archive(members: &[String]) -> Vec<u8> {
    let entry = |(index, text): (usize, &String)| {
        let (name, padding) = (format!("{index}.ptx/"), "\n".repeat(text.len() % 2));
        format!("{name:16}{:<12}{:<6}{:<6}{:<8}{:<10}`\n{text}{padding}", 0, 0, 0, 644, text.len())
    };
    format!("!<arch>\n{}", members.iter().enumerate().map(entry).collect::<String>()).into_bytes()
}

#[test]
fn an_archive_gives_only_the_members_that_are_needed() {
    let members = [
        module(".visible .func g() { ret; }"),
        "host code".into(),
        module(".visible .func unwanted() { ret; } .visible .entry k() { ret; }"),
        module(".extern .func g(); .visible .func f() { call g; }"),
    ];
    let link = |members: &[String]| {
        let archives = [Archive::new("lib.a", &archive(members)).unwrap()];
        link_with_archives(&[LinkInput { name: "main", text: &module(CALLER) }], &archives, 80)
    };
    let linked = parse(&link(&members).unwrap()).unwrap();
    let defined = linked.functions.iter().filter(|it| it.is_defined()).map(|it| &*it.name);
    assert_eq!(defined.collect::<Vec<_>>(), ["f", "k", "g"]);
    let missing = LinkError::Unresolved { symbol: "g".into(), input: "lib.a(2.ptx)".into() };
    assert_eq!(link(&members[1..]), Err(missing));
    assert!(Archive::new("lib.a", &archive(&members)[..100]).is_err());
    assert!(Archive::new("lib.a", b"not an archive").is_err());
}
