//! What the server knows of a model's text.

use std::sync::{Arc, OnceLock};

use raddle::text::{self, ChatTemplate, TextData, Tokenizer};

use crate::dialect::Dialect;
use crate::error::Result;
use crate::guide::Guides;

/// A model's tokenizer and chat template, with the way in which it marks reasoning and calls of tools.
pub struct Language {
    pub(crate) tokenizer: Arc<Tokenizer>,
    /// `None` for a model without a template, which can only complete text.
    pub(crate) dialect: Option<Dialect>,
    guides: OnceLock<Result<Guides, String>>,
}

impl Language {
    /// Builds it from a model's files. To use another template, put it in `data`.
    pub fn new(data: &TextData) -> Result<Self> {
        let tokenizer = Tokenizer::new(data)?;
        tokenizer.prepare()?;
        let dialect = match ChatTemplate::new(data) {
            Err(text::Error::NoChatTemplate) => None,
            template => Some(Dialect::new(template?, data, &tokenizer)),
        };
        Ok(Self { tokenizer: Arc::new(tokenizer), dialect, guides: OnceLock::new() })
    }

    /// Their tables are large, so the first request with a schema builds them.
    pub(crate) fn guides(&self) -> Result<&Guides, String> {
        self.guides.get_or_init(|| Guides::new(&self.tokenizer)).as_ref().map_err(String::clone)
    }
}
