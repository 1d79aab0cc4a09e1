//! Cases for plain and fused matmuls.

use raddle_ir::{Activation, DType, Epilogue, Fusion, Op, SegmentKind, Tensor};

use super::case::{Author, Case, Framing, Tolerance};

/// Activations with a root mean square near `scale`, a power of two, that rounding to 8 bits leaves as they are: all
/// are whole multiples of one step, and every 32 of them contain 127 steps. So the tolerance can stay tight.
pub(super) fn exact_in_bytes<'g>(a: &Author<'g>, cols: u32, scale: f32, framing: Framing) -> Tensor<'g> {
    let mut rng = a.rng.borrow_mut().fork();
    let steps = |index: usize| if index % cols as usize % 32 == 5 { 127 } else { rng.i8(-110..=110) };
    let numbers = (0..a.count(a.tokens) * cols as usize).map(steps).map(|steps| f32::from(steps) * scale / 64.0);
    a.framed(a.tokens, cols, &numbers.collect::<Vec<_>>(), framing)
}

/// A matrix that keeps the size of its input.
fn matrix<'g>(a: &Author<'g>, dtype: DType, rows: u32, cols: u32) -> Tensor<'g> {
    a.weight(dtype, rows, cols, (cols as f32).sqrt().recip())
}

pub(super) fn plain() -> Vec<Case> {
    let mut cases = Vec::new();
    for dtype in DType::WEIGHTS {
        // Widths that suit no vector or tile, where the format allows them.
        let [narrow, middling, wide] = match dtype.block_len() {
            1 => [3, 577, 2080],
            32 => [32, 576, 2080],
            _ => [256, 768, 2304],
        };
        let shapes = [
            (1, 45, wide, 1.0, Framing::Whole),
            (5, 1, narrow, 1.0, Framing::Odd),
            (16, 130, middling, 1.0, Framing::Aligned),
            (150, 200, middling, 4096.0, Framing::Whole),
        ];
        cases.extend(shapes.map(|(tokens, rows, cols, scale, framing)| {
            let tolerance = Tolerance { scale, ..Tolerance::HALF };
            Case::new(format!("matmul by {dtype}[{rows}, {cols}], {framing:?}"), tokens, tolerance, |a| {
                exact_in_bytes(a, cols, scale, framing).matmul(matrix(a, dtype, rows, cols))
            })
        }));
    }
    cases.push(Case::new("matmul of a view by Q4_K".to_owned(), 67, Tolerance::HALF, |a| {
        exact_in_bytes(a, 256, 1.0, Framing::Odd).matmul(matrix(a, DType::Q4_K, 33, 256))
    }));
    for tokens in [1, 40] {
        cases.push(Case::new("matmul by an activation".to_owned(), tokens, Tolerance::HALF, |a| {
            a.floats(a.tokens, 50, 1.0, Framing::Whole).matmul(a.floats(21, 50, 0.14, Framing::Odd))
        }));
    }
    cases.push(Case::new("matmul by a table".to_owned(), 3, Tolerance::BYTE, |a| {
        let tied = a.weight(DType::Q6_K, 50, 256, 0.25);
        tied.rows(a.indices(a.tokens, &[49, 0, 17])).matmul(tied)
    }));
    cases
}

