//! A small program for the other tests: rows go from an upload buffer through a work buffer to a readback buffer.

use std::error::Error;

use raddle_backend::{Buffer, BufferId, BufferSpec, Command, Device, Program, Region, Timing, Usage};
use raddle_ir::{DType, ExtentId, Extents, TensorType};
use raddle_vulkan::{Adapter, Options};

pub const ROWS: u32 = 256;
pub const ROW_BYTES: usize = 4096;
const BYTES: u64 = ROWS as u64 * ROW_BYTES as u64;
const ROW_COUNT: ExtentId = ExtentId::new(0);

pub fn open(adapter: &Adapter, options: &Options) -> Result<Device, Box<dyn Error>> {
    Ok(Device::new(Box::new(adapter.open_with(options)?), None)?)
}

pub fn allocate(device: &Device, bytes: u64, usage: Usage) -> Result<Buffer, raddle_backend::Error> {
    device.allocate(BufferSpec { name: format!("{usage:?}"), bytes, usage })
}

pub fn copy(from: usize, to: usize, bytes: u64, ty: Option<TensorType>) -> Command {
    let region = |buffer| Region { buffer: BufferId::new(buffer), offset: 0, bytes };
    Command::Copy { name: "rows".to_owned(), ty, from: region(from), to: region(to) }
}

pub struct Relay {
    pub program: Program,
    pub buffers: [Buffer; 3],
    device: Device,
}

impl Relay {
    pub fn new(device: &Device, timing: Timing) -> Result<Self, raddle_backend::Error> {
        let allocate = |usage| allocate(device, BYTES, usage);
        let buffers = [allocate(Usage::Upload)?, allocate(Usage::State)?, allocate(Usage::Readback)?];
        let ty = TensorType::new(DType::F32, ROW_COUNT, ROW_BYTES as u32 / 4);
        let commands = [copy(0, 1, BYTES, Some(ty)), Command::Barrier, copy(1, 2, BYTES, None)];
        Ok(Self {
            program: device.compile("relay", &[], &commands, &buffers, timing)?,
            buffers,
            device: device.clone(),
        })
    }

    /// Sends `rows` rows full of `byte`, and gives every row that the state holds afterwards.
    pub fn run(&mut self, byte: u8, rows: u32) -> Result<Vec<u8>, raddle_backend::Error> {
        self.buffers[0].write_bytes(0, &vec![byte; BYTES as usize])?;
        // SAFETY: a barrier orders the two copies, and no other device is involved.
        unsafe { self.device.submit(&mut self.program, Extents::ONES.with(ROW_COUNT, rows), []) }?;
        Ok(self.buffers[2].read(0..BYTES)?.to_vec())
    }
}
