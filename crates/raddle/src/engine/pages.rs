//! Which sequence holds which pages of the KV cache. A page has the same number in every layer's pool.
//!
//! A freed page can be handed out at once: its pool's queue runs the steps that used it before those that will.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use raddle_ir::PAGE_TOKENS;
use raddle_model::CacheSize;

use crate::error::{Error, Result};

/// A sequence of an engine. No two are alike within a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SequenceId(u64);

struct Sequence {
    len: usize,
    pages: Vec<u32>,
}

pub(super) struct Pages {
    sequences: HashMap<SequenceId, Sequence>,
    /// The last one is handed out first.
    free: Vec<u32>,
    /// By page. The sanitizer checks page tables against this.
    owners: Vec<Option<SequenceId>>,
    pages_per_sequence: usize,
}

fn unknown() -> Error {
    Error::Usage("the sequence has been released, or is another engine's".to_owned())
}

impl Pages {
    pub(super) fn new(size: CacheSize) -> Self {
        Self {
            sequences: HashMap::new(),
            free: (0..size.pages).rev().collect(),
            owners: vec![None; size.pages as usize],
            pages_per_sequence: size.pages_per_sequence as usize,
        }
    }

    pub(super) fn open(&mut self) -> SequenceId {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = SequenceId(NEXT.fetch_add(1, Ordering::Relaxed));
        self.sequences.insert(id, Sequence { len: 0, pages: Vec::with_capacity(self.pages_per_sequence) });
        id
    }

    pub(super) fn close(&mut self, id: SequenceId) {
        if self.truncate(id, 0).is_ok() {
            self.sequences.remove(&id);
        }
    }

    pub(super) fn len(&self, id: SequenceId) -> Result<usize> {
        Ok(self.sequences.get(&id).ok_or_else(unknown)?.len)
    }

    pub(super) fn free(&self) -> usize {
        self.free.len()
    }

    pub(super) fn owner(&self, page: u32) -> Option<SequenceId> {
        self.owners.get(page as usize).copied().flatten()
    }

    pub(super) fn of(&self, id: SequenceId) -> Result<&[u32]> {
        Ok(&self.sequences.get(&id).ok_or_else(unknown)?.pages)
    }

    /// Undoes [`grow`](Self::grow).
    pub(super) fn shrink(&mut self, id: SequenceId, tokens: usize) {
        self.len(id).and_then(|len| self.truncate(id, len - tokens)).ok();
    }

    /// Makes room for `tokens` more.
    pub(super) fn grow(&mut self, id: SequenceId, tokens: usize) -> Result<()> {
        let sequence = self.sequences.get_mut(&id).ok_or_else(unknown)?;
        let (needed, free) =
            ((sequence.len + tokens).div_ceil(PAGE_TOKENS as usize) - sequence.pages.len(), self.free.len());
        for page in self.free.drain(free.checked_sub(needed).ok_or(Error::CacheFull { needed, free })?..).rev() {
            self.owners[page as usize] = Some(id);
            sequence.pages.push(page);
        }
        sequence.len += tokens;
        Ok(())
    }

    pub(super) fn truncate(&mut self, id: SequenceId, len: usize) -> Result<()> {
        let sequence = self.sequences.get_mut(&id).ok_or_else(unknown)?;
        sequence.len = sequence.len.min(len);
        for page in sequence.pages.drain(sequence.len.div_ceil(PAGE_TOKENS as usize)..).rev() {
            self.owners[page as usize] = None;
            self.free.push(page);
        }
        Ok(())
    }
}
