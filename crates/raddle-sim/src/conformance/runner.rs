//! Runs one case on a device, by hand and without the scheduler, and judges the memory that it leaves.

use std::collections::HashMap;
use std::error::Error;

use raddle_backend::{ALIGNMENT, BufferId, BufferSpec, Command, Device, Dispatch, Region, Timing, Usage};
use raddle_ir::{DType, ExtentId, Extents, Graph, HomeLayout, InputId, MatrixUse, Mode, Origin, TensorId};

use super::case::{Case, Tolerance};
use crate::interpreter::Interpreter;
use crate::ops::Gates;
use crate::value::Value;

/// A NaN in `F32`, `F16` and `BF16`.
const POISON: u8 = 0xFF;

const UPLOAD: BufferId = BufferId::new(0);
const IMAGE: BufferId = BufferId::new(1);
const READBACK: BufferId = BufferId::new(2);

pub(super) enum Outcome {
    Passed,
    /// The backend does not support this op here.
    Declined(&'static str),
}

type Homes = HashMap<TensorId, HomeLayout>;

/// Runs the case with the backend's home layouts, and again with the file's layout if the backend supports that.
pub(super) fn run(device: &Device, case: &Case) -> Result<Outcome, Box<dyn Error>> {
    let graph = &case.graph;
    let home = |(tensor, usage): (TensorId, Option<MatrixUse>)| {
        Some((tensor, device.backend().home_layout(&graph[tensor].ty, usage?)?))
    };
    let homes: Homes = graph.tensors().map(|(tensor, _)| tensor).zip(graph.matrix_uses()).filter_map(home).collect();
    match Image::new(device, case, &homes) {
        Ok(image) => image.check(device, case)?,
        Err(op) => return Ok(Outcome::Declined(op)),
    }
    if let Some(image) = (!homes.is_empty()).then(|| Image::new(device, case, &Homes::new()).ok()).flatten() {
        image.check(device, case).map_err(|problem| format!("in the file's layout: {problem}"))?;
    }
    Ok(Outcome::Passed)
}

/// One buffer's worth of memory that holds every tensor of a case, and the dispatches that work on it.
struct Image {
    bytes: Vec<u8>,
    regions: HashMap<TensorId, Region>,
    dispatches: Vec<Dispatch>,
}

impl Image {
    fn new(device: &Device, case: &Case, homes: &Homes) -> Result<Self, &'static str> {
        let graph = &case.graph;
        let mut image =
            Self { bytes: vec![POISON; ALIGNMENT as usize], regions: HashMap::new(), dispatches: Vec::new() };
        for (_, node) in graph.nodes() {
            let kernel = graph.kernel(node, case.capacity, |tensor| homes.get(&tensor).copied());
            let support = device.backend().support(&kernel).ok_or(node.op.name())?;
            let tensors: Vec<TensorId> = graph.operands(node).collect();
            for (&tensor, operand) in tensors.iter().zip(&kernel.operands) {
                if !image.regions.contains_key(&tensor) {
                    let region = image.reserve(operand.bytes(&case.capacity));
                    image.regions.insert(tensor, region);
                    image.load(device, graph, tensor, operand.home);
                }
            }
            let scratch = (support.scratch_bytes > 0).then(|| image.reserve(support.scratch_bytes));
            let regions = tensors.iter().map(|tensor| image.regions[tensor]).collect();
            let tensors = tensors.iter().map(|&tensor| graph[tensor].name.clone()).collect();
            image.dispatches.push(Dispatch { name: node.name.clone(), kernel, regions, tensors, scratch });
        }
        Ok(image)
    }

    fn reserve(&mut self, bytes: u64) -> Region {
        let offset = self.bytes.len() as u64;
        self.bytes.resize((offset + bytes + ALIGNMENT).next_multiple_of(ALIGNMENT) as usize, POISON);
        Region { buffer: IMAGE, offset, bytes }
    }

    fn load(&mut self, device: &Device, graph: &Graph, tensor: TensorId, home: Option<HomeLayout>) {
        let (info, target) = (&graph[tensor], &mut self.bytes[span(self.regions[&tensor])]);
        match (&info.origin, home) {
            (Origin::Weight(blob), Some(home)) => {
                let groups = blob.bytes().chunks(info.ty.row_bytes() as usize * home.group_rows as usize);
                for (rows, group) in groups.zip(target.chunks_mut(home.group_bytes as usize)) {
                    device.backend().pack(&info.ty, rows, group);
                }
            }
            (Origin::Weight(blob), None) => target.copy_from_slice(blob.bytes()),
            // A kernel that follows a dead index must reach something that it can spoil.
            (Origin::Input, _) if info.ty.dtype == DType::U32 => target.fill(0),
            _ => {}
        }
    }

