//! Turns tokens into text as they arrive.

use std::sync::Arc;

use crate::pieces::Pieces;

/// Decodes one stream of tokens. The parts that it returns add up to the lossy UTF-8 decoding of all their bytes.
#[derive(Clone, Debug)]
pub struct StreamDecoder {
    pieces: Arc<Pieces>,
    /// Between calls, the start of a character that the next token may finish.
    pending: Vec<u8>,
    text: String,
}

impl StreamDecoder {
    pub(crate) fn new(pieces: Arc<Pieces>) -> Self {
        // With room for the worst token, in which every byte becomes a replacement character, `push` never allocates.
        let bytes = pieces.longest() + char::MAX_LEN_UTF8;
        let text = String::with_capacity(bytes * char::REPLACEMENT_CHARACTER.len_utf8());
        Self { pieces, pending: Vec::with_capacity(bytes), text }
    }

    /// The whole characters that this token adds. An id past the vocabulary adds none, nor does a control token
    /// that [`Tokenizer::decode`](crate::Tokenizer::decode) leaves out.
    pub fn push(&mut self, id: u32) -> &str {
        self.text.clear();
        self.pending.extend_from_slice(self.pieces.get(id));
        let mut used = 0;
        for chunk in self.pending.utf8_chunks() {
            self.text.push_str(chunk.valid());
            used += chunk.valid().len();
            let is_unfinished = str::from_utf8(chunk.invalid()).is_err_and(|error| error.error_len().is_none())
                && used + chunk.invalid().len() == self.pending.len();
            if !chunk.invalid().is_empty() && !is_unfinished {
                self.text.push(char::REPLACEMENT_CHARACTER);
                used += chunk.invalid().len();
            }
        }
        self.pending.drain(..used);
        &self.text
    }

    /// Ends the stream: a replacement character if it stopped within a character. The decoder can then be used anew.
    pub fn finish(&mut self) -> &'static str {
        let rest = if self.pending.is_empty() { "" } else { "\u{fffd}" };
        self.pending.clear();
        rest
    }
}