/// The norm's epsilon, the columns, each segment's type, rows and kind, and the epilogue.
type Form = (Option<f32>, u32, &'static [(DType, u32, SegmentKind)], Epilogue);

fn fused_case((norm, cols, segments, epilogue): Form, tokens: u32, framing: Framing) -> Case {
    let rounds = norm.is_some() && segments.iter().any(|(dtype, ..)| dtype.block_len() > 1);
    let mut tolerance = if rounds { Tolerance::BYTE } else { Tolerance::HALF };
    if let Epilogue::Gate(_) = epilogue {
        // Each factor's error is multiplied by the other, which reaches three.
        tolerance.scale = 3.0;
    }
    Case::new(format!("fused {segments:?} of {cols} columns, norm {norm:?}, {epilogue:?}"), tokens, tolerance, |a| {
        let mut inputs = vec![exact_in_bytes(a, cols, if norm.is_some() { 2048.0 } else { 1.0 }, framing)];
        inputs.extend(norm.map(|_| a.weight(DType::F32, 1, cols, 0.7)));
        for &(dtype, rows, kind) in segments {
            inputs.push(matrix(a, dtype, rows, cols));
            inputs.extend((kind == SegmentKind::Biased).then(|| a.weight(DType::F32, 1, rows, 0.5)));
        }
        let has_operand = matches!(epilogue, Epilogue::Residual | Epilogue::Modulate(_));
        inputs.extend(has_operand.then(|| a.floats(a.tokens, segments[0].1, 1.0, framing)));
        let segments = segments.iter().map(|&(.., kind)| kind).collect();
        a.g.apply(Op::FusedMatMul(Fusion { norm, segments, epilogue }), &inputs)
    })
}

pub(super) fn fused() -> Vec<Case> {
    use DType::{BF16, F16, F32, Q4_0, Q4_K, Q5_0, Q6_K, Q8_0};
    use SegmentKind::{Biased, Plain};
    let forms: [Form; 11] = [
        (Some(1e-5), 512, &[(Q4_K, 256, Plain), (Q4_K, 64, Plain), (Q6_K, 64, Plain)], Epilogue::None),
        (Some(1e-5), 96, &[(Q5_0, 37, Biased), (F16, 5, Biased), (Q8_0, 70, Plain)], Epilogue::None),
        (Some(1e-5), 256, &[(Q6_K, 300, Plain)], Epilogue::None),
        (Some(1e-5), 256, &[(Q4_K, 200, Plain), (Q4_K, 200, Plain)], Epilogue::Gate(Activation::Silu)),
        (Some(1e-5), 576, &[(BF16, 96, Plain), (BF16, 96, Plain)], Epilogue::Gate(Activation::GeluTanh)),
        (None, 64, &[(Q4_0, 19, Biased), (Q8_0, 19, Plain)], Epilogue::Gate(Activation::Relu)),
        (None, 1024, &[(Q6_K, 130, Plain)], Epilogue::Residual),
        (Some(0.5), 75, &[(F32, 33, Biased)], Epilogue::Residual),
        (None, 160, &[(Q4_0, 48, Biased)], Epilogue::None),
        (None, 128, &[(Q8_0, 70, Biased)], Epilogue::Activate(Activation::Gelu)),
        (None, 256, &[(Q4_K, 44, Plain)], Epilogue::Modulate(Activation::GeluTanh)),
    ];
    let sizes = [(1, Framing::Whole), (6, Framing::Odd), (140, Framing::Aligned)];
    let of_form = |form| sizes.map(|(tokens, framing)| fused_case(form, tokens, framing));
    let mut cases = Vec::from_iter(forms.into_iter().flat_map(of_form));
    // Nearly a power of two of tokens, which fills the largest tiles.
    cases.extend([60, 250].map(|tokens| {
        Case::new("fused Q4_K with a residual, in full tiles".to_owned(), tokens, Tolerance::HALF, |a| {
            let (x, residual) =
                (exact_in_bytes(a, 512, 1.0, Framing::Whole), a.floats(a.tokens, 260, 1.0, Framing::Whole));
            let fusion = Fusion { norm: None, segments: vec![Plain], epilogue: Epilogue::Residual };
            a.g.apply(Op::FusedMatMul(fusion), &[x, matrix(a, Q4_K, 260, 512), residual])
        })
    }));
    cases.extend(few_tokens());
    cases
}

/// A few tokens, and rows that a GPU's lanes can share out among themselves: whole multiples of 128 elements.
fn few_tokens() -> Vec<Case> {
    use DType::{BF16, F16, Q4_K, Q5_0, Q6_K};
    use SegmentKind::{Biased, Plain};
    let (norm, gate) = (Some(1e-5), Epilogue::Gate(Activation::Silu));
    let floats: Form = (norm, 640, &[(F16, 40, Biased), (BF16, 21, Plain), (F16, 70, Plain)], Epilogue::None);
    let codes: Form = (None, 1280, &[(Q4_K, 150, Plain), (Q4_K, 150, Plain)], gate);
    let forms: [(Form, u32, Framing); 11] = [
        (floats, 7, Framing::Whole),
        (floats, 13, Framing::Aligned),
        (floats, 3, Framing::Odd),
        ((norm, 384, &[(BF16, 50, Plain), (BF16, 50, Plain)], gate), 4, Framing::Whole),
        ((norm, 640, &[(Q5_0, 200, Plain), (F16, 30, Plain)], Epilogue::None), 7, Framing::Whole),
        ((None, 2304, &[(Q6_K, 100, Plain)], Epilogue::Residual), 29, Framing::Aligned),
        (codes, 13, Framing::Odd),
        (codes, 7, Framing::Whole),
        ((None, 1152, &[(F16, 24, Plain)], Epilogue::Residual), 8, Framing::Aligned),
        // For 16 compute units, tiles of 40 and 24 rows come out even.
        ((None, 256, &[(Q4_K, 600, Plain)], Epilogue::Residual), 1, Framing::Whole),
        ((None, 2304, &[(Q4_K, 700, Plain), (Q4_K, 700, Plain)], gate), 1, Framing::Whole),
    ];
    let mut cases = Vec::from(forms.map(|(form, tokens, framing)| fused_case(form, tokens, framing)));
    // Activations below, within and above the range of halves.
    cases.extend([-24, 0, 24].map(|power| {
        let scale = 2f32.powi(power);
        Case::new(format!("fused F16 of activations near 2^{power}"), 3, Tolerance { scale, ..Tolerance::HALF }, |a| {
            let fusion = Fusion { norm: None, segments: vec![Plain; 2], epilogue: Epilogue::None };
            let x = exact_in_bytes(a, 256, scale, Framing::Whole);
            a.g.apply(Op::FusedMatMul(fusion), &[x, matrix(a, F16, 20, 256), matrix(a, F16, 12, 256)])
        })
    }));
    cases
}
