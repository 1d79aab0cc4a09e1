//! Shows a reply as it comes, and times it.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use raddle::{Reply, Stop, Usage};

use crate::console::print;

/// Tokens that come quicker than a screen can show them are written together. Each write wakes the reader.
const FRAME: Duration = Duration::from_millis(10);

pub struct Answer {
    pub text: String,
    /// `None` if the user has stopped it.
    pub stop: Option<Stop>,
    pub speeds: Speeds,
}

impl Answer {
    /// Streams a reply that `began` then to standard output, until it ends or is `interrupted`.
    pub fn stream(mut reply: Reply<'_, '_>, began: Instant, interrupted: &AtomicBool) -> Result<Self> {
        let (mut text, mut shown, mut pace) = (String::new(), 0, Pace::default());
        while !interrupted.load(Ordering::Relaxed)
            && let Some(piece) = reply.next_piece().inspect_err(|_| drop(print(&text[shown..])))?
        {
            text.push_str(piece);
            if pace.is_due(began.elapsed()) || shown == 0 {
                print(&text[shown..])?;
                shown = text.len();
            }
        }
        print(&text[shown..])?;
        let prompt = pace.first.unwrap_or_else(|| began.elapsed());
        let speeds = Speeds { usage: reply.usage(), prompt, reply: began.elapsed() - prompt };
        print("\n")?;
        Ok(Self { text, stop: reply.stop(), speeds })
    }
}

/// When a reply's pieces came, counted from its start.
#[derive(Default)]
struct Pace {
    pieces: u32,
    first: Option<Duration>,
    last: Duration,
    shown: Duration,
}

impl Pace {
    /// Counts a piece, and tells whether to show it now. The mean gap counts too, since confirmed guesses come in a
    /// burst, and a slow model's next step would hold them back.
    fn is_due(&mut self, now: Duration) -> bool {
        let mean_gap = self.first.map_or(Duration::MAX, |first| (now - first) / self.pieces);
        let is_due = mean_gap.max(now - self.last) >= FRAME / 2 || now - self.shown >= FRAME;
        let shown = if is_due { now } else { self.shown };
        *self = Self { pieces: self.pieces + 1, first: self.first.or(Some(now)), last: now, shown };
        is_due
    }
}

pub struct Speeds {
    pub usage: Usage,
    /// The time up to the reply's first token.
    prompt: Duration,
    /// The time for its others.
    reply: Duration,
}

impl fmt::Display for Speeds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Usage { prompt_tokens, cached_tokens, reply_tokens } = self.usage;
        let rate = |tokens: usize, time: Duration| tokens as f64 / time.as_secs_f64();
        let new_tokens = prompt_tokens - cached_tokens;
        write!(f, "prompt: {new_tokens} {}tokens", if cached_tokens > 0 { "new " } else { "" })?;
        if reply_tokens > 0 {
            write!(f, " at {:.0} t/s", rate(new_tokens, self.prompt))?;
        }
        if reply_tokens > 1 {
            write!(f, "; reply: {reply_tokens} tokens at {:.1} t/s", rate(reply_tokens - 1, self.reply))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(times: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let mut pace = Pace::default();
        times.into_iter().filter(|&time| pace.is_due(Duration::from_millis(time))).collect()
    }

    #[test]
    fn only_a_quick_models_pieces_wait_for_the_next_frame() {
        assert_eq!(shown(100..130), [100, 110, 120]);
        assert_eq!(shown([100, 300, 300, 301, 500]), [100, 300, 300, 301, 500]);
    }
}
