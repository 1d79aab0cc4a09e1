//! `raddle run`.

mod answer;
mod chat;
mod conversation;

use std::io::{IsTerminal, stderr};
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use clap::builder::BoolishValueParser;
use raddle::text::{self, ChatOptions, ChatTemplate, Message, TextData, Tokenizer};
use raddle::{DEFAULT_CONTEXT, Engine, EngineOptions, Generator, Model, Sampling, Speculation, Stop, Workload};

use self::answer::Answer;
use self::chat::chat;
use self::conversation::Conversation;
use crate::console::{aside, note, warning};
use crate::options::{EngineArgs, ModelArg, TraceArg, check_fit, load, with_least_context};
use crate::prompt::PromptArgs;
use crate::sampling::SamplingArgs;

/// The reply that the plan leaves room for, when `-n` does not say.
const REPLY_TOKENS: usize = 2048;

/// With a text of up to this size, the weights load while the tokenizer does, for a token to each byte and some for the
/// template. A longer one is counted first, so that it is refused at once if it cannot fit.
const SHORT_TEXT_BYTES: usize = 4096;
const TEMPLATE_TOKENS: usize = 256;

/// A prompt and a reply of this length fit the least context, even if the template takes far more than was expected.
const SHORT_REQUEST_TOKENS: usize = DEFAULT_CONTEXT as usize * 3 / 4;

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
    /// Whether a model that has the choice thinks before it answers [default: the template's]
    #[arg(long, value_name = "on|off", conflicts_with = "raw", value_parser = BoolishValueParser::new(),
          hide_possible_values = true)]
    thinking: Option<bool>,
    /// The most tokens in a reply; -1 for no limit
    #[arg(short = 'n', long = "predict", value_name = "N", default_value_t = -1, allow_negative_numbers = true,
          value_parser = clap::value_parser!(i64).range(-1..))]
    limit: i64,
    #[command(flatten)]
    trace: TraceArg,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    speculation: SpeculationArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Speculation")]
#[group(multiple = false)]
struct SpeculationArgs {
    /// Guess the next tokens from the context, and check several in one step; auto does so on the CPU alone
    #[arg(long, value_enum, value_name = "WHEN", default_value = "auto")]
    speculate: When,
    /// Also guess with this smaller model, which has the same tokenizer
    #[arg(long, value_name = "MODEL", alias = "model-draft")]
    draft: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum When {
    Auto,
    On,
    Off,
}

/// What the model's files say about text, and the prompt in those terms.
struct Language {
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    sampling: Sampling,
    prompt: Option<Vec<u32>>,
}

impl Language {
    fn load(args: &Args, path: &Path, text: Option<&str>) -> Result<Self> {
        let data = TextData::read(path)?;
        let template = (!args.raw).then(|| ChatTemplate::new(&data)).transpose().map_err(|error| match error {
            text::Error::NoChatTemplate => anyhow!("{error}: pass --raw to continue the text as it is"),
            other => other.into(),
        })?;
        let (tokenizer, sampling) = (Tokenizer::new(&data)?, args.sampling.over(data.sampling.into()));
        if args.thinking.is_some() && template.as_ref().is_some_and(|it| !it.has_thinking_switch(&tokenizer)) {
            warning("--thinking changes nothing, since this model's chat template has no such switch");
        }
        let language = Self { tokenizer, template, sampling, prompt: None };
        let prompt = text.map(|text| language.conversation(args).prompt(text, 0)).transpose()?;
        Ok(Self { prompt, ..language })
    }

    fn conversation(&self, args: &Args) -> Conversation<'_> {
        let (system, turns) = (args.system.as_ref().map(Message::system), Vec::new());
        let options = ChatOptions { thinking: args.thinking, ..ChatOptions::default() };
        Conversation { options, tokenizer: &self.tokenizer, template: self.template.as_ref(), system, turns }
    }
}

impl Args {
    fn limit(&self) -> Option<usize> {
        self.limit.try_into().ok()
    }

    /// The options for a prompt of `length` tokens and its reply.
    fn options(&self, model: &Model, length: usize) -> EngineOptions {
        let options = self.engine.options(model, length, self.limit().unwrap_or(REPLY_TOKENS));
        // A large cache takes time to make and to free, and one short reply has no use for it.
        let is_short = self.limit().is_some_and(|limit| limit.saturating_add(length) <= SHORT_REQUEST_TOKENS);
        if is_short && !self.prompt.is_interactive() { with_least_context(model, options) } else { options }
    }

    /// The engines of the model and of the draft.
    fn load(&self, model: &Model, length: usize) -> Result<(Engine, Option<Engine>)> {
        let devices = self.engine.open()?;
        let load_draft = |name: &PathBuf| -> Result<Engine> {
            let draft = Model::open(ModelArg { model: name.clone() }.locate()?)?;
            let options = EngineOptions { gpu_layers: None, ..self.options(&draft, length) };
            load(&devices, &draft, &with_least_context(&draft, options))
        };
        let draft = self.speculation.draft.as_ref().map(load_draft).transpose()?;
        Ok((self.trace.load(&devices, model, self.options(model, length))?, draft))
    }
}

pub fn main(args: &Args) -> Result<()> {
    let text = (!args.prompt.is_interactive()).then(|| args.prompt.read()).transpose()?;
    // A container that is started without -i has an empty standard input.
    let is_empty = text.as_deref() == Some("") && args.system.is_none() && !args.raw;
    ensure!(!is_empty, "the prompt is empty: give one with -p, -f or standard input, or chat on a terminal");
    let path = args.model.locate()?;
    let model = Model::open(&path)?;
    let bytes: usize = text.iter().chain(&args.system).map(String::len).sum();
    let expected = if text.is_some() { TEMPLATE_TOKENS } else { Workload::default().prompt as usize };
    let load_language = || Language::load(args, &path, text.as_deref());
    let (language, (mut engine, mut draft)) = if bytes <= SHORT_TEXT_BYTES {
        std::thread::scope(|scope| {
            let (language, engines) = (scope.spawn(load_language), args.load(&model, bytes + expected));
            anyhow::Ok((language.join().unwrap_or_else(|panic| resume_unwind(panic))?, engines?))
        })?
    } else {
        let language = load_language()?;
        let length = language.prompt.as_ref().map_or(0, Vec::len);
        check_fit(&model, &args.options(&model, length), length)?;
        (language, args.load(&model, length)?)
    };

    let speculation = match (&mut draft, args.speculation.speculate) {
        (Some(draft), _) => Speculation::Draft(draft),
        (None, When::Auto) => Speculation::Auto,
        (None, When::On) => Speculation::Ngrams,
        (None, When::Off) => Speculation::Off,
    };
    if language.prompt.is_none() {
        // Nothing else happens while the user types.
        engine.prepare_in_background();
    }
    let context = engine.context() as usize;
    let generator =
        Generator::new(&mut engine, &language.tokenizer, language.sampling)?.with_speculation(speculation)?;
    match &language.prompt {
        Some(prompt) => answer_once(generator, prompt, args.limit())?,
        None => chat(generator, language.conversation(args), context, args.limit())?,
    }
    args.trace.write(&engine.take_trace()?)
}

fn answer_once(mut generator: Generator<'_>, prompt: &[u32], limit: Option<usize>) -> Result<()> {
    let began = Instant::now();
    let answer = Answer::stream(generator.last_reply(prompt, limit)?, began, &AtomicBool::new(false))?;
    if answer.stop == Some(Stop::ContextFull) {
        note("the reply stopped because the context is full: raise it with -c");
    }
    if stderr().is_terminal() {
        aside(answer.speeds);
    }
    Ok(())
}
