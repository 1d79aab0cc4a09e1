//! The bytes that each token stands for.

/// The text of all tokens in one buffer. `tokenizers` decodes only to new strings, which cannot hold half a character.
#[derive(Debug)]
pub(crate) struct Pieces {
    bytes: Vec<u8>,
    /// Token `id` is `bytes[bounds[id]..bounds[id + 1]]`.
    bounds: Vec<usize>,
}

/// How a vocabulary writes a token down.
pub(crate) enum Piece {
    /// With one printable character for each byte.
    ByteLevel(String),
    /// As it is.
    Literal(String),
    /// It stands for no text.
    Silent,
}

impl Pieces {
    /// Takes the pieces in the order of their ids.
    pub fn new(pieces: impl Iterator<Item = Piece>) -> Self {
        let alphabet = byte_alphabet();
        let (mut bytes, mut bounds) = (Vec::new(), vec![0]);
        for piece in pieces {
            match piece {
                Piece::ByteLevel(spelling) => {
                    bytes.extend(spelling.chars().filter_map(|letter| alphabet.get(letter as usize)));
                }
                Piece::Literal(text) => bytes.extend(text.bytes()),
                Piece::Silent => {}
            }
            bounds.push(bytes.len());
        }
        Self { bytes, bounds }
    }

    pub fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    /// The most bytes in a token.
    pub fn longest(&self) -> usize {
        self.bounds.array_windows().map(|[start, end]| end - start).max().unwrap_or(0)
    }

    /// Empty for an id past the vocabulary, which a model with a padded embedding can produce.
    pub fn get(&self, id: u32) -> &[u8] {
        match self.bounds.get(id as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start..end],
            _ => &[],
        }
    }
}

/// The byte for each letter of a byte-level vocabulary: visible Latin-1 letters stand for themselves, and the other
/// bytes follow in order from U+0100 on.
fn byte_alphabet() -> Vec<u8> {
    let is_invisible = |byte: &u8| matches!(byte, 0..=0x20 | 0x7f..=0xa0 | 0xad);
    (0..=u8::MAX).chain((0..=u8::MAX).filter(is_invisible)).collect()
}
