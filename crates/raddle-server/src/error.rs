//! What can keep a server from running.

use std::io;
use std::net::SocketAddr;

/// The result of setting a server up, or of running it.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A server could not start. A request's own faults go to its client.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Other machines could reach the address, and there is neither a key nor a waiver.
    #[error(
        "other machines can reach {0}: set a key with --api-key-file, RADDLE_API_KEY or --api-key, or let anyone use \
         the model with --no-api-key"
    )]
    Unprotected(SocketAddr),
    /// A key could not be sent in a header.
    #[error("an API key must be one or more visible ASCII characters, with no spaces")]
    BadKey,
    /// An allowed origin or host could never match a request's.
    #[error("`{found}` is not {expected}")]
    BadName {
        /// What was given.
        found: String,
        /// What it should look like.
        expected: &'static str,
    },
    /// The address cannot be listened on.
    #[error("cannot listen on {address}: {cause}; choose another with --host and --port")]
    Listen {
        /// The address.
        address: SocketAddr,
        /// What the system said.
        cause: io::Error,
    },
    /// The system refused the server something else, such as a thread.
    #[error("the server cannot run: {0}")]
    System(#[from] io::Error),
    /// The tokenizer or the chat template cannot be used.
    #[error(transparent)]
    Text(#[from] raddle::text::Error),
    /// The engine cannot be used.
    #[error(transparent)]
    Engine(#[from] raddle::Error),
}
