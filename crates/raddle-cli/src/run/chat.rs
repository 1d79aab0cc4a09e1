//! The chat on a terminal.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::Result;
use raddle::{Error, Generator, Stop};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};
use signal_hook::consts::SIGINT;

use super::answer::Answer;
use super::conversation::Conversation;
use crate::console::{aside, note};

const CLEAR: &str = "/clear";

/// Whether Ctrl-C has been pressed since the last message.
static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub fn chat(
    generator: Generator<'_>,
    mut conversation: Conversation<'_>,
    context: usize,
    limit: Option<usize>,
) -> Result<()> {
    let (mut editor, mut generator) = (editor()?, generator.with_interrupt(&INTERRUPTED));
    catch_ctrl_c()?;
    note(format_args!("Alt-Enter adds a line, Ctrl-C stops a reply, {CLEAR} starts afresh, and Ctrl-D leaves."));
    while let Some(message) = read_message(&mut editor)? {
        if message.trim() == CLEAR {
            conversation.turns.clear();
            note("the conversation is forgotten");
            continue;
        }
        INTERRUPTED.store(false, Ordering::Relaxed);
        let (prompt, skipped) = conversation.prompt_within(&message, context)?;
        if skipped > 0 && prompt.len() <= context {
            let turns = if skipped == 1 { "turn is".to_owned() } else { format!("{skipped} turns are") };
            note(format_args!(
                "the context of {context} tokens is full, so the oldest {turns} forgotten; -c raises it"
            ));
        }
        let began = Instant::now();
        let answer = match generator.reply(&prompt, limit) {
            Err(error @ (Error::ContextExceeded { .. } | Error::Interrupted)) => {
                note(format_args!("the message was not sent, since {error}"));
                continue;
            }
            reply => Answer::stream(reply?, began, &INTERRUPTED)?,
        };
        match answer.stop {
            None => note("stopped"),
            Some(Stop::ContextFull) => note("the reply has filled the context: old turns will go, and -c raises it"),
            Some(_) => {}
        }
        let used = context.min(prompt.len() + answer.speeds.usage.reply_tokens);
        aside(format_args!("{}; context: {used} of {context}", answer.speeds));
        if !answer.text.is_empty() {
            conversation.record(message, answer.text, skipped);
        }
    }
    Ok(())
}

/// It draws on the terminal itself, so that standard output has only the replies. Its history stays in memory.
fn editor() -> Result<DefaultEditor> {
    let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).max_history_size(1000)?;
    let mut editor = DefaultEditor::with_config(config.build())?;
    editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
    Ok(editor)
}

/// A second Ctrl-C before the first is dealt with ends the program, so that a device that hangs traps nobody.
fn catch_ctrl_c() -> Result<()> {
    signal_hook::flag::register_conditional_default(SIGINT, &INTERRUPTED)?;
    signal_hook::flag::register(SIGINT, &INTERRUPTED)?;
    Ok(())
}

/// `None` when the user leaves.
fn read_message(editor: &mut DefaultEditor) -> Result<Option<String>> {
    loop {
        match editor.readline("> ") {
            Ok(line) if line.trim().is_empty() => {}
            Ok(line) => return Ok(Some(line)),
            Err(ReadlineError::Eof) => return Ok(None),
            Err(ReadlineError::Interrupted) => aside("Ctrl-D leaves."),
            Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => {
                note("that line is not UTF-8: check the terminal's encoding");
            }
            Err(ReadlineError::Io(error)) => return Err(error.into()),
            Err(error) => return Err(error.into()),
        }
    }
}
