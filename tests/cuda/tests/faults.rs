//! Each fault that the emulator must stop on, planted in a kernel that is otherwise right.

use emulated_gpu::counters::Work;
use emulated_gpu::gemm::{DataType, Gemm, Matrices};
use emulated_gpu::launch::{DEFAULT_SHARED_BYTES, Launch};
use emulated_gpu::memory::GlobalMemory;
use emulated_gpu::ptx::Module;

/// Reverses 64 words in place, through shared memory. Two warps exchange their halves.
const REVERSE: &str = "
.extern .shared .align 16 .b8 tile[];
.visible .entry reverse(.param .u64 words)
.maxntid 512, 1, 1
{
    .reg .pred %p<2>;
    .reg .b32 %r<9>;
    .reg .b64 %rd<4>;
    ld.param.u64 %rd1, [words];
    mov.u32 %r1, %tid.x;
    mul.wide.u32 %rd2, %r1, 4;
    add.s64 %rd3, %rd1, %rd2;
    ld.global.u32 %r2, [%rd3];
    mov.u32 %r3, tile;
    mad.lo.s32 %r4, %r1, 4, %r3;
    st.shared.u32 [%r4], %r2;
    bar.sync 0;
    xor.b32 %r5, %r1, 63;
    mad.lo.s32 %r6, %r5, 4, %r3;
    ld.shared.u32 %r7, [%r6];
    st.global.u32 [%rd3], %r7;
    ret;
}";

const STORE: &str = "st.shared.u32 [%r4], %r2;";

/// Runs the kernel on the words 0 to 63, with each of `edits` made to its text.
fn run(edits: &[(&str, &str)], adjust: fn(&mut Launch)) -> anyhow::Result<(Vec<u32>, Work)> {
    let mut ptx = REVERSE.to_owned();
    for (old, new) in edits {
        assert!(ptx.contains(old), "{old}");
        ptx = ptx.replace(old, new);
    }
    let mut memory = GlobalMemory::default();
    let address = memory.allocate(256)?;
    let words: Vec<u8> = (0..64u32).flat_map(u32::to_le_bytes).collect();
    memory.bytes(address, 256)?.copy_from_slice(&words);
    let kernel = Module::load(&ptx, &mut memory)?.kernel;
    let mut launch = Launch {
        grid: [1, 1, 1],
        block: [64, 1, 1],
        dynamic_shared_bytes: 256,
        max_dynamic_shared_bytes: DEFAULT_SHARED_BYTES,
        params: address.to_le_bytes().to_vec(),
    };
    adjust(&mut launch);
    launch.check_limits(&kernel)?;
    let work = launch.execute(&kernel, &mut memory, 0)?;
    let (words, _) = memory.bytes(address, 256)?.as_chunks();
    Ok((
        words.iter().copied().map(u32::from_le_bytes).collect(),
        work,
    ))
}

#[track_caller]
fn assert_stops(result: anyhow::Result<impl std::fmt::Debug>, expected: &[&str]) {
    let message = format!("{:#}", result.unwrap_err());
    for part in expected {
        assert!(message.contains(part), "`{part}` is not in: {message}");
    }
}

#[track_caller]
fn assert_edit_stops(edits: &[(&str, &str)], expected: &str) {
    assert_stops(run(edits, |_| {}), &["kernel reverse", "line ", expected]);
}

#[test]
fn the_kernel_without_a_fault_gives_its_values_and_counts() {
    let (words, work) = run(&[], |_| {}).unwrap();
    assert_eq!(words, Vec::from_iter((0..64).rev()));
    assert_eq!((work.instructions, work.bytes), (2 * 14, 2 * 256));
}

#[test]
fn an_unknown_opcode_modifier_or_operand_stops() {
    for (old, new) in [
        ("xor.b32", "lop3.b32"),
        ("add.s64", "add.cc.s64"),
        ("%tid.x", "%clock"),
    ] {
        assert_edit_stops(&[(old, new)], "unknown instruction");
    }
}

#[test]
fn an_access_out_of_bounds_stops() {
    for (old, new) in [
        ("%r2, [%rd3]", "%r2, [%rd3+4]"),
        ("[%rd3], %r7", "[%rd3+-4], %r7"),
        ("[%r4], %r2", "[%r4+4], %r2"),
        ("%r7, [%r6]", "%r7, [%r6+4]"),
        ("[words]", "[words+8]"),
        ("ld.global.u32 %r2, [%rd3]", "ld.local.u32 %r2, [%rd2]"),
    ] {
        assert_edit_stops(&[(old, new)], "out of bounds");
    }
}

#[test]
fn a_misaligned_access_stops() {
    for (old, new) in [
        ("%r2, [%rd3]", "%r2, [%rd3+2]"),
        ("ld.global.u32 %r2,", "ld.global.v2.u32 {%r2, %r8},"),
        ("[%r4], %r2", "[%r4+1], %r2"),
    ] {
        assert_edit_stops(&[(old, new)], "misaligned");
    }
}

#[test]
fn a_read_of_unwritten_shared_memory_stops() {
    let all_but_one = format!("setp.ne.u32 %p1, %r1, 40; @%p1 {STORE}");
    assert_edit_stops(&[(STORE, &all_but_one)], "unwritten shared memory");
}

#[test]
fn shared_memory_is_unwritten_again_in_the_next_block() {
    let first_block_only = format!("mov.u32 %r8, %ctaid.x; setp.eq.u32 %p1, %r8, 0; @%p1 {STORE}");
    let result = run(&[(STORE, &first_block_only)], |launch| launch.grid[0] = 2);
    assert_stops(result, &["block [1, 0, 0]", "unwritten shared memory"]);
}

