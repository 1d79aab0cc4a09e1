//! Runs a graph on one device just as it is written, with no scheduler to fuse or move anything.

use std::collections::HashMap;

use raddle_backend::{Buffer, BufferId, BufferSpec, Command, Device, Dispatch, Program, Region, Timing, Usage};
use raddle_ir::{Extents, Graph, HomeLayout, InputId, Origin, TensorId};

/// How matrices are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    Home,
    File,
    /// One more of them is packed after each run.
    Deferred,
}

/// A compiled graph in which every tensor has a buffer of its own.
pub struct Runner {
    pub program: Program,
    device: Device,
    buffers: Vec<Buffer>,
    regions: HashMap<TensorId, Region>,
    unpacked: Vec<Buffer>,
}

impl Runner {
    pub fn new(device: &Device, graph: &Graph, capacity: Extents, layout: Layout) -> Self {
        let (backend, uses) = (device.backend(), graph.matrix_uses());
        let home = |tensor: TensorId| -> Option<HomeLayout> {
            backend.home_layout(&graph[tensor].ty, uses[tensor.index()].filter(|_| layout != Layout::File)?)
        };
        let (mut buffers, mut regions, mut commands) = (Vec::new(), HashMap::new(), Vec::new());
        let mut unpacked = Vec::new();
        let allocate =
            |name: &str, bytes, usage| device.allocate(BufferSpec { name: name.to_owned(), bytes, usage }).unwrap();
        let mut bind = |buffer: Buffer| {
            let region = Region { buffer: BufferId::new(buffers.len()), offset: 0, bytes: buffer.spec().bytes };
            buffers.push(buffer);
            region
        };
        for (_, node) in graph.nodes() {
            let kernel = graph.kernel(node, capacity, home);
            let place = |(tensor, operand): (TensorId, &raddle_ir::Operand)| {
                *regions.entry(tensor).or_insert_with(|| {
                    let (name, bytes) = (&graph[tensor].name, operand.bytes(&capacity));
                    let mut buffer = allocate(name, bytes, Usage::Weights);
                    match (&graph[tensor].origin, operand.home) {
                        (Origin::Weight(blob), Some(_)) if layout == Layout::Deferred => {
                            buffer = device.defer(name, &graph[tensor].ty, blob).unwrap().unwrap();
                            unpacked.push(buffer.clone());
                        }
                        (Origin::Weight(blob), Some(home)) => {
                            let mut packed = buffer.write(0..bytes).unwrap();
                            let groups =
                                blob.bytes().chunks(operand.ty.row_bytes() as usize * home.group_rows as usize);
                            for (rows, group) in groups.zip(packed.chunks_mut(home.group_bytes as usize)) {
                                backend.pack(&operand.ty, rows, group);
                            }
                        }
                        (Origin::Weight(blob), None) => buffer.write_bytes(0, blob.bytes()).unwrap(),
                        _ => {}
                    }
                    bind(buffer)
                })
            };
            let operands = graph.operands(node).zip(&kernel.operands).map(place).collect();
            let scratch = bind(allocate("scratch", backend.support(&kernel).unwrap().scratch_bytes, Usage::Work));
            let tensors = graph.operands(node).map(|tensor| graph[tensor].name.clone()).collect();
            let dispatch =
                Dispatch { name: node.name.clone(), kernel, regions: operands, tensors, scratch: Some(scratch) };
            commands.extend([Command::Dispatch(dispatch), Command::Barrier]);
        }
        let program = device.compile("graph", &[], &commands, &buffers, Timing::On).unwrap();
        Self { program, device: device.clone(), buffers, regions, unpacked }
    }

    /// Writes the first bytes of some inputs, and runs to the end.
    pub fn run(&mut self, inputs: &[(InputId, &[u8])], live: Extents) {
        for (InputId(tensor), bytes) in inputs {
            self.buffer(*tensor).write_bytes(0, bytes).unwrap();
        }
        // SAFETY: the regions have the kernels' own sizes, a barrier follows each dispatch, and there is one device.
        unsafe { self.device.submit(&mut self.program, live, []) }.unwrap().wait().unwrap();
        self.device.settle(self.unpacked.pop().as_slice()).unwrap();
    }

    pub fn buffer(&self, tensor: TensorId) -> &Buffer {
        &self.buffers[self.regions[&tensor].buffer.index()]
    }
}
