//! Matrices that are read from their file until they have been packed.
//!
//! Both layouts give the same bits. A command is prepared for each, and turns to the packed matrices once all of its
//! own are complete. So packing writes only memory that no run reads yet.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use raddle_backend::{Bindings, Command, Fault, HostCommand, HostMemory, Memory, MemoryKind, Region};
use raddle_ir::{Blob, Extents, HomeLayout, TensorType};

use crate::isa::{Detected, with_simd};
use crate::matmul;
use crate::memory::{self, Shared};
use crate::pool::Pool;

/// How much a thread packs before it releases the file's pages.
const PIECE_BYTES: u64 = 2 << 20;

/// A matrix in its file, with room for its home layout. Clones share it.
#[derive(Clone)]
pub(crate) struct Deferred(Arc<Matrix>);

struct Matrix {
    simd: Detected,
    ty: TensorType,
    layout: HomeLayout,
    file: Blob,
    home: HostMemory,
    packing: OnceLock<Result<(), Fault>>,
}

// SAFETY: it gives the host no address, and `home` is an allocation of its own.
unsafe impl Memory for Deferred {
    fn kind(&self) -> MemoryKind {
        MemoryKind::DeviceLocal
    }

    fn host_ptr(&self) -> Option<NonNull<u8>> {
        None
    }
}

impl Deferred {
    /// `None` if kernels cannot read `file` where it lies.
    pub(crate) fn new(simd: Detected, ty: TensorType, file: &Blob) -> Result<Option<Self>, Fault> {
        let is_stored = !file.is_derived() && file.len() as u64 == ty.bytes(&Extents::ONES);
        if !is_stored || !file.bytes().as_ptr().cast::<u32>().is_aligned() {
            return Ok(None);
        }
        let layout = with_simd!(simd, simd => matmul::home_layout(simd, &ty));
        let home = memory::allocate(layout.bytes(ty.rows.count(&Extents::ONES)))?;
        Ok(Some(Self(Arc::new(Matrix { simd, ty, layout, file: file.clone(), home, packing: OnceLock::new() }))))
    }

    pub(crate) fn of(memory: &dyn Memory) -> Option<&Self> {
        (memory as &dyn Any).downcast_ref()
    }

    pub(crate) fn is_packed(&self) -> bool {
        matches!(self.0.packing.get(), Some(Ok(())))
    }

    /// Packs it, unless that has been done.
    pub(crate) fn pack(&self, pool: &mut Pool) -> Result<(), Fault> {
        let Matrix { simd, ty, layout, file, packing, .. } = &*self.0;
        let (from, to) = (ty.row_bytes() as usize * layout.group_rows as usize, layout.group_bytes as usize);
        let (home, piece) = (Shared::new(self.home()), PIECE_BYTES.div_ceil(layout.group_bytes) as usize);
        let pack_piece = |first: usize, end: usize| {
            let rows = file.slice(first * from..file.len().min(end * from)).expect("each strip has a row");
            // SAFETY: the pool gives out each strip once, and nothing reads any before `packing` is set.
            let strips: &mut [u8] = unsafe { home.get_mut(first * to..end * to) };
            for (rows, strip) in rows.bytes().chunks(from).zip(strips.chunks_exact_mut(to)) {
                with_simd!(*simd, simd => matmul::pack(simd, ty, rows, strip));
            }
            rows.release();
        };
        let pack_all = || {
            pool.run(file.len().div_ceil(from), 1, |_, strips| {
                strips.clone().step_by(piece).for_each(|first| pack_piece(first, strips.end.min(first + piece)));
            })
        };
        packing.get_or_init(pack_all).clone()
    }

    fn home(&self) -> NonNull<[u8]> {
        let Matrix { ty, layout, home, .. } = &*self.0;
        let start = home.host_ptr().expect("the process's memory stays mapped");
        NonNull::slice_from_raw_parts(start, layout.bytes(ty.rows.count(&Extents::ONES)) as usize)
    }
}

/// A command with its addresses.
pub(crate) struct Resolved {
    pub(crate) command: HostCommand,
    /// The matrices that must be packed before that may run, if there are any, and what to run until then.
    pub(crate) interim: Option<(Vec<Deferred>, HostCommand)>,
}

impl Resolved {
    pub(crate) fn new(command: &Command, memory: Bindings<'_>) -> Result<Self, Fault> {
        let Command::Dispatch(dispatch) = command else {
            return Ok(Self { command: HostCommand::resolve(command, |it| memory.host_ptr(it))?, interim: None });
        };
        let mut matrices = Vec::new();
        for (position, (operand, &region)) in dispatch.kernel.operands.iter().zip(&dispatch.regions).enumerate() {
            let Ok(matrix) = memory.get::<Deferred>(region.buffer) else { continue };
            // Any other use would read the packed matrix before it is there.
            if (operand.ty, operand.home, region.offset) != (matrix.0.ty, Some(matrix.0.layout), 0) {
                let name = &dispatch.name;
                return Err(Fault::Invalid(format!("{name} must take a deferred weight whole, in its home layout")));
            }
            matrices.push((position, region, matrix));
        }
        let address = |region: Region| match matrices.iter().find(|(_, own, _)| *own == region) {
            Some((.., matrix)) => Ok(matrix.home().cast()),
            None => memory.host_ptr(region),
        };
        let (command, mut interim) = (HostCommand::resolve(command, address)?, HostCommand::resolve(command, address)?);
        matrices.retain(|(.., matrix)| !matrix.is_packed());
        if let HostCommand::Dispatch(dispatch) = &mut interim {
            for &(position, _, matrix) in &matrices {
                let operand = &mut dispatch.operands[position];
                (operand.layout.home, operand.memory) = (None, NonNull::from(matrix.0.file.bytes()));
                dispatch.kernel.operands[position] = operand.layout;
            }
        }
        let awaited = Vec::from_iter(matrices.into_iter().map(|(.., matrix)| matrix.clone()));
        Ok(Self { command, interim: (!awaited.is_empty()).then_some((awaited, interim)) })
    }
}
