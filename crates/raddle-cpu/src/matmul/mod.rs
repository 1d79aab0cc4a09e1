//! Plain and fused matmuls, for one token or many.
//!
//! There are two phases. The first normalises each token and prepares it for each weight type. In the second a task
//! multiplies one strip of rows by one block of tokens, and applies the epilogue.

mod blocks;
mod float;
mod format;
mod planes;
mod quantized;
mod strip;

use std::ops::Range;

use raddle_backend::{Fault, HostDispatch, HostOperand};
use raddle_ir::{DType, Extents, HomeLayout, Kernel, Operand, Projection, Segment, TensorType};

use self::format::{Format, MAX_STRIP_ROWS, SPAN_BYTES, strip_rows, with_format};
use self::strip::{Activations, Panels, Strip};
use crate::math::{activate, rms_norm};
use crate::memory::{ScratchPlan, Shared, Slots, cells};
use crate::pool::Pool;
use crate::rows::grain;
use crate::simd::{Simd, vectorized};

/// The most tokens in a task. Their activations should stay in the second-level cache from strip to strip.
/// On Zen 5, half or twice as many are within 3%.
const BLOCK_TOKENS: usize = 264;

/// A multiple of every [`Format::tile_tokens`], so that only the last block has tokens left over.
const WHOLE_TILES: usize = 12;

/// The layout of a matrix of type `ty`.
pub(crate) fn home_layout<S: Simd>(_simd: S, ty: &TensorType) -> HomeLayout {
    HomeLayout { group_rows: strip_rows::<S>() as u32, group_bytes: strip_rows::<S>() as u64 * ty.row_bytes() }
}

/// Packs the rows of one strip.
pub(crate) fn pack<S: Simd>(simd: S, ty: &TensorType, rows: &[u8], strip: &mut [u8]) {
    with_format!(ty.dtype, F => strip::pack::<S, F>(simd, rows, ty.cols as usize, strip));
}

/// Decodes a row of a matrix in either layout.
///
/// # Safety
/// The matrix is alive, and nothing writes it.
pub(crate) unsafe fn decode_row<S: Simd>(_simd: S, matrix: &HostOperand, row: usize, values: &mut [f32]) {
    let dtype = matrix.layout.ty.dtype;
    match matrix.layout.home {
        // SAFETY: the caller's promise.
        None => dtype.decode(unsafe { matrix.row(row) }, values),
        Some(home) => {
            // SAFETY: the caller's promise.
            let strip = unsafe { home_strip(matrix, home, row / strip_rows::<S>()) };
            with_format!(dtype, F => F::decode::<S>(strip, row % strip_rows::<S>(), values));
        }
    }
}

/// # Safety
/// The matrix is alive, and nothing writes it.
unsafe fn home_strip(matrix: &HostOperand, home: HomeLayout, index: usize) -> &[u8] {
    let bytes = home.group_bytes as usize;
    // SAFETY: the caller's promise.
    unsafe { Shared::tensor(matrix).get(index * bytes..(index + 1) * bytes) }
}

/// What is where in a matmul's scratch.
pub(crate) struct ScratchMap {
    pub(crate) bytes: usize,
    /// The activations, for each weight type among the segments.
    records: Vec<(DType, Slots)>,
    // The rest have a slot for each thread.
    normed: Slots,
    packed: Slots,
    expanded: Slots,
    sums: Slots,
    gates: Slots,
}

impl ScratchMap {
    pub(crate) fn new(kernel: &Kernel, threads: usize) -> Self {
        let roles = kernel.op.projection(&kernel.operands).expect("the op is a matmul");
        let (tokens, cols) = (roles.x.ty.rows.count(&kernel.capacity) as usize, roles.x.ty.cols as usize);
        let mut plan = ScratchPlan::default();
        let used = |dtype: &DType| roles.segments.iter().any(|segment| segment.matrix.ty.dtype == *dtype);
        let records = DType::WEIGHTS.into_iter().filter(used).map(|dtype| {
            (dtype, with_format!(dtype, F => plan.reserve::<<F as Format>::Record>(tokens * cols.div_ceil(F::SPAN), 1)))
        });
        let sums = tokens.min(BLOCK_TOKENS) * MAX_STRIP_ROWS;
        Self {
            records: records.collect(),
            normed: plan.reserve::<f32>(threads, if roles.norm.is_some() { cols } else { 0 }),
            packed: plan.reserve::<u8>(threads, SPAN_BYTES),
            expanded: plan.reserve::<u8>(threads, SPAN_BYTES),
            sums: plan.reserve::<f32>(threads, sums),
            gates: plan.reserve::<f32>(threads, if roles.gate.is_some() { sums } else { 0 }),
            bytes: plan.bytes,
        }
    }

