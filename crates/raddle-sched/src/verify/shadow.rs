//! A value for every byte of a buffer, kept as runs.

use std::collections::BTreeMap;
use std::ops::Range;

/// Each entry holds from its key up to the next one.
pub(super) struct Shadow<T>(BTreeMap<u64, T>);

impl<T: Clone> Shadow<T> {
    pub(super) fn new(everywhere: T) -> Self {
        Self(BTreeMap::from([(0, everywhere)]))
    }

    fn cut(&mut self, at: u64) {
        if let Some((_, value)) = self.0.range(..=at).next_back().filter(|(start, _)| **start < at) {
            self.0.insert(at, value.clone());
        }
    }

    /// The runs that make up exactly `range`.
    pub(super) fn runs(&mut self, range: Range<u64>) -> impl Iterator<Item = &mut T> {
        self.cut(range.start);
        self.cut(range.end);
        self.0.range_mut(range).map(|(_, value)| value)
    }

    /// Makes `range` one run.
    pub(super) fn fill(&mut self, range: Range<u64>, value: T) {
        self.cut(range.end);
        self.0.extract_if(range.clone(), |_, _| true).for_each(drop);
        self.0.insert(range.start, value);
    }
}
