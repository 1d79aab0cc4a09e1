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
        let (mut text, mut first, mut last, mut pieces) = (String::new(), None, began, 0);
        let (mut shown, mut shown_at) = (0, began);
        while !interrupted.load(Ordering::Relaxed)
            && let Some(piece) = reply.next_piece().inspect_err(|_| drop(print(&text[shown..])))?
        {
            let now = Instant::now();
            text.push_str(piece);
            pieces += 1;
            // Confirmed guesses come in a burst, and then a slow model's next step would hold them back.
            let mean_gap = (now - *first.get_or_insert(now)) / pieces;
            let is_quick = mean_gap.max(now - std::mem::replace(&mut last, now)) < FRAME / 2;
            if shown == 0 || !is_quick || now - shown_at >= FRAME {
                print(&text[shown..])?;
                (shown, shown_at) = (text.len(), now);
            }
        }
        print(&text[shown..])?;
        let first = first.unwrap_or_else(Instant::now);
        let speeds = Speeds { usage: reply.usage(), prompt: first - began, reply: first.elapsed() };
        print("\n")?;
        Ok(Self { text, stop: reply.stop(), speeds })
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