    fn records(&self, dtype: DType) -> Slots {
        self.records.iter().find(|(other, _)| *other == dtype).expect("every segment's type has records").1
    }
}

/// A matmul with its addresses.
pub(crate) struct MatMul {
    roles: Projection<HostOperand>,
    out: HostOperand,
    scratch: Shared,
    map: ScratchMap,
}

impl MatMul {
    pub(crate) fn new(dispatch: &HostDispatch, threads: usize) -> Self {
        let HostDispatch { kernel, operands, .. } = dispatch;
        Self {
            roles: kernel.op.projection(operands.iter().copied()).expect("the op is a matmul"),
            out: operands[kernel.inputs],
            scratch: Shared::scratch(dispatch),
            map: ScratchMap::new(kernel, threads),
        }
    }

    /// # Safety
    /// `live` fits the capacity, the memory is alive, and nothing else accesses it in a conflicting way.
    pub(crate) unsafe fn run<S: Simd>(&self, simd: S, pool: &mut Pool, live: &Extents) -> Result<(), Fault> {
        let tokens = self.roles.x.rows(live);
        pool.run(tokens, grain(self.cols()), |worker, range| {
            // SAFETY: the caller's promise, and the pool gives out each token and each worker once.
            range.for_each(|token| unsafe { self.prepare(simd, worker, token, tokens) });
        })?;

        // A gate's second segment has no columns of its own in the result.
        let segments = &self.roles.segments[..if self.roles.gate.is_some() { 1 } else { self.roles.segments.len() }];
        let strips_of = |segment: &Segment<HostOperand>| segment.matrix.rows(live).div_ceil(strip_rows::<S>());
        let strips: usize = segments.iter().map(strips_of).sum();
        let block = tokens.div_ceil(tokens.div_ceil(BLOCK_TOKENS)).next_multiple_of(WHOLE_TILES);
        pool.run(tokens.div_ceil(block) * strips, 1, |worker, tasks| {
            for task in tasks {
                let (mut segment, mut strip, mut first_col) = (0, task % strips, 0);
                while strip >= strips_of(&segments[segment]) {
                    strip -= strips_of(&segments[segment]);
                    first_col += segments[segment].matrix.rows(live);
                    segment += 1;
                }
                let (first_row, first_token) = (strip * strip_rows::<S>(), task / strips * block);
                let task = Task {
                    worker,
                    rows: first_row..segments[segment].matrix.rows(live).min(first_row + strip_rows::<S>()),
                    tokens: first_token..tokens.min(first_token + block),
                    live_tokens: tokens,
                };
                // SAFETY: the caller's promise. The records are complete, and tasks have disjoint cells of the result.
                unsafe { self.project(simd, &task, &segments[segment], first_col) };
            }
        })
    }

    fn cols(&self) -> usize {
        self.roles.x.layout.ty.cols as usize
    }

    /// Writes one token's records.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and no other thread has this worker or this token.
    unsafe fn prepare<S: Simd>(&self, simd: S, worker: usize, token: usize, tokens: usize) {
        // SAFETY: nothing writes an input.
        let mut x = unsafe { self.roles.x.row::<f32>(token) };
        if let Some((weight, eps)) = &self.roles.norm {
            // SAFETY: as above, and the slot is this worker's.
            let (weight, normed) = unsafe { (weight.row(0), self.scratch.get_mut(self.map.normed.one(worker))) };
            vectorized!(simd, rms_norm(simd, x, weight, *eps, normed));
            x = normed;
        }
        for (dtype, slots) in &self.map.records {
            with_format!(dtype, F => vectorized!(simd, {
                for (span, x) in x.chunks(F::SPAN).enumerate() {
                    // SAFETY: the record is this token's.
                    F::prepare(simd, x, unsafe { &mut self.scratch.get_mut(slots.one(span * tokens + token))[0] });
                }
            }));
        }
    }

