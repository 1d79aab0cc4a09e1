//! Compiled commands, and the choice of a kernel for each.

use std::sync::Arc;
use std::time::Instant;

use raddle_backend::sync::Mutex;
use raddle_backend::{Barriers, Executable, Fault, HostCommand, HostDispatch, Span, Timing};
use raddle_ir::{Extents, Kernel, Op};

use crate::attention::PagedOp;
use crate::deferred::{Deferred, Resolved};
use crate::isa::{Detected, with_simd};
use crate::matmul::{self, Experts, MatMul};
use crate::memory::Upcoming;
use crate::pool::Pool;
use crate::simd::Simd;
use crate::{recurrent, rows};

/// The working memory that `kernel` needs on `threads` threads.
pub(crate) fn scratch_bytes(kernel: &Kernel, threads: usize) -> usize {
    match kernel.op {
        Op::Experts(mixture) => Experts::scratch_bytes(kernel, mixture, threads),
        Op::MatMul | Op::FusedMatMul(_) => matmul::ScratchMap::new(kernel, threads).bytes,
        _ => kernel.op.paged().map_or(0, |roles| PagedOp::scratch_bytes(kernel, &roles, threads)),
    }
}

/// Runs commands one after another, each on as many threads as it can use.
pub(crate) struct Program {
    entries: Vec<Entry>,
    simd: Detected,
    pool: Arc<Mutex<Pool>>,
    spans: Option<Vec<Span>>,
}

struct Entry {
    /// Among the commands.
    position: usize,
    step: Step,
    /// The matrices that the step waits for, and the step that reads them from their file.
    interim: Option<Box<(Vec<Deferred>, Step)>>,
    /// For each thread, where it begins in the next matmul.
    upcoming: Arc<[Upcoming]>,
}

enum Step {
    Copy(HostCommand),
    MatMul(Box<MatMul>),
    Experts(Box<Experts>),
    Paged(Box<PagedOp>),
    /// An op that needs no preparation.
    Plain(HostDispatch),
}

impl Program {
    pub(crate) fn new(
        commands: Vec<Resolved>,
        simd: Detected,
        pool: Arc<Mutex<Pool>>,
        threads: usize,
        timing: Timing,
    ) -> Self {
        let mut upcoming: Arc<[Upcoming]> = vec![Upcoming::default(); threads].into();
        let entry = |(position, Resolved { command, interim })| {
            let interim =
                interim.and_then(|(awaited, command)| Some(Box::new((awaited, Step::new(command, threads)?))));
            let entry = Entry { position, step: Step::new(command, threads)?, interim, upcoming: upcoming.clone() };
            if let Step::MatMul(matmul) = &entry.step {
                upcoming = matmul.first_reads(threads);
            }
            Some(entry)
        };
        let mut entries: Vec<_> = commands.into_iter().enumerate().rev().filter_map(entry).collect();
        entries.reverse();
        let spans = (timing == Timing::On).then(|| Vec::with_capacity(entries.len()));
        Self { entries, simd, pool, spans }
    }
}

impl Executable for Program {
    unsafe fn submit(&mut self, live: &Extents, _value: u64) -> Result<(), Fault> {
        let pool = &mut *self.pool.lock();
        self.spans.iter_mut().for_each(Vec::clear);
        for Entry { position, step, interim, upcoming } in &mut self.entries {
            interim.take_if(|interim| interim.0.iter().all(Deferred::is_packed));
            let step = interim.as_ref().map_or(&*step, |interim| &interim.1);
            pool.expect(upcoming);
            let start = self.spans.is_some().then(Instant::now);
            // SAFETY: the caller keeps other queues away from the memory, and earlier steps are complete.
            with_simd!(self.simd, simd => unsafe { step.run(simd, pool, live) })?;
            if let (Some(spans), Some(start)) = (&mut self.spans, start) {
                spans.push(Span { commands: *position..*position + 1, time: start..Instant::now() });
            }
        }
        Ok(())
    }

    fn barriers(&self) -> Barriers {
        // A step returns only when the pool has finished its last phase.
        Barriers::Everywhere
    }

    fn spans(&mut self) -> Result<Vec<Span>, Fault> {
        Ok(self.spans.clone().unwrap_or_default())
    }
}

impl Step {
    fn new(command: HostCommand, threads: usize) -> Option<Self> {
        Some(match command {
            HostCommand::Barrier => return None,
            HostCommand::Copy { .. } => Self::Copy(command),
            HostCommand::Dispatch(dispatch) => match dispatch.kernel.op {
                Op::MatMul | Op::FusedMatMul(_) => Self::MatMul(Box::new(MatMul::new(&dispatch, threads))),
                Op::Experts(mixture) => Self::Experts(Box::new(Experts::new(&dispatch, mixture, threads))),
                _ => match dispatch.kernel.op.paged() {
                    Some(roles) => Self::Paged(Box::new(PagedOp::new(&dispatch, roles, threads))),
                    None => Self::Plain(dispatch),
                },
            },
        })
    }

    /// # Safety
    /// `live` fits the capacity, the step's memory is alive, and nothing else accesses it in a conflicting way.
    unsafe fn run<S: Simd>(&self, simd: S, pool: &mut Pool, live: &Extents) -> Result<(), Fault> {
        // SAFETY: each of these asks for what the caller promises.
        unsafe {
            match self {
                Self::Copy(copy) => copy.copy(live),
                Self::MatMul(matmul) => matmul.run(simd, pool, live)?,
                Self::Experts(experts) => experts.run(simd, pool, live)?,
                Self::Paged(paged) => paged.run(simd, pool, live)?,
                Self::Plain(dispatch) => match &dispatch.kernel.op {
                    Op::CausalConv { activation } => recurrent::convolve(simd, pool, dispatch, *activation, live)?,
                    Op::DeltaRule(rule) => recurrent::delta_rule(simd, pool, dispatch, rule, live)?,
                    _ => rows::run(simd, pool, dispatch, live)?,
                },
            }
        }
        Ok(())
    }
}
