//! Large matmuls by matrices in the file's layout, which are first copied into the scratch in their home layout.

use raddle_ir::{Mode, Operand};

use super::{MatMul, tiles, tiling};
use crate::draft::{Site, Target};
use crate::launch::{Launch, Lowered};
use crate::layout::{self, GROUP_ROWS, Layout};
use crate::shader::wgsl;

/// The copy pays once so many tiles read each weight.
const LEAST_READS: u32 = 4;

/// `None` if there is nothing to gain, or no room.
pub(super) fn lower(matmul: &MatMul<'_>) -> Option<Lowered> {
    let target = matmul.target;
    let in_file = |site: Site| target.operand(site).home.is_none();
    let any_in_file = matmul.roles.segments.iter().any(|segment| in_file(segment.matrix));
    if !any_in_file || matmul.tokens.div_ceil(tiling::batch_tokens(&[matmul], matmul.tokens)?) < LEAST_READS {
        return None;
    }
    let (mut repacked, mut lowered) = (matmul.clone(), Lowered::default());
    for segment in repacked.roles.segments.iter_mut().filter(|segment| in_file(segment.matrix)) {
        let ty = target.operand(segment.matrix).ty;
        let (layout, start) = (Layout::of(&ty), repacked.free);
        let matrix = Operand { ty, first_col: 0, stride: ty.cols, home: Some(layout.home()) };
        lowered = lowered.then(copy(target, segment.matrix, &layout, start)?);
        segment.matrix = Site::Repacked { matrix, start };
        let vectors = (matrix.bytes(&target.kernel.capacity) / 16).next_multiple_of(8);
        repacked.free = start.checked_add(vectors.try_into().ok()?)?;
    }
    Some(lowered.then(tiles::lower(&repacked)?))
}

fn copy(target: Target<'_>, matrix: Site, layout: &Layout, start: u32) -> Option<Launch> {
    let (threads, units) = (target.features.threads(128), layout::units(target.cols(matrix)));
    let stretch = layout.planes().iter().map(|(_, plane)| plane.cover()).fold(2, u32::max);
    let mut draft = target.draft(wgsl!("repack"), threads);
    draft.matrices([("matrix".into(), matrix)])?.planes("home".into(), layout, start);
    draft.scratch("vectors", "vec4<u32>", Mode::Write);
    if layout.factors.bits > 0 {
        draft.scratch("words", "u32", Mode::Write);
    }
    draft.set("UNITS", units).set("STRETCH", stretch).set("STRETCHES", units.div_ceil(stretch));
    let items = target.rows(matrix).next_multiple_of(GROUP_ROWS).checked_mul(units.div_ceil(stretch))?;
    draft.launch(items.div_ceil(threads))
}
