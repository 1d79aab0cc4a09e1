//! Buffers, and mapping them for as long as a guard lives.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::Duration;

use bytemuck::Pod;
use parking_lot::Mutex;
use raddle_backend::{Bindings, BufferId, Charge, Fault, Memory, MemoryKind, Usage};
use raddle_gpu::HeapKind;
use raddle_ir::Mode;
use wgpu::BufferUsages;

use crate::context::Context;

/// How long to sleep before asking again for a mapping that another thread's poll may be about to deliver.
const MAP_RETRY: Duration = Duration::from_millis(1);

const MAPPABLE: BufferUsages = BufferUsages::MAP_READ.union(BufferUsages::MAP_WRITE);

/// One buffer.
pub(crate) struct WgpuMemory {
    /// Holding the view keeps wgpu from freeing the mapping, even if the device is lost. It is dropped first.
    view: Mutex<Option<View>>,
    pub(crate) buffer: wgpu::Buffer,
    context: Arc<Context>,
    _charge: Charge,
}

enum View {
    Read(wgpu::BufferView),
    Write(wgpu::BufferViewMut),
}

/// What a buffer for `usage` may be used for on a device with `features`.
pub(crate) fn buffer_usages(usage: Usage, features: wgpu::Features) -> BufferUsages {
    let on_device = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
    let is_unified = features.contains(wgpu::Features::MAPPABLE_PRIMARY_BUFFERS);
    match usage {
        Usage::Upload | Usage::Weights if is_unified => on_device | BufferUsages::MAP_WRITE,
        Usage::Readback if is_unified => on_device | BufferUsages::MAP_READ,
        Usage::Upload => BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC,
        Usage::Readback => BufferUsages::MAP_READ | BufferUsages::COPY_DST,
        Usage::Weights | Usage::State | Usage::Work => on_device,
    }
}

/// Encodes the barrier between the device's writes to `buffers` and the host's reads, which wgpu leaves out.
pub(crate) fn show_to_host(encoder: &mut wgpu::CommandEncoder, buffers: &[wgpu::Buffer]) {
    let to_host = buffers.iter().map(|buffer| wgpu::BufferTransition { buffer, state: wgpu::BufferUses::MAP_READ });
    encoder.transition_resources(to_host, std::iter::empty());
}

impl WgpuMemory {
    /// A buffer of zeros, as all of wgpu's are at first.
    pub(crate) fn new(context: &Arc<Context>, size: u64, usage: BufferUsages) -> Result<Self, Fault> {
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        let buffer = context.attempt(|| Ok(context.device.create_buffer(&descriptor)))?;
        let _charge =
            context.ledger.charge(if usage.intersects(MAPPABLE) { HeapKind::Host } else { HeapKind::Device }, size);
        Ok(Self { view: Mutex::default(), buffer, context: context.clone(), _charge })
    }

    /// The buffer behind `id`, if it is one of this device's.
    pub(crate) fn find<'a>(
        context: &Arc<Context>,
        memory: Bindings<'a>,
        id: BufferId,
    ) -> Result<&'a wgpu::Buffer, Fault> {
        let memory: &Self = memory.get(id)?;
        let foreign = || Fault::Invalid(format!("{id} is not in this device's memory"));
        Arc::ptr_eq(&memory.context, context).then_some(&memory.buffer).ok_or_else(foreign)
    }

    /// All that a readback buffer holds.
    ///
    /// # Safety
    /// No work uses it, and it is not mapped.
    pub(crate) unsafe fn to_vec<T: Pod>(&self) -> Result<Vec<T>, Fault> {
        // SAFETY: the mapping covers the buffer, and the caller vouches for the rest.
        unsafe {
            let bytes = NonNull::slice_from_raw_parts(self.map(Mode::Read)?, self.buffer.size() as usize);
            let values = bytes.as_ref().chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect();
            self.unmap();
            Ok(values)
        }
    }

    fn open_view(&self, mode: wgpu::MapMode) -> Result<View, Fault> {
        self.context.attempt(|| {
            let (sender, receiver) = sync_channel(1);
            self.buffer.map_async(mode, .., move |outcome| sender.send(outcome).unwrap_or_default());
            // No work uses the buffer, so this need not wait for the queue, and the first poll nearly always delivers.
            loop {
                self.context.poll(&wgpu::wgt::PollType::Poll)?;
                match receiver.recv_timeout(MAP_RETRY) {
                    Ok(Ok(())) => break,
                    Err(RecvTimeoutError::Timeout) => {}
                    Ok(Err(_)) | Err(RecvTimeoutError::Disconnected) => {
                        return Err(Fault::Failed("wgpu could not map the buffer".to_owned()));
                    }
                }
            }
            let view = match mode {
                wgpu::MapMode::Read => self.buffer.get_mapped_range(..).map(View::Read),
                wgpu::MapMode::Write => self.buffer.get_mapped_range_mut(..).map(View::Write),
            };
            view.map_err(|error| Fault::Failed(error.to_string()))
        })
    }
}

// SAFETY: a view covers the whole buffer, is aligned to 8, and is kept until `unmap`. wgpu zeroes what was never
// written before it maps it, and no two of its buffers overlap.
unsafe impl Memory for WgpuMemory {
    fn kind(&self) -> MemoryKind {
        // wgpu flushes and invalidates as it unmaps and maps.
        if self.buffer.usage().intersects(MAPPABLE) { MemoryKind::HostCoherent } else { MemoryKind::DeviceLocal }
    }

    fn host_ptr(&self) -> Option<NonNull<u8>> {
        None
    }

    unsafe fn map(&self, mode: Mode) -> Result<NonNull<u8>, Fault> {
        let usage = self.buffer.usage();
        // A native mapping for writing is the buffer's own memory, and so can be read too, if perhaps slowly.
        let mut view = if usage.contains(BufferUsages::MAP_WRITE) {
            self.open_view(wgpu::MapMode::Write)?
        } else if usage.contains(BufferUsages::MAP_READ) && mode == Mode::Read {
            self.open_view(wgpu::MapMode::Read)?
        } else {
            let verb = if mode == Mode::Read { "read" } else { "write" };
            return Err(Fault::Invalid(format!("the host cannot {verb} this memory")));
        };
        let start = match &mut view {
            View::Read(view) => NonNull::from(&**view).cast(),
            View::Write(view) => view.slice(..).as_raw_element_ptr(),
        };
        *self.view.lock() = Some(view);
        Ok(start)
    }

    unsafe fn unmap(&self) {
        drop(self.view.lock().take());
        // An error here reaches the device's handler, and fails its next call.
        self.buffer.unmap();
    }
}
