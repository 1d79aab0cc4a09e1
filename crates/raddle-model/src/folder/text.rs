//! The tokenizer and chat template in a folder.

use serde::Deserialize;

use super::{CONFIG, Folder, optional};
use crate::error::Result;
use crate::text::{TextData, TokenRef, Vocabulary};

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

/// The part that `config.json` and `generation_config.json` share.
#[derive(Deserialize)]
struct EndConfig {
    eos_token_id: Option<Ids>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Ids {
    One(u32),
    Many(Vec<u32>),
}

impl Folder {
    pub fn text(&self) -> Result<TextData> {
        let vocabulary = Vocabulary::Json(self.read("tokenizer.json")?);
        let config: TokenizerConfig = optional(self.json("tokenizer_config.json"))?.unwrap_or_default();
        let older: TokenizerConfig = optional(self.json("special_tokens_map.json"))?.unwrap_or_default();
        let mut other_ends = Vec::new();
        for name in [CONFIG, "generation_config.json"] {
            match optional(self.json::<EndConfig>(name))?.and_then(|config| config.eos_token_id) {
                Some(Ids::One(id)) => other_ends.push(id),
                Some(Ids::Many(ids)) => other_ends.extend(ids),
                None => {}
            }
        }
        let inline_template = config.chat_template.and_then(|templates| match templates {
            Templates::One(template) => Some(template),
            Templates::Named(all) => all.into_iter().find(|one| one.name == "default").map(|one| one.template),
        });
        let token = |(Spelling::Plain(content) | Spelling::WithFlags { content })| TokenRef::Text(content);
        Ok(TextData {
            vocabulary,
            bos: config.bos_token.or(older.bos_token).map(token),
            eos: config.eos_token.or(older.eos_token).map(token),
            other_ends,
            add_bos: config.add_bos_token,
            chat_template: optional(self.read("chat_template.jinja"))?.or(inline_template),
        })
    }
}
