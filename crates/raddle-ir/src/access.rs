//! What every op reads and writes. Barriers, the verifier, the sanitizer and conformance all take it from here.

use crate::kernel::Kernel;
use crate::mixture::Mixture;
use crate::op::{Op, PAGE_TOKENS};
use crate::tensor::Extents;

/// Whether memory is changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    /// It is only read.
    Read,
    /// It is written.
    Write,
}

impl Mode {
    /// Whether two accesses to the same bytes must be ordered.
    pub fn conflicts_with(self, other: Self) -> bool {
        self == Self::Write || other == Self::Write
    }
}

/// Which rows of an operand are touched. The fields that are `usize` name other operands by position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Every live row.
    All,
    /// The rows that an index tensor names.
    Indexed {
        /// The index tensor.
        indices: usize,
        /// Subtracted from each index.
        first: u32,
    },
    /// The experts that an index tensor names, in a matrix that stacks them by rows.
    Chosen {
        /// The index tensor.
        choices: usize,
        /// Subtracted from each index.
        first: u32,
        /// The experts in the matrix.
        held: u32,
    },
    /// Pages of a KV pool: a write touches the page of each token, a read also the earlier ones of its sequence.
    Paged {
        /// The page table. The tokens' sequences and positions are the next two operands.
        pages: usize,
        /// Subtracted from each page number.
        first: u32,
    },
}

/// How an op touches one operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// Read or write.
    pub mode: Mode,
    /// Which rows.
    pub reach: Reach,
}

impl Op {
    /// How the op touches its input at `position`. An input that it writes is a state, updated in place.
    pub fn input_access(&self, position: usize) -> Access {
        let (special, mode, reach) = match *self {
            Self::GetRows { first } => (0, Mode::Read, Reach::Indexed { indices: 1, first }),
            Self::SetRows => (0, Mode::Write, Reach::Indexed { indices: 2, first: 0 }),
            Self::KvWrite(paging) => (0, Mode::Write, Reach::Paged { pages: 3, first: paging.first_page }),
            Self::Attention { paging, .. } => (1, Mode::Read, Reach::Paged { pages: 2, first: paging.first_page }),
            Self::Experts(Mixture { first, held, .. }) if Mixture::MATRICES.contains(&position) => {
                (position, Mode::Read, Reach::Chosen { choices: Mixture::CHOICES, first, held })
            }
            Self::Concat
            | Self::Unary(_)
            | Self::Activate(_)
            | Self::Route { .. }
            | Self::Experts(_)
            | Self::Binary(_)
            | Self::RmsNorm { .. }
            | Self::MatMul
            | Self::FusedMatMul(_)
            | Self::RopeTable
            | Self::Rope(_)
            | Self::AttentionMerge { .. } => (position, Mode::Read, Reach::All),
        };
        if position == special { Access { mode, reach } } else { Access { mode: Mode::Read, reach: Reach::All } }
    }
}

impl Kernel {
    /// How the kernel touches its operand at `position`. A result's live rows are all written, and no others.
    pub fn access(&self, position: usize) -> Access {
        if position < self.inputs {
            self.op.input_access(position)
        } else {
            Access { mode: Mode::Write, reach: Reach::All }
        }
    }

    /// The rows of operand `position` that a run touches, ascending. `indices` gives the contents of a `U32` operand;
    /// if it cannot, or they are too short, the answer is `None`.
    pub fn touched_rows<'a>(
        &self,
        position: usize,
        live: &Extents,
        indices: impl Fn(usize) -> Option<&'a [u32]>,
    ) -> Option<Vec<u32>> {
        let rows = |operand: usize| self.operands[operand].ty.rows.count(live);
        let contents =
            |operand: usize| indices(operand)?.get(..rows(operand) as usize * self.operands[operand].ty.cols as usize);
        let Access { mode, reach } = self.access(position);
        let (named, first) = match reach {
            Reach::All => return Some((0..rows(position)).collect()),
            Reach::Indexed { indices, first } => (contents(indices)?.to_vec(), first),
            Reach::Chosen { choices, first, held } => {
                let (chosen, height) = (contents(choices)?, rows(position) / held);
                let experts = (0..held).filter(|expert| chosen.contains(&(first + expert)));
                return Some(experts.flat_map(|expert| expert * height..(expert + 1) * height).collect());
            }
            Reach::Paged { pages, first } => {
                let width = self.operands[pages].ty.cols as usize;
                let tables: Vec<&[u32]> = contents(pages)?.chunks(width).collect();
                let columns = contents(pages + 2)?.iter().map(|position| position / PAGE_TOKENS);
                let mut places: Vec<(u32, u32)> = contents(pages + 1)?.iter().copied().zip(columns).collect();
                places.sort_unstable_by(|a, b| b.cmp(a));
                // A sequence's last token reads every page that its other tokens read.
                places.dedup_by(|next, last| next.0 == last.0 && (mode == Mode::Read || next.1 == last.1));
                let named = places.into_iter().flat_map(|(sequence, column)| {
                    let table = tables.get(sequence as usize).copied().unwrap_or_default();
                    let skip = if mode == Mode::Write { column as usize } else { 0 };
                    table.iter().take(column as usize + 1).skip(skip).copied()
                });
                (named.collect(), first)
            }
        };
        let mut touched: Vec<u32> =
            named.into_iter().filter_map(|row| row.checked_sub(first)).filter(|&row| row < rows(position)).collect();
        touched.sort_unstable();
        touched.dedup();
        Some(touched)
    }
}
