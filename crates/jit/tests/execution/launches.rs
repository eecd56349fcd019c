//! Loading programs and launching their kernels.

use std::sync::mpsc;

use gpupool_jit::{CompileError, Kernel, Launch, LaunchError, Parameter, Program, VariableSpace};

use crate::harness::{Device, compile_error, line_of, module};

#[test]
fn a_program_describes_its_kernels_and_variables() {
    let declarations = ".const .u32 fixed[3]; .global .align 16 .b8 bytes[5]; .shared .u32 used[7];
        .shared .u32 unused[9];
        .func helper() { .local .u32 scratch[6]; st.shared.u32 [used], 1; st.local.u32 [scratch], 1; ret; }
        .entry mixed(.param .u8 a, .param .f64 b, .param .align 4 .b8 c[6]) .maxntid 64, 2 { call helper; }";
    let program = Program::load(&module(declarations, ""), None).unwrap();
    assert_eq!((program.ptx_version(), program.target()), ((8, 0), 80));
    let index = program.kernel_index("mixed").unwrap();
    let (info, memory) = (&program.kernels()[index], program.footprint(index).unwrap());
    let parameters = [(0, 1), (8, 8), (16, 6)].map(|(offset, size)| Parameter { offset, size });
    assert_eq!(info.parameters, parameters);
    let sizes = [info.parameter_bytes, memory.shared_bytes, memory.local_bytes, info.const_bytes];
    assert_eq!((sizes, info.max_threads), ([22, 28, 24, 12], Some([64, 2, 1])));
    let variables = program.variables().iter().map(|v| (&*v.name, v.space, v.size, v.alignment));
    let expected =
        [("fixed", VariableSpace::Const, 12, 4), ("bytes", VariableSpace::Global, 5, 16)];
    assert_eq!(variables.collect::<Vec<_>>(), expected);
}

#[test]
fn invalid_text_fails_to_load() {
    let error = |text: &str| Program::load(text, None).err().unwrap();
    assert!(!error("not PTX").version_too_new);
    assert!(error(&module("", "").replace("8.0", "99.0")).version_too_new);
    let huge = error(&module(".shared .b8 huge[2000000];", "st.shared.u8 [huge], 1;"));
    assert!(huge.to_string().contains("2000000 bytes of shared memory"), "{huge}");
}

#[test]
fn an_unimplemented_instruction_fails_only_its_kernel() {
    let text = module(".entry exotic() { .reg .b32 a;\nvshl.u32.u32.u32.wrap a, a, a; }", "");
    let program = Program::load(&text, None).unwrap();
    let what = "`vshl.u32.u32.u32.wrap`".into();
    let expected = CompileError::Unsupported { line: line_of(&text, "vshl"), what };
    assert_eq!(program.compile(program.kernel_index("exotic").unwrap()), Err(expected));
    program.compile(program.kernel_index("main").unwrap()).unwrap();
}

#[test]
fn nothing_in_an_instruction_is_passed_over() {
    let cases = [
        ("add.wide.u32 %r1, %r1, %r1;", "`add.wide.u32` is not implemented"),
        ("add.sat.u32 %r1, %r1, %r1;", "`add.sat.u32` is not implemented"),
        ("ld.u32 %r1, [%own], %d0;", "too many operands"),
        ("setp.eq.and.u32 %p0, %r1, %r1;", "too few operands"),
        (".local .b8 big[600000]; st.local.u8 [big], 1;", "local memory over 524288 bytes"),
    ];
    for (body, expected) in cases {
        let error = compile_error("", body).to_string();
        assert!(error.contains(expected), "{body} gives {error}");
    }
}

#[test]
fn impossible_launches_are_refused() {
    let kernel = Device::new(1).kernel("", "");
    let fine = Launch::new([1; 3], [1; 3], &[0; 8]);
    let launches = [
        Launch { block: [1025, 1, 1], ..fine },
        Launch { block: [65536, 65536, 1], ..fine },
        Launch { block: [1, 0, 1], ..fine },
        Launch { grid: [0, 1, 1], ..fine },
        Launch { grid: [1, 65536, 1], ..fine },
        Launch { dynamic_shared_bytes: u32::MAX, ..fine },
        Launch { parameters: &[0; 7], ..fine },
    ];
    for launch in launches {
        assert!(matches!(kernel.run(&launch), Err(LaunchError::Invalid(_))), "{launch:?}");
    }
    assert_eq!(kernel.run(&fine), Ok(Ok(())));
}

#[test]
fn instances_of_one_program_have_their_own_variables() {
    let text = module(
        ".global .u32 count = 10;",
        "atom.global.add.u32 %r1, [count], 1; st.u32 [%out], %r1;",
    );
    let program = Program::load(&text, None).unwrap();
    let device = Device::new(1);
    let [first, second] = [(); 2].map(|()| device.instantiate(&program));
    let seen = [&first, &first, &second].map(|kernel| {
        device.start(kernel, 1, 1).wait().unwrap();
        device.words()[0]
    });
    assert_eq!(seen, [10, 11, 10]);
}

#[test]
fn a_callback_can_launch_the_next_grid() {
    fn chain(kernel: &Kernel, buffer: [u8; 8], left: u32, finished: mpsc::Sender<()>) {
        let next = kernel.clone();
        let done = move |outcome: Result<_, _>| match outcome.map(|()| left).unwrap() {
            1 => finished.send(()).unwrap(),
            _ => chain(&next, buffer, left - 1, finished),
        };
        kernel.launch(&Launch::new([3, 1, 1], [2, 1, 1], &buffer), done).unwrap();
    }
    let device = Device::new(6);
    let kernel = device.kernel("", "ld.u32 %r1, [%own]; add.u32 %r1, %r1, 1; st.u32 [%own], %r1;");
    let (finished, wait) = mpsc::channel();
    chain(&kernel, device.address(0).to_le_bytes(), 2000, finished);
    wait.recv().unwrap();
    assert_eq!(device.words(), [2000; 6]);
}
