//! Which sequence holds which pages of the KV cache, and which slot of the windows and recurrent states. Each has the
//! same number in every layer.
//!
//! What is freed can be handed out at once: its queue runs the steps that used it before those that will.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use raddle_backend::PageOwner;

use super::checkpoint::Checkpoint;
use super::prefixes::{Key, PAGE, Prefixes};
use super::shape::Shape;
use crate::error::{Error, Result};

/// A sequence of an engine. No two are alike within a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SequenceId(u64);

impl SequenceId {
    pub(crate) fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

pub(super) struct Sequence {
    pub(super) len: usize,
    pub(super) pages: Vec<u32>,
    /// How many of the first pages are shared.
    shared: usize,
    /// It has one while it has tokens, if the model has slots.
    pub(super) slot: Option<u32>,
    /// The most tokens that were cut back from, since it was last empty.
    longest: usize,
    /// It lasts until the sequence is cut back further.
    pub(super) checkpoint: Option<Checkpoint>,
}

pub(super) struct Pages {
    sequences: HashMap<SequenceId, Sequence>,
    /// The last one is handed out first.
    free: Vec<u32>,
    /// By page, for those that are not shared. The sanitizer checks page tables against this.
    owners: Vec<Option<SequenceId>>,
    /// The shared pages. One that no sequence holds is handed out once there is no other.
    pub(super) prefixes: Prefixes,
    pages_per_sequence: usize,
    /// `None` if the model has no slots.
    free_slots: Option<Vec<u32>>,
    /// How far a sequence can be cut back from the longest that it has been.
    rewind: usize,
}

fn unknown() -> Error {
    Error::Usage("the sequence has been released, or is another engine's".to_owned())
}

impl Pages {
    pub(super) fn new(shape: &Shape) -> Self {
        let size = shape.cache;
        Self {
            sequences: HashMap::new(),
            free: (0..size.pages).rev().collect(),
            owners: vec![None; size.pages as usize],
            prefixes: Prefixes::default(),
            pages_per_sequence: size.pages_per_sequence as usize,
            free_slots: shape.io.slots.map(|_| (0..size.slots).rev().collect()),
            rewind: shape.rewind(),
        }
    }

    pub(super) fn open(&mut self, id: SequenceId) {
        let pages = Vec::with_capacity(self.pages_per_sequence);
        self.sequences.insert(id, Sequence { len: 0, pages, shared: 0, slot: None, longest: 0, checkpoint: None });
    }

    pub(super) fn close(&mut self, id: SequenceId) {
        if self.cut(id, 0).is_ok() {
            self.sequences.remove(&id);
        }
    }

    pub(super) fn get(&self, id: SequenceId) -> Result<&Sequence> {
        self.sequences.get(&id).ok_or_else(unknown)
    }

    /// Whose `page` is, seen from a sequence.
    pub(super) fn owner(&self, page: u32, id: SequenceId) -> PageOwner {
        match self.owners.get(page as usize) {
            _ if self.prefixes.contains(page) => PageOwner::Shared,
            Some(&owner) if owner == Some(id) => PageOwner::Own,
            _ => PageOwner::Other,
        }
    }

    /// The pages that no sequence holds.
    pub(super) fn available(&self) -> usize {
        self.free.len() + self.prefixes.idle_pages()
    }

    /// Whether all these sequences can have that many more tokens.
    pub(super) fn check_room(&self, additions: impl Iterator<Item = (SequenceId, usize)>) -> Result<()> {
        let (mut needed, mut slots, free) = (0, 0, self.available());
        for (id, tokens) in additions {
            let sequence = self.get(id)?;
            needed += (sequence.len + tokens).div_ceil(PAGE) - sequence.pages.len();
            slots += usize::from(sequence.len == 0);
        }
        if needed > free {
            Err(Error::CacheFull { needed, free })
        } else if self.free_slots.as_ref().is_some_and(|free| slots > free.len()) {
            let problem = "this model has a state of fixed size for each sequence, and all are in use: release a \
                           sequence, or load the engine for more sequences";
            Err(Error::Usage(problem.to_owned()))
        } else {
            Ok(())
        }
    }

