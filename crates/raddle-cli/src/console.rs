//! What the program shows. Text from a model, a file or a hub never steers the terminal.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::path::Path;

use clap::builder::styling::{AnsiColor, Style};

/// Writes a part of the result to standard output at once. A file or a pipe gets it exactly.
pub fn print(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    let written =
        if out.is_terminal() { out.write_all(printable(text).as_bytes()) } else { out.write_all(text.as_bytes()) };
    written.and_then(|()| out.flush()).map_err(|error| cannot_write(Path::new("standard output"), error))
}

/// Writes a line to standard error.
pub fn note(message: impl Display) {
    labelled(Style::new(), "", message);
}

/// A note that need not catch the eye.
pub fn aside(message: impl Display) {
    labelled(Style::new().dimmed(), &message.to_string(), "");
}

pub fn warning(message: impl Display) {
    labelled(AnsiColor::Yellow.on_default().bold(), "warning: ", message);
}

pub fn error(message: impl Display) {
    labelled(AnsiColor::Red.on_default().bold(), "error: ", message);
}

/// `anstream` drops the style where there is no terminal, and under `NO_COLOR`.
fn labelled(style: Style, label: &str, message: impl Display) {
    let line = format!("{style}{}{style:#}{}\n", printable(label), printable(&message.to_string()));
    // Work goes on when nobody reads the notes.
    anstream::stderr().write_all(line.as_bytes()).ok();
}

/// `text` with no control character but line feeds and tabs. Carriage returns go unseen, since most precede a line feed.
pub fn printable(text: &str) -> String {
    text.replace('\r', "").replace(|letter: char| letter.is_control() && !matches!(letter, '\n' | '\t'), "\u{fffd}")
}

/// Names the file, and keeps the kind of the failure, by which a closed pipe is known.
pub fn cannot_write(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display()))
}
