//! How each family of byte-level BPE cuts text into words: the values of `tokenizer.ggml.pre`.

use tokenizers::pipeline::PreTokenizer;
use tokenizers::pre_tokenizers::{Digits, Split, SplitPattern};
use tokenizers::{RegexPattern, RegexSyntax, SplitDelimiterBehavior};

use crate::error::{Error, Result};

/// What a value of `tokenizer.ggml.pre` stands for.
pub(super) struct Rule {
    names: &'static [&'static str],
    /// Whether each digit is set apart before `words` applies.
    isolates_digits: bool,
    /// `tokenizers` knows these patterns by their exact text, and runs them without a regex engine.
    pub words: &'static str,
    /// Whether a word that is a token is taken whole, even if merges would not arrive at it.
    pub ignores_merges: bool,
    /// The default of `tokenizer.ggml.add_bos_token`.
    pub adds_bos: bool,
}

const GPT2: Rule = Rule {
    names: &["gpt-2", "phi-2", "mpt", "olmo"],
    isolates_digits: false,
    words: r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    ignores_merges: false,
    adds_bos: false,
};

const LLAMA3: Rule = Rule {
    names: &["llama-bpe", "llama3", "llama-v3", "falcon3"],
    words: concat!(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
    ignores_merges: true,
    adds_bos: true,
    ..GPT2
};

const RULES: [Rule; 7] = [
    GPT2,
    Rule { names: &["smollm", "starcoder", "refact"], isolates_digits: true, ..GPT2 },
    LLAMA3,
    Rule { names: &["smaug-bpe", "dbrx"], words: LLAMA3.words, ..GPT2 },
    Rule {
        names: &["qwen2", "deepseek-r1-qwen"],
        words: concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
            r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ),
        ..GPT2
    },
    Rule {
        names: &["qwen35"],
        words: concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
            r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ),
        ..GPT2
    },
    Rule {
        names: &["tekken"],
        words: concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
            r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ),
        ..LLAMA3
    },
];

impl Rule {
    pub fn named(name: &str) -> Result<&'static Self> {
        RULES.iter().find(|known| known.names.contains(&name)).ok_or_else(|| Error::UnknownPreTokenizer {
            name: name.to_owned(),
            known: RULES.map(|known| known.names).concat().join(", "),
        })
    }

    /// The steps that cut a text, in order.
    pub fn cuts(&self) -> tokenizers::Result<impl Iterator<Item = PreTokenizer>> {
        let digits = self.isolates_digits.then(|| PreTokenizer::Digits(Digits::new(true)));
        let pattern = SplitPattern::Regex(RegexPattern::new(self.words.to_owned(), RegexSyntax::Oniguruma));
        let words = PreTokenizer::Split(Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?);
        Ok(digits.into_iter().chain([words]))
    }
}
