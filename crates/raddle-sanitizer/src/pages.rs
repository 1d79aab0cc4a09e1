//! Checks that each sequence writes only KV pages that it has to itself.

use std::ops::Range;

use raddle_backend::PageOwner;
use raddle_ir::{PAGE_TOKENS, Paging};

use crate::report::Hazard;
use crate::shadow::Words;

/// The first page of the `pool` that a token writes but should not, by the allocator's word or else by the table
/// itself.
pub(crate) fn misused_page(
    table: &Words,
    width: usize,
    sequences: &Words,
    positions: &Words,
    paging: &Paging,
    pool: Range<u32>,
) -> Option<(Hazard, u32)> {
    let columns = positions.values.iter().map(|position| (position / PAGE_TOKENS) as usize);
    let places = sequences.values.iter().map(|&sequence| sequence as usize).zip(columns);
    let mut written: Vec<(usize, usize)> =
        places.filter(|&(sequence, column)| sequence < table.values.len() / width && column < width).collect();
    written.dedup();
    written.sort_unstable();

    // A sequence uses the entries of its row from its window to the last one that it writes. The rest may hold
    // anything.
    let window_start = |sequence: usize| {
        let own = sequences.values.iter().zip(&positions.values).filter(|(other, _)| **other as usize == sequence);
        own.map(|(_, &position)| (paging.window_start(position) / PAGE_TOKENS) as usize).min().unwrap_or(0)
    };
    let last_of_each = written.chunk_by(|a, b| a.0 == b.0).filter_map(<[_]>::last);
    let used =
        last_of_each.flat_map(|&(sequence, last)| sequence * width + window_start(sequence)..=sequence * width + last);
    written.iter().find_map(|&(sequence, column)| {
        let entry = sequence * width + column;
        let page = Some(table.values[entry]).filter(|page| pool.contains(page))?;
        let hazard = match table.owners.get().and_then(|owners| owners.get(entry)) {
            Some(PageOwner::Other) => Hazard::ForeignPage,
            Some(PageOwner::Shared) => Hazard::SharedPage,
            _ if used.clone().any(|other| other != entry && table.values[other] == page) => Hazard::SharedPage,
            _ => return None,
        };
        Some((hazard, page))
    })
}
