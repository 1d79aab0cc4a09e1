//! A small program with shaders: two dependent dispatches that quadruple their input, between copies.

use raddle_backend::{Buffer, BufferId, Command, Device, Dispatch, Error, Program, Region, Timing, Usage};
use raddle_ir::{BinaryOp, DType, ExtentId, Extents, Kernel, Op, Operand, TensorType};

use super::{allocate, copy};

const ROW_COUNT: ExtentId = ExtentId::new(0);
const ROWS: u32 = 256;
const COLS: u32 = 1024;
const BYTES: u64 = 4 * (ROWS * COLS) as u64;

/// The program and its buffers.
pub struct Chain {
    program: Program,
    buffers: [Buffer; 4],
    device: Device,
}

impl Chain {
    /// Allocates and compiles it.
    pub fn new(device: &Device) -> Result<Self, Error> {
        let allocate = |usage| allocate(device, BYTES, usage);
        let buffers =
            [allocate(Usage::Upload)?, allocate(Usage::Work)?, allocate(Usage::Work)?, allocate(Usage::Readback)?];
        let ty = TensorType::new(DType::F32, ROW_COUNT, COLS);
        let double = |from, to| {
            let operands = vec![Operand { ty, first_col: 0, stride: COLS, home: None }; 3];
            let capacity = Extents::ONES.with(ROW_COUNT, ROWS);
            let regions =
                [from, from, to].map(|buffer| Region { buffer: BufferId::new(buffer), offset: 0, bytes: BYTES });
            Command::Dispatch(Dispatch {
                name: "double".to_owned(),
                kernel: Kernel { op: Op::Binary(BinaryOp::Add), operands, inputs: 2, capacity },
                regions: regions.to_vec(),
                tensors: vec![String::new(); 3],
                scratch: None,
            })
        };
        let commands = [
            copy(0, 2, BYTES, Some(ty)),
            Command::Barrier,
            double(2, 1),
            Command::Barrier,
            double(1, 2),
            Command::Barrier,
            copy(2, 3, BYTES, Some(ty)),
        ];
        let program = device.compile("chain", &[], &commands, &buffers, Timing::Off)?;
        Ok(Self { program, buffers, device: device.clone() })
    }

    /// Runs with `rows` live rows, and checks the last of them.
    pub fn run(&mut self, rows: u32) -> Result<(), Error> {
        let last_row = u64::from(4 * COLS * (rows - 1));
        self.buffers[0].write_bytes(last_row, &(rows as f32).to_ne_bytes())?;
        // SAFETY: a barrier follows each command, the regions fit their operands, and no other device is involved.
        unsafe { self.device.submit(&mut self.program, Extents::ONES.with(ROW_COUNT, rows), []) }?;
        assert_eq!(*self.buffers[3].read(last_row..last_row + 4)?, (4.0 * rows as f32).to_ne_bytes());
        Ok(())
    }
}