#[test]
fn an_asynchronous_copy_arrives_only_at_its_wait() {
    let copy = "and.b32 %r8, %r1, 3; setp.eq.u32 %p1, %r8, 0;
        @%p1 cp.async.cg.shared.global [%r4], [%rd3], 16;";
    assert_edit_stops(&[(STORE, copy)], "not waited for");
    let waited = format!("{copy} cp.async.wait_all;");
    assert_eq!(run(&[(STORE, &waited)], |_| {}).unwrap().0[0], 63);
}

#[test]
fn a_race_in_shared_memory_stops() {
    let no_barrier = ("bar.sync 0;", "");
    // A read after another warp's write, and after another lane's.
    assert_edit_stops(
        &[no_barrier, ("xor.b32 %r5, %r1, 63", "and.b32 %r5, %r1, 31")],
        "race",
    );
    assert_edit_stops(&[no_barrier, ("%r1, 63", "%r1, 1")], "race");
    // A write after another warp's read, and after another thread's write.
    let overwrite = format!("setp.ge.u32 %p1, %r1, 32; @%p1 {STORE} ret;");
    assert_edit_stops(&[("ret;", &overwrite)], "another thread read it");
    assert_edit_stops(&[("[%r4], %r2", "[%r3], %r2")], "another thread wrote it");
}

#[test]
fn a_warps_barrier_orders_its_own_lanes_only() {
    let warp_barrier = ("bar.sync 0;", "bar.warp.sync -1;");
    let (words, _) = run(&[warp_barrier, ("%r1, 63", "%r1, 1")], |_| {}).unwrap();
    assert_eq!(words[..4], [1, 0, 3, 2]);
    assert_edit_stops(
        &[
            warp_barrier,
            ("xor.b32 %r5, %r1, 63", "and.b32 %r5, %r1, 31"),
        ],
        "race",
    );
}

#[test]
fn lanes_that_branch_meet_again_at_a_barrier() {
    let detour = format!("setp.lt.u32 %p1, %r1, 5; @%p1 bra DETOUR; {STORE}\nBACK:");
    let end = format!("ret;\nDETOUR: {STORE} bra.uni BACK;");
    let (words, _) = run(&[(STORE, &detour), ("ret;", &end)], |_| {}).unwrap();
    assert_eq!(words, Vec::from_iter((0..64).rev()));
}

#[test]
fn a_barrier_in_only_one_branch_stops() {
    let split = "setp.lt.u32 %p1, %r1, 5; @%p1 bra SKIP; bar.sync 0;\nSKIP: bar.sync 0;";
    assert_edit_stops(&[("bar.sync 0;", split)], "deadlock");
}

#[test]
fn a_broken_launch_limit_stops() {
    type Case = (fn(&mut Launch), &'static str);
    let cases: [Case; 7] = [
        (|launch| launch.grid[1] = 65_536, "a grid of [1, 65536, 1]"),
        (|launch| launch.grid[0] = 0, "a grid of [0, 1, 1]"),
        (|launch| launch.block[2] = 65, "a block of [64, 1, 65]"),
        (|launch| launch.block[1] = 9, "576 threads in a block"),
        (
            |launch| launch.dynamic_shared_bytes = 50_000,
            "50000 bytes of dynamic shared memory",
        ),
        (
            |launch| launch.dynamic_shared_bytes = 101_377,
            "101377 bytes of shared memory",
        ),
        (
            |launch| launch.params.resize(4097, 0),
            "4097 bytes of parameters",
        ),
    ];
    for (adjust, expected) in cases {
        assert_stops(
            run(&[], adjust),
            &["kernel reverse", "launch limit", expected],
        );
    }
}

#[test]
fn cublas_multiplies_column_major_matrices_and_checks_its_arguments() {
    let mut memory = GlobalMemory::default();
    let mut upload = |values: [f32; 4], transposed| {
        let address = memory.allocate(16).unwrap();
        let bytes = values.map(f32::to_le_bytes);
        memory
            .bytes(address, 16)
            .unwrap()
            .copy_from_slice(bytes.as_flattened());
        Matrices {
            address,
            data_type: DataType::F32,
            transposed,
            leading_dimension: 2,
            batch_stride: 0,
        }
    };
    let gemm = Gemm {
        m: 2,
        n: 2,
        k: 2,
        batches: 1,
        alpha: 2.0,
        beta: 1.0,
        a: upload([1.0, 2.0, 3.0, 4.0], false),
        b: upload([5.0, 6.0, 7.0, 8.0], true),
        c: upload([1.0; 4], false),
        tf32: false,
    };
    gemm.check(&mut memory).unwrap();
    gemm.execute(&mut memory).unwrap();
    let expected = [53f32, 77.0, 61.0, 89.0].map(f32::to_le_bytes);
    assert_eq!(
        memory.bytes(gemm.c.address, 16).unwrap(),
        expected.as_flattened()
    );

    type Case = (fn(&mut Gemm), &'static str);
    let cases: [Case; 5] = [
        (|gemm| gemm.a.leading_dimension = 1, "leading dimension"),
        (|gemm| gemm.b.leading_dimension = 3, "out of bounds"),
        (|gemm| gemm.a.address += 2, "misaligned"),
        (|gemm| gemm.c.data_type = DataType::Bf16, "no product"),
        (|gemm| gemm.batches = 2, "overlap"),
    ];
    for (adjust, expected) in cases {
        let mut wrong = gemm;
        adjust(&mut wrong);
        assert_stops(wrong.check(&mut memory), &[expected]);
    }
}
