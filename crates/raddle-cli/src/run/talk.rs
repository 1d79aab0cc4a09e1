//! The user's turns in, and the replies out.

use std::io::{ErrorKind, Write, stdin, stdout};

use anyhow::Result;
use raddle::text::{ChatOptions, ChatTemplate, ControlTokens, Message, Role, Tokenizer};
use raddle::{Generator, Reply, Stop};

/// Turns each of the user's texts into the tokens of the conversation so far.
#[derive(Clone)]
pub struct Conversation<'a> {
    pub tokenizer: &'a Tokenizer,
    /// `None` under `--raw`, where each text stands alone.
    pub template: Option<&'a ChatTemplate>,
    pub options: ChatOptions,
    pub messages: Vec<Message>,
}

impl Conversation<'_> {
    /// Drops the oldest message of the user and its reply, if there is one.
    fn forget_a_turn(&mut self) -> bool {
        let oldest = self.messages.iter().position(|message| message.role == Role::User);
        oldest.map(|at| self.messages.drain(at..at + 2)).is_some()
    }

    pub fn prompt(&self, text: &str) -> Result<Vec<u32>> {
        Ok(match self.template {
            Some(template) => {
                let messages = [&self.messages[..], &[Message::user(text)]].concat();
                template.encode_with(self.tokenizer, &messages, &self.options)?
            }
            None => self.tokenizer.encode_prompt(text, ControlTokens::Parse)?,
        })
    }
}

/// Streams the reply to standard output, and gives all of it.
pub fn answer(mut reply: Reply<'_, '_>) -> Result<String> {
    let (mut text, mut out) = (String::new(), stdout().lock());
    while let Some(piece) = reply.next_piece()? {
        out.write_all(piece.as_bytes())?;
        out.flush()?;
        text.push_str(piece);
    }
    writeln!(out)?;
    if reply.stop() == Some(Stop::ContextFull) {
        eprintln!("the reply stopped because the context is full: raise it with -c");
    }
    Ok(text)
}

pub fn chat(
    generator: &mut Generator<'_>,
    mut conversation: Conversation<'_>,
    context: usize,
    limit: Option<usize>,
) -> Result<()> {
    eprintln!("Type a message, or Ctrl-D to leave.");
    loop {
        eprint!("> ");
        let line = match stdin().lines().next().transpose() {
            Ok(Some(line)) if line.trim().is_empty() => continue,
            Ok(Some(line)) => line,
            Ok(None) => break,
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                eprintln!("that line is not UTF-8: check the terminal's encoding");
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        // Old turns go until an eighth of the context is left for the reply. If the message is refused, they stay.
        let (mut shortened, mut prompt) = (conversation.clone(), conversation.prompt(&line)?);
        while prompt.len() > context - context / 8 && shortened.forget_a_turn() {
            prompt = shortened.prompt(&line)?;
        }
        if shortened.messages.len() < conversation.messages.len() && prompt.len() <= context {
            eprintln!("the context of {context} tokens is full, so the oldest turns are left out; -c raises it");
        }
        match generator.reply(&prompt, limit) {
            Ok(reply) => {
                conversation = shortened;
                conversation.messages.extend([Message::user(line), Message::assistant(answer(reply)?)]);
            }
            Err(error @ raddle::Error::ContextExceeded { .. }) => eprintln!("{error}"),
            Err(error) => return Err(error.into()),
        }
    }
    eprintln!();
    Ok(())
}
