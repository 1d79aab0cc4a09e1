//! Every variant of every kernel is valid WGSL within its device's limits, also for devices that tests cannot reach.
//!
//! What the shaders compute is checked by the conformance suite, through the GPU backends.

use std::collections::HashSet;

use naga::valid::{Capabilities, ValidationFlags, Validator};
use raddle_ir::{
    Activation, AttentionFusion, AttentionOutput, BinaryOp, DType, DeltaRule, Epilogue, ExtentId, Extents, Fusion,
    HomeLayout, Kernel, MatrixUse, Mixture, Op, Operand, Paging, Pairing, Rows, SegmentKind, Sharing, TensorType,
    UnaryOp, Weighting,
};
use raddle_shaders::{Binding, Features, Launch, MatrixShape, Subgroups, check_elements, home_layout, lower};

const TOKENS: Rows = Rows::Extent(ExtentId::new(0));
const SEQUENCES: Rows = Rows::Extent(ExtentId::new(1));

fn device(lanes: u32, side: Option<u32>) -> Features {
    Features {
        subgroups: Some(Subgroups { min: lanes, max: lanes, selectable: false }),
        f16: true,
        int8_dot: true,
        matrices: side.map(|side| MatrixShape { m: side, n: side, k: side }).into_iter().collect(),
        shared_bytes: 32 << 10,
        max_invocations: 1024,
        max_binding_bytes: 1 << 30,
        compute_units: Some(40),
        ..Features::MINIMAL
    }
}

fn operand(dtype: DType, rows: impl Into<Rows>, cols: u32) -> Operand {
    Operand { ty: TensorType::new(dtype, rows, cols), first_col: 0, stride: cols, home: None }
}

fn floats(rows: impl Into<Rows>, cols: u32) -> Operand {
    operand(DType::F32, rows, cols)
}

fn weight(features: &Features, dtype: DType, rows: u32, cols: u32) -> Operand {
    let operand = operand(dtype, rows, cols);
    Operand { home: home_layout(features, &operand.ty, MatrixUse::MatMul), ..operand }
}

fn kernel(tokens: u32, op: Op, inputs: &[Operand], result_cols: Option<u32>) -> Kernel {
    let operands = inputs.iter().copied().chain(result_cols.map(|cols| floats(TOKENS, cols))).collect();
    Kernel { op, operands, inputs: inputs.len(), capacity: Extents([tokens, tokens.min(8), 1, 1]) }
}

fn simple_kernels(features: &Features) -> Vec<Kernel> {
    let (x, indices) = (Operand { first_col: 3, stride: 99, ..floats(TOKENS, 64) }, operand(DType::U32, TOKENS, 1));
    let rule = DeltaRule { key_heads: 1, key_dim: 16, value_heads: 2, value_dim: 16, sharing: Sharing::Cyclic };
    let (gates, words) = (floats(TOKENS, 2), operand(DType::U32, TOKENS, 4));
    let mut kernels = vec![
        kernel(9, Op::SetRows, &[floats(5, 64), x, indices], None),
        kernel(9, Op::Sample, &[floats(TOKENS, 262_144), floats(TOKENS, 5)], Some(1)),
        kernel(9, Op::Sample, &[x, floats(TOKENS, 5), words, words, floats(4, 1)], Some(1)),
        kernel(9, Op::Recall, &[indices, floats(4, 1)], Some(1)),
        kernel(9, Op::KeepRows, &[x, indices], Some(64)),
        kernel(9, Op::Concat, &[x; 20], Some(1280)),
        kernel(9, Op::Unary(UnaryOp::Silu), &[x], Some(64)),
        kernel(9, Op::Binary(BinaryOp::Add), &[x, floats(1, 64)], Some(64)),
        kernel(9, Op::RmsNorm { eps: 1e-6 }, &[floats(TOKENS, 4096), floats(1, 4096)], Some(4096)),
        kernel(9, Op::FusedNorm { eps: 1e-6, then: vec![BinaryOp::Mul] }, &[x, floats(1, 2), x], Some(64)),
        kernel(9, Op::GetRows { first: 0 }, &[indices, indices], Some(1)),
        kernel(9, Op::Activate(Activation::Gelu), &[x], Some(64)),
        kernel(9, Op::Route { count: 4 }, &[x], Some(4)),
        kernel(9, Op::LayerNorm { eps: 1e-6 }, &[x, floats(1, 64), floats(1, 64)], Some(64)),
        kernel(9, Op::GetColumns, &[x, operand(DType::U32, 1, 70)], Some(70)),
        kernel(9, Op::CausalConv { activation: None }, &[floats(5, 192), x, floats(4, 64), indices, indices], Some(64)),
        kernel(9, Op::DeltaRule(rule), &[floats(5, 512), x, gates, gates, floats(2, 2), indices, indices], Some(32)),
        kernel(9, Op::RopeTable, &[indices, floats(1, 32)], Some(64)),
        kernel(9, Op::Rope { pairing: Pairing::Halves, head_dim: 64 }, &[x, x], Some(64)),
        kernel(9, Op::AttentionMerge { head_dim: 15 }, &[x, x], Some(64)),
        kernel(1 << 20, Op::Unary(UnaryOp::Relu), &[x], Some(64)),
    ];
    let get_rows = |table| kernel(9, Op::GetRows { first: 0 }, &[table, indices], Some(256));
    let tables = |dtype| [weight(features, dtype, 50, 256), operand(dtype, 50, 256)];
    kernels.extend(DType::WEIGHTS.into_iter().flat_map(tables).map(get_rows));
    kernels
}

