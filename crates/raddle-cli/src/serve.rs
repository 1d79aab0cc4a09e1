//! `raddle serve`.

use std::env::{self, VarError};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use bytesize::ByteSize;
use clap::value_parser;
use raddle::text::TextData;
use raddle::{EngineOptions, Model, Workload};
use raddle_server::{Access, ApiKey, Language, Limits, Naming, Notice, Server, ServerOptions};

use crate::console::{note, warning};
use crate::options::{EngineArgs, ModelArg, load, mention_no_gpu};
use crate::prompt::read_text_file;
use crate::sampling::SamplingArgs;

const KEY_VARIABLE: &str = "RADDLE_API_KEY";

/// The prefixes of a recurrent or windowed model that are kept. Each takes a copy of its state.
const SNAPSHOTS: u32 = 8;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The address to listen on; any but loopback needs a key, or --no-api-key
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 lets the system choose
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The only name by which clients may ask for the model [default: any]
    #[arg(long, value_name = "NAME")]
    alias: Option<String>,
    /// A Jinja file to use in place of the model's chat template
    #[arg(long, value_name = "FILE", alias = "chat-template-file")]
    chat_template: Option<PathBuf>,
    #[command(flatten)]
    access: AccessArgs,
    #[command(flatten)]
    limits: LimitArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Access")]
struct AccessArgs {
    /// A file of keys, one a line, of which clients must send one; RADDLE_API_KEY may hold a key too
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Such a key; other users of this machine can read it here
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    api_key: Vec<String>,
    /// Listen beyond loopback with no key
    #[arg(long, conflicts_with_all = ["api_key", "api_key_file"])]
    no_api_key: bool,
    /// Let web pages of these origins call, such as https://chat.example.com; * for all
    #[arg(long, value_name = "ORIGIN,...", value_delimiter = ',')]
    allow_origin: Vec<String>,
    /// Answer to these host names, besides localhost and the server's own addresses; * for all
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    allow_host: Vec<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
struct LimitArgs {
    /// Requests that run at once; they share the context
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u32).range(1..))]
    parallel: u32,
    /// Requests that may wait; further ones get 429
    #[arg(long, value_name = "N", default_value_t = Limits::default().queue)]
    max_queue: usize,
    /// The size of a request's body; a larger one gets 413
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(Limits::default().body_bytes as u64))]
    max_body: ByteSize,
    /// The size of a request's JSON schemas; larger ones get 400
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(Limits::default().schema_bytes as u64))]
    max_schema: ByteSize,
}

impl AccessArgs {
    fn read(&self) -> Result<Access> {
        let key = |source: &str, secret: &str| ApiKey::new(secret).map_err(|error| anyhow!("{source}: {error}"));
        let mut keys = self.api_key.iter().map(|secret| key("--api-key", secret)).collect::<Result<Vec<_>>>()?;
        match env::var(KEY_VARIABLE) {
            Err(VarError::NotPresent) => {}
            // An empty one is refused, since it is most likely a secret that failed to arrive.
            secret => keys.push(key(KEY_VARIABLE, &secret.unwrap_or_default())?),
        }
        if let Some(path) = &self.api_key_file {
            let (text, source) = (read_text_file(path)?, path.display().to_string());
            ensure!(!text.trim().is_empty(), "{source} holds no key: put one on each line");
            for secret in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
                keys.push(key(&source, secret)?);
            }
        }
        Ok(Access {
            keys,
            waives_key: self.no_api_key,
            origins: self.allow_origin.clone(),
            hosts: self.allow_host.clone(),
        })
    }
}

impl Args {
    fn address(&self) -> Result<SocketAddr> {
        let found = (self.host.trim_matches(['[', ']']), self.port).to_socket_addrs();
        let mut found = found.map_err(|error| anyhow!("--host {} is not an address: {error}", self.host))?;
        found.next().ok_or_else(|| anyhow!("--host {} has no address", self.host))
    }

    fn naming(&self, path: &Path) -> Naming {
        // A hub's name stays whole, but clients need not know this machine's folders.
        let name = if self.model.model == path { path.file_name() } else { None };
        let name = name.unwrap_or(self.model.model.as_os_str()).to_string_lossy();
        self.alias.clone().map_or_else(|| Naming::Any(name.trim_end_matches(".gguf").to_owned()), Naming::Only)
    }

    fn limits(&self) -> Result<Limits> {
        let LimitArgs { max_queue: queue, max_body, max_schema, .. } = self.limits;
        Ok(Limits {
            body_bytes: max_body.0.try_into()?,
            schema_bytes: max_schema.0.try_into()?,
            queue,
            ..Limits::default()
        })
    }
}

pub fn main(args: &Args) -> Result<()> {
    let (access, address) = (args.access.read()?, args.address()?);
    // Before a download, rather than after it.
    access.check(address)?;
    let path = args.model.locate()?;
    let (model, mut text) = (Model::open(&path)?, TextData::read(&path)?);
    if let Some(file) = &args.chat_template {
        (text.chat_template, text.tool_template) = (Some(read_text_file(file)?), None);
    }
    let (naming, sampling) = (args.naming(&path), args.sampling.over(text.sampling.into()));
    let name = naming.name().to_owned();
    let server = Server::bind(address, ServerOptions { naming, sampling, access, limits: args.limits()? })?;
    let language = Language::new(&text)?;
    drop(text);

    let Workload { prompt, reply, .. } = Workload::default();
    let options = args.engine.options(&model, prompt as usize, reply as usize);
    let options = EngineOptions { sequences: args.limits.parallel, snapshots: SNAPSHOTS, ..options };
    let devices = args.engine.open()?;
    let mut engine = load(&devices, &model, &options)?;
    mention_no_gpu(&devices, &options);
    let most = engine.most_sequences();
    if most < args.limits.parallel as usize {
        warning(format_args!(
            "only {most} requests can run at once, since a step takes no more tokens: see -ub and -c"
        ));
    }
    // Or the first request of each size would hold up all the others.
    engine.prepare()?;

    let (address, context) = (server.address(), engine.context());
    Ok(server.run(engine, language, |notice| match notice {
        Notice::Listening => note(format_args!("serving {name} with a context of {context} at http://{address}/v1")),
        Notice::Draining => note("finishing the requests under way; a second signal ends them"),
        _ => {}
    })?)
}
