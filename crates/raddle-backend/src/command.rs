//! What a plan asks of a device, as plain data.

use std::fmt;
use std::ops::Range;

use raddle_ir::{Kernel, Mode, TensorType};

raddle_ir::id_type!(
    /// A buffer's place in the list that a program is compiled with.
    BufferId,
    "b"
);

/// A range of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Region {
    /// The buffer.
    pub buffer: BufferId,
    /// The first byte: a multiple of [`ALIGNMENT`](crate::ALIGNMENT), or of 4 in a [`Command::Copy`].
    pub offset: u64,
    /// The length.
    pub bytes: u64,
}

impl Region {
    /// The bytes that it covers.
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset.saturating_add(self.bytes)
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{:?}]", self.buffer, self.range())
    }
}

/// A kernel and its memory. A backend may run it as several launches of its own, ordered among themselves.
#[derive(Clone, Debug, PartialEq)]
pub struct Dispatch {
    /// The node's name.
    pub name: String,
    /// What to compute.
    pub kernel: Kernel,
    /// For each operand, the memory of its whole tensor at the kernel's capacity.
    pub regions: Vec<Region>,
    /// For each operand, its tensor's name. The sanitizer takes bytes that are written under one name and read under
    /// another for a tensor that was overwritten.
    pub tensors: Vec<String>,
    /// The [`Support::scratch_bytes`](crate::Support) that the backend asked for, holding anything.
    pub scratch: Option<Region>,
}

/// One entry of a program. Commands between two barriers may run in any order, or at once.
#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    /// Runs a kernel.
    Dispatch(Dispatch),
    /// Copies between two regions of the same length, a multiple of 4, in different buffers.
    Copy {
        /// The tensor's name.
        name: String,
        /// The tensor's type, if the regions hold just that: then only its live rows need to be copied.
        ty: Option<TensorType>,
        /// The source.
        from: Region,
        /// The destination.
        to: Region,
    },
    /// Everything before it finishes, and is visible, before anything after it starts.
    Barrier,
}

impl Command {
    /// All the memory that the command may touch, whatever the extents and indices.
    pub fn accesses(&self) -> impl Iterator<Item = (Region, Mode)> {
        let (dispatch, copy) = match self {
            Self::Dispatch(dispatch) => (Some(dispatch), None),
            Self::Copy { from, to, .. } => (None, Some([(*from, Mode::Read), (*to, Mode::Write)])),
            Self::Barrier => (None, None),
        };
        let operands = dispatch.into_iter().flat_map(|dispatch| {
            let mode = |(position, region): (usize, &Region)| (*region, dispatch.kernel.access(position).mode);
            dispatch.regions.iter().enumerate().map(mode).chain(dispatch.scratch.map(|region| (region, Mode::Write)))
        });
        operands.chain(copy.into_iter().flatten())
    }
}

/// Work that the host does for a submission, in order, after its waits and before its commands. Backends never see
/// it. It is not ordered after the queue's earlier submissions, unless the submission waits for them.
#[derive(Clone, Debug, PartialEq)]
pub enum Relay {
    /// Makes a device's writes to non-coherent memory visible to the host.
    Invalidate(BufferId),
    /// Copies a tensor's live rows between two mappable buffers, of any devices.
    Copy {
        /// The tensor's name.
        name: String,
        /// The tensor's type.
        ty: TensorType,
        /// The source.
        from: Region,
        /// The destination.
        to: Region,
    },
    /// Makes the host's writes to non-coherent memory visible to its device.
    Flush(BufferId),
}

impl Relay {
    /// All the memory that it may touch. A flush or an invalidation counts as reading its whole buffer.
    pub fn accesses(&self) -> impl Iterator<Item = (Region, Mode)> + use<> {
        let (first, second) = match *self {
            Self::Copy { from, to, .. } => (from, Some((to, Mode::Write))),
            Self::Invalidate(buffer) | Self::Flush(buffer) => (Region { buffer, offset: 0, bytes: u64::MAX }, None),
        };
        std::iter::once((first, Mode::Read)).chain(second)
    }
}
