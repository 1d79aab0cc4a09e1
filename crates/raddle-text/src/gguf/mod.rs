//! Assembles from a GGUF vocabulary the tokenizer that behaves like llama.cpp.

mod scores;
mod words;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use raddle_model::{GgufVocabulary, TokenKind};
use tokenizers::SplitDelimiterBehavior::{Contiguous, Removed};
use tokenizers::models::bpe::{BPE, BpeConfig, Merges};
use tokenizers::normalizers::{Prepend, Replace};
use tokenizers::pipeline::{Model, Normalizer, PostProcessor, PreTokenizer};
use tokenizers::pre_tokenizers::{Sequence, Split};
use tokenizers::vocab::{AddedToken, AddedVocabulary};

use self::words::Rule;
use crate::error::{Error, Result};
use crate::pieces::{Alphabet, SPACE};
use crate::roles;
use crate::tokenizer::Parts;

/// Each costs a pass over the text. Llama 2 has one, and Gemma two.
const MAX_BRIDGES: usize = 4;

/// The added tokens after which Phi-3 keeps white space.
const PHI3_KEEPS_SPACE: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

pub(crate) fn build(vocabulary: &GgufVocabulary) -> Result<Parts<'_>> {
    let mut config = BpeConfig::default();
    let (mut normalizers, mut cuts) = (Vec::new(), Vec::new());
    let adds_bos = match vocabulary.model.as_str() {
        "gpt2" => {
            let rule = Rule::named(vocabulary.pre_tokenizer.as_deref().unwrap_or("default"))?;
            (config.merges, config.byte_level, config.ignore_merges) = (listed(vocabulary)?, true, rule.ignores_merges);
            cuts.extend(rule.cuts()?);
            rule.adds_bos
        }
        "llama" => {
            config.merges = scores::merges(vocabulary)?;
            if vocabulary.add_space_prefix.unwrap_or(true) {
                normalizers.push(Normalizer::Prepend(Prepend::new(" ".to_owned())));
            }
            true
        }
        "gemma4" => {
            config.merges = listed(vocabulary)?;
            cuts.push(PreTokenizer::Split(Split::new("\n", Contiguous, false)?));
            true
        }
        other => return Err(Error::UnsupportedTokenizer(format!("`{other}`"))),
    };
    let used = vocabulary.tokens.iter().zip(0..).filter(|((_, kind), _)| *kind != TokenKind::Unused);
    let spellings: Vec<_> = used.map(|((spelling, _), id)| (spelling.as_str(), id)).collect();
    config.vocab = spellings.iter().map(|&(spelling, id)| (spelling.to_owned(), id)).collect();
    if !config.byte_level {
        config.byte_fallback = true;
        config.unk_token = Some("<unk>".to_owned()).filter(|unknown| config.vocab.contains_key(unknown));
        normalizers.extend(mark_spaces(&spellings)?);
        cuts.push(PreTokenizer::Split(Split::new(" ", Removed, false)?));
    }
    let alphabet = if config.byte_level { Alphabet::Bytes } else { Alphabet::Characters };
    let pre_tokenizer = if cuts.len() == 1 { cuts.remove(0) } else { PreTokenizer::Sequence(Sequence::new(cuts)) };
    let inner = tokenizers::Tokenizer::from_parts(
        added(vocabulary)?,
        normalizers,
        None,
        pre_tokenizer,
        Model::BPE(BPE::from_config(config)?),
        PostProcessor::default(),
        None,
        BTreeMap::new(),
        None,
        None,
    );
    Ok(Parts { inner, alphabet, spellings, size: vocabulary.tokens.len(), adds_bos })
}

fn listed(vocabulary: &GgufVocabulary) -> Result<Merges> {
    let parts = |merge: &String| match merge.split_once(' ') {
        Some((left, right)) => Ok((left.to_owned(), right.to_owned())),
        None => Err(Error::tokenizer(format!("the merge {merge:?} does not have two parts"))),
    };
    vocabulary.merges.iter().map(parts).collect()
}

/// Writes each space as SentencePiece's mark, and a plain space before it wherever no token reaches across. Cutting
/// there changes no id, and words are merged and remembered one by one, which is several times as fast.
fn mark_spaces(spellings: &[(&str, u32)]) -> Result<Vec<Normalizer>> {
    let replace = |from: String, to: String| Ok(Normalizer::Replace(Replace::new(from, to)?));
    let before_marks = spellings.iter().flat_map(|(token, _)| token.match_indices(SPACE).map(|(at, _)| &token[..at]));
    let bridges: BTreeSet<char> = before_marks.filter_map(|before| before.chars().next_back()).collect();
    if bridges.len() > MAX_BRIDGES {
        return Ok(vec![replace(" ".into(), SPACE.into())?]);
    }
    let rejoin = bridges.into_iter().map(|bridge| replace(format!("{bridge} "), bridge.into()));
    [replace(" ".into(), format!(" {SPACE}"))].into_iter().chain(rejoin).collect()
}

/// The tokens that are found in a text before anything else.
fn added(vocabulary: &GgufVocabulary) -> Result<AddedVocabulary> {
    let is_added =
        |spelling, kind| matches!(kind, TokenKind::Control | TokenKind::UserDefined) || roles::is_end(spelling);
    let tokens = vocabulary.tokens.iter().zip(0..).filter(|((spelling, kind), _)| is_added(spelling, *kind));
    let tokens: Vec<_> = tokens.map(|((spelling, kind), id)| (spelling.as_str(), *kind, id)).collect();
    let ids: HashMap<_, _> = tokens.iter().map(|&(spelling, _, id)| (spelling, id)).collect();
    let end = roles::sequence_end(ids.keys().copied());
    // GGUF cannot say which tokens swallow the white space after them, as those of Phi-3 do in its tokenizer.json.
    let is_phi3 = vocabulary.model == "llama" && vocabulary.architecture.as_deref() == Some("phi3");
    let tokens = tokens.into_iter().map(|(spelling, kind, _)| {
        let is_control = kind == TokenKind::Control || roles::is_control(spelling) || Some(spelling) == end;
        let strips = is_phi3 && !PHI3_KEEPS_SPACE.contains(&spelling);
        AddedToken::from(spelling, is_control).normalized(false).rstrip(strips)
    });
    let mut added = AddedVocabulary::new();
    added.add_tokens(tokens, vocabulary.tokens.len(), |spelling| ids.get(spelling).copied(), None::<&Prepend>)?;
    Ok(added)
}
