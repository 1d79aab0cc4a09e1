//! `raddle run`.

use std::io::{ErrorKind, Write, stdin, stdout};

use anyhow::{Result, anyhow, ensure};
use raddle::text::{self, ChatTemplate, ControlTokens, Message, Role, TextData, Tokenizer};
use raddle::{Generator, Model, Sampling, Stop};

use crate::options::{EngineArgs, ModelArg, TraceArg, check_fit};
use crate::prompt::PromptArgs;

/// The room that the default context leaves after the prompt, when `-n` does not say.
const REPLY_TOKENS: usize = 2048;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    prompt: PromptArgs,
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Continue the text as it is, with no chat template; control tokens in it count as such
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    /// The most tokens in a reply; -1 for no limit
    #[arg(short = 'n', long = "predict", value_name = "N", default_value_t = -1, allow_negative_numbers = true,
          value_parser = clap::value_parser!(i64).range(-1..))]
    limit: i64,
    #[command(flatten)]
    trace: TraceArg,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
struct SamplingArgs {
    /// The temperature; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = Sampling::default().temperature, value_parser = up_to(1e6))]
    temp: f32,
    /// Keep this many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K", default_value_t = Sampling::default().top_k)]
    top_k: usize,
    /// Keep the likeliest tokens up to this share of the probability
    #[arg(long, value_name = "P", default_value_t = Sampling::default().top_p, value_parser = up_to(1.0))]
    top_p: f32,
    /// Keep the tokens with at least this share of the likeliest one's probability
    #[arg(long, value_name = "P", default_value_t = Sampling::default().min_p, value_parser = up_to(1.0))]
    min_p: f32,
    /// Make the reply repeatable; -1 for a random seed
    #[arg(short, long, value_name = "S", default_value_t = -1, value_parser = clap::value_parser!(i64).range(-1..))]
    seed: i64,
}

fn up_to(limit: f32) -> impl Fn(&str) -> Result<f32> + Clone {
    move |text| {
        let number = text.parse()?;
        ensure!(number >= 0.0, "it must be at least 0");
        ensure!(number <= limit, "it must be at most {limit}");
        Ok(number)
    }
}

/// Turns each of the user's texts into the tokens of the conversation so far.
#[derive(Clone)]
struct Conversation<'a> {
    tokenizer: &'a Tokenizer,
    /// `None` under `--raw`, where each text stands alone.
    template: Option<&'a ChatTemplate>,
    messages: Vec<Message>,
}

impl Conversation<'_> {
    /// Drops the oldest message of the user and its reply, if there is one.
    fn forget_a_turn(&mut self) -> bool {
        let oldest = self.messages.iter().position(|message| message.role == Role::User);
        oldest.map(|at| self.messages.drain(at..at + 2)).is_some()
    }

    fn prompt(&self, text: &str) -> Result<Vec<u32>> {
        Ok(match self.template {
            Some(template) => {
                template.encode(self.tokenizer, &[&self.messages[..], &[Message::user(text)]].concat())?
            }
            None => self.tokenizer.encode_prompt(text, ControlTokens::Parse)?,
        })
    }
}

pub fn main(args: &Args) -> Result<()> {
    let text = (!args.prompt.is_interactive()).then(|| args.prompt.read()).transpose()?;
    let path = args.model.locate()?;
    let (model, data) = (Model::open(&path)?, TextData::read(&path)?);
    let tokenizer = Tokenizer::new(&data)?;
    let template = (!args.raw).then(|| ChatTemplate::new(&data)).transpose().map_err(|error| match error {
        text::Error::NoChatTemplate => anyhow!("{error}: pass --raw to continue the text as it is"),
        other => other.into(),
    })?;
    let conversation = Conversation {
        tokenizer: &tokenizer,
        template: template.as_ref(),
        messages: args.system.iter().map(Message::system).collect(),
    };
    let prompt = text.map(|text| conversation.prompt(&text)).transpose()?;

    let (length, limit) = (prompt.as_ref().map_or(0, Vec::len), usize::try_from(args.limit).ok());
    let options = args.engine.options(&model, length.saturating_add(limit.unwrap_or(REPLY_TOKENS)));
    check_fit(&model, &options, length)?;
    let mut engine = args.trace.load(&model, options)?;
    let SamplingArgs { temp: temperature, top_k, top_p, min_p, seed } = args.sampling;
    let (seed, context) = (u64::try_from(seed).ok(), engine.context() as usize);
    let mut generator = Generator::new(&mut engine, &tokenizer, Sampling { top_k, top_p, min_p, temperature, seed })?;
    match prompt {
        Some(prompt) => drop(answer(&mut generator, &prompt, limit)?),
        None => chat(&mut generator, conversation, context, limit)?,
    }
    drop(generator);
    args.trace.write(&engine.take_trace()?)
}

/// Streams the reply to standard output, and gives all of it.
fn answer(generator: &mut Generator<'_>, prompt: &[u32], limit: Option<usize>) -> Result<String> {
    let (mut reply, mut text, mut out) = (generator.reply(prompt, limit)?, String::new(), stdout().lock());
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

fn chat(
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
        match answer(generator, &prompt, limit) {
            Ok(reply) => {
                conversation = shortened;
                conversation.messages.extend([Message::user(line), Message::assistant(reply)]);
            }
            Err(error) if matches!(error.downcast_ref(), Some(raddle::Error::ContextExceeded { .. })) => {
                eprintln!("{error}")
            }
            Err(error) => return Err(error),
        }
    }
    eprintln!();
    Ok(())
}
