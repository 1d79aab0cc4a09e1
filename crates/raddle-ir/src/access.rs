//! What every op reads and writes. Barriers, the verifier, the sanitizer and conformance all take it from here.

use crate::kernel::Kernel;
use crate::mixture::Mixture;
use crate::op::Op;
use crate::paging::{PAGE_TOKENS, Paged, Paging};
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
    /// Pages of a KV pool: a write touches the page of each token, a read also the earlier ones of its sequence,
    /// back to the start of its window.
    Paged {
        /// The page table. The tokens' sequences and positions are the next two operands.
        pages: usize,
        /// The pool's shape.
        paging: Paging,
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
            Self::CausalConv { .. } => (0, Mode::Write, Reach::Indexed { indices: 3, first: 0 }),
            Self::DeltaRule(_) => (0, Mode::Write, Reach::Indexed { indices: 5, first: 0 }),
            Self::KvWrite(_) | Self::Attention { .. } | Self::FusedAttention(_) => {
                let Paged { paging, pool, pages, stored, .. } = self.paged().expect("these ops use a pool");
                (pool, if stored.is_some() { Mode::Write } else { Mode::Read }, Reach::Paged { pages, paging })
            }
            Self::Experts(Mixture { first, held, .. }) if Mixture::MATRICES.contains(&position) => {
                (position, Mode::Read, Reach::Chosen { choices: Mixture::CHOICES, first, held })
            }
            Self::GetColumns
            | Self::Sample
            | Self::Recall
            | Self::KeepRows
            | Self::Concat
            | Self::ScaleRows
            | Self::LayerNorm { .. }
            | Self::Unary(_)
            | Self::Activate(_)
            | Self::Route { .. }
            | Self::Experts(_)
            | Self::Binary(_)
            | Self::RmsNorm { .. }
            | Self::FusedNorm { .. }
            | Self::MatMul
            | Self::FusedMatMul(_)
            | Self::RopeTable
            | Self::Rope { .. }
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

    /// The rows of operand `position` that a run touches as its [`access`](Self::access) says, ascending. `indices`
    /// gives the contents of a `U32` operand; if it cannot, or they are too short, the answer is `None`.
    pub fn touched_rows<'a>(
        &self,
        position: usize,
        live: &Extents,
        indices: impl Fn(usize) -> Option<&'a [u32]>,
    ) -> Option<Vec<u32>> {
        self.reached_rows(position, self.access(position), live, &indices)
    }

    /// Every row of operand `position` that a run touches, ascending, and whether it is changed. Beside the
    /// [`touched_rows`](Self::touched_rows), these are the pages that a fused attention only reads.
    pub fn footprint<'a>(
        &self,
        position: usize,
        live: &Extents,
        indices: impl Fn(usize) -> Option<&'a [u32]>,
    ) -> Option<Vec<(u32, Mode)>> {
        let access = self.access(position);
        let touched = self.reached_rows(position, access, live, &indices)?;
        if !matches!((&self.op, access.reach), (Op::FusedAttention(_), Reach::Paged { .. })) {
            return Some(touched.into_iter().map(|row| (row, access.mode)).collect());
        }
        let read = self.reached_rows(position, Access { mode: Mode::Read, ..access }, live, &indices)?;
        let mode = |row: &u32| if touched.binary_search(row).is_ok() { access.mode } else { Mode::Read };
        Some(read.into_iter().map(|row| (row, mode(&row))).collect())
    }

    fn reached_rows<'a>(
        &self,
        position: usize,
        Access { mode, reach }: Access,
        live: &Extents,
        indices: &impl Fn(usize) -> Option<&'a [u32]>,
    ) -> Option<Vec<u32>> {
        let rows = |operand: usize| self.operands[operand].ty.rows.count(live);
        let contents =
            |operand: usize| indices(operand)?.get(..rows(operand) as usize * self.operands[operand].ty.cols as usize);
        let (named, first) = match reach {
            Reach::All => return Some((0..rows(position)).collect()),
            Reach::Indexed { indices, first } => (contents(indices)?.to_vec(), first),
            Reach::Chosen { choices, first, held } => {
                let (chosen, height) = (contents(choices)?, rows(position) / held);
                let experts = (0..held).filter(|expert| chosen.contains(&(first + expert)));
                return Some(experts.flat_map(|expert| expert * height..(expert + 1) * height).collect());
            }
            Reach::Paged { pages, paging } => {
                let tables = Vec::from_iter(contents(pages)?.chunks(self.operands[pages].ty.cols as usize));
                let mut places = Vec::from_iter(contents(pages + 1)?.iter().zip(contents(pages + 2)?));
                places.sort_unstable();
                // A sequence reads from the window of its first token to its last token.
                let named = places.chunk_by(|a, b| mode == Mode::Read && a.0 == b.0).flat_map(|tokens| {
                    let ((&sequence, &earliest), (_, &last)) = (tokens[0], tokens[tokens.len() - 1]);
                    let start = if mode == Mode::Read { paging.window_start(earliest) } else { earliest };
                    let table = tables.get(sequence as usize).copied().unwrap_or_default();
                    table.iter().take((last / PAGE_TOKENS) as usize + 1).skip((start / PAGE_TOKENS) as usize).copied()
                });
                (named.collect(), paging.first_page)
            }
        };
        let mut touched: Vec<u32> =
            named.into_iter().filter_map(|row| row.checked_sub(first)).filter(|&row| row < rows(position)).collect();
        touched.sort_unstable();
        touched.dedup();
        Some(touched)
    }
}
