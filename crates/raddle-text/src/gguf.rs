//! Rewrites a GGUF vocabulary as the `tokenizer.json` that behaves like llama.cpp.

use std::collections::HashMap;

use raddle_model::{GgufVocabulary, TokenKind};
use serde::Serialize;
use serde_json::{Value, json};

use crate::error::{Error, Result};

/// What a value of `tokenizer.ggml.pre` stands for.
struct PreTokenizer {
    names: &'static [&'static str],
    /// Whether each digit is set apart before `words` applies.
    isolates_digits: bool,
    /// `tokenizers` knows these patterns by their exact text, and runs them without a regex engine.
    words: &'static str,
    /// Whether a word that is a token is taken whole, even if merges would not arrive at it.
    ignores_merges: bool,
    /// The default of `tokenizer.ggml.add_bos_token`.
    adds_bos: bool,
}

const GPT2: PreTokenizer = PreTokenizer {
    names: &["gpt-2"],
    isolates_digits: false,
    words: r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    ignores_merges: false,
    adds_bos: false,
};

const PRE_TOKENIZERS: [PreTokenizer; 4] = [
    GPT2,
    PreTokenizer { names: &["smollm"], isolates_digits: true, ..GPT2 },
    PreTokenizer {
        names: &["llama-bpe", "llama3", "llama-v3"],
        words: concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
            r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ),
        ignores_merges: true,
        adds_bos: true,
        ..GPT2
    },
    PreTokenizer {
        names: &["qwen2", "deepseek-r1-qwen"],
        words: concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
            r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ),
        ..GPT2
    },
];

#[derive(Serialize)]
struct TokenizerJson<'a> {
    version: &'static str,
    added_tokens: Vec<Value>,
    pre_tokenizer: Value,
    model: Bpe<'a>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "BPE")]
struct Bpe<'a> {
    byte_level: bool,
    ignore_merges: bool,
    vocab: HashMap<&'a str, u32>,
    merges: Vec<(&'a str, &'a str)>,
}

/// The tokenizer, and whether it starts a prompt with BOS where the file does not say.
pub(crate) fn build(vocabulary: &GgufVocabulary) -> Result<(tokenizers::Tokenizer, bool)> {
    match vocabulary.model.as_str() {
        "gpt2" => {}
        "llama" => return Err(Error::UnsupportedTokenizer("SentencePiece (`llama`)".to_owned())),
        other => return Err(Error::UnsupportedTokenizer(format!("`{other}`"))),
    }
    let pre_tokenizer = PreTokenizer::named(vocabulary.pre_tokenizer.as_deref().unwrap_or("default"))?;
    let tokens = || vocabulary.tokens.iter().zip(0..).filter(|((_, kind), _)| *kind != TokenKind::Unused);
    let added = tokens().filter(|((_, kind), _)| matches!(kind, TokenKind::Control | TokenKind::UserDefined));
    let merges = vocabulary.merges.iter().map(|merge| {
        merge.split_once(' ').ok_or_else(|| Error::tokenizer(format!("the merge {merge:?} does not have two parts")))
    });
    let json = TokenizerJson {
        version: "2.0",
        added_tokens: added.map(|((spelling, kind), id)| added_token(id, spelling, *kind)).collect(),
        pre_tokenizer: pre_tokenizer.to_json(),
        model: Bpe {
            byte_level: true,
            ignore_merges: pre_tokenizer.ignores_merges,
            // Added tokens are listed here too: that is what fixes their ids.
            vocab: tokens().map(|((spelling, _), id)| (spelling.as_str(), id)).collect(),
            merges: merges.collect::<Result<_>>()?,
        },
    };
    let json = serde_json::to_string(&json).map_err(Error::tokenizer)?;
    Ok((tokenizers::from_json(&json).map_err(Error::tokenizer)?, pre_tokenizer.adds_bos))
}

fn added_token(id: u32, spelling: &str, kind: TokenKind) -> Value {
    json!({
        "id": id, "content": spelling, "special": kind == TokenKind::Control,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false, "control": false,
    })
}

impl PreTokenizer {
    fn named(name: &str) -> Result<&'static Self> {
        PRE_TOKENIZERS.iter().find(|known| known.names.contains(&name)).ok_or_else(|| Error::UnknownPreTokenizer {
            name: name.to_owned(),
            known: PRE_TOKENIZERS.map(|known| known.names).concat().join(", "),
        })
    }

    fn to_json(&self) -> Value {
        let words =
            json!({ "type": "Split", "pattern": { "Regex": { "pattern": self.words, "syntax": "oniguruma" } } });
        if self.isolates_digits {
            json!({ "type": "Sequence", "pretokenizers": [{ "type": "Digits", "individual_digits": true }, words] })
        } else {
            words
        }
    }
}
