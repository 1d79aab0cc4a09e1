//! The full pages that any sequence with the same beginning may read: a tree in which each page follows its parent.
//!
//! Whoever holds a page holds its parent, and lets go of that later. So the page that has been idle longest is a leaf.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::checkpoint::Checkpoint;

/// The tokens in a page.
pub(crate) const PAGE: usize = raddle_ir::PAGE_TOKENS as usize;

/// All that a page's contents depend on. The tokens are compared in full, so no collision can give a request another's.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub(super) parent: Option<u32>,
    pub(super) tokens: [u32; PAGE],
}

struct Entry {
    key: Key,
    holders: u32,
    /// Its place among the idle pages, while it has no holder.
    idle_since: u64,
}

#[derive(Default)]
pub(super) struct Prefixes {
    by_key: HashMap<Key, u32>,
    by_page: HashMap<u32, Entry>,
    idle: BTreeMap<u64, u32>,
    clock: u64,
    /// What a slot held at the end of some pages, the least recently used first.
    snapshots: VecDeque<(u32, Checkpoint)>,
}

impl Prefixes {
    /// The pages that hold the beginning of `tokens`.
    pub(super) fn path(&self, tokens: &[u32]) -> impl Iterator<Item = u32> {
        tokens.as_chunks().0.iter().scan(None, |parent, &tokens| {
            *parent = self.by_key.get(&Key { parent: *parent, tokens }).copied();
            *parent
        })
    }

    pub(super) fn contains(&self, page: u32) -> bool {
        self.by_page.contains_key(&page)
    }

    pub(super) fn is_idle(&self, page: u32) -> bool {
        self.by_page.get(&page).is_some_and(|entry| entry.holders == 0)
    }

    pub(super) fn idle_pages(&self) -> usize {
        self.idle.len()
    }

    /// Holds the page for `key`, which is `page` unless the tree has one already.
    pub(super) fn insert(&mut self, key: Key, page: u32) -> u32 {
        let page = *self.by_key.entry(key).or_insert(page);
        self.by_page.entry(page).or_insert(Entry { key, holders: 0, idle_since: 0 });
        self.hold(page);
        page
    }

    pub(super) fn hold(&mut self, page: u32) {
        let Some(entry) = self.by_page.get_mut(&page) else { return };
        self.idle.remove(&entry.idle_since);
        entry.holders += 1;
    }

    /// Lets go of `page`, if it is in the tree, where it then stays.
    pub(super) fn release(&mut self, page: u32) -> Option<()> {
        let entry = self.by_page.get_mut(&page)?;
        entry.holders -= 1;
        if entry.holders == 0 {
            self.clock += 1;
            entry.idle_since = self.clock;
            self.idle.insert(self.clock, page);
        }
        Some(())
    }

    /// Forgets the page that has been idle longest, and gives it.
    pub(super) fn evict(&mut self) -> Option<u32> {
        let (_, page) = self.idle.pop_first()?;
        self.by_key.remove(&self.by_page.remove(&page)?.key);
        self.snapshots.retain(|&(end, _)| end != page);
        Some(page)
    }

    pub(super) fn has_snapshot(&self, page: u32) -> bool {
        self.snapshots.iter().any(|&(end, _)| end == page)
    }

    /// The snapshot at the end of `page`, which thereby becomes the last to go.
    pub(super) fn use_snapshot(&mut self, page: u32) -> Option<&Checkpoint> {
        let snapshot = self.snapshots.remove(self.snapshots.iter().position(|&(end, _)| end == page)?)?;
        self.snapshots.push_back(snapshot);
        self.snapshots.back().map(|(_, snapshot)| snapshot)
    }

    /// Drops all but the `most` snapshots that were used last.
    pub(super) fn trim_snapshots(&mut self, most: usize) {
        self.snapshots.drain(..self.snapshots.len().saturating_sub(most));
    }

    pub(super) fn add_snapshot(&mut self, page: u32, snapshot: Checkpoint) {
        self.snapshots.push_back((page, snapshot));
    }
}
