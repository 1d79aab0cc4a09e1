//! What tokens are for, where model files are known to leave it out or to get it wrong.

/// Tokens that end a turn wherever they exist. Many files list only one of a model's ends.
const ENDS: [&str; 10] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
];

/// The end of a sequence, by preference. Gemma has both, and its `</s>` is a tag of HTML.
const SEQUENCE_ENDS: [&str; 2] = ["<eos>", "</s>"];

/// Gemma 4's control tokens within a reply. A reader needs them to tell thoughts and calls from the answer.
const SHOWN: [&str; 6] = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", "<|\"|>"];

pub(crate) fn is_end(spelling: &str) -> bool {
    ENDS.contains(&spelling)
}

/// Whether a control token is decoded as its spelling.
pub(crate) fn is_shown(spelling: &str) -> bool {
    SHOWN.contains(&spelling)
}

/// Whether an added token is a control token, even if its file says otherwise, as DeepSeek's does of `<｜User｜>`.
pub(crate) fn is_control(spelling: &str) -> bool {
    let is_between = |open, close| spelling.strip_prefix(open).is_some_and(|rest: &str| rest.ends_with(close));
    is_between("<|", "|>")
        || is_between("<｜", "｜>")
        || is_end(spelling)
        || is_shown(spelling)
        || spelling == "<start_of_turn>"
}

/// The one of [`SEQUENCE_ENDS`] that ends a sequence, among some added tokens.
pub(crate) fn sequence_end<'a>(added: impl Iterator<Item = &'a str> + Clone) -> Option<&'static str> {
    SEQUENCE_ENDS.into_iter().find(|end| added.clone().any(|spelling| spelling == *end))
}
