//! The figures of `/metrics`.

use std::fmt;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use raddle::Batcher;

use super::{App, CHAT, HEALTH, METRICS, MODELS, TEXT};
use crate::refusal::{Answered, Refusal};

pub(super) struct Meters {
    registry: Registry,
    responses: Family<[(&'static str, String); 2], Counter>,
    pub first_token: Histogram,
    pub duration: Histogram,
}

impl Meters {
    pub fn new(batcher: Arc<Batcher>) -> Self {
        // From 5 ms to 11 minutes.
        let [first_token, duration] = [(); 2].map(|()| Histogram::new(exponential_buckets(0.005, 2.0, 18)));
        let (mut registry, responses) = (Registry::with_prefix("raddle"), Family::default());
        registry.register("http_responses", "Responses, by path and status", responses.clone());
        registry.register("first_token_seconds", "From a request's head to its first text", first_token.clone());
        registry.register("request_seconds", "From a request's head to its last token", duration.clone());
        registry.register_collector(Box::new(BatcherFigures(batcher)));
        Self { registry, responses, first_token, duration }
    }
}

struct BatcherFigures(Arc<Batcher>);

impl fmt::Debug for BatcherFigures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BatcherFigures").finish_non_exhaustive()
    }
}

impl Collector for BatcherFigures {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let now = self.0.metrics();
        let gauges = [
            ("replies_running", "Replies in the batch.", now.running),
            ("replies_waiting", "Replies that wait for a place or for cache.", now.waiting),
            ("cache_capacity_tokens", "The room in the KV cache.", now.cache_tokens),
            ("cache_used_tokens", "The part of it that replies hold.", now.cache_tokens_used),
            ("cache_kept_tokens", "The part that keeps prefixes for later.", now.cache_tokens_kept),
            ("engine_failing", "1 if the last step failed.", now.is_failing.into()),
        ];
        let counters = [
            ("replies_finished", "Replies that the model or a limit ended.", now.finished),
            ("replies_cancelled", "Replies that a client, a stop string or a single call ended.", now.cancelled),
            ("replies_failed", "Replies that an error ended.", now.failed),
            ("preemptions", "Times that a reply gave up its cache, to be recomputed.", now.preempted),
            ("prompt_tokens", "Tokens of prompts.", now.prompt_tokens),
            ("cached_tokens", "Those that were found in the cache.", now.cached_tokens),
            ("generated_tokens", "Tokens of replies.", now.reply_tokens),
            ("steps", "Steps of the engine.", now.steps),
        ];
        for (name, help, value) in gauges {
            ConstGauge::new(value as i64).encode(encoder.encode_descriptor(name, help, None, MetricType::Gauge)?)?;
        }
        for (name, help, value) in counters {
            ConstCounter::new(value).encode(encoder.encode_descriptor(name, help, None, MetricType::Counter)?)?;
        }
        Ok(())
    }
}

pub(super) async fn count(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    // A label for any path that clients make up would grow without bound.
    let path = [CHAT, TEXT, MODELS, HEALTH, METRICS].into_iter().find(|path| *path == request.uri().path());
    let response = next.run(request).await;
    let labels = [("path", path.unwrap_or("other").to_owned()), ("status", response.status().as_str().to_owned())];
    app.meters.responses.get_or_create(&labels).inc();
    response
}

pub(super) async fn scrape(State(app): State<Arc<App>>) -> Answered<Response> {
    let mut body = String::new();
    text::encode(&mut body, &app.meters.registry).map_err(Refusal::internal)?;
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], body).into_response())
}
