//! KV pools, and the roles of the inputs of the ops that use them.

use raddle_quant::DType;

use crate::op::{Op, Pairing};

/// Tokens in a page of a KV pool. Position `p` of a sequence is slot `p % PAGE_TOKENS` of its page `p / PAGE_TOKENS`.
pub const PAGE_TOKENS: u32 = 64;

/// The log-sum-exp of a partial attention that met no key. It is finite because shaders may not rely on infinities.
pub const NO_KEYS: f32 = -1e30;

/// The shape of a KV pool: a state with one page in each row.
///
/// A page holds the keys and values of [`PAGE_TOKENS`] positions, in an order that only the pool's backend knows.
/// Token `r` belongs to row `sequences[r]` of the `U32` table `pages`, and position `p` of that sequence is in row
/// `pages[sequences[r]][p / PAGE_TOKENS] - first_page` of the pool. Where any of these lookups misses, the position
/// has no page in the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Paging {
    /// Key and value heads.
    pub kv_heads: u32,
    /// The width of every head.
    pub head_dim: u32,
    /// The number of the pool's first page: nonzero where the pool is a slab of a larger one.
    pub first_page: u32,
    /// `F16`, or for heads of whole blocks `Q8_0`, where a block's scale takes its largest element to 127. Elements are
    /// clamped to the [`limit`](Self::limit) and rounded to the nearest.
    pub dtype: DType,
    /// How many positions a token attends to, its own included, if not all. The pages before those of a run's windows
    /// are never read, so the table may name them again further on.
    pub window: Option<u32>,
}

impl Paging {
    /// A whole `F16` pool with no window.
    pub const fn new(kv_heads: u32, head_dim: u32) -> Self {
        Self { kv_heads, head_dim, first_page: 0, dtype: DType::F16, window: None }
    }

    /// The width of a token's keys, and of its values.
    pub fn token_cols(&self) -> u32 {
        self.kv_heads.saturating_mul(self.head_dim)
    }

    /// Elements in a page.
    pub fn page_cols(&self) -> u32 {
        self.token_cols().saturating_mul(2 * PAGE_TOKENS)
    }

    /// The first position that a token at `position` attends to.
    pub fn window_start(&self, position: u32) -> u32 {
        self.window.map_or(0, |window| position.saturating_sub(window.saturating_sub(1)))
    }

    /// The largest element that the pool holds: the largest that is finite in `F16` once it is decoded.
    pub fn limit(&self) -> f32 {
        if self.dtype == DType::Q8_0 { 127.0 * 512.0 } else { 65504.0 }
    }
}

/// What an attention gives for each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionOutput {
    /// The heads.
    Whole,
    /// The heads, then for each head the natural log of the sum of `exp(score)`, or [`NO_KEYS`].
    Partial,
}

/// The form of an [`Op::FusedAttention`], whose operands are
///
/// ```text
/// queries, pool, pages, sequences, positions, [keys, values], [table], [norm weight]... -> out
/// ```
///
/// [`Op::paged`] names them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionFusion {
    /// The pool's shape.
    pub paging: Paging,
    /// Multiplies each `query · key` before the softmax.
    pub scale: f32,
    /// For the queries, the keys and the values: the `eps` of an [`Op::RmsNorm`] over each head, which comes first.
    pub norms: [Option<f32>; 3],
    /// The [`Op::Rope`] that the queries and the keys then get from the table.
    pub rope: Option<Pairing>,
    /// Whether it has keys and values to store. If not, only the queries may have a norm.
    pub writes: bool,
}

/// Where the inputs of an op on a KV pool are among its operands, so that one kernel can serve plain and fused ops.
#[derive(Clone, Copy, Debug)]
pub struct Paged {
    /// The pool's shape.
    pub paging: Paging,
    /// The pool.
    pub pool: usize,
    /// The page table. The tokens' sequences and positions are the next two operands.
    pub pages: usize,
    /// The keys and the values, if the op stores any.
    pub stored: Option<[Heads; 2]>,
    /// What the op then attends with, if it does.
    pub attending: Option<Attending>,
    /// How many inputs there are.
    pub inputs: usize,
}

/// The part of a [`Paged`] op that attends.
#[derive(Clone, Copy, Debug)]
pub struct Attending {
    /// The queries.
    pub queries: Heads,
    /// Multiplies each `query · key` before the softmax.
    pub scale: f32,
    /// Whether the result can be merged with others.
    pub output: AttentionOutput,
}

/// The queries, keys or values of a [`Paged`] op, and what is done to each head first.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    /// The heads side by side.
    pub x: usize,
    /// The weight and `eps` of a norm.
    pub norm: Option<(usize, f32)>,
    /// The table and pairing of the rotation that follows.
    pub rope: Option<(usize, Pairing)>,
}

impl Op {
    /// The roles of the inputs, if the op uses a KV pool.
    pub fn paged(&self) -> Option<Paged> {
        let plain = |x| Heads { x, norm: None, rope: None };
        Some(match *self {
            Self::KvWrite(paging) => {
                Paged { paging, pool: 0, pages: 3, stored: Some([plain(1), plain(2)]), attending: None, inputs: 6 }
            }
            Self::Attention { paging, scale, output } => {
                let attending = Some(Attending { queries: plain(0), scale, output });
                Paged { paging, pool: 1, pages: 2, stored: None, attending, inputs: 5 }
            }
            Self::FusedAttention(AttentionFusion { paging, scale, norms, rope, writes }) => {
                (writes || norms[1..] == [None; 2]).then_some(())?;
                let mut optional = if writes { 7.. } else { 5.. };
                let rope = rope.and_then(|pairing| Some((optional.next()?, pairing)));
                let norms = norms.map(|eps| eps.and_then(|eps| Some((optional.next()?, eps))));
                let queries = Heads { x: 0, norm: norms[0], rope };
                let stored = [Heads { x: 5, norm: norms[1], rope }, Heads { x: 6, norm: norms[2], rope: None }];
                let attending = Some(Attending { queries, scale, output: AttentionOutput::Whole });
                Paged { paging, pool: 1, pages: 2, stored: writes.then_some(stored), attending, inputs: optional.start }
            }
            _ => return None,
        })
    }
}
