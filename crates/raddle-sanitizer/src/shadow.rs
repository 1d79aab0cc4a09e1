//! What is known about every byte of every live buffer, kept as runs of physical addresses.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use raddle_backend::{Address, PageOwner};
use smallvec::SmallVec;

use crate::access::Access;
use crate::clocks::Epoch;

/// Words that the host wrote, which may be indices.
pub(crate) struct Words {
    pub(crate) values: Vec<u32>,
    /// If they are a page table whose allocator has spoken: the owner of each.
    pub(crate) owners: OnceLock<Vec<PageOwner>>,
}

/// A run of bytes with the same history.
#[derive(Clone, Default)]
pub(crate) struct Cell {
    pub(crate) is_defined: bool,
    pub(crate) write: Option<Access>,
    /// Each actor's last read since then.
    pub(crate) reads: SmallVec<[Access; 1]>,
    /// The flushes or invalidations that have shown that write to the other side of non-coherent memory.
    pub(crate) publications: Vec<Epoch>,
    /// What was written, and the address at which it starts.
    pub(crate) words: Option<(Arc<Words>, u64)>,
}

impl Cell {
    fn is_like(&self, other: &Self) -> bool {
        let words = |cell: &Self| cell.words.as_ref().map(|(words, start)| (Arc::as_ptr(words), *start));
        (self.is_defined, &self.write, &self.reads, &self.publications, words(self))
            == (other.is_defined, &other.write, &other.reads, &other.publications, words(other))
    }
}

/// Cells by their first address, each with the offset at which it ends. They cover the live buffers and no more.
#[derive(Default)]
pub(crate) struct Shadow(BTreeMap<Address, (u64, Cell)>);

impl Shadow {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    fn keys(space: u64, range: &Range<u64>) -> Range<Address> {
        Address { space, offset: range.start }..Address { space, offset: range.end }
    }

    /// Makes a cell start at each end of `range`, if one spans it.
    fn cut(&mut self, space: u64, range: &Range<u64>) {
        let Range { start, end } = Self::keys(space, range);
        if self.0.get(&start).is_some_and(|(cell_end, _)| *cell_end == range.end) {
            return;
        }
        for at in [start, end] {
            let spanning =
                self.0.range_mut(..at).next_back().filter(|(start, (end, _))| start.space == space && *end > at.offset);
            if let Some((_, (end, cell))) = spanning {
                let tail = (std::mem::replace(end, at.offset), cell.clone());
                self.0.insert(at, tail);
            }
        }
    }

    /// Covers the parts of `range` that no live buffer has yet.
    pub(crate) fn cover(&mut self, space: u64, range: Range<u64>, fresh: &Cell) {
        let mut gaps = Vec::new();
        let mut next = range.start;
        self.visit(space, range.clone(), |covered, _| {
            gaps.push(std::mem::replace(&mut next, covered.end)..covered.start)
        });
        for gap in gaps.into_iter().chain(std::iter::once(next..range.end)).filter(|gap| !gap.is_empty()) {
            self.0.insert(Address { space, offset: gap.start }, (gap.end, fresh.clone()));
        }
    }

    pub(crate) fn uncover(&mut self, space: u64, range: Range<u64>) {
        self.cut(space, &range);
        self.0.extract_if(Self::keys(space, &range), |_, _| true).for_each(drop);
    }

    /// Lets `change` see and change each cell of `range`, then joins the neighbours that have become alike.
    pub(crate) fn visit(&mut self, space: u64, range: Range<u64>, mut change: impl FnMut(Range<u64>, &mut Cell)) {
        self.cut(space, &range);
        let mut absorbed: SmallVec<[Address; 4]> = SmallVec::new();
        let mut kept: Option<&mut (u64, Cell)> = None;
        for (&start, entry) in self.0.range_mut(Self::keys(space, &range)) {
            change(start.offset..entry.0, &mut entry.1);
            match &mut kept {
                Some((end, cell)) if *end == start.offset && cell.is_like(&entry.1) => {
                    *end = entry.0;
                    absorbed.push(start);
                }
                _ => kept = Some(entry),
            }
        }
        absorbed.iter().for_each(|start| drop(self.0.remove(start)));
    }

    /// The words that fill `range`, if one write of known words has.
    pub(crate) fn words(&mut self, space: u64, range: Range<u64>) -> Option<Arc<Words>> {
        let mut found: SmallVec<[Option<Arc<Words>>; 2]> = SmallVec::new();
        let start = range.start;
        self.visit(space, range, |_, cell| {
            found.push(cell.words.clone().filter(|words| words.1 == start).map(|words| words.0))
        });
        let first = found.first()?.clone()?;
        found.iter().all(|words| words.as_ref().is_some_and(|words| Arc::ptr_eq(words, &first))).then_some(first)
    }
}
