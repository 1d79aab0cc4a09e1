//! The inputs of a step.

use raddle_ir::{Draw, Mark, Penalty, RECALLED};
use raddle_sched::Run;

use super::feed::{Entry, Feed, Want};
use super::pages::{Pages, SequenceId};
use super::shape::Shape;
use crate::error::Result;

/// The inputs of a step. They have room for the largest, so that a step allocates nothing.
pub(super) struct Batch {
    // For each token.
    tokens: Vec<u32>,
    positions: Vec<u32>,
    sequence_rows: Vec<u32>,
    slots: Vec<u32>,
    // For each feed.
    sequences: Vec<SequenceId>,
    page_table: Vec<u32>,
    /// Only the rows that a penalty names mean anything.
    marks: Vec<u32>,
    // For each row of logits.
    output_rows: Vec<u32>,
    draws: Vec<[f32; Draw::COLS]>,
    penalties: Vec<[u32; Penalty::COLS]>,
    token_places: Vec<u32>,
    wants_logits: Vec<u32>,
    /// The sequences that the step draws for, by the place where their token is kept.
    pub(super) drawers: Vec<SequenceId>,
}

impl Batch {
    pub(super) fn new(shape: &Shape) -> Self {
        let (tokens, outputs) = (shape.micro_batch(), shape.most_outputs());
        let sequences = shape.limit[shape.io.sequences] as usize;
        Self {
            tokens: Vec::with_capacity(tokens),
            positions: Vec::with_capacity(tokens),
            sequence_rows: Vec::with_capacity(tokens),
            slots: Vec::with_capacity(tokens),
            sequences: Vec::with_capacity(sequences),
            page_table: Vec::with_capacity(sequences * shape.cache.pages_per_sequence as usize),
            marks: vec![0; sequences * mark_words(shape)],
            output_rows: Vec::with_capacity(outputs),
            draws: Vec::with_capacity(outputs),
            penalties: Vec::with_capacity(outputs),
            token_places: Vec::with_capacity(outputs),
            wants_logits: Vec::with_capacity(outputs),
            drawers: Vec::with_capacity(sequences),
        }
    }

    /// Takes the feeds, whose tokens `pages` holds already. `drawn` is what [`drawers`](Self::drawers) was for the
    /// last step that drew.
    pub(super) fn fill<'a>(
        &mut self,
        entries: impl Iterator<Item = Entry<'a>>,
        drawn: &[SequenceId],
        pages: &Pages,
        shape: &Shape,
    ) -> Result<()> {
        self.clear();
        for (row, Entry { feed, penalty, keeps_logits }) in (0..).zip(entries) {
            let (sequence, count) = (pages.get(feed.sequence)?, feed.tokens.len() as u32);
            let place = drawn.iter().position(|&drawer| drawer == feed.sequence).map(|place| place as u32);
            let id = |&token: &u32| place.filter(|_| token == Feed::DRAWN).map_or(token, |place| RECALLED + place);
            self.tokens.extend(feed.tokens.iter().map(id));
            self.positions.extend(sequence.len as u32 - count..sequence.len as u32);
            self.sequence_rows.resize(self.tokens.len(), row);
            self.slots.resize(self.tokens.len(), sequence.slot.unwrap_or(0));
            self.sequences.push(feed.sequence);
            self.page_table.extend_from_slice(&sequence.pages);
            self.page_table.resize(self.sequences.len() * shape.cache.pages_per_sequence as usize, u32::MAX);

            let end = self.tokens.len() as u32;
            (end - feed.rows() as u32..end).for_each(|token| self.add_output(token, feed));
            let penalty = penalty.map_or(Penalty::NONE, |(penalty, marks)| {
                self.marks[row as usize * marks.len()..][..marks.len()].copy_from_slice(marks);
                let recent = place.filter(|_| feed.tokens.contains(&Feed::DRAWN));
                Penalty { marks: row, recent: recent.unwrap_or(u32::MAX), ..penalty }
            });
            self.complete_outputs(penalty, keeps_logits.into());
        }
        // A run has at least one row of everything, and one row of logits is cheap beside a micro-batch.
        if let (true, Some(&sequence)) = (self.output_rows.is_empty(), self.sequences.first()) {
            self.add_output(0, Feed { sequence, tokens: &[], logits: Want::Nothing });
            self.complete_outputs(Penalty::NONE, 0);
        }
        Ok(())
    }

    /// Gives the outputs that have just been added what they have in common.
    fn complete_outputs(&mut self, penalty: Penalty, wants_logits: u32) {
        self.penalties.resize(self.output_rows.len(), penalty.to_row());
        self.wants_logits.resize(self.output_rows.len(), wants_logits);
    }

    fn add_output(&mut self, token: u32, feed: Feed<'_>) {
        let (draw, place) = match feed.logits {
            Want::Token(draw) => {
                self.drawers.push(feed.sequence);
                (draw, self.drawers.len() as u32 - 1)
            }
            Want::Nothing | Want::Last | Want::All => (Draw::NOTHING, u32::MAX),
        };
        self.output_rows.push(token);
        self.draws.push(draw.to_row());
        self.token_places.push(place);
    }

    fn clear(&mut self) {
        let of_tokens = [&mut self.tokens, &mut self.positions, &mut self.sequence_rows, &mut self.slots];
        let others = [&mut self.page_table, &mut self.output_rows, &mut self.token_places, &mut self.wants_logits];
        of_tokens.into_iter().chain(others).for_each(Vec::clear);
        self.sequences.clear();
        self.draws.clear();
        self.penalties.clear();
        self.drawers.clear();
    }

    /// Writes the inputs into a ring slot.
    pub(super) fn write(&self, run: &mut Run<'_>, pages: &Pages, shape: &Shape) -> Result<()> {
        let io = &shape.io;
        run.set(io.token_ids, &self.tokens)?;
        run.set(io.positions, &self.positions)?;
        run.set(io.sequence_rows, &self.sequence_rows)?;
        run.set(io.output_rows, &self.output_rows)?;
        io.slots.map_or(Ok(()), |slots| run.set(slots, &self.slots))?;
        if let Some(drawing) = shape.drawing {
            run.set(drawing.draws, self.draws.as_flattened())?;
            run.set(drawing.penalties, self.penalties.as_flattened())?;
            // They are many times all the other inputs of a token.
            if self.penalties.iter().all(|&row| row == Penalty::NONE.to_row()) {
                run.leave(drawing.marks)?;
            } else {
                run.set(drawing.marks, &self.marks[..self.sequences.len() * mark_words(shape)])?;
            }
            run.set(drawing.places, &self.token_places)?;
            run.set(drawing.wants_logits, &self.wants_logits)?;
        }
        run.set(io.page_table, &self.page_table)?;
        run.declare_page_owners(io.page_table, || {
            let rows = self.page_table.chunks(shape.cache.pages_per_sequence as usize).zip(&self.sequences);
            rows.flat_map(|(row, &sequence)| row.iter().map(move |&page| pages.owner(page, sequence))).collect()
        });
        Ok(())
    }
}

/// The width of a row of marks, if the graph has any.
fn mark_words(shape: &Shape) -> usize {
    shape.drawing.map_or(0, |_| shape.vocab.div_ceil(Mark::PER_WORD) as usize)
}
