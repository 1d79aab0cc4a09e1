//! The tokenizer and chat template in a GGUF file's metadata.

use super::Gguf;
use crate::error::ErrorKind;
use crate::text::{GgufVocabulary, SamplingDefaults, TextData, TokenKind, TokenRef, Vocabulary};

impl Gguf {
    pub fn text(&self) -> Result<TextData, ErrorKind> {
        let id = |role: &str| self.get::<u32>(&format!("tokenizer.ggml.{role}_token_id"));
        Ok(TextData {
            vocabulary: Vocabulary::Gguf(GgufVocabulary {
                model: self.require("tokenizer.ggml.model")?,
                architecture: self.get("general.architecture")?,
                pre_tokenizer: self.get("tokenizer.ggml.pre")?,
                tokens: self.tokens()?,
                merges: self.get("tokenizer.ggml.merges")?.unwrap_or_default(),
                scores: self.get("tokenizer.ggml.scores")?.unwrap_or_default(),
                add_space_prefix: self.get("tokenizer.ggml.add_space_prefix")?,
            }),
            bos: id("bos")?.map(TokenRef::Id),
            eos: id("eos")?.map(TokenRef::Id),
            other_ends: id("eot")?.into_iter().chain(id("eom")?).collect(),
            add_bos: self.get("tokenizer.ggml.add_bos_token")?,
            chat_template: self.get("tokenizer.chat_template")?,
            tool_template: self.get("tokenizer.chat_template.tool_use")?,
            sampling: self.sampling()?.within_range(),
        })
    }

    fn sampling(&self) -> Result<SamplingDefaults, ErrorKind> {
        let number = |name: &str| self.get::<f32>(&format!("general.sampling.{name}"));
        Ok(SamplingDefaults {
            temperature: number("temp")?,
            top_k: number("top_k")?.map(|count| count as usize),
            top_p: number("top_p")?,
            min_p: number("min_p")?,
            repetition_penalty: number("penalty_repeat")?,
        })
    }

    fn tokens(&self) -> Result<Vec<(String, TokenKind)>, ErrorKind> {
        const NORMAL: u32 = 1;
        let spellings: Vec<String> = self.require("tokenizer.ggml.tokens")?;
        let types = self.get("tokenizer.ggml.token_type")?.unwrap_or_else(|| vec![NORMAL; spellings.len()]);
        if types.len() != spellings.len() {
            return Err(ErrorKind::Malformed(format!("{} tokens have {} types", spellings.len(), types.len())));
        }
        let kinds = types.into_iter().map(|token_type| match token_type {
            // 2 is the unknown token, which is no text either.
            2 | 3 => TokenKind::Control,
            4 => TokenKind::UserDefined,
            5 => TokenKind::Unused,
            _ => TokenKind::Normal,
        });
        Ok(spellings.into_iter().zip(kinds).collect())
    }
}
