//! Where the user's text comes from.

use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct PromptArgs {
    /// The text [default: standard input]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A file that holds the text; a final newline is kept
    #[arg(short, long)]
    file: Option<PathBuf>,
}

impl PromptArgs {
    /// Whether the text would have to be typed.
    pub fn is_interactive(&self) -> bool {
        self.prompt.is_none() && self.file.is_none() && std::io::stdin().is_terminal()
    }

    pub fn read(&self) -> Result<String> {
        let mut input = Vec::new();
        match (&self.prompt, &self.file) {
            (Some(text), _) => Ok(text.clone()),
            (_, Some(path)) => read_text_file(path),
            _ => decode("standard input", std::io::stdin().read_to_end(&mut input).map(|_| input)),
        }
    }
}

pub fn read_text_file(path: &Path) -> Result<String> {
    decode(&path.display().to_string(), std::fs::read(path))
}

fn decode(source: &str, bytes: std::io::Result<Vec<u8>>) -> Result<String> {
    let bytes = bytes.map_err(|error| anyhow!("cannot read {source}: {error}"))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    // UTF-16 with no byte-order mark would pass for UTF-8 with a NUL after each letter.
    if let Some(at) = text.find(|letter| letter == '\0' || (is_malformed && letter == char::REPLACEMENT_CHARACTER)) {
        let line = text[..at].matches('\n').count() + 1;
        bail!("line {line} of {source} is not text in UTF-8, or in UTF-16 with a byte-order mark: save it as UTF-8");
    }
    Ok(text.replace("\r\n", "\n"))
}
