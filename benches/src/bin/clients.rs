//! Loads any OpenAI-style server with streaming clients, and prints its throughput and its longest stall.

use std::io::{BufRead, BufReader};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Parser, value_parser};
use serde_json::{Map, Value, json};
use ureq::Agent;

/// Prompts are ids from this range, which is text in every vocabulary but the tiniest.
const PROMPT_TOKENS: std::ops::Range<u32> = 110..256;

/// The tokens that each stream has had before the long prompt is sent.
const SETTLING_TOKENS: usize = 4;

/// Loads any OpenAI-style server with streaming clients, and prints its throughput and its longest stall.
///
/// Requests go to /v1/completions with random token ids and `ignore_eos`, so a model with random weights will do.
#[derive(Parser)]
struct Args {
    /// The server
    #[arg(long, default_value = "http://127.0.0.1:8080")]
    url: String,
    /// Clients at once
    #[arg(short, long, default_value_t = 16, value_parser = value_parser!(u32).range(1..))]
    clients: u32,
    /// Tokens in each prompt; reading them counts against the throughput
    #[arg(short, default_value_t = 1)]
    p: usize,
    /// Tokens in each reply
    #[arg(short, default_value_t = 128)]
    n: usize,
    /// Timed rounds, after a short one that warms up; 0 skips them
    #[arg(short, default_value_t = 3)]
    r: usize,
    /// The temperature
    #[arg(long, default_value_t = 0.0)]
    temp: f64,
    /// A JSON object of further parameters for each request
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    extra: Map<String, Value>,
    /// Then let one client send a prompt of this many tokens while the others stream
    #[arg(long, value_name = "N")]
    long_prompt: Option<usize>,
    /// The tokens that the server reads in a step, for the time of one chunk of that prompt
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = value_parser!(u32).range(1..))]
    chunk: u32,
    /// Seconds to wait for /health
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    wait: u64,
}

struct Load {
    args: Args,
    agent: Agent,
}

impl Load {
    fn wait_for_health(&self) -> Result<()> {
        let (start, patience) = (Instant::now(), Duration::from_secs(self.args.wait));
        loop {
            let request = self.agent.get(format!("{}/health", self.args.url));
            match request.config().timeout_global(Some(patience)).build().call() {
                Ok(response) if response.status().is_success() => return Ok(()),
                other if start.elapsed() > patience => bail!("{} is not ready: {other:?}", self.args.url),
                _ => thread::sleep(Duration::from_millis(50)),
            }
        }
    }

    fn request(&self, prompt: usize, reply: usize) -> Value {
        let mut request = json!({
            "prompt": Vec::from_iter((0..prompt).map(|_| fastrand::u32(PROMPT_TOKENS))),
            "max_tokens": reply,
            "temperature": self.args.temp,
            "ignore_eos": true,
            "stream": true,
            "stream_options": { "include_usage": true },
        });
        self.args.extra.iter().for_each(|(name, value)| request[name] = value.clone());
        request
    }

    /// Streams one reply for as long as `goes_on` says, which is asked at each chunk. Gives the server's count of its
    /// tokens, if it came to its end.
    fn stream(&self, request: &Value, mut goes_on: impl FnMut() -> bool) -> Result<Option<u64>> {
        let post = self.agent.post(format!("{}/v1/completions", self.args.url)).content_type("application/json");
        let mut response = post.send(request.to_string())?;
        ensure!(response.status().is_success(), "{}: {}", response.status(), response.body_mut().read_to_string()?);
        let mut tokens = None;
        for line in BufReader::new(response.into_body().into_reader()).lines() {
            let line = line?;
            let Some(data) = line.strip_prefix("data: ").filter(|data| *data != "[DONE]") else { continue };
            let chunk: Value = serde_json::from_str(data)?;
            ensure!(chunk["error"].is_null(), "the server failed: {}", chunk["error"]);
            tokens = chunk["usage"]["completion_tokens"].as_u64().or(tokens);
            if !goes_on() {
                return Ok(None);
            }
        }
        tokens.context("a stream ended without its usage").map(Some)
    }

    /// Tokens a second for all clients, from the first request's start to the last one's end.
    fn round(&self, reply: usize) -> Result<f64> {
        let start = Instant::now();
        let counts = in_parallel(self.args.clients, || self.stream(&self.request(self.args.p, reply), || true))?;
        ensure!(counts.iter().all(|&count| count == Some(reply as u64)), "replies were cut short: {counts:?}");
        Ok((counts.len() * reply) as f64 / start.elapsed().as_secs_f64())
    }

    /// How long a prompt took, and the longest that another stream went without a token in that time.
    fn stall(&self, prompt: usize) -> Result<(Duration, Duration)> {
        let (others, is_over, (settled, settling)) = (self.args.clients - 1, AtomicBool::new(false), mpsc::channel());
        let watch = || {
            let (mut arrivals, mut request) = (Vec::new(), self.request(self.args.p, prompt));
            // Or a token that is half a character would come with the next, and look like a stall.
            request["logprobs"] = 0.into();
            let outcome = self.stream(&request, || {
                arrivals.push(Instant::now());
                if arrivals.len() == SETTLING_TOKENS {
                    settled.send(()).ok();
                }
                !is_over.load(Ordering::Relaxed)
            });
            // A stream that has failed must not leave the long prompt waiting.
            settled.send(()).ok();
            ensure!(outcome?.is_none(), "a stream ended before the long prompt did: raise the server's context");
            Ok(arrivals)
        };
        thread::scope(|scope| {
            let watchers = scope.spawn(|| in_parallel(others, watch));
            settling.iter().take(others as usize).for_each(drop);
            let start = Instant::now();
            let (outcome, end) = (self.stream(&self.request(prompt, 1), || true), Instant::now());
            is_over.store(true, Ordering::Relaxed);
            let streams = outcome.and(watchers.join().map_err(|_| anyhow!("a client panicked"))?)?;
            let gaps = streams.iter().flat_map(|arrivals| arrivals.array_windows()).filter(|[_, to]| *to > start);
            Ok((end - start, gaps.map(|[from, to]| *to - *from).max().context("there must be a second client")?))
        })
    }
}

fn in_parallel<T: Send>(count: u32, work: impl Fn() -> Result<T> + Sync) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..count).map(|_| scope.spawn(&work)));
        threads.into_iter().map(|thread| thread.join().map_err(|_| anyhow!("a client panicked"))?).collect()
    })
}

fn main() -> Result<()> {
    let config = Agent::config_builder().http_status_as_error(false).proxy(None).max_idle_connections(0);
    let load = Load { args: Args::parse(), agent: config.build().into() };
    let Args { clients, n, r, long_prompt, chunk, .. } = load.args;
    load.wait_for_health()?;
    load.round(n.min(16))?;
    if r > 0 {
        let speeds = (0..r).map(|_| load.round(n)).collect::<Result<Vec<_>>>()?;
        let mean = speeds.iter().sum::<f64>() / r as f64;
        println!("{clients} clients of {n} tokens: {mean:.1} t/s, the mean of {speeds:.1?}");
    }
    if let Some(prompt) = long_prompt {
        let (time, stall) = load.stall(prompt)?;
        let chunks = stall.div_duration_f64(time) * prompt.div_ceil(chunk as usize) as f64;
        println!(
            "a prompt of {prompt} took {time:.2?}; the longest stall was {stall:.1?}, or {chunks:.2} chunks of {chunk}"
        );
    }
    Ok(())
}