fn matmuls(features: &Features, tokens: u32) -> Vec<Kernel> {
    let (x, norm, matrix) = (floats(TOKENS, 4096), floats(1, 4096), |dtype, rows| weight(features, dtype, rows, 4096));
    let fused = |norm, segments: &[SegmentKind], epilogue, inputs: &[Operand], cols| {
        kernel(tokens, Op::FusedMatMul(Fusion { norm, segments: segments.to_vec(), epilogue }), inputs, Some(cols))
    };
    let (plain, gate) = (SegmentKind::Plain, Epilogue::Gate(Activation::Silu));
    let qkv = [x, norm, matrix(DType::Q4_K, 4096), matrix(DType::Q5_0, 1024), matrix(DType::Q6_K, 1024)];
    let streamed = [x, operand(DType::Q2_K, 512, 4096), matrix(DType::MXFP4, 512), operand(DType::IQ4_XS, 9, 4096)];
    let biased = [x, matrix(DType::BF16, 100), floats(1, 100), floats(TOKENS, 100)];
    vec![
        fused(Some(1e-5), &[plain; 3], Epilogue::None, &qkv, 6144),
        fused(None, &[plain; 3], Epilogue::None, &streamed, 1033),
        fused(None, &[plain; 2], gate, &[x, matrix(DType::Q4_0, 14336), matrix(DType::Q8_0, 14336)], 14336),
        fused(None, &[SegmentKind::Biased], Epilogue::Residual, &biased, 100),
        kernel(tokens, Op::MatMul, &[x, matrix(DType::F16, 128_256)], Some(128_256)),
        kernel(tokens, Op::MatMul, &[floats(TOKENS, 3), floats(5, 3)], Some(5)),
    ]
}

fn mixture(features: &Features, tokens: u32) -> Kernel {
    let (activation, weighting) = (Activation::Silu, Weighting::All);
    let form = Mixture { activation, weighting, first: 0, held: 128, scaled: true, norm: Some(1e-6), residual: true };
    let (x, choices) = (floats(TOKENS, 2048), operand(DType::U32, TOKENS, 8));
    let (up, down) = (weight(features, DType::Q4_K, 128 * 768, 2048), operand(DType::Q6_K, 128 * 2048, 768));
    let inputs = [x, floats(TOKENS, 128), choices, up, up, down, floats(1, 128), floats(1, 2048), x];
    kernel(tokens, Op::Experts(form), &inputs, Some(2048))
}

fn attentions(tokens: u32) -> Vec<Kernel> {
    let of_shape = |(heads, paging, output): (u32, Paging, AttentionOutput)| {
        let (indices, cols) = (operand(DType::U32, TOKENS, 1), heads * paging.head_dim);
        let (pool, pages) = (operand(paging.dtype, 64, paging.page_cols()), operand(DType::U32, SEQUENCES, 2048));
        let (queries, keys) = (floats(TOKENS, cols), floats(TOKENS, paging.token_cols()));
        let result = if output == AttentionOutput::Partial { cols + heads } else { cols };
        let fused =
            Op::FusedAttention(AttentionFusion { paging, scale: 0.125, norms: [None; 3], rope: None, writes: true });
        [
            kernel(tokens, Op::KvWrite(paging), &[pool, keys, keys, pages, indices, indices], None),
            kernel(
                tokens,
                Op::Attention { paging, scale: 0.125, output },
                &[queries, pool, pages, indices, indices],
                Some(result),
            ),
            kernel(tokens, fused, &[queries, pool, pages, indices, indices, keys, keys], Some(cols)),
        ]
    };
    let shapes = [
        (40, Paging::new(8, 128), AttentionOutput::Whole),
        (7, Paging::new(1, 6), AttentionOutput::Partial),
        (2, Paging { dtype: DType::Q8_0, window: Some(512), ..Paging::new(2, 256) }, AttentionOutput::Whole),
        (8, Paging::new(1, 512), AttentionOutput::Whole),
    ];
    shapes.into_iter().flat_map(of_shape).collect()
}

