//! Shows a reply as it comes, and times it.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use raddle::{Reply, Stop};

use crate::console::print;

pub struct Answer {
    pub text: String,
    /// `None` if the user has stopped it.
    pub stop: Option<Stop>,
    pub speeds: Speeds,
}

impl Answer {
    /// Streams the reply that `start` gives to standard output, until it ends or is `interrupted`.
    pub fn stream<'g, 'a: 'g>(
        prompt: &[u32],
        start: impl FnOnce() -> raddle::Result<Reply<'g, 'a>>,
        interrupted: &AtomicBool,
    ) -> Result<Self> {
        let (began, mut text) = (Instant::now(), String::new());
        let mut reply = start()?;
        let mut speeds = Speeds { prompt: prompt.len(), reply: 0, first: Duration::ZERO, last: Duration::ZERO };
        while !interrupted.load(Ordering::Relaxed)
            && let (earlier_stop, Some(piece)) = (reply.stop(), reply.next_piece()?)
        {
            // A piece after the last token stands for half a character.
            if earlier_stop.is_none() {
                speeds.count(began.elapsed());
            }
            print(piece)?;
            text.push_str(piece);
        }
        print("\n")?;
        Ok(Self { text, stop: reply.stop(), speeds })
    }
}

/// The tokens of a prompt and of its reply, and how long after the start the reply's first and last one came.
pub struct Speeds {
    prompt: usize,
    reply: usize,
    first: Duration,
    last: Duration,
}

impl Speeds {
    fn count(&mut self, now: Duration) {
        if self.reply == 0 {
            self.first = now;
        }
        (self.reply, self.last) = (self.reply + 1, now);
    }

    pub fn tokens(&self) -> usize {
        self.prompt + self.reply
    }
}

impl fmt::Display for Speeds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { prompt, reply, first, last } = *self;
        write!(f, "prompt: {prompt} tokens")?;
        if reply > 0 {
            write!(f, " in {:.2} s", first.as_secs_f64())?;
        }
        if reply > 1 {
            // The first token comes with the prompt.
            write!(f, "; reply: {reply} tokens at {:.1} t/s", (reply - 1) as f64 / (last - first).as_secs_f64())?;
        }
        Ok(())
    }
}