    /// Computes a task's part of the result, in which `segment` begins at `first_col`.
    ///
    /// # Safety
    /// As for [`run`](Self::run), the records are complete, and no other thread has this worker or this task.
    unsafe fn project<S: Simd>(&self, simd: S, task: &Task, segment: &Segment<HostOperand>, first_col: usize) {
        let cols = first_col + task.rows.start..first_col + task.rows.end;
        // SAFETY: the caller's promise, and the two products have different slots.
        let sums = unsafe {
            let sums = self.product(simd, task, segment, self.map.sums);
            if let Some(activation) = self.roles.gate {
                let factors = self.product(simd, task, &self.roles.segments[1], self.map.gates);
                vectorized!(simd, {
                    activate(simd, activation, sums);
                    sums.iter_mut().zip(factors).for_each(|(sum, factor)| *sum *= *factor);
                });
            }
            sums
        };
        vectorized!(simd, {
            for (token, sums) in task.tokens.clone().zip(sums.chunks_exact_mut(strip_rows::<S>())) {
                if let Some(residual) = &self.roles.residual {
                    // SAFETY: nothing writes an input.
                    add(simd, sums, unsafe { Shared::tensor(residual).get(cells(residual, token, cols.clone())) });
                }
                // SAFETY: the cells are this task's.
                let out = unsafe { Shared::tensor(&self.out).get_mut(cells(&self.out, token, cols.clone())) };
                if out.len() == strip_rows::<S>() {
                    for (out, sums) in out.chunks_exact_mut(S::LANES).zip(sums.chunks_exact(S::LANES)) {
                        simd.store(simd.load(sums), out);
                    }
                } else {
                    out.copy_from_slice(&sums[..out.len()]);
                }
            }
        });
    }

    /// `x · matrixᵀ + bias` for a task, in its worker's slot of `slots`.
    ///
    /// # Safety
    /// As for [`project`](Self::project), and the slot is not in use.
    unsafe fn product<'a, S: Simd>(
        &self,
        simd: S,
        task: &Task,
        segment: &Segment<HostOperand>,
        slots: Slots,
    ) -> &'a mut [f32] {
        let (Self { scratch, map, .. }, Segment { matrix, bias }) = (self, segment);
        let (dtype, Operand { first_col, stride, .. }) = (matrix.layout.ty.dtype, matrix.layout);
        // SAFETY: nothing writes the inputs or the records, and the other slots are this worker's.
        unsafe {
            let strip = match matrix.layout.home {
                Some(home) => Strip::Home(home_strip(matrix, home, task.rows.start / strip_rows::<S>())),
                None => {
                    let bytes = |elements: usize| dtype.bytes(elements as u64) as usize;
                    let row = |row: usize| row * stride as usize + first_col as usize;
                    let rows = bytes(row(task.rows.start))..bytes(row(task.rows.end - 1) + self.cols());
                    Strip::File { rows: Shared::tensor(matrix).get(rows), pitch: bytes(stride as usize) }
                }
            };
            let sums = &mut scratch.get_mut(slots.one(task.worker))[..task.tokens.len() * strip_rows::<S>()];
            let (packed, expanded) = (map.packed.one(task.worker), map.expanded.one(task.worker));
            let mut panels = Panels { packed: scratch.get_mut(packed), expanded: scratch.get_mut(expanded) };
            with_format!(dtype, F => {
                let records = map.records(dtype).several(0..task.live_tokens * self.cols().div_ceil(F::SPAN));
                let x = Activations::<F> { records: scratch.get(records), tokens: task.live_tokens, cols: self.cols() };
                strip::multiply(simd, strip, &x, task.tokens.clone(), &mut panels, sums);
            });
            if let Some(bias) = bias {
                let bias = &bias.row(0)[task.rows.clone()];
                vectorized!(
                    simd,
                    for sums in sums.chunks_exact_mut(strip_rows::<S>()) {
                        add(simd, sums, bias);
                    }
                );
            }
            sums
        }
    }
}

/// One strip times one block of tokens.
struct Task {
    worker: usize,
    /// The strip's rows in its matrix.
    rows: Range<usize>,
    tokens: Range<usize>,
    live_tokens: usize,
}

/// Adds `terms` to the first of `sums`.
#[inline(always)]
fn add<S: Simd>(simd: S, sums: &mut [f32], terms: &[f32]) {
    if terms.len() == strip_rows::<S>() {
        for (sums, terms) in sums.chunks_exact_mut(S::LANES).zip(terms.chunks_exact(S::LANES)) {
            simd.store(simd.add(simd.load(sums), simd.load(terms)), sums);
        }
    } else {
        sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
    }
}
