//! When simulated commands run. There is no thread: work advances inside `submit` and `wait`, as far as the pace says.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use raddle_backend::{Fault, HostCommand, HostDispatch, HostOperand};
use raddle_ir::{Extents, Mode};

use crate::ops;
use crate::value::Value;

/// A legal timing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pace {
    /// Commands run in order, as soon as they are submitted.
    #[default]
    Eager,
    /// Nothing is read or written until somebody waits for it; commands between barriers run backwards.
    Late,
    /// Each call advances by a random number of commands, sometimes after a short sleep; commands between barriers
    /// are shuffled.
    Seeded(u64),
}

pub(crate) type Commands = Arc<[HostCommand]>;

/// A command that has been submitted but has not run.
struct Pending {
    commands: Commands,
    position: usize,
    live: Extents,
    value: u64,
}

pub(crate) struct SimQueue {
    pace: Pace,
    rng: Rng,
    pending: VecDeque<Pending>,
    /// The fault of the first wait that failed.
    pub(crate) loss: Option<Fault>,
}

impl SimQueue {
    pub(crate) fn new(pace: Pace) -> Self {
        let seed = if let Pace::Seeded(seed) = pace { seed } else { 0 };
        Self { pace, rng: Rng::with_seed(seed), pending: VecDeque::new(), loss: None }
    }

    /// # Safety
    /// The commands' memory lives until they have run or been [cancelled](Self::cancel), and nothing outside this
    /// queue accesses it in a conflicting way meanwhile.
    pub(crate) unsafe fn push(&mut self, commands: &Commands, live: Extents, value: u64) {
        let mut order: Vec<usize> = (0..commands.len()).collect();
        for unordered in order.split_mut(|&position| matches!(commands[position], HostCommand::Barrier)) {
            match self.pace {
                Pace::Eager => {}
                Pace::Late => unordered.reverse(),
                Pace::Seeded(_) => self.rng.shuffle(unordered),
            }
        }
        self.pending.extend(order.into_iter().map(|position| Pending {
            commands: commands.clone(),
            position,
            live,
            value,
        }));
        self.advance(0);
    }

    /// Runs everything up to `value`, and as much more as the pace allows.
    pub(crate) fn advance(&mut self, value: u64) {
        let needed = self.pending.partition_point(|pending| pending.value <= value);
        let count = match self.pace {
            Pace::Eager => self.pending.len(),
            Pace::Late => needed,
            Pace::Seeded(_) => {
                if self.rng.u8(..32) == 0 {
                    std::thread::sleep(Duration::from_micros(self.rng.u64(..50)));
                }
                self.rng.usize(needed..=self.pending.len())
            }
        };
        for Pending { commands, position, live, .. } in self.pending.drain(..count) {
            // SAFETY: whoever pushed the command vouched for its memory.
            unsafe {
                match &commands[position] {
                    HostCommand::Dispatch(dispatch) => run(dispatch, &live),
                    other => other.copy(&live),
                }
            }
        }
    }

    /// Forgets the pending commands of one executable, or with `None`, of all.
    pub(crate) fn cancel(&mut self, commands: Option<&Commands>) {
        self.pending.retain(|pending| commands.is_some_and(|commands| !Arc::ptr_eq(&pending.commands, commands)));
    }
}

/// The simulator's home layout holds each row backwards, so that mixing up layouts cannot go unnoticed.
pub(crate) fn pack_row(row: &[u8], packed: &mut [u8]) {
    packed.fill(0);
    packed.iter_mut().zip(row.iter().rev()).for_each(|(packed, byte)| *packed = *byte);
}

/// # Safety
/// The operand's memory is alive, and nothing writes it.
unsafe fn gather(operand: &HostOperand, live: &Extents) -> Value {
    let ty = operand.layout.ty;
    let mut bytes = Vec::new();
    for row in 0..operand.rows(live) {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            match operand.layout.home {
                Some(home) => {
                    let packed = &operand.memory.as_ref()[row * home.group_bytes as usize..];
                    bytes.extend(packed[..ty.row_bytes() as usize].iter().rev());
                }
                None => bytes.extend_from_slice(operand.row(row)),
            }
        }
    }
    Value { dtype: ty.dtype, cols: ty.cols as usize, bytes }
}

/// # Safety
/// The dispatch's memory is alive, and nothing else accesses it in a conflicting way.
unsafe fn run(dispatch: &HostDispatch, live: &Extents) {
    let HostDispatch { kernel, operands, scratch } = dispatch;
    // SAFETY: the caller vouches for the memory, and each reference ends before the next is made.
    unsafe {
        // Like a real kernel, it may use its scratch before it has read its inputs.
        scratch.inspect(|scratch| scratch.cast::<u8>().write_bytes(0xFF, scratch.len()));
        let mut values: Vec<Value> = operands[..kernel.inputs].iter().map(|operand| gather(operand, live)).collect();
        let result = ops::apply(&kernel.op, &mut values, ops::Gates::Exact);
        for (position, (operand, value)) in operands.iter().zip(values.into_iter().chain(result)).enumerate() {
            if kernel.access(position).mode == Mode::Write {
                for (row, bytes) in value.bytes.chunks(value.row_bytes()).enumerate() {
                    operand.row_mut(row).copy_from_slice(bytes);
                }
            }
        }
    }
}
