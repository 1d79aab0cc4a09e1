//! Computing a prefix once for all the sequences that begin with it.
//!
//! Only whole pages are shared, and a sequence only appends, so a shared page is never written. A page can be shared as
//! soon as the step that fills it is queued. A model with slots also needs a snapshot of one, to go on from there.

use super::Engine;
use super::checkpoint::Checkpoint;
use super::pages::{Sequence, SequenceId};
use super::prefixes::PAGE;
use crate::error::Result;

/// What the cache has of the beginning of a text.
#[derive(Clone, Copy)]
pub(crate) struct Prefix {
    /// The tokens that a sequence can start with.
    pub(crate) len: usize,
    /// The pages of those that no sequence holds, and that count as free until one does.
    pub(crate) idle_pages: usize,
    /// The tokens that have been seen before. They are more where a snapshot is missing.
    pub(crate) seen: usize,
}

impl Engine {
    /// Whether a prefix can be reused only where a [snapshot](Self::snapshot) was taken.
    pub(crate) fn needs_snapshots(&self) -> bool {
        self.shape.io.slots.is_some()
    }

    pub(crate) fn can_share(&self) -> bool {
        !self.needs_snapshots() || self.shape.snapshots > 0
    }

    /// A sequence does not start with fewer than `least` tokens, unless with none.
    pub(crate) fn find_prefix(&self, tokens: &[u32], least: usize) -> Prefix {
        let prefixes = &self.pages.prefixes;
        let path = Vec::from_iter(prefixes.path(tokens));
        let can_resume = |&page: &u32| !self.needs_snapshots() || prefixes.has_snapshot(page);
        let pages = path.iter().rposition(can_resume).map(|last| last + 1);
        let usable = &path[..pages.filter(|pages| pages * PAGE >= least).unwrap_or(0)];
        let idle_pages = usable.iter().filter(|&&page| prefixes.is_idle(page)).count();
        Prefix { len: usable.len() * PAGE, idle_pages, seen: path.len() * PAGE }
    }

    /// Starts `sequence` with `tokens`, which are a [prefix](Self::find_prefix) that it can start with. After an error
    /// it must be released.
    pub(crate) fn resume(&mut self, sequence: SequenceId, tokens: &[u32]) -> Result<()> {
        self.pages.open(sequence);
        let Sequence { pages, slot, .. } = self.pages.adopt(sequence, tokens)?;
        let Some((slot, last)) = slot.zip(pages.last().copied()) else { return Ok(()) };
        self.pages.prefixes.use_snapshot(last).map_or(Ok(()), |snapshot| snapshot.restore(&mut self.session, slot))
    }

    /// Offers the full pages of a sequence to others. It holds `tokens`, or fewer, or more, and is never cut back into
    /// those that it holds.
    pub(crate) fn share(&mut self, sequence: SequenceId, tokens: &[u32]) {
        if self.can_share() {
            self.pages.share(sequence, tokens);
        }
    }

    /// Sleeps until the steps so far are done and copies the slot of a sequence, all of whose pages are full and
    /// [shared](Self::share). The snapshot that was used least recently makes room. Gives the bytes that were copied.
    pub(crate) fn snapshot(&mut self, sequence: SequenceId) -> Result<usize> {
        let Sequence { len, pages, slot, .. } = self.pages.get(sequence)?;
        let (len, end, prefixes) = (*len, slot.zip(pages.last().copied()), &mut self.pages.prefixes);
        let end = end.filter(|&(_, last)| prefixes.contains(last) && !prefixes.has_snapshot(last));
        let Some((slot, last)) = end else { return Ok(0) };
        prefixes.trim_snapshots(self.shape.snapshots as usize - 1);
        let snapshot = Checkpoint::take(&self.session, &self.shape, slot, len)?;
        let bytes = snapshot.bytes();
        prefixes.add_snapshot(last, snapshot);
        Ok(bytes)
    }

    /// The pages in the cache.
    pub(crate) fn all_pages(&self) -> usize {
        self.shape.cache.pages as usize
    }

    /// The pages that no sequence holds.
    pub(crate) fn free_pages(&self) -> usize {
        self.pages.available()
    }

    /// Those of them that are kept for their prefix.
    pub(crate) fn idle_pages(&self) -> usize {
        self.pages.prefixes.idle_pages()
    }

    /// Releases every sequence, and forgets every prefix.
    pub(crate) fn clear(&mut self) {
        self.pages = super::Pages::new(&self.shape);
    }
}
