//! Mixtures of experts, which this backend declines.

use raddle_backend::{Fault, HostDispatch};
use raddle_ir::{Extents, Kernel, Mixture};

use crate::pool::Pool;
use crate::simd::Simd;

/// A compiled [`Op::Experts`](raddle_ir::Op::Experts).
pub(crate) struct Experts;

impl Experts {
    /// The working memory that `kernel` needs, or `None` to decline it.
    pub(crate) fn scratch_bytes(_kernel: &Kernel, _mixture: Mixture, _threads: usize) -> Option<usize> {
        None
    }

    pub(crate) fn new(_dispatch: &HostDispatch, _mixture: Mixture, _threads: usize) -> Self {
        Self
    }

    /// # Safety
    /// `live` fits the capacity, the memory is alive, and nothing else accesses it in a conflicting way.
    pub(crate) unsafe fn run<S: Simd>(&self, _simd: S, _pool: &mut Pool, _live: &Extents) -> Result<(), Fault> {
        Err(Fault::Invalid("experts are not supported".to_owned()))
    }
}
