//! The form of a gated delta rule.

/// The form of an [`Op::DeltaRule`](crate::Op::DeltaRule), whose operands are
///
/// ```text
/// state, qkv, a, b, rates, slots, positions -> out
/// ```
///
/// A row of `qkv` has the query heads, the key heads and the value heads side by side. `a`, `b` and the two rows of
/// `rates` have a column for each value head. Such a head has a `key_dim` by `value_dim` matrix `S` in the state, and
/// for each token, with `q` and `k` divided by `sqrt(sum(x²) + EPS)`,
///
/// ```text
/// S   = S * exp(rates[0] * softplus(a + rates[1]))
/// S   = S + k ⊗ (v - k · S) * sigmoid(b)
/// out = q · S / sqrt(key_dim)
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeltaRule {
    /// Query heads, and key heads.
    pub key_heads: u32,
    /// The width of each of those.
    pub key_dim: u32,
    /// Value heads: a multiple of the key heads.
    pub value_heads: u32,
    /// The width of each of those.
    pub value_dim: u32,
    /// Which value heads share a query and a key.
    pub sharing: Sharing,
}

/// Which value heads of a [`DeltaRule`] share a query and a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sharing {
    /// Value head `h` uses key head `h / (value_heads / key_heads)`.
    Neighbours,
    /// Value head `h` uses key head `h % key_heads`.
    Cyclic,
}

impl DeltaRule {
    /// Added to the sum of squares of a query or a key.
    pub const EPS: f32 = 1e-6;

    /// The width of the queries, and of the keys.
    pub fn key_cols(&self) -> u32 {
        self.key_heads.saturating_mul(self.key_dim)
    }

    /// The width of the values, and of the result.
    pub fn value_cols(&self) -> u32 {
        self.value_heads.saturating_mul(self.value_dim)
    }

    /// The width of the state.
    pub fn state_cols(&self) -> u32 {
        self.value_cols().saturating_mul(self.key_dim)
    }

    /// The query and key head that a value head uses.
    pub fn key_head(&self, value_head: u32) -> u32 {
        match self.sharing {
            Sharing::Neighbours => value_head / (self.value_heads / self.key_heads),
            Sharing::Cyclic => value_head % self.key_heads,
        }
    }
}
