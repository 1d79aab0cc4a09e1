//! The backend's timeline, over wgpu's numbers for its submissions.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use raddle_backend::Fault;

use crate::adapter::Adapter;
use crate::context::Context;
use crate::receipt::{self, Receipt};

pub(crate) struct Timeline {
    pub(crate) context: Arc<Context>,
    /// The submissions that are not yet known to be complete, in order.
    pending: Mutex<VecDeque<Pending>>,
    /// The shader behind receipts, where they are needed.
    counter: Option<wgpu::ComputePipeline>,
}

pub(crate) struct Pending {
    pub(crate) value: u64,
    /// wgpu's number for it.
    pub(crate) submission: u64,
    /// With its count before the submission and after.
    pub(crate) receipt: Option<(Arc<Receipt>, Range<u32>)>,
}

impl Timeline {
    pub(crate) fn new(adapter: &Adapter, context: &Arc<Context>) -> Result<Self, Fault> {
        let counter = adapter.hides_loss.then(|| receipt::pipeline(context)).transpose()?;
        Ok(Self { context: context.clone(), pending: Mutex::default(), counter })
    }

    /// A receipt for a new executable with so many `copies`, if this device needs them.
    pub(crate) fn receipt(&self, copies: usize) -> Result<Option<Arc<Receipt>>, Fault> {
        self.counter.as_ref().map(|counter| Receipt::new(&self.context, counter, copies).map(Arc::new)).transpose()
    }

    pub(crate) fn push(&self, pending: Pending) {
        self.pending.lock().push_back(pending);
    }

    /// Sleeps until `value`, which has been pushed, is reached, or the device has failed.
    pub(crate) fn wait(&self, value: u64) -> Result<(), Fault> {
        let submission = self.pending.lock().iter().find(|it| it.value == value).map(|it| it.submission);
        // A value that is no longer pending has been waited for already.
        submission.map_or(Ok(()), |submission| self.context.wait(submission))?;
        let mut pending = self.pending.lock();
        let complete = std::iter::from_fn(|| pending.pop_front_if(|it| it.value <= value));
        for (receipt, expected) in complete.filter_map(|it| it.receipt) {
            // SAFETY: its executable is not submitted again before this wait is over, and the lock keeps others out.
            match unsafe { receipt.is_whole(&expected) } {
                Ok(true) => {}
                Ok(false) => self
                    .context
                    .lose("it has dropped work; if the driver timed out, try a smaller micro-batch".to_owned()),
                Err(fault) => self.context.lose(fault.to_string()),
            }
        }
        self.context.check()
    }
}
