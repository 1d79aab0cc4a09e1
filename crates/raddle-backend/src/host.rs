//! Parts for backends that compute on the host: their memory, and commands with addresses in place of regions.

use std::ptr::NonNull;

use bytemuck::Pod;
use memmap2::MmapMut;
use raddle_ir::{Blob, Extents, Kernel, Operand, TensorType};

use crate::command::{Command, Region};
use crate::error::Fault;
use crate::memory::{Memory, MemoryKind};

/// Memory of the process.
pub struct HostMemory {
    start: NonNull<u8>,
    _owner: Option<Box<dyn Send + Sync>>,
}

// SAFETY: it is only an address and its owner; guards and plans order the accesses.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// Page-aligned zeros, which take up RAM only once they are written.
    pub fn zeroed(bytes: u64) -> Result<Self, Fault> {
        let pages = usize::try_from(bytes).ok().and_then(|bytes| MmapMut::map_anon(bytes).ok());
        pages.map(Self::from).ok_or(Fault::OutOfMemory)
    }

    pub(crate) fn shared(blob: &Blob) -> Option<Self> {
        let start = NonNull::from(blob.bytes()).cast::<u8>();
        start.cast::<u32>().is_aligned().then(|| Self { start, _owner: Some(Box::new(blob.clone())) })
    }

    pub(crate) fn foreign(memory: NonNull<[u8]>) -> Self {
        Self { start: memory.cast(), _owner: None }
    }
}

/// For a backend that maps its own pages, to ask for huge ones for instance.
impl From<MmapMut> for HostMemory {
    fn from(mut pages: MmapMut) -> Self {
        Self { start: NonNull::from(&mut pages[..]).cast(), _owner: Some(Box::new(pages)) }
    }
}

// SAFETY: each constructor takes initialised memory, aligned to 4 or more, that its owner or the importer keeps valid.
// Only read-only blobs can overlap.
unsafe impl Memory for HostMemory {
    fn kind(&self) -> MemoryKind {
        MemoryKind::Host
    }

    fn host_ptr(&self) -> Option<NonNull<u8>> {
        Some(self.start)
    }
}

/// A [`Command`] whose regions have been turned into addresses.
pub enum HostCommand {
    /// See [`Command::Dispatch`].
    Dispatch(HostDispatch),
    /// See [`Command::Copy`]; [`HostCommand::copy`] runs it.
    Copy {
        /// The type of what is copied, if it is one tensor.
        ty: Option<TensorType>,
        /// The source.
        from: NonNull<[u8]>,
        /// The destination.
        to: NonNull<[u8]>,
    },
    /// See [`Command::Barrier`].
    Barrier,
}

// SAFETY: it only holds addresses, which nothing but `unsafe` code follows.
unsafe impl Send for HostCommand {}
// SAFETY: as above.
unsafe impl Sync for HostCommand {}

impl HostCommand {
    /// Resolves `command` with `address`, which is usually [`Bindings::host_ptr`](crate::Bindings::host_ptr).
    pub fn resolve(command: &Command, address: impl Fn(Region) -> Result<NonNull<u8>, Fault>) -> Result<Self, Fault> {
        let memory = |region: Region| Ok(NonNull::slice_from_raw_parts(address(region)?, region.bytes as usize));
        Ok(match command {
            Command::Dispatch(dispatch) => {
                let operands = dispatch.kernel.operands.iter().zip(&dispatch.regions);
                let operands = operands.map(|(&layout, &region)| Ok(HostOperand { layout, memory: memory(region)? }));
                Self::Dispatch(HostDispatch {
                    kernel: dispatch.kernel.clone(),
                    operands: operands.collect::<Result<_, Fault>>()?,
                    scratch: dispatch.scratch.map(memory).transpose()?,
                })
            }
            Command::Copy { ty, from, to, .. } => Self::Copy { ty: *ty, from: memory(*from)?, to: memory(*to)? },
            Command::Barrier => Self::Barrier,
        })
    }

    /// Runs the command if it is a copy.
    ///
    /// # Safety
    /// The memory is alive, and nothing else accesses it in a conflicting way.
    pub unsafe fn copy(&self, live: &Extents) {
        if let Self::Copy { ty, from, to } = self {
            let bytes = ty.map_or(usize::MAX, |ty| ty.bytes(live) as usize).min(from.len()).min(to.len());
            // SAFETY: `bytes` is within both regions, and the caller vouches for them.
            unsafe { from.cast::<u8>().copy_to(to.cast(), bytes) };
        }
    }
}

/// A [`Dispatch`](crate::Dispatch) whose regions have been turned into addresses.
pub struct HostDispatch {
    /// What to compute.
    pub kernel: Kernel,
    /// The inputs, then the result.
    pub operands: Vec<HostOperand>,
    /// The scratch, if the backend asked for any.
    pub scratch: Option<NonNull<[u8]>>,
}

// SAFETY: it only holds addresses, which nothing but `unsafe` code follows.
unsafe impl Send for HostDispatch {}
// SAFETY: as above.
unsafe impl Sync for HostDispatch {}

/// An operand and its memory.
#[derive(Clone, Copy, Debug)]
pub struct HostOperand {
    /// Its type and where its elements are.
    pub layout: Operand,
    /// The memory of its whole tensor.
    pub memory: NonNull<[u8]>,
}

// SAFETY: it only holds an address, which nothing but `unsafe` code follows.
unsafe impl Send for HostOperand {}
// SAFETY: as above.
unsafe impl Sync for HostOperand {}

impl HostOperand {
    /// The live rows.
    #[inline]
    pub fn rows(&self, live: &Extents) -> usize {
        self.layout.ty.rows.count(live) as usize
    }

    /// The address of a row of an operand that has no home layout, as elements of `T`: its own element type, or `u8`.
    ///
    /// # Panics
    /// If the row is outside the operand's memory.
    #[inline]
    pub fn row_ptr<T: Pod>(&self, row: usize) -> *mut [T] {
        let Operand { ty, first_col, stride, .. } = self.layout;
        let start = ty.dtype.bytes(stride.into()) as usize * row + ty.dtype.bytes(first_col.into()) as usize;
        let bytes = ty.row_bytes() as usize;
        assert!(start + bytes <= self.memory.len(), "row {row} is outside its operand");
        let first = self.memory.cast::<u8>().as_ptr().wrapping_add(start);
        std::ptr::slice_from_raw_parts_mut(first.cast(), bytes / size_of::<T>())
    }

    /// A row; see [`row_ptr`](Self::row_ptr).
    ///
    /// # Safety
    /// The memory is alive, and nothing writes the row while the result is in use.
    #[inline]
    pub unsafe fn row<T: Pod>(&self, row: usize) -> &[T] {
        // SAFETY: the row is in bounds and aligned for its element type, and the caller excludes writes.
        unsafe { &*self.row_ptr(row) }
    }

    /// A row to write; see [`row_ptr`](Self::row_ptr).
    ///
    /// # Safety
    /// The memory is alive, the kernel declares that it writes the row, and nothing else touches it meanwhile.
    #[inline]
    #[expect(clippy::mut_from_ref, reason = "the operand is an address, and the caller vouches for exclusive access")]
    pub unsafe fn row_mut<T: Pod>(&self, row: usize) -> &mut [T] {
        // SAFETY: the row is in bounds and aligned for its element type, and the caller excludes other accesses.
        unsafe { &mut *self.row_ptr(row) }
    }
}
