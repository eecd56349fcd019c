//! Modules so large that a kernel's body is parsed only when it is used.

use gpupool_jit::{CompileError, Instance, Program};
use gpupool_ptx::limits::EAGER_BYTES;

use crate::harness::{Device, line_of, module};

fn large(declarations: &str, body: &str) -> String {
    module(&format!("// {}\n{declarations}", "x".repeat(EAGER_BYTES)), body)
}

#[test]
fn an_invalid_kernel_fails_the_load_of_a_small_module_and_only_itself_in_a_large_one() {
    let others = ".entry braces() { // }\n /* { \n */ { ret; } }
        .entry quoted() { .pragma \"}\"; ret; }
        .entry broken() {\n .shared .u32 lost; {\n nonsense; } }";
    let body = ".shared .u32 cell[3]; st.shared.u32 [cell], 1;\ntrap;";
    assert!(Program::load(&module(others, body), None).is_err());
    let text = large(others, body);
    let program = Program::load(&text, None).unwrap();
    let index = |name| program.kernel_index(name).unwrap();
    let what = "unknown instruction `nonsense`".into();
    let error = CompileError::Invalid { line: line_of(&text, "nonsense"), what };
    assert_eq!(program.compile(index("broken")), Err(error));
    assert_eq!(["braces", "quoted"].map(|name| program.compile(index(name))), [Ok(()), Ok(())]);
    assert_eq!(program.footprint(index("main")).unwrap().shared_bytes, 12);
    let device = Device::new(1);
    let fault = device.start(&device.instantiate(&program), 1, 1).fault();
    assert_eq!(fault.line, line_of(&text, "trap"));
    assert!(Program::load(&large(".entry open() { {", ""), None).is_err());
}

#[test]
fn a_variable_inside_a_kernel_gets_its_memory() {
    for declaration in [".global .u32", ".align 4 .const .u32"] {
        let body = format!("{declaration} inner = 77; ld.u32 %r1, [inner]; st.u32 [%out], %r1;");
        let device = Device::new(1);
        let kernel = device.instantiate(&Program::load(&large("", &body), None).unwrap());
        device.start(&kernel, 1, 1).wait().unwrap();
        assert_eq!(device.words(), [77]);
    }
}

#[test]
fn a_pointer_may_come_from_a_kernel_that_has_not_been_read() {
    let declarations = ".func (.reg .b32 answer) target() { mov.u32 answer, 42; ret; }
        .entry publish(.param .u64 buffer) { .reg .b64 out, pointer;
            ld.param.u64 out, [buffer]; mov.u64 pointer, target; st.u64 [out], pointer; }";
    let body = "ld.u64 %d0, [%out]; kind: .callprototype (.reg .b32 _) _ ();
        call (%r1), %d0, (), kind; st.u32 [%out+8], %r1;";
    let (device, program) = (Device::new(3), Program::load(&large(declarations, body), None));
    let instance = Instance::new(&program.unwrap(), &device.space, &[]);
    let [publish, main] = ["publish", "main"].map(|name| instance.kernel(name).unwrap());
    main.compile().unwrap();
    [publish, main].iter().for_each(|kernel| device.start(kernel, 1, 1).wait().unwrap());
    assert_eq!(device.words()[2], 42);
}