    /// Adds `tokens` tokens, for which there [is room](Self::check_room).
    pub(super) fn grow(&mut self, id: SequenceId, tokens: usize) {
        let Some(sequence) = self.sequences.get_mut(&id) else { return };
        sequence.len += tokens;
        let needed = sequence.len.div_ceil(PAGE) - sequence.pages.len();
        for page in (0..needed).filter_map(|_| self.free.pop().or_else(|| self.prefixes.evict())) {
            self.owners[page as usize] = Some(id);
            sequence.pages.push(page);
        }
        sequence.slot = sequence.slot.or_else(|| self.free_slots.as_mut()?.pop());
    }

    /// Gives an empty sequence the shared pages that hold the beginning of `tokens`, and a slot if there are any.
    pub(super) fn adopt(&mut self, id: SequenceId, tokens: &[u32]) -> Result<&Sequence> {
        let sequence = self.sequences.get_mut(&id).ok_or_else(unknown)?;
        sequence.pages.extend(self.prefixes.path(tokens));
        sequence.pages.iter().for_each(|&page| self.prefixes.hold(page));
        (sequence.shared, sequence.len) = (sequence.pages.len(), sequence.pages.len() * PAGE);
        sequence.slot = self.free_slots.as_mut().filter(|_| sequence.len > 0).and_then(Vec::pop);
        Ok(sequence)
    }

    /// Shares the pages of a sequence that are full of `tokens`. It trades any that has a twin for that.
    pub(super) fn share(&mut self, id: SequenceId, tokens: &[u32]) {
        let Some(Sequence { len, pages, shared, .. }) = self.sequences.get_mut(&id) else { return };
        for &tokens in tokens[..tokens.len().min(*len)].as_chunks().0.iter().skip(*shared) {
            let (own, parent) = (pages[*shared], pages[..*shared].last().copied());
            pages[*shared] = self.prefixes.insert(Key { parent, tokens }, own);
            self.owners[own as usize] = None;
            self.free.extend((pages[*shared] != own).then_some(own));
            *shared += 1;
        }
    }

    /// Undoes [`grow`](Self::grow), for tokens that no step has run.
    pub(super) fn shrink(&mut self, id: SequenceId, tokens: usize) {
        self.get(id).map(|sequence| sequence.len - tokens).and_then(|len| self.cut(id, len)).ok();
    }

    /// How many of its first `len` tokens a sequence can keep if it drops the others: all that it has, or none.
    pub(super) fn keepable(&self, id: SequenceId, len: usize) -> Result<usize> {
        let sequence = self.get(id)?;
        let len = len.min(sequence.len);
        Ok(if sequence.longest.max(sequence.len) - len <= self.rewind { len } else { 0 })
    }

    /// Drops all but the first `len` tokens, which are [keepable](Self::keepable).
    pub(super) fn truncate(&mut self, id: SequenceId, len: usize) -> Result<()> {
        let sequence = self.sequences.get_mut(&id).ok_or_else(unknown)?;
        sequence.longest = sequence.longest.max(sequence.len);
        self.cut(id, len)
    }

    pub(super) fn keep(&mut self, id: SequenceId, checkpoint: Option<Checkpoint>) -> Result<()> {
        self.sequences.get_mut(&id).ok_or_else(unknown)?.checkpoint = checkpoint;
        Ok(())
    }

    /// Drops all but the first `len` tokens, for a slot that is just as it was at that length.
    pub(super) fn return_to(&mut self, id: SequenceId, len: usize) -> Result<()> {
        self.sequences.get_mut(&id).ok_or_else(unknown)?.longest = len;
        self.cut(id, len)
    }

    fn cut(&mut self, id: SequenceId, len: usize) -> Result<()> {
        let sequence = self.sequences.get_mut(&id).ok_or_else(unknown)?;
        sequence.len = sequence.len.min(len);
        for page in sequence.pages.drain(sequence.len.div_ceil(PAGE)..).rev() {
            self.owners[page as usize] = None;
            self.prefixes.release(page).unwrap_or_else(|| self.free.push(page));
        }
        sequence.shared = sequence.shared.min(sequence.pages.len());
        sequence.checkpoint.take_if(|checkpoint| checkpoint.len > sequence.len);
        if sequence.len == 0 {
            sequence.longest = 0;
            self.free_slots.iter_mut().for_each(|free| free.extend(sequence.slot.take()));
        }
        Ok(())
    }
}
