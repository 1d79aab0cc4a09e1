//! Assembles from a GGUF vocabulary the tokenizer that behaves like llama.cpp.

mod scores;
mod sieve;
mod words;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use raddle_model::{GgufVocabulary, TokenKind};
use tokenizers::SplitDelimiterBehavior::{Contiguous, Removed};
use tokenizers::models::bpe::{BPE, BpeConfig};
use tokenizers::normalizers::{Prepend, Replace};
use tokenizers::pipeline::{Model, Normalizer, PostProcessor, PreTokenizer};
use tokenizers::pre_tokenizers::{Sequence, Split};
use tokenizers::vocab::{AddedToken, AddedVocabulary};

use self::sieve::Sieve;
use self::words::Rule;
use crate::error::{Error, Result};
use crate::parts::{Parts, Tables};
use crate::pieces::{Alphabet, SPACE};
use crate::roles;
use crate::windows::Anchors;

/// Each costs a pass over the text. Llama 2 has one, and Gemma two.
const MAX_BRIDGES: usize = 4;

const UNKNOWN: &str = "<unk>";

/// The added tokens after which Phi-3 keeps white space.
const PHI3_KEEPS_SPACE: [&str; 3] = [UNKNOWN, "<s>", "<|endoftext|>"];

/// Tables for one short text take a few hundredths of the time of the full ones, which pay from about this many on.
const MAX_SIFTED_TEXTS: usize = 16;
const MAX_SIFTED_BYTES: usize = 64 << 10;

/// The tables of a large vocabulary take longer to build than a small model takes to load. So the first few texts get
/// tables of their own, of only the tokens that they could contain, and the ids are the same.
pub(crate) struct Encoder {
    vocabulary: GgufVocabulary,
    algorithm: Algorithm,
    added: AddedVocabulary,
    texts: AtomicUsize,
    full: OnceLock<Result<tokenizers::Tokenizer, String>>,
}

#[derive(Clone, Copy)]
enum Algorithm {
    ByteLevel(&'static Rule),
    SentencePiece,
    /// SentencePiece's alphabet, with a list of merges.
    Gemma4,
}

impl Algorithm {
    fn alphabet(self) -> Alphabet {
        if matches!(self, Self::ByteLevel(_)) { Alphabet::Bytes } else { Alphabet::Characters }
    }
}

pub(crate) fn build(vocabulary: &GgufVocabulary) -> Result<Parts<'_>> {
    let algorithm = match vocabulary.model.as_str() {
        "gpt2" => Algorithm::ByteLevel(Rule::named(vocabulary.pre_tokenizer.as_deref().unwrap_or("default"))?),
        "llama" => scores::check(vocabulary).map(|()| Algorithm::SentencePiece)?,
        "gemma4" => Algorithm::Gemma4,
        other => return Err(Error::UnsupportedTokenizer(format!("`{other}`"))),
    };
    let (added, texts, full) = (added(vocabulary)?, AtomicUsize::new(0), OnceLock::new());
    Ok(Parts {
        added: added.get_added_tokens_decoder().collect(),
        tables: Tables::Gguf(Box::new(Encoder { vocabulary: vocabulary.clone(), algorithm, added, texts, full })),
        alphabet: algorithm.alphabet(),
        anchors: if let Algorithm::ByteLevel(rule) = algorithm { Anchors::of(rule.words) } else { Anchors::AnyOther },
        spellings: spellings(vocabulary).collect(),
        size: vocabulary.tokens.len(),
        adds_bos: if let Algorithm::ByteLevel(rule) = algorithm { rule.adds_bos } else { true },
        bos: None,
    })
}

fn spellings(vocabulary: &GgufVocabulary) -> impl Iterator<Item = (&str, u32)> {
    let used = vocabulary.tokens.iter().zip(0..).filter(|((_, kind), _)| *kind != TokenKind::Unused);
    used.map(|((spelling, _), id)| (spelling.as_str(), id))
}

impl Encoder {
    pub fn for_text(&self, text: &str) -> Result<tokenizers::Tokenizer> {
        let is_early = || self.full.get().is_none() && self.texts.fetch_add(1, Ordering::Relaxed) < MAX_SIFTED_TEXTS;
        if text.len() <= MAX_SIFTED_BYTES && is_early() {
            let sieve = Sieve::of(text, self.algorithm.alphabet());
            return Ok(self.assemble(|spelling| sieve.passes(spelling))?);
        }
        self.full()
    }

    pub fn full(&self) -> Result<tokenizers::Tokenizer> {
        let full = self.full.get_or_init(|| self.assemble(|_| true).map_err(|cause| cause.to_string()));
        full.clone().map_err(Error::Tokenizer)
    }

    pub fn id_of(&self, spelling: &str) -> Option<u32> {
        spellings(&self.vocabulary).filter(|(token, _)| *token == spelling).map(|(_, id)| id).last()
    }

    fn assemble(&self, is_kept: impl Fn(&str) -> bool) -> tokenizers::Result<tokenizers::Tokenizer> {
        let vocabulary = &self.vocabulary;
        let kept: Vec<_> = spellings(vocabulary).filter(|&(token, _)| is_kept(token) || token == UNKNOWN).collect();
        let mut config = BpeConfig::default();
        config.vocab = kept.iter().map(|&(spelling, id)| (spelling.to_owned(), id)).collect();
        config.merges = match self.algorithm {
            Algorithm::SentencePiece => scores::merges(vocabulary, &kept),
            _ => vocabulary
                .merges
                .iter()
                .filter(|merge| is_kept(merge))
                .map(|it| halves(it))
                .collect::<Result<_, _>>()?,
        };
        let (mut normalizers, mut cuts) = (Vec::new(), Vec::new());
        match self.algorithm {
            Algorithm::ByteLevel(rule) => {
                (config.byte_level, config.ignore_merges) = (true, rule.ignores_merges);
                cuts.extend(rule.cuts()?);
            }
            Algorithm::SentencePiece if vocabulary.add_space_prefix == Some(false) => {}
            Algorithm::SentencePiece => normalizers.push(Normalizer::Prepend(Prepend::new(" ".to_owned()))),
            Algorithm::Gemma4 => cuts.push(PreTokenizer::Split(Split::new("\n", Contiguous, false)?)),
        }
        if !config.byte_level {
            config.byte_fallback = true;
            config.unk_token = config.vocab.contains_key(UNKNOWN).then(|| UNKNOWN.to_owned());
            normalizers.extend(mark_spaces(&kept)?);
            cuts.push(PreTokenizer::Split(Split::new(" ", Removed, false)?));
        }
        Ok(tokenizers::Tokenizer::from_parts(
            self.added.clone(),
            normalizers,
            None,
            if cuts.len() == 1 { cuts.remove(0) } else { PreTokenizer::Sequence(Sequence::new(cuts)) },
            Model::BPE(BPE::from_config(config)?),
            PostProcessor::default(),
            None,
            BTreeMap::new(),
            None,
            None,
        ))
    }
}

fn halves(merge: &str) -> Result<(String, String), String> {
    let (left, right) = merge.split_once(' ').ok_or_else(|| format!("the merge {merge:?} does not have two parts"))?;
    Ok((left.to_owned(), right.to_owned()))
}

/// Writes each space as SentencePiece's mark, and a plain space before it wherever no token reaches across. Cutting
/// there changes no id, and words are merged and remembered one by one, which is several times as fast.
fn mark_spaces(spellings: &[(&str, u32)]) -> tokenizers::Result<Vec<Normalizer>> {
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
