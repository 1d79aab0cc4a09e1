//! Making the tokens that have occurred less likely, before a draw.

/// Where a token has occurred. A row of marks has 16 in each word, the lowest token's in the lowest two bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    /// Nowhere.
    Absent = 0,
    /// Only in the prompt.
    Prompt = 1,
    /// In the reply. 3 stands for this too.
    Reply = 2,
}

impl Mark {
    /// The marks in a word.
    pub const PER_WORD: u32 = 16;

    /// The mark of a token that the row has room for.
    pub fn of(token: u32, row: &[u32]) -> Self {
        match row[(token / Self::PER_WORD) as usize] >> (token % Self::PER_WORD * 2) & 3 {
            0 => Self::Absent,
            1 => Self::Prompt,
            _ => Self::Reply,
        }
    }

    /// Raises that mark to this one.
    pub fn set(self, token: u32, row: &mut [u32]) {
        row[(token / Self::PER_WORD) as usize] |= (self as u32) << (token % Self::PER_WORD * 2);
    }
}

/// What an [`Op::Sample`](crate::Op::Sample) does to a row of logits first. A result that is too large for `F32` may
/// spoil the draw.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalty {
    /// Divides the positive logits, and multiplies the negative ones, of the tokens that have occurred.
    pub repetition: f32,
    /// Is then taken off the logit of each token in the reply.
    pub presence: f32,
    /// Which row of the op's marks applies. If there is no such row, no logit changes.
    pub marks: u32,
    /// Which row of the op's table has a token that is in the reply whatever its mark, since it was drawn after the
    /// marks were written. A row that is missing or negative has none.
    pub recent: u32,
}

impl Penalty {
    /// The width of a [row](Self::to_row).
    pub const COLS: usize = 4;

    /// Changes no logit, and reads no mark.
    pub const NONE: Self = Self { repetition: 1.0, presence: 0.0, marks: u32::MAX, recent: u32::MAX };

    /// The bits of the fields in order, as an [`Op::Sample`](crate::Op::Sample) takes them.
    pub fn to_row(self) -> [u32; Self::COLS] {
        [self.repetition.to_bits(), self.presence.to_bits(), self.marks, self.recent]
    }

    /// What an [`Op::Sample`](crate::Op::Sample) makes of a row.
    ///
    /// # Panics
    /// If it is narrower than [`COLS`](Self::COLS).
    pub fn from_row(row: &[u32]) -> Self {
        Self { repetition: f32::from_bits(row[0]), presence: f32::from_bits(row[1]), marks: row[2], recent: row[3] }
    }

    /// What becomes of the logit of a token with this mark.
    pub fn apply(&self, logit: f32, mark: Mark) -> f32 {
        let scaled = if logit > 0.0 { logit / self.repetition } else { logit * self.repetition };
        match mark {
            Mark::Absent => logit,
            Mark::Prompt => scaled,
            Mark::Reply => scaled - self.presence,
        }
    }
}
