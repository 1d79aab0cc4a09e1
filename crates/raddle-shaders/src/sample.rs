//! The ops that draw tokens and carry them from run to run.

use raddle_ir::{Draw, Mark, Mode, NO_TOKEN, RECALLED};

use crate::draft::{Draft, MAX_ITERATIONS, Target};
use crate::launch::Lowered;
use crate::shader::{Part, wgsl};

const THREADS: u32 = 256;

/// The most cells for each thread of the second launch, which marks them in the bits of a word.
const MAX_THREAD_CELLS: u32 = 32;

/// The most times that the second launch is expected to go through a row.
const ROUNDS: u32 = 16;

/// The most workgroups that copy a row. Most runs keep no row, and then even empty workgroups count.
const MAX_ROW_GROUPS: u32 = 32;

/// Many workgroups find the best logit of each small cell of a row. One then needs to look only into the best cells.
pub(crate) fn sample(target: Target<'_>) -> Option<Lowered> {
    let (rows, quads, threads) = (target.rows(0), target.cols(0).div_ceil(4), target.features.threads(THREADS));
    let cell_quads = quads.div_ceil(MAX_THREAD_CELLS * threads);
    let thread_cells = quads.div_ceil(cell_quads * threads);
    let cells = thread_cells * threads;
    if (threads as usize) < 2 * Draw::MAX_TOP_K || ROUNDS * 5 * thread_cells * cell_quads > MAX_ITERATIONS {
        return None;
    }
    let draft = |main: Part, mode: Mode| -> Draft<'_> {
        let mut draft = target.draft(main, threads);
        draft.include(wgsl!("sample_keys")).input("logits", 0).input("draws", 1).scratch("cells", "u32", mode);
        draft.set("CELLS", cells).set("CELL_QUADS", cell_quads).set("MAX_TOP_K", Draw::MAX_TOP_K as u32);
        let has_penalties = target.kernel.inputs > 2;
        draft.set("PENALIZES", has_penalties).set("MARKS_PER_WORD", Mark::PER_WORD);
        if has_penalties {
            draft.operand("penalties", 2, "vec4<u32>").operand("history", 3, "u32").input("table", 4);
        }
        draft
    };
    let mut choose = draft(wgsl!("sample"), Mode::Read);
    choose.result().set("THREAD_CELLS", thread_cells).set("NO_TOKEN", NO_TOKEN);
    Some(Lowered {
        scratch_bytes: Target::scratch(u64::from(rows) * u64::from(cells / 2))?,
        launches: vec![draft(wgsl!("sample_cells"), Mode::Write).for_each(0, cells)?, choose.launch(rows)?],
    })
}

pub(crate) fn recall(target: Target<'_>) -> Option<Lowered> {
    let mut draft = target.draft(wgsl!("recall"), target.features.threads(64));
    draft.operand("ids", 0, "u32").input("table", 1).operand("out", 2, "u32").set("RECALLED", RECALLED);
    draft.for_each(0, 1).map(Lowered::from)
}

pub(crate) fn keep_rows(target: Target<'_>) -> Option<Lowered> {
    let (cols, threads) = (target.cols(0), target.features.threads(THREADS));
    let width = cols.div_ceil(4).min(MAX_ROW_GROUPS * threads);
    if cols.div_ceil(4 * width) > MAX_ITERATIONS {
        return None;
    }
    let mut draft = target.draft(wgsl!("keep_rows"), threads);
    draft.input("x", 0).operand("wanted", 1, "u32").result_in_quads([cols].into_iter());
    draft.for_each(0, width).map(Lowered::from)
}
