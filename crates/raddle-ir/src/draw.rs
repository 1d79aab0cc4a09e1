//! What drawing a token from logits means.

/// What an [`Op::Sample`](crate::Op::Sample) gives where it draws nothing.
pub const NO_TOKEN: f32 = -1.0;

/// From this id on, an [`Op::Recall`](crate::Op::Recall) looks in its table.
pub const RECALLED: u32 = 1 << 31;

/// All that decides which token is drawn from a row of logits.
///
/// Tokens are ranked by logit, and equals by lower id. Minus infinity rules a token out. The three filters each keep a
/// prefix of that ranking, never less than one token, and apply in the order of these fields. What is left is weighed
/// by `exp(logit / temperature)`, and the draw is the token at which the running sum passes `uniform` times the total.
///
/// Nothing is drawn if `top_k` is 0, if every token is ruled out, or if any logit is NaN or plus infinity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Draw {
    /// Keeps this many tokens.
    pub top_k: usize,
    /// Keeps tokens until they hold this share of the `exp(logit)` of those that `top_k` has kept; 1 keeps all.
    pub top_p: f32,
    /// Keeps the tokens whose `exp(logit)` is at least this share of the first one's.
    pub min_p: f32,
    /// At least 0, which counts as the smallest normal number.
    pub temperature: f32,
    /// The random number: at least 0, and less than 1.
    pub uniform: f64,
}

impl Draw {
    /// The most tokens that an [`Op::Sample`](crate::Op::Sample) keeps.
    pub const MAX_TOP_K: usize = 64;

    /// The width of a [row](Self::to_row).
    pub const COLS: usize = 5;

    /// Draws nothing, and reads no logit.
    pub const NOTHING: Self = Self { top_k: 0, top_p: 1.0, min_p: 0.0, temperature: 1.0, uniform: 0.0 };

    /// The fields in order, as an [`Op::Sample`](crate::Op::Sample) takes them.
    pub fn to_row(self) -> [f32; Self::COLS] {
        let uniform = (self.uniform as f32).min(1f32.next_down());
        [self.top_k as f32, self.top_p, self.min_p, self.temperature, uniform]
    }

    /// What an [`Op::Sample`](crate::Op::Sample) makes of a row.
    ///
    /// # Panics
    /// If it is narrower than [`COLS`](Self::COLS).
    pub fn from_row(row: &[f32]) -> Self {
        let top_k = (row[0] as usize).min(Self::MAX_TOP_K);
        Self { top_k, top_p: row[1], min_p: row[2], temperature: row[3], uniform: row[4].into() }
    }
}