fn validate(features: &Features, launch: &Launch) {
    let (source, name) = (launch.shader.source(), launch.shader.name());
    let module =
        naga::front::wgsl::parse_str(&source).unwrap_or_else(|e| panic!("{name}: {}", e.emit_to_string(&source)));
    let mut capabilities = Capabilities::empty();
    capabilities.set(Capabilities::SUBGROUP, features.subgroups.is_some());
    capabilities.set(Capabilities::SHADER_FLOAT16, features.f16);
    capabilities.set(Capabilities::COOPERATIVE_MATRIX, !features.matrices.is_empty());
    let validated = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
    validated.unwrap_or_else(|error| panic!("{name}: {}", error.emit_to_string(&source)));

    let globals = || module.global_variables.iter().map(|(_, global)| global);
    let shared = globals().filter(|global| global.space == naga::AddressSpace::WorkGroup);
    let sizes = Vec::from_iter(shared.map(|global| module.types[global.ty].inner.size(module.to_ctx())));
    let stays_aligned = sizes.iter().all(|size| size.is_multiple_of(16));
    assert!(stays_aligned || !source.contains("coopLoad"), "variables of {sizes:?} bytes may misalign {name}'s tiles");
    let shared: u32 = sizes.iter().map(|size| size.next_multiple_of(16)).sum();
    assert!(shared <= features.shared_bytes, "{name} has {shared} bytes of workgroup memory");
    let threads = module.entry_points[0].workgroup_size[0];
    assert!(threads <= features.max_invocations && threads.is_multiple_of(launch.shader.subgroup_size().unwrap_or(1)));
    assert!(launch.workgroups.iter().all(|count| (1..=features.max_workgroups).contains(count)));
    assert_eq!(globals().filter(|global| global.binding.is_some()).count(), launch.bindings.len());
}

fn validate_all(features: &Features) {
    let of_size = |tokens| [matmuls(features, tokens), vec![mixture(features, tokens)], attentions(tokens)];
    let sized = [1, 7, 512].into_iter().flat_map(of_size).flatten();
    let mut seen = HashSet::new();
    for kernel in simple_kernels(features).into_iter().chain(sized) {
        let lowered = lower(features, &kernel).unwrap_or_else(|| panic!("{kernel:?} is declined"));
        for launch in lowered.launches.iter().filter(|launch| seen.insert(launch.shader.clone())) {
            validate(features, launch);
        }
    }
}

#[test]
fn a_minimal_device_runs_everything() {
    validate_all(&Features::MINIMAL);
}

#[test]
fn subgroups_of_4_run_everything() {
    validate_all(&device(4, None));
}

#[test]
fn subgroups_of_128_run_everything() {
    validate_all(&device(128, None));
}

#[test]
fn small_matrix_units_run_everything() {
    validate_all(&device(8, Some(8)));
}

#[test]
fn large_matrix_units_run_everything() {
    validate_all(&Features { shared_bytes: 48 << 10, compute_units: Some(132), ..device(32, Some(16)) });
    validate_all(&device(64, Some(16)));
}

#[test]
fn matrix_units_with_a_choice_of_subgroups_run_everything() {
    let subgroups = Some(Subgroups { min: 32, max: 64, selectable: true });
    validate_all(&Features { subgroups, ..device(32, Some(16)) });
}

/// The launches of a kernel on a large device whose lanes make matrices, which must be valid.
fn by_lanes(kernel: impl Fn(&Features) -> Kernel) -> Vec<Launch> {
    let features =
        Features { lane_elements: true, shared_bytes: 48 << 10, compute_units: Some(132), ..device(32, Some(16)) };
    let launches = lower(&features, &kernel(&features)).unwrap().launches;
    launches.iter().for_each(|launch| validate(&features, launch));
    launches
}

fn names(launches: Vec<Launch>) -> Vec<&'static str> {
    launches.iter().map(|launch| launch.shader.name()).collect()
}

#[test]
fn lanes_make_matrices_for_experts_for_some_tokens_and_for_tiles_that_come_out_even() {
    let features = Features { lane_elements: true, ..device(32, Some(16)) };
    validate(&features, &check_elements(&features).unwrap());
    let multiplier = |launches| names(launches).into_iter().find(|name| name.starts_with("matmul")).unwrap();
    let of_matmul = |index, tokens| multiplier(by_lanes(|features| matmuls(features, tokens).swap_remove(index)));
    let gates = [4, 8, 64, 512, 2048].map(|tokens| of_matmul(2, tokens));
    assert_eq!(gates, ["matmul_stream", "matmul_slices", "matmul_direct", "matmul_fragments", "matmul_direct"]);
    assert_eq!(of_matmul(0, 16), "matmul_slices");
    let mixtures = [32, 512].map(|tokens| multiplier(by_lanes(|features| mixture(features, tokens))));
    assert_eq!(mixtures, ["matmul_slices", "matmul_direct"]);
}

