//! The routes, and what their handlers share.

mod access;
mod completion;
mod connections;
mod metrics;
mod offload;
mod socket;

use std::sync::Arc;

use axum::Router;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use raddle::{Batcher, BatcherOptions, Engine};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

pub(crate) use self::connections::serve;
use self::metrics::Meters;
use crate::error::Result;
use crate::language::Language;
use crate::options::ServerOptions;
use crate::refusal::{Answered, Refusal};
use crate::request::{Endpoint, check_model};
use crate::wire::unix_time;

const CHAT: &str = "/v1/chat/completions";
const TEXT: &str = "/v1/completions";
const MODELS: &str = "/v1/models";
const HEALTH: &str = "/health";
const METRICS: &str = "/metrics";

pub(crate) struct App {
    batcher: Arc<Batcher>,
    language: Language,
    options: ServerOptions,
    /// The requests that run and wait, together.
    capacity: usize,
    /// A request holds one from before its body is read until its reply is sent, so that memory is bounded too.
    seats: Arc<Semaphore>,
    meters: Meters,
    started: u64,
}

impl App {
    pub fn new(engine: Engine, language: Language, options: ServerOptions) -> Result<Self> {
        let queue = options.limits.queue.min(u32::MAX as usize);
        let capacity = engine.most_sequences() + queue;
        let batching = BatcherOptions { queue, ..BatcherOptions::default() };
        let batcher = Arc::new(Batcher::new(engine, language.tokenizer.clone(), batching)?);
        let (seats, meters) = (Arc::new(Semaphore::new(capacity)), Meters::new(batcher.clone()));
        Ok(Self { batcher, language, options, capacity, seats, meters, started: unix_time() })
    }

    fn model(&self) -> Value {
        let (name, context) = (self.options.naming.name(), self.batcher.context());
        json!({ "id": name, "object": "model", "created": self.started, "owned_by": "raddle", "max_model_len": context })
    }
}

fn router(app: Arc<App>) -> Router {
    let complete = |endpoint| post(move |State(app), request: Request| completion::answer(app, endpoint, request));
    Router::new()
        .route(CHAT, complete(Endpoint::Chat))
        .route(TEXT, complete(Endpoint::Text))
        .route(MODELS, get(models))
        .route("/v1/models/{*name}", get(model))
        .route(HEALTH, get(health))
        .route(METRICS, get(metrics::scrape))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(app.clone(), access::guard))
        .layer(from_fn_with_state(app.clone(), metrics::count))
        .with_state(app)
}

fn json_response(body: String) -> Response {
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}

async fn models(State(app): State<Arc<App>>) -> Response {
    json_response(json!({ "object": "list", "data": [app.model()] }).to_string())
}

async fn model(State(app): State<Arc<App>>, name: Result<Path<String>, PathRejection>) -> Answered<Response> {
    let Path(name) = name.map_err(|rejection| Refusal::invalid("model", rejection))?;
    check_model(&app.options.naming, &name).map(|()| json_response(app.model().to_string()))
}

async fn health(State(app): State<Arc<App>>) -> Answered<Response> {
    if app.batcher.metrics().is_failing {
        return Err(Refusal::unavailable(
            "the engine's last step failed: if that lasts, as when a device is lost, restart the server",
        ));
    }
    Ok(json_response(json!({ "status": "ok" }).to_string()))
}

async fn no_route(uri: Uri) -> Refusal {
    let message =
        format!("there is no {}: this server has {CHAT}, {TEXT}, {MODELS}, {HEALTH} and {METRICS}", uri.path());
    Refusal::new(StatusCode::NOT_FOUND, "unknown_url", message)
}

async fn wrong_method(method: Method, uri: Uri) -> Refusal {
    Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", format!("{} does not take {method}", uri.path()))
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response = (self.status, json_response(self.body().to_string())).into_response();
        response.headers_mut().extend(match self.status {
            StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            StatusCode::TOO_MANY_REQUESTS => Some((RETRY_AFTER, HeaderValue::from(1))),
            _ => None,
        });
        response
    }
}
