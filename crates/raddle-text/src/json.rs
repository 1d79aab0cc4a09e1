//! Loads a `tokenizer.json`.

use serde_json::Value;
use tokenizers::pipeline::Model;

use crate::error::{Error, Result};
use crate::parts::{Parts, Tables};
use crate::pieces::Alphabet;
use crate::roles;
use crate::windows::Anchors;

/// Reads the file into the form that `tokenizers` takes, with every control token marked as one.
pub(crate) fn parse(source: &str) -> Result<Value> {
    let mut json: Value = serde_json::from_str(source).map_err(Error::tokenizer)?;
    if let Some(name) = json["model"]["type"].as_str().filter(|&name| name != "BPE") {
        return Err(Error::UnsupportedTokenizer(name.to_owned()));
    }
    // `tokenizers` sizes its tables by the largest id, and aborts if they do not fit in memory.
    if let Some(id) = spellings(&json).map(|(_, id)| id).max().filter(|&id| id > source.len() as u64) {
        return Err(Error::tokenizer(format!("the id {id} is far beyond the size of the vocabulary")));
    }
    if let Some(added) = json.get_mut("added_tokens").and_then(Value::as_array_mut) {
        let end = roles::sequence_end(added.iter().filter_map(|token| token["content"].as_str()));
        let is_control = |spelling: &str| roles::is_control(spelling) || Some(spelling) == end;
        for token in added.iter_mut().filter(|token| token["content"].as_str().is_some_and(is_control)) {
            token["special"] = true.into();
        }
    }
    tk_convert::canonicalize_value(&mut json).map_err(Error::tokenizer)?;
    Ok(json)
}

pub(crate) fn build(json: &Value) -> Result<Parts<'_>> {
    let inner = tokenizers::from_json(&serde_json::to_string(json).map_err(Error::tokenizer)?)?;
    let is_byte_level = matches!(inner.get_model(), Model::BPE(bpe) if bpe.is_byte_level());
    // Other BPE over characters marks the ends of words in ways that the decoder does not know.
    if !is_byte_level && json["model"]["byte_fallback"] != true {
        return Err(Error::UnsupportedTokenizer("BPE over characters, with no fallback to bytes".to_owned()));
    }
    let spellings: Vec<_> = spellings(json).map(|(spelling, id)| (spelling, id as u32)).collect();
    let bos = inner.get_post_processor().single().prefix.first().map(|(token, _)| token.id());
    Ok(Parts {
        alphabet: if is_byte_level { Alphabet::Bytes } else { Alphabet::Characters },
        anchors: Anchors::of(&json["pre_tokenizer"].to_string()),
        size: spellings.iter().map(|&(_, id)| id as usize + 1).max().unwrap_or(0),
        spellings,
        adds_bos: bos.is_some(),
        bos,
        added: inner.get_added_vocabulary().get_added_tokens_decoder().collect(),
        tables: Tables::Json(inner),
    })
}

fn spellings(json: &Value) -> impl Iterator<Item = (&str, u64)> {
    let entries = json["model"]["vocab"].as_object().into_iter().flatten();
    entries.filter_map(|(spelling, id)| Some((spelling.as_str(), id.as_u64()?)))
}
