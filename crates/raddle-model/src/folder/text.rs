//! The tokenizer and chat template in a folder.

use serde::Deserialize;

use super::{CONFIG, Folder, GENERATION_CONFIG, optional};
use crate::error::{ErrorKind, Result};
use crate::text::{SamplingDefaults, TextData, TokenRef, Vocabulary};

/// `tokenizer_config.json`, or the older `special_tokens_map.json` that holds a part of it.
#[derive(Default, Deserialize)]
struct TokenizerConfig {
    bos_token: Option<Spelling>,
    eos_token: Option<Spelling>,
    add_bos_token: Option<bool>,
    chat_template: Option<Templates>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Spelling {
    Plain(String),
    WithFlags { content: String },
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl Templates {
    fn named(&self, name: &str) -> Option<String> {
        match self {
            Self::One(template) => (name == "default").then(|| template.clone()),
            Self::Named(all) => all.iter().find(|one| one.name == name).map(|one| one.template.clone()),
        }
    }
}

/// What is read of `config.json`.
#[derive(Default, Deserialize)]
struct ModelConfig {
    eos_token_id: Option<Ids>,
}

#[derive(Default, Deserialize)]
struct GenerationConfig {
    eos_token_id: Option<Ids>,
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<f32>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
}

impl GenerationConfig {
    fn sampling(&self) -> SamplingDefaults {
        SamplingDefaults {
            temperature: if self.do_sample == Some(false) { Some(0.0) } else { self.temperature },
            top_k: self.top_k.map(|count| count as usize),
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Ids {
    One(u32),
    Many(Vec<u32>),
}

impl Folder {
    pub fn text(&self) -> Result<TextData> {
        let source = optional(self.read("tokenizer.json"))?.ok_or_else(|| ErrorKind::NoTokenizer.at(&self.path))?;
        let config: TokenizerConfig = optional(self.json("tokenizer_config.json"))?.unwrap_or_default();
        let older: TokenizerConfig = optional(self.json("special_tokens_map.json"))?.unwrap_or_default();
        let model: ModelConfig = optional(self.json(CONFIG))?.unwrap_or_default();
        let generation: GenerationConfig = optional(self.json(GENERATION_CONFIG))?.unwrap_or_default();
        let ends = [&model.eos_token_id, &generation.eos_token_id].into_iter().flatten().flat_map(|ids| match ids {
            Ids::One(id) => std::slice::from_ref(id),
            Ids::Many(ids) => ids,
        });
        let template = |name: &str, file: &str| -> Result<_> {
            Ok(optional(self.read(file))?.or_else(|| config.chat_template.as_ref()?.named(name)))
        };
        let token = |(Spelling::Plain(content) | Spelling::WithFlags { content })| TokenRef::Text(content);
        Ok(TextData {
            vocabulary: Vocabulary::Json(source),
            bos: config.bos_token.or(older.bos_token).map(token),
            eos: config.eos_token.or(older.eos_token).map(token),
            other_ends: ends.copied().collect(),
            add_bos: config.add_bos_token,
            chat_template: template("default", "chat_template.jinja")?,
            tool_template: template("tool_use", "additional_chat_templates/tool_use.jinja")?,
            sampling: generation.sampling().within_range(),
        })
    }
}
