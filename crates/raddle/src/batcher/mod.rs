//! Many requests at once on one engine: they join and leave between its steps.

mod desk;
mod job;
mod metrics;
mod payoff;
mod request;
mod response;
mod scheduler;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use raddle_backend::Timing;
use raddle_text::Tokenizer;

use self::desk::{Desk, Phase};
use self::job::Job;
pub use self::metrics::Metrics;
pub use self::request::Request;
pub use self::response::{Piece, Response};
use self::scheduler::Scheduler;
use crate::engine::{Bounds, Engine};
use crate::error::{Error, Result};
use crate::generator::Speculation;

/// How a [`Batcher`] works, besides what its engine's [`sequences`](crate::EngineOptions::sequences),
/// [`context`](crate::EngineOptions::context) and [`snapshots`](crate::EngineOptions::snapshots) say.
pub struct BatcherOptions {
    /// How many requests it takes beyond the engine's sequences.
    pub queue: usize,
    /// What it does while only one request is running.
    pub speculation: Speculation<'static>,
}

impl Default for BatcherOptions {
    fn default() -> Self {
        Self { queue: 256, speculation: Speculation::Auto }
    }
}

/// An engine on a thread of its own, which serves requests from any thread, many in each step.
///
/// Long prompts are read in chunks beside the others' tokens. A prefix that requests share is computed once, and kept
/// until its room is needed. When the cache is full, requests wait or are computed again later, and none fails. On the
/// CPU, no reply depends on any of this.
///
/// Dropping it ends every reply with [`Error::Closed`], and returns once the engine is freed.
///
/// ```no_run
/// use std::sync::Arc;
///
/// use raddle::text::{ControlTokens, Tokenizer};
/// use raddle::{Batcher, BatcherOptions, Engine, EngineOptions, Model, Request};
///
/// let options = EngineOptions { sequences: 16, snapshots: 4, ..EngineOptions::default() };
/// let engine = Engine::load(&Model::open("model.gguf")?, &options)?;
/// let tokenizer = Arc::new(Tokenizer::open("model.gguf")?);
/// let batcher = Batcher::new(engine, tokenizer.clone(), BatcherOptions::default())?;
///
/// let mut responses = Vec::new();
/// for text in ["Once upon a time", "The proof is simple:"] {
///     let prompt = tokenizer.encode_prompt(text, ControlTokens::AsText)?;
///     responses.push(batcher.submit(Request { limit: Some(50), ..Request::new(prompt) })?);
/// }
/// for response in responses {
///     println!("{}", response.text()?);
/// }
/// # Ok::<(), raddle::Error>(())
/// ```
pub struct Batcher {
    desk: Arc<Desk>,
    /// `None` only while it is dropped.
    thread: Option<JoinHandle<()>>,
    tokenizer: Arc<Tokenizer>,
    bounds: Bounds,
}

impl Batcher {
    /// Takes over `engine`, releases any sequences that it has, and has it
    /// [prepare](Engine::prepare_in_background) for steps of every size. It refuses one that
    /// [is timed](crate::EngineOptions::timing).
    pub fn new(mut engine: Engine, tokenizer: Arc<Tokenizer>, options: BatcherOptions) -> Result<Self> {
        if engine.timing == Timing::On {
            let problem =
                "nobody can take a batcher's trace, so it would grow without end: turn the engine's timing off";
            return Err(Error::Usage(problem.to_owned()));
        }
        engine.prepare_in_background();
        let (bounds, limit) = (engine.bounds(), engine.most_sequences().saturating_add(options.queue));
        let scheduler = Scheduler::new(engine, tokenizer.clone(), options.speculation)?;
        let desk = Arc::new(Desk::new(limit, scheduler.metrics()));
        let (builder, own_desk) = (thread::Builder::new().name("raddle-batcher".to_owned()), desk.clone());
        let thread = builder.spawn(move || own_desk.work(scheduler)).map_err(Error::Thread)?;
        Ok(Self { desk, thread: Some(thread), tokenizer, bounds })
    }

    /// Takes a request, and returns at once.
    ///
    /// # Errors
    /// [`Error::ContextExceeded`], [`Error::UnknownToken`] and [`Error::Usage`] are the request's fault.
    /// [`Error::QueueFull`] passes, and [`Error::Closed`] does not.
    pub fn submit(&self, request: Request) -> Result<Response> {
        let (job, response) = Job::new(request, self.bounds, &self.tokenizer)?;
        self.desk.hand_in(job).map(|()| response)
    }

    /// The most tokens in a prompt with its reply.
    pub fn context(&self) -> u32 {
        self.bounds.context
    }

    /// The number of logits for each token.
    pub fn vocab(&self) -> usize {
        self.bounds.vocab as usize
    }

    /// The tokenizer that it was given.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Its gauges and counters. It does not wait for a step.
    pub fn metrics(&self) -> Metrics {
        self.desk.metrics()
    }

    /// Takes no more requests. Those that it has go on.
    pub fn close(&self) {
        self.desk.enter(Phase::Closed);
    }

    /// [Closes](Self::close), and sleeps until every request has ended. Nobody has to read the responses for that.
    pub fn drain(&self) {
        self.close();
        self.desk.wait_until_quiet();
    }
}

impl Drop for Batcher {
    fn drop(&mut self) {
        self.desk.enter(Phase::Over);
        // A constraint or a waker may have been the last owner, and a thread cannot wait for itself.
        if let Some(thread) = self.thread.take().filter(|it| it.thread().id() != thread::current().id()) {
            // Its panic has been reported, and every response has had its error.
            thread.join().ok();
        }
    }
}