    fn check(&self, device: &Device, case: &Case) -> Result<(), Box<dyn Error>> {
        let size = self.bytes.len() as u64;
        let allocate = |usage| device.allocate(BufferSpec { name: format!("{usage:?}"), bytes: size, usage });
        let buffers = [allocate(Usage::Upload)?, allocate(Usage::Work)?, allocate(Usage::Readback)?];
        let whole = |buffer| Region { buffer, offset: 0, bytes: size };
        let copy = |from, to| Command::Copy { name: "image".to_owned(), ty: None, from: whole(from), to: whole(to) };
        let steps = self.dispatches.iter().cloned().map(Command::Dispatch).chain([copy(IMAGE, READBACK)]);
        let commands: Vec<Command> =
            [copy(UPLOAD, IMAGE)].into_iter().chain(steps.flat_map(|step| [Command::Barrier, step])).collect();
        let mut program = device.compile(&case.name, &[], &commands, &buffers, Timing::Off)?;

        let tokens = ExtentId::new(0);
        let mut counts = vec![case.capacity[tokens], case.capacity[tokens] / 2 + 1, 1];
        counts.dedup();
        for live in counts.into_iter().map(|count| case.capacity.with(tokens, count)) {
            let (mut before, mut inputs) = (self.bytes.clone(), case.inputs.clone());
            for (InputId(tensor), value) in &mut inputs {
                value.bytes.truncate(case.graph[*tensor].ty.bytes(&live) as usize);
                before[self.regions[tensor].offset as usize..][..value.bytes.len()].copy_from_slice(&value.bytes);
            }
            buffers[UPLOAD.index()].write_bytes(0, &before)?;
            // SAFETY: the regions come from the kernels' own sizes, a barrier follows each command, and no other
            // device knows these buffers.
            unsafe { device.submit(&mut program, live, []) }?;
            let after = buffers[READBACK.index()].read(0..size)?.to_vec();
            let verdict = self.judge(case, &inputs, &live, &before, after);
            verdict.map_err(|problem| format!("with {} live, {problem}", live[tokens]))?;
        }
        Ok(())
    }

    fn judge(
        &self,
        case: &Case,
        inputs: &[(InputId, Value)],
        live: &Extents,
        before: &[u8],
        mut after: Vec<u8>,
    ) -> Result<(), String> {
        let reference = |gates| Interpreter::new(&case.graph).with_gates(gates).run(inputs).swap_remove(0);
        let expected = reference(Gates::Exact);
        let start = self.regions[&case.graph.outputs()[0]].offset as usize;
        let found = Value { bytes: after[start..][..expected.bytes.len()].to_vec(), ..expected };
        let check = |expected: Value| compare(&expected.floats(), &found.floats(), found.cols, case.tolerance);
        // No case can choose an expert's hidden values so that rounding spares them, and they have long tails.
        check(expected).or_else(|problem| check(reference(Gates::Rounded)).map_err(|_| problem))?;

        // Put back all that the kernels may write; the rest must not have changed.
        let mut put_back = |range: std::ops::Range<usize>| after[range.clone()].copy_from_slice(&before[range]);
        for Dispatch { kernel, regions, scratch, .. } in &self.dispatches {
            scratch.map(span).into_iter().for_each(&mut put_back);
            let indices: Vec<Vec<u32>> = regions
                .iter()
                .map(|&region| Value { bytes: before[span(region)].to_vec(), ..found }.indices())
                .collect();
            for position in (0..regions.len()).filter(|&position| kernel.access(position).mode == Mode::Write) {
                let row_bytes = kernel.operands[position].ty.row_bytes() as usize;
                for row in kernel.touched_rows(position, live, |operand| Some(&indices[operand])).unwrap_or_default() {
                    let start = regions[position].offset as usize + row as usize * row_bytes;
                    put_back(start..start + row_bytes);
                }
            }
        }
        let Some(at) = before.iter().zip(&after).position(|(before, after)| before != after) else { return Ok(()) };
        let nearest = self.regions.iter().min_by_key(|(_, region)| (at as u64).wrapping_sub(region.offset));
        let place = nearest.map(|(&tensor, region)| (&case.graph[tensor].name, at as i64 - region.offset as i64));
        Err(format!("a byte that no kernel declares was written, at (tensor, offset) {place:?}"))
    }
}

fn span(region: Region) -> std::ops::Range<usize> {
    region.offset as usize..region.range().end as usize
}

fn compare(expected: &[f32], found: &[f32], cols: usize, tolerance: Tolerance) -> Result<(), String> {
    let mut squares = 0.0;
    for (index, (expected, found)) in expected.iter().zip(found).enumerate() {
        let error = (found - expected).abs() / (tolerance.scale + expected.abs());
        if error.is_nan() || error > tolerance.relative {
            return Err(format!("row {}, column {} is {found}, not {expected}", index / cols, index % cols));
        }
        squares += error * error;
    }
    let rms = (squares / expected.len() as f32).sqrt();
    if expected.len() >= 32 && rms > tolerance.relative / 3.0 {
        return Err(format!("the root mean square error is {rms}, over {}", tolerance.relative / 3.0));
    }
    Ok(())
}
