//! The choices that an operator makes about a server.

use std::fmt;
use std::time::Duration;

use raddle::Sampling;
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use crate::error::{Error, Result};

/// How to serve a model.
#[derive(Clone, Debug, Default)]
pub struct ServerOptions {
    /// What clients call the model.
    pub naming: Naming,
    /// How tokens are drawn, as far as a request does not say.
    pub sampling: Sampling,
    /// Who is answered.
    pub access: Access,
    /// How much is taken.
    pub limits: Limits,
}

/// What clients call the model.
#[derive(Clone, Debug)]
pub enum Naming {
    /// Replies give this name, whichever one a request gives: many clients have another provider's built in.
    Any(String),
    /// A request for any other model is refused.
    Only(String),
}

impl Naming {
    /// The name that replies give.
    pub fn name(&self) -> &str {
        let (Self::Any(name) | Self::Only(name)) = self;
        name
    }
}

impl Default for Naming {
    fn default() -> Self {
        Self::Any("raddle".to_owned())
    }
}

/// Who is answered. By default that is programs on this machine, and no web page.
#[derive(Clone, Debug, Default)]
pub struct Access {
    /// A request needs one of these, if there are any. `/health` needs none.
    pub keys: Vec<ApiKey>,
    /// Whether to listen beyond loopback with no key.
    pub waives_key: bool,
    /// The web pages that may call, such as `https://chat.example.com`, or `*`.
    pub origins: Vec<String>,
    /// The names that a request may give as its host, or `*`, besides `localhost` and the address that it came to.
    pub hosts: Vec<String>,
}

/// A secret that clients send as a bearer token. Only its hash is kept.
#[derive(Clone)]
pub struct ApiKey([u8; 32]);

impl ApiKey {
    /// A key, if it can be sent in a header.
    pub fn new(secret: &str) -> Result<Self> {
        let is_sendable = !secret.is_empty() && secret.bytes().all(|byte| byte.is_ascii_graphic());
        is_sendable.then(|| Self(Sha256::digest(secret).into())).ok_or(Error::BadKey)
    }

    /// In a time that tells nothing of the keys, not even their lengths.
    pub(crate) fn is_among(&self, keys: &[Self]) -> bool {
        keys.iter().fold(Choice::from(0), |found, key| found | key.0.ct_eq(&self.0)).into()
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ApiKey").finish_non_exhaustive()
    }
}

/// How much a server takes.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The bytes of a request's body.
    pub body_bytes: usize,
    /// The bytes of the schemas that a request has enforced, as compact JSON.
    pub schema_bytes: usize,
    /// The requests that may wait, beyond those that the engine runs at once.
    pub queue: usize,
    /// How long a client may take to send a request's head, to send its body, or to take more of a reply.
    pub patience: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self { body_bytes: 4 << 20, schema_bytes: 64 << 10, queue: 64, patience: Duration::from_secs(30) }
    }
}