#[test]
fn halves_take_one_launch_for_up_to_half_a_fragment_of_tokens() {
    let launches = [1, 2, 8, 16].map(|tokens| names(by_lanes(|features| matmuls(features, tokens).swap_remove(4))));
    assert_eq!(
        launches,
        [&["matmul_stream"][..], &["matmul_slices"], &["matmul_slices"], &["to_halves", "matmul_slices"]]
    );
}

#[test]
fn tiles_for_one_token_are_cut_to_fit_the_compute_units() {
    let groups = |matrices: usize, rows, epilogue| {
        let launches = by_lanes(|features| {
            let inputs = [vec![floats(TOKENS, 5120)], vec![weight(features, DType::Q4_K, rows, 5120); matrices]];
            let fusion = Fusion { norm: None, segments: vec![SegmentKind::Plain; matrices], epilogue };
            kernel(1, Op::FusedMatMul(fusion), &inputs.concat(), Some(rows))
        });
        launches[0].workgroups[0]
    };
    assert_eq!([groups(1, 5000, Epilogue::None), groups(2, 14000, Epilogue::Gate(Activation::Silu))], [125, 250]);
}

#[test]
fn a_router_is_spread_over_the_compute_units_in_one_launch() {
    let features = Features { compute_units: Some(132), ..device(32, Some(16)) };
    for tokens in [8, 32, 128] {
        let router = kernel(tokens, Op::MatMul, &[floats(TOKENS, 2048), floats(128, 2048)], Some(128));
        let [launch] = &lower(&features, &router).unwrap().launches[..] else { panic!("several for {tokens} tokens") };
        assert!(launch.workgroups[0] >= 64, "{:?} for {tokens} tokens", launch.workgroups);
    }
}

#[test]
fn few_tokens_or_a_sequence_for_most_attend_one_by_one_and_few_store_their_keys_meanwhile() {
    let features = Features { shared_bytes: 48 << 10, compute_units: Some(132), ..device(32, Some(16)) };
    let launches = |tokens, sequences| {
        let fused = Kernel { capacity: Extents([tokens, sequences, 1, 1]), ..attentions(tokens).swap_remove(2) };
        names(lower(&features, &fused).unwrap().launches)
    };
    assert_eq!([launches(1, 1), launches(16, 16)], [["attention_blocks", "attention_merge"]; 2]);
    assert_eq!(launches(32, 24)[..2], ["kv_write", "attention_blocks"]);
    assert_eq!(launches(32, 16)[..2], ["kv_write", "attention_fragments"]);
    // Rings have a row for each slot, however few sequences a step has.
    let mut ringed = attentions(512).swap_remove(2);
    ringed.operands[2] = operand(DType::U32, 512, 2048);
    assert_eq!(names(lower(&features, &ringed).unwrap().launches)[..2], ["kv_write", "attention_fragments"]);
}

#[test]
fn a_single_token_reads_no_extent() {
    let features = device(32, Some(16));
    for kernel in [matmuls(&features, 1), attentions(1)].concat() {
        let launches = lower(&features, &kernel).unwrap().launches;
        assert!(launches.iter().all(|launch| !launch.bindings.contains(&Binding::Extents)));
    }
}

#[test]
fn what_the_device_cannot_bind_or_read_is_declined() {
    let qkv = matmuls(&Features::MINIMAL, 1).swap_remove(0);
    assert!(lower(&Features { max_storage_buffers: 6, ..Features::MINIMAL }, &qkv).is_some());
    assert!(lower(&Features { max_storage_buffers: 5, ..Features::MINIMAL }, &qkv).is_none());
    let foreign =
        Operand { home: Some(HomeLayout { group_rows: 16, group_bytes: 576 }), ..operand(DType::Q4_0, 8, 64) };
    assert!(lower(&Features::MINIMAL, &kernel(1, Op::MatMul, &[floats(TOKENS, 64), foreign], Some(8))).is_none());
}

#[test]
fn a_matrix_in_the_files_layout_is_repacked_only_for_many_tokens_and_if_the_copy_can_be_bound() {
    let first_launch = |tokens, max_binding_bytes| {
        let matmul = kernel(tokens, Op::MatMul, &[floats(TOKENS, 4096), operand(DType::Q4_K, 8192, 4096)], Some(8192));
        lower(&Features { max_binding_bytes, ..device(32, Some(16)) }, &matmul).unwrap().launches[0].shader.name()
    };
    assert_eq!(first_launch(512, 1 << 30), "repack");
    assert_eq!(first_launch(64, 1 << 30), "to_halves");
    assert_eq!(first_launch(512, 20 << 20), "to_halves");
}
