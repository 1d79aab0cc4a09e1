//! The ops that only move or map elements, the norms, and routing.

use raddle_ir::{Activation, BinaryOp, DType, Op, Pairing};

use crate::draft::{Draft, MAX_ITERATIONS, Target};
use crate::launch::Lowered;
use crate::layout::UNIT;
use crate::shader::{Name, Part, wgsl};

const THREADS: u32 = 256;

/// The most quads that a thread of a norm loads at once.
const NORM_QUADS: u32 = 8;

/// The quads of logits that a thread of routing compares at once.
const ROUTE_QUADS: u32 = 4;

fn draft(target: Target<'_>, main: Part) -> Draft<'_> {
    target.draft(main, target.features.threads(THREADS))
}

impl Draft<'_> {
    /// Adds `activation()`.
    pub fn activation(&mut self, function: Activation) -> &mut Self {
        let (number, cap) = match function {
            Activation::Silu => (0u32, 1.0),
            Activation::Relu => (1, 1.0),
            Activation::Gelu => (2, 1.0),
            Activation::GeluTanh => (3, 1.0),
            Activation::Sigmoid => (4, 1.0),
            Activation::SoftCap(cap) => (5, cap),
        };
        self.include(wgsl!("activation")).set("ACTIVATION", number).set("CAP", cap)
    }
}

pub(crate) fn get_rows(target: Target<'_>, first: u32) -> Option<Lowered> {
    if target.operand(0).ty.dtype == DType::U32 {
        let mut draft = draft(target, wgsl!("get_indices"));
        draft.operand("table", 0, "u32").view("table", &target.operand(0)).set("FIRST", first);
        draft.operand("indices", 1, "u32").operand("out", 2, "u32");
        return draft.for_each(1, target.cols(0)).map(Lowered::from);
    }
    let mut draft = draft(target, wgsl!("get_rows"));
    draft.matrices([("table".into(), 0)])?.operand("indices", 1, "u32").set("FIRST", first);
    draft.result_in_quads([target.cols(0)].into_iter());
    draft.for_each(1, target.cols(0).div_ceil(UNIT)).map(Lowered::from)
}

pub(crate) fn set_rows(target: Target<'_>) -> Option<Lowered> {
    let mut draft = draft(target, wgsl!("set_rows"));
    draft.output("state", 0).input("values", 1).operand("indices", 2, "u32");
    draft.for_each(1, target.cols(1)).map(Lowered::from)
}

pub(crate) fn get_columns(target: Target<'_>) -> Option<Lowered> {
    let mut draft = draft(target, wgsl!("get_columns"));
    draft.input("x", 0).operand("columns", 1, "u32").result();
    draft.for_each(0, target.cols(1)).map(Lowered::from)
}

/// One launch for as many parts as can be bound at once.
pub(crate) fn concat(target: Target<'_>) -> Option<Lowered> {
    let (parts, per_launch) = (target.kernel.inputs, target.features.max_storage_buffers.clamp(2, 16) as usize - 1);
    let mut place = 0;
    let launches = (0..parts).step_by(per_launch).map(|first| {
        let (mut draft, start) = (draft(target, wgsl!("concat")), place);
        for position in first..parts.min(first + per_launch) {
            let name = Name("part", Some(position));
            draft.input(name, position).describe(name, "PLACE", place);
            place += target.cols(position);
        }
        draft.result().set("START", start);
        draft.for_each(0, place - start)
    });
    Some(Lowered { scratch_bytes: 0, launches: launches.collect::<Option<_>>()? })
}

pub(crate) fn unary(target: Target<'_>, op: Activation) -> Option<Lowered> {
    let mut draft = draft(target, wgsl!("unary"));
    draft.input("x", 0).result_in_quads([target.cols(0)].into_iter()).activation(op);
    draft.for_each(0, target.cols(0).div_ceil(4)).map(Lowered::from)
}

pub(crate) fn binary(target: Target<'_>, op: BinaryOp) -> Option<Lowered> {
    let multiply = match op {
        BinaryOp::Add => false,
        BinaryOp::Mul => true,
    };
    let mut draft = draft(target, wgsl!("binary"));
    draft.input("a", 0).input("b", 1).result_in_quads([target.cols(0)].into_iter()).set("MULTIPLY", multiply);
    draft.for_each(0, target.cols(0).div_ceil(4)).map(Lowered::from)
}

pub(crate) fn norm(target: Target<'_>, eps: f32) -> Option<Lowered> {
    let (width, threads) = (target.cols(1), target.features.threads(THREADS));
    let team = width.div_ceil(4).next_power_of_two().min(threads);
    let quads = width.div_ceil(4 * team);
    let bunch = quads.min(NORM_QUADS);
    if 3 * quads.div_ceil(bunch) > MAX_ITERATIONS {
        return None;
    }
    let is_layer_norm = matches!(target.kernel.op, Op::LayerNorm { .. });
    let mut draft = draft(target, wgsl!("norm"));
    if is_layer_norm {
        draft.input("bias", 2);
    }
    if let Op::FusedNorm { then, .. } = &target.kernel.op {
        for (position, &function) in (2..).zip(then) {
            let name = Name("other", Some(position));
            draft.input(name, position).describe(name, "RUNS_ALONG", true);
            draft.describe(name, "MULTIPLIES", function == BinaryOp::Mul);
        }
    }
    draft.input("x", 0).describe("x", "RUNS_ALONG", true).input("weight", 1);
    draft.result_in_quads([width].into_iter()).team(team);
    draft.set("EPS", eps).set("CENTRED", is_layer_norm).set("WHOLE_QUADS", width.is_multiple_of(4));
    draft.set("BUNCH", bunch).set("BUNCHES", quads.div_ceil(bunch));
    draft.launch((target.rows(0) * (target.cols(0) / width)).div_ceil(threads / team)).map(Lowered::from)
}

pub(crate) fn route(target: Target<'_>, count: u32) -> Option<Lowered> {
    let (features, rows, experts) = (target.features, target.rows(0), target.cols(0));
    (4 * experts + 16 <= features.shared_bytes).then_some(())?;
    // Rows too few to occupy the device spread each count over as many lanes as have a bunch to compare.
    let (quads, most_threads) = (experts.div_ceil(4), features.lanes().filter(|_| rows < features.cores()));
    let team = quads.div_ceil(ROUTE_QUADS).next_power_of_two().min(most_threads.unwrap_or(1));
    let (threads, bunch) =
        (features.threads((experts * team).next_power_of_two().min(THREADS)), quads.min(ROUTE_QUADS));
    let panels = (experts * team).div_ceil(threads);
    let mut draft = target.draft(wgsl!("route"), threads);
    draft.input("logits", 0).operand("choices", 1, "u32").team(team).set("COUNT", count).set("PANELS", panels);
    draft.set("BUNCH", bunch).set("BUNCHES", quads.div_ceil(team * bunch));
    draft.launch(rows.checked_mul(panels)?).map(Lowered::from)
}

pub(crate) fn rope_table(target: Target<'_>) -> Option<Lowered> {
    let mut draft = draft(target, wgsl!("rope_table"));
    draft.operand("positions", 0, "u32").input("frequencies", 1).result();
    draft.for_each(0, target.cols(1)).map(Lowered::from)
}

pub(crate) fn rope(target: Target<'_>, pairing: Pairing, head_dim: u32) -> Option<Lowered> {
    let mut draft = draft(target, wgsl!("rope"));
    draft.input("x", 0).input("table", 1).result().set("HALVES", pairing == Pairing::Halves).set("HEAD_DIM", head_dim);
    draft.for_each(0, target.cols(0)).map(Lowered::from)
}
