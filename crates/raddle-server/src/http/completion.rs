//! Answers a request for a completion, whole or as a stream of events.

use std::convert::Infallible;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::offload::offload;
use super::{App, json_response};
use crate::options::Limits;
use crate::refusal::{Answered, Refusal};
use crate::reply::{Delta, Replies};
use crate::request::{Delivery, Endpoint, Reception};
use crate::wire::Wire;

/// A stream that waits sends a comment this often, so that proxies keep it open.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

const STREAM_HEADERS: [(&str, &str); 3] =
    [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];

/// A request that the batcher has taken. hyper drops it when the client leaves, which cancels its work.
struct Exchange {
    app: Arc<App>,
    replies: Replies,
    wire: Wire,
    arrived: Instant,
    has_begun: bool,
    _seat: OwnedSemaphorePermit,
}

pub(super) async fn answer(app: Arc<App>, endpoint: Endpoint, request: Request) -> Answered<Response> {
    let arrived = Instant::now();
    let seat = app.seats.clone().try_acquire_owned().map_err(|_| Refusal::busy(app.capacity))?;
    let body = read_body(request.into_body(), app.options.limits).await?;
    let prepare = move || {
        let App { language, options, batcher, capacity, .. } = &*app;
        let context = batcher.context() as usize;
        let order = Reception { language, options, capacity: *capacity, context }.read(endpoint, &body)?;
        let delivery = order.settings.delivery;
        let wire = Wire::new(endpoint, delivery, options.naming.name(), language.tokenizer.clone());
        let replies = Replies::start(order, batcher, &language.tokenizer)?;
        Answered::Ok((delivery, Exchange { app, replies, wire, arrived, has_begun: false, _seat: seat }))
    };
    match offload(prepare).await?? {
        (Delivery::Whole, exchange) => exchange.whole().await,
        (_, exchange) => Ok(exchange.stream()),
    }
}

async fn read_body(body: Body, Limits { body_bytes, patience, .. }: Limits) -> Answered<Vec<u8>> {
    let check = |bytes: u64| match bytes > body_bytes as u64 {
        true => {
            let message = format!("a request's body is limited to {body_bytes} bytes");
            Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message))
        }
        false => Ok(()),
    };
    check(body.size_hint().lower())?;
    let read = async {
        let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|error| Refusal::new(StatusCode::BAD_REQUEST, "broken_body", error))?;
            check((bytes.len() + chunk.len()) as u64)?;
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    };
    timeout(patience, read).await.map_err(|_| {
        Refusal::new(StatusCode::REQUEST_TIMEOUT, "timeout", format!("the body did not arrive within {patience:?}"))
    })?
}

fn event(data: impl Display) -> String {
    format!("data: {data}\n\n")
}

impl Exchange {
    async fn next(&mut self) -> Answered<Option<Delta>> {
        let delta = self.replies.deltas.next().await.transpose()?;
        let (meters, seconds) = (&self.app.meters, self.arrived.elapsed().as_secs_f64());
        if !std::mem::replace(&mut self.has_begun, true) {
            meters.first_token.observe(seconds);
        }
        if delta.is_none() {
            meters.duration.observe(seconds);
        }
        Ok(delta)
    }

    async fn whole(mut self) -> Answered<Response> {
        let mut replies: Vec<_> = (0..self.replies.count).map(|index| Delta { index, ..Delta::default() }).collect();
        while let Some(delta) = self.next().await? {
            replies[delta.index].append(delta);
        }
        // With logprobs it can run to megabytes, which would hold up the streams.
        offload(move || self.wire.whole(replies).to_string()).await.map(json_response)
    }

    fn stream(self) -> Response {
        let opening: Vec<_> = self.wire.opening(self.replies.count).iter().map(event).collect();
        let next = async |exchange: Option<Self>| {
            let mut exchange = exchange?;
            Some(match timeout(KEEP_ALIVE, exchange.next()).await {
                Err(_) => (":\n\n".to_owned(), Some(exchange)),
                Ok(Ok(Some(delta))) => (event(exchange.wire.chunk(delta)), Some(exchange)),
                Ok(Ok(None)) => (exchange.wire.closing().map(event).unwrap_or_default() + &event("[DONE]"), None),
                Ok(Err(refusal)) => (event(refusal.body()), None),
            })
        };
        let events = stream::iter(opening).chain(stream::unfold(Some(self), next));
        (STREAM_HEADERS, Body::from_stream(events.map(Ok::<_, Infallible>))).into_response()
    }
}
