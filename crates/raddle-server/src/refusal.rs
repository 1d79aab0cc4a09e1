//! Why a request gets no reply, in the form of OpenAI's errors.

use std::fmt::Display;

use axum::http::StatusCode;
use raddle::text;
use serde_json::{Value, json};

pub(crate) type Answered<T> = Result<T, Refusal>;

#[derive(Debug)]
pub(crate) struct Refusal {
    pub status: StatusCode,
    code: &'static str,
    /// The parameter at fault, such as `messages[2].content`.
    parameter: Option<String>,
    message: String,
}

impl Refusal {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, code, parameter: None, message: message.to_string() }
    }

    /// A parameter has a value that means nothing.
    pub fn invalid(parameter: &str, reason: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_value", reason).of(parameter)
    }

    /// A parameter asks for what this server or this model cannot do.
    pub fn unsupported(parameter: &str, reason: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "unsupported_parameter", reason).of(parameter)
    }

    /// Some clients know this error by OpenAI's first words, and then shorten the conversation.
    pub fn too_long(context: impl Display, tokens: impl Display) -> Self {
        let message = format!("This model's maximum context length is {context} tokens, but the prompt has {tokens}");
        Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message)
    }

    /// A parameter's text could not be made into a prompt.
    pub fn of_text(parameter: &str, error: text::Error) -> Self {
        match error {
            text::Error::TooManyTokens { most } => Self::too_long(most, "more"),
            _ => Self::invalid(parameter, error),
        }
    }

    pub fn busy(limit: usize) -> Self {
        let message = format!("the server has the {limit} requests that it takes at once: try again shortly");
        Self::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
    }

    pub fn internal(cause: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", cause)
    }

    pub fn unavailable(cause: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "engine_unavailable", cause)
    }

    /// Names the parameter, also in the message, since that is all that many clients show.
    pub fn of(self, parameter: &str) -> Self {
        Self { message: format!("{parameter}: {}", self.message), parameter: Some(parameter.to_owned()), ..self }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.parameter, "code": self.code } })
    }
}

impl From<raddle::Error> for Refusal {
    fn from(error: raddle::Error) -> Self {
        use raddle::Error;
        match error {
            Error::ContextExceeded { tokens, context, .. } => Self::too_long(context, tokens),
            Error::UnknownToken { .. } | Error::Usage(_) => Self::new(StatusCode::BAD_REQUEST, "invalid_value", error),
            Error::Constraint(_) | Error::NoTokenAllowed => Self::new(StatusCode::BAD_REQUEST, "invalid_schema", error),
            Error::QueueFull { limit } => Self::busy(limit),
            Error::Closed | Error::StepFailed(_) => Self::unavailable(error),
            _ => Self::internal(error),
        }
    }
}
