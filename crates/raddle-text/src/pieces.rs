//! The bytes that each token stands for.

/// SentencePiece's mark for a space.
pub(crate) const SPACE: char = '▁';

/// The text of all tokens in one buffer. `tokenizers` decodes only to new strings, which cannot hold half a character.
#[derive(Debug)]
pub(crate) struct Pieces {
    bytes: Vec<u8>,
    /// Token `id` is `bytes[bounds[id]..bounds[id + 1]]`.
    bounds: Vec<usize>,
}

/// How a vocabulary spells the tokens that are not added ones.
#[derive(Clone, Copy)]
pub(crate) enum Alphabet {
    /// With one printable character for each byte.
    Bytes,
    /// As they are, but with [`SPACE`] for a space, and a lone byte as `<0xAB>`.
    Characters,
}

impl Alphabet {
    pub fn spell(self, text: &str) -> String {
        match self {
            Self::Characters => text.replace(' ', SPACE.encode_utf8(&mut [0; 4])),
            Self::Bytes => {
                let mut letters = ['\0'; 256];
                // An invisible byte comes twice, and its letter is the later one.
                byte_alphabet().into_iter().zip('\0'..).for_each(|(byte, letter)| letters[usize::from(byte)] = letter);
                text.bytes().map(|byte| letters[usize::from(byte)]).collect()
            }
        }
    }
}

/// What a token stands for.
#[derive(Clone, Copy)]
pub(crate) enum Piece<'a> {
    /// A text in the vocabulary's alphabet.
    Spelled(&'a str),
    /// A text as it is, which may be empty.
    Literal(&'a str),
}

impl Pieces {
    /// Takes the pieces in the order of their ids.
    pub fn new(alphabet: Alphabet, pieces: &[Piece<'_>]) -> Self {
        let letters = byte_alphabet();
        let (mut bytes, mut bounds) = (Vec::new(), vec![0]);
        for &piece in pieces {
            match (piece, alphabet) {
                (Piece::Literal(text), _) => bytes.extend(text.bytes()),
                (Piece::Spelled(spelling), Alphabet::Bytes) => {
                    bytes.extend(spelling.chars().filter_map(|letter| letters.get(letter as usize)));
                }
                (Piece::Spelled(spelling), Alphabet::Characters) => match lone_byte(spelling) {
                    Some(byte) => bytes.push(byte),
                    None => {
                        for letter in spelling.chars().map(|letter| if letter == SPACE { ' ' } else { letter }) {
                            bytes.extend(letter.encode_utf8(&mut [0; 4]).bytes());
                        }
                    }
                },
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

/// The byte that a token such as `<0xAB>` stands for.
pub(crate) fn lone_byte(spelling: &str) -> Option<u8> {
    let digits = spelling.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
