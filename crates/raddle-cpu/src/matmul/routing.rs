//! The choices of some tokens, sorted by expert and weighted.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use raddle_backend::HostOperand;
use raddle_ir::{Mixture, MixtureInputs, Weighting};

use super::band::block_tokens;
use crate::memory::{ScratchPlan, Shared, Slots};

/// The seat of a choice whose expert is not held.
const NO_SEAT: u32 = u32::MAX;

/// Neighbouring seats, at most a block of them, that have one expert.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Party {
    /// Among those that are held.
    expert: u32,
    first: u32,
    end: u32,
}

impl Party {
    pub(super) fn seats(&self) -> Range<usize> {
        self.first as usize..self.end as usize
    }

    /// Where some rows of the expert's matrix, which has `height`, are in the stack.
    pub(super) fn stacked(&self, rows: &Range<usize>, height: usize) -> Range<usize> {
        self.expert as usize * height + rows.start..self.expert as usize * height + rows.end
    }
}

/// One choice of one token.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Seat {
    pub(super) token: u32,
    pub(super) weight: f32,
}

/// Where the seating is in scratch.
pub(super) struct Routing {
    /// For each choice of each token, its seat.
    choices: Slots,
    /// Sorted by expert, then by token and choice.
    seats: Slots,
    /// For each expert, a count.
    counts: Slots,
    parties: Slots,
}

/// The choices of some tokens that name an expert which is held.
pub(super) struct Seating<'a> {
    choices: &'a [u32],
    chosen: usize,
    pub(super) seats: usize,
    pub(super) parties: &'a [Party],
}

impl Seating<'_> {
    /// The seats of the token with this index among those that were sorted, each with its position among the choices.
    pub(super) fn of_token(&self, index: usize) -> impl Iterator<Item = (usize, usize)> + Clone {
        let choices = self.choices[index * self.chosen..][..self.chosen].iter().enumerate();
        choices.filter(|(_, seat)| **seat != NO_SEAT).map(|(choice, seat)| (choice, *seat as usize))
    }
}

impl Routing {
    /// Reserves room for this many choices in all.
    pub(super) fn reserve(plan: &mut ScratchPlan, choices: usize, held: usize) -> Self {
        Self {
            choices: plan.reserve::<u32>(1, choices),
            seats: plan.reserve::<Seat>(1, choices),
            counts: plan.reserve::<u32>(1, held),
            parties: plan.reserve::<Party>(1, choices),
        }
    }

    /// Gives a seat to each choice of `tokens` whose expert is held.
    ///
    /// # Safety
    /// The memory is alive, nothing writes `choices`, and the last seating is no longer in use.
    pub(super) unsafe fn sort<'a>(
        &self,
        scratch: Shared,
        mixture: &Mixture,
        choices: &HostOperand,
        tokens: Range<usize>,
    ) -> Seating<'a> {
        // SAFETY: the caller's promise, and the slots are distinct.
        let (seats, counts, parties): (&mut [u32], &mut [u32], &mut [Party]) = unsafe {
            (
                scratch.get_mut(self.choices.one(0)),
                scratch.get_mut(self.counts.one(0)),
                scratch.get_mut(self.parties.one(0)),
            )
        };
        // SAFETY: the caller's promise.
        let named = tokens.flat_map(|token| unsafe { choices.row::<u32>(token) });
        let held = named.map(|expert| expert.checked_sub(mixture.first).filter(|&expert| expert < mixture.held));
        counts.fill(0);
        held.clone().flatten().for_each(|expert| counts[expert as usize] += 1);
        let (mut taken, mut party_count) = (0, 0);
        for (expert, count) in (0..).zip(counts.iter_mut()) {
            let (size, end) = (block_tokens(*count as usize) as u32, taken + *count);
            for first in (taken..end).step_by(size as usize) {
                parties[party_count] = Party { expert, first, end: end.min(first + size) };
                party_count += 1;
            }
            (*count, taken) = (taken, end);
        }
        for (seat, expert) in seats.iter_mut().zip(held) {
            *seat = expert.map_or(NO_SEAT, |expert| {
                counts[expert as usize] += 1;
                counts[expert as usize] - 1
            });
        }
        let chosen = choices.layout.ty.cols as usize;
        Seating { choices: seats, chosen, seats: taken as usize, parties: &parties[..party_count] }
    }

    /// Fills in the seats of one token.
    ///
    /// # Safety
    /// The memory is alive, nothing writes the inputs, and nothing else touches these seats.
    pub(super) unsafe fn weigh(
        &self,
        scratch: Shared,
        weighting: Weighting,
        inputs: &MixtureInputs<HostOperand>,
        token: usize,
        seats: impl Iterator<Item = (usize, usize)>,
    ) {
        // SAFETY: the caller's promise.
        let (logits, choices, scales): (&[f32], &[u32], Option<&[f32]>) = unsafe {
            (inputs.logits.row(token), inputs.choices.row(token), inputs.scales.as_ref().map(|scales| scales.row(0)))
        };
        let (top, total) = match weighting {
            Weighting::Chosen => softmax(choices.iter().filter_map(|&expert| logits.get(expert as usize))),
            Weighting::All => softmax(logits.iter()),
        };
        for (choice, seat) in seats {
            let expert = choices[choice] as usize;
            let weight = (logits[expert] - top).exp() / total * scales.map_or(1.0, |scales| scales[expert]);
            // SAFETY: the caller's promise.
            unsafe { scratch.get_mut(self.seat_bytes(seat..seat + 1))[0] = Seat { token: token as u32, weight } };
        }
    }

    /// # Safety
    /// `scratch` is alive, and the seats have been filled in.
    pub(super) unsafe fn seats<'a>(&self, scratch: Shared, party: &Party) -> &'a [Seat] {
        // SAFETY: the caller's promise.
        unsafe { scratch.get(self.seat_bytes(party.seats())) }
    }

    fn seat_bytes(&self, seats: Range<usize>) -> Range<usize> {
        let start = self.seats.one(0).start;
        start + seats.start * size_of::<Seat>()..start + seats.end * size_of::<Seat>()
    }
}

/// The largest of the logits, and the sum of their exponentials relative to it.
fn softmax<'a>(logits: impl Iterator<Item = &'a f32> + Clone) -> (f32, f32) {
    let top = logits.clone().copied().fold(f32::NEG_INFINITY, f32::max);
    (top, logits.map(|logit| (logit - top).exp()).sum())
}
