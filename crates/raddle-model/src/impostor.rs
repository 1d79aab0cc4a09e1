//! Files that people take for a model, each with what to do about it.

/// What was given in place of a model that can be run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Impostor {
    /// A file with no bytes, or only zeros at its start.
    #[error("the file is empty or starts with zeros: its download has not finished")]
    Empty,
    /// HTML or XML.
    #[error("this is a web page, not a model: the download met an error or a login, or its link was to the page")]
    WebPage,
    /// The few lines that Git keeps in place of a large file.
    #[error("this is a Git LFS pointer, not the file itself: run `git lfs pull` in its repository")]
    LfsPointer,
    /// One of the formats that came before GGUF.
    #[error("this is an old GGML file: download the model as GGUF, or use llama.cpp's convert_llama_ggml_to_gguf.py")]
    Ggml,
    /// A PyTorch checkpoint.
    #[error(
        "this is a PyTorch checkpoint, a pickle that could run any code, so it is not opened. If you trust it, convert \
         it to safetensors with transformers: AutoModelForCausalLM.from_pretrained(FOLDER).save_pretrained(NEW)"
    )]
    Pickle,
    /// A LoRA adapter or a control vector.
    #[error("this is an adapter, not a model: merge it into its base model, and name the result")]
    Adapter,
    /// The part of a multimodal model that reads images or sound.
    #[error("this is a vision or audio projector (mmproj), not a model: name the language model that came with it")]
    Projector,
    /// Statistics for a quantizer.
    #[error("this is an importance matrix, not a model: name a quantized file that was made with it")]
    ImportanceMatrix,
    /// A GGUF file without tensors.
    #[error("the file has a vocabulary or settings, but no weights")]
    Vocabulary,
}

impl Impostor {
    /// Recognises a file that is not of the expected format by its first bytes.
    pub(crate) fn of(bytes: &[u8]) -> Option<Self> {
        let start = &bytes[..bytes.len().min(256)];
        let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii_start();
        match start {
            _ if start.iter().all(|&byte| byte == 0) => Some(Self::Empty),
            _ if text.starts_with(b"<") && text.get(1).is_some_and(u8::is_ascii_graphic) => Some(Self::WebPage),
            _ if text.starts_with(b"version https://git-lfs.") => Some(Self::LfsPointer),
            // These names are stored as little-endian numbers.
            _ if [b"lmgg", b"fmgg", b"tjgg"].iter().any(|magic| start.starts_with(*magic)) => Some(Self::Ggml),
            _ if start.starts_with(b"algg") => Some(Self::Adapter),
            // PyTorch writes a zip archive whose first entry is the pickle, and once wrote the pickle bare.
            [b'P', b'K', 3, 4, ..] if start.windows(4).any(|name| name == b".pkl") => Some(Self::Pickle),
            [0x80, 2..=5, ..] => Some(Self::Pickle),
            _ => None,
        }
    }
}
