//! Loads a `tokenizer.json`.

use serde::Deserialize;
use serde_json::Value;
use tokenizers::pipeline::Model;

use crate::error::{Error, Result};

/// The part that is checked before `tokenizers` sees the file.
#[derive(Deserialize)]
struct Outline {
    model: ModelOutline,
}

#[derive(Deserialize)]
struct ModelOutline {
    r#type: Option<String>,
    vocab: Value,
}

/// The tokenizer, and whether it starts a prompt with BOS where the other files do not say.
pub(crate) fn build(source: &str) -> Result<(tokenizers::Tokenizer, bool)> {
    let Outline { model } = serde_json::from_str(source).map_err(Error::tokenizer)?;
    if let Some(name) = model.r#type.filter(|name| name != "BPE") {
        return Err(Error::UnsupportedTokenizer(name));
    }
    // `tokenizers` sizes its tables by the largest id, and aborts if they do not fit in memory.
    let ids = model.vocab.as_object().into_iter().flatten().filter_map(|(_, id)| id.as_u64());
    if let Some(id) = ids.max().filter(|&id| id > source.len() as u64) {
        return Err(Error::tokenizer(format!("the id {id} is far beyond the size of the vocabulary")));
    }
    let tokenizer = tokenizers::from_str(source).map_err(Error::tokenizer)?;
    if !matches!(tokenizer.get_model(), Model::BPE(bpe) if bpe.is_byte_level()) {
        return Err(Error::UnsupportedTokenizer("SentencePiece-style BPE".to_owned()));
    }
    let adds_bos = !tokenizer.get_post_processor().single().prefix.is_empty();
    Ok((tokenizer, adds_bos))
}
