//! The shortest way from a model's name to its replies.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use raddle_model::Model;
use raddle_text::{ChatOptions, ChatTemplate, Message, TextData, Tokenizer};

use crate::batcher::{Batcher, BatcherOptions, Request, Response};
use crate::engine::{Engine, EngineOptions};
use crate::error::Result;
use crate::sampler::Sampling;

/// A chat model that is ready to answer: a [`Batcher`] with the model's own template and sampling.
///
/// Any number of threads can share one. Dropping it frees everything that it took.
///
/// ```no_run
/// use raddle::text::{ChatOptions, Message};
/// use raddle::{Llm, Request};
///
/// let llm = Llm::load("model.gguf")?;
/// let mut messages = vec![Message::user("Name a prime number.")];
/// let reply = llm.chat(&messages)?.text()?;
///
/// // What the next turn shares with this one comes from the cache.
/// messages.extend([Message::assistant(reply), Message::user("And another?")]);
/// let request = Request { limit: Some(20), ..llm.request(&messages, &ChatOptions::default())? };
/// println!("{}", llm.batcher().submit(request)?.text()?);
/// # Ok::<(), raddle::Error>(())
/// ```
pub struct Llm {
    batcher: Batcher,
    template: ChatTemplate,
    sampling: Sampling,
}

impl Llm {
    /// Loads a model on the best devices, for four replies at a time.
    ///
    /// `name` is a GGUF file or a safetensors folder. With the feature `hub` it can also be a name on Hugging Face,
    /// `owner/repo` or `owner/repo:Q4_K_M`, which is downloaded unless the cache has it.
    pub fn load(name: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(name, &EngineOptions { sequences: 4, snapshots: 2, ..EngineOptions::default() })
    }

    /// The same with other devices, sizes or limits.
    pub fn load_with(name: impl AsRef<Path>, options: &EngineOptions) -> Result<Self> {
        let path = locate(name.as_ref())?;
        let (model, text) = (Model::open(&path)?, TextData::read(&path)?);
        let (template, tokenizer) = (ChatTemplate::new(&text)?, Arc::new(Tokenizer::new(&text)?));
        let batcher = Batcher::new(Engine::load(&model, options)?, tokenizer, BatcherOptions::default())?;
        Ok(Self { batcher, template, sampling: text.sampling.into() })
    }

    /// Begins the reply to a conversation, and returns at once.
    pub fn chat(&self, messages: &[Message]) -> Result<Response> {
        self.batcher.submit(self.request(messages, &ChatOptions::default())?)
    }

    /// The request for the next turn of a conversation, to be changed and [submitted](Batcher::submit).
    pub fn request(&self, messages: &[Message], options: &ChatOptions) -> Result<Request> {
        let prompt = self.template.encode_with(self.batcher.tokenizer(), messages, options)?;
        Ok(Request { sampling: self.sampling, ..Request::new(prompt) })
    }

    /// What serves its requests.
    pub fn batcher(&self) -> &Batcher {
        &self.batcher
    }
}

fn locate(name: &Path) -> Result<PathBuf> {
    #[cfg(feature = "hub")]
    if let raddle_hub::Location::Hub(name) = raddle_hub::Location::of(name) {
        return Ok(raddle_hub::Hub::from_env()?.fetch(&name, |_| {})?);
    }
    Ok(name.to_owned())
}
