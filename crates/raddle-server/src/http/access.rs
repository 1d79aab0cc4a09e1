//! Who is answered: the checks of host, origin and key, which come before anything else is read.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_MAX_AGE,
    ACCESS_CONTROL_REQUEST_HEADERS, AUTHORIZATION, HOST, ORIGIN, VARY,
};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::{App, HEALTH};
use crate::error::{Error, Result};
use crate::options::{Access, ApiKey};
use crate::refusal::{Answered, Refusal};

const ANY: &str = "*";

/// How long a browser may remember that it is allowed.
const PREFLIGHT_SECONDS: u32 = 600;

/// The address of this machine to which a connection was made.
#[derive(Clone, Copy)]
pub(super) struct LocalAddress(pub IpAddr);

impl Access {
    /// Refuses options that are unsafe on `address`, or that could not do what they are meant to.
    /// [`Server::bind`](crate::Server::bind) does this too.
    pub fn check(&self, address: SocketAddr) -> Result<()> {
        if !address.ip().to_canonical().is_loopback() && self.keys.is_empty() && !self.waives_key {
            return Err(Error::Unprotected(address));
        }
        let check = |names: &[String], is_good: fn(&str) -> bool, expected| {
            let bad = names.iter().find(|name| *name != ANY && (name.contains(ANY) || !is_good(name)));
            bad.map_or(Ok(()), |found| Err(Error::BadName { found: found.clone(), expected }))
        };
        let is_origin = |name: &str| name.split_once("://").is_some_and(|(_, rest)| host_of(rest.as_bytes()).is_some());
        check(&self.origins, is_origin, "an origin such as https://chat.example.com, with no path, or *")?;
        let is_host = |name: &str| host_of(name.as_bytes()).is_some_and(|host| host == name);
        check(&self.hosts, is_host, "a host such as llm.example.com, with no scheme or port, or *")
    }
}

pub(super) async fn guard(
    State(app): State<Arc<App>>,
    Extension(local): Extension<LocalAddress>,
    request: Request,
    next: Next,
) -> Answered<Response> {
    let (access, headers) = (&app.options.access, request.headers());
    check_host(access, &request, local)?;
    let origin = check_origin(access, headers)?;
    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        preflight(headers)
    } else if request.uri().path() == HEALTH || has_key(access, headers) {
        next.run(request).await
    } else {
        let message = "the API key is missing or wrong: send it as `Authorization: Bearer KEY`";
        Refusal::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message).into_response()
    };
    if let Some(origin) = origin {
        response.headers_mut().extend([(ACCESS_CONTROL_ALLOW_ORIGIN, origin), (VARY, ORIGIN.into())]);
    }
    Ok(response)
}

fn is_listed(names: &[String], name: &[u8]) -> bool {
    names.iter().any(|listed| listed == ANY || listed.as_bytes().eq_ignore_ascii_case(name))
}

fn host_of(authority: &[u8]) -> Option<String> {
    Authority::try_from(authority).ok().filter(|it| !it.as_str().contains('@')).map(|it| it.host().to_owned())
}

/// A page that has pointed its own name at this machine is no foreign origin to a browser. Only its host tells.
/// `0.0.0.0` is nobody's name, and is what a server on all addresses prints as its own.
fn check_host(access: &Access, request: &Request, LocalAddress(local): LocalAddress) -> Answered<()> {
    let is_allowed = |host: String| {
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>().map(|address| address.to_canonical());
        host.eq_ignore_ascii_case("localhost")
            || address.is_ok_and(|it| it.is_loopback() || it.is_unspecified() || it == local.to_canonical())
            || is_listed(&access.hosts, host.as_bytes())
    };
    let in_target = request.uri().authority().map(|authority| authority.as_str().as_bytes());
    let mut named = request.headers().get_all(HOST).iter().map(HeaderValue::as_bytes).chain(in_target);
    match named.find(|authority| !host_of(authority).is_some_and(is_allowed)) {
        Some(host) => Err(forbidden("host", host)),
        None => Ok(()),
    }
}

/// The page that calls, if one does.
fn check_origin(access: &Access, headers: &HeaderMap) -> Answered<Option<HeaderValue>> {
    let own = headers.get(HOST).map(|host| [b"http://", host.as_bytes()].concat());
    let is_allowed = |origin: &[u8]| own.as_deref() == Some(origin) || is_listed(&access.origins, origin);
    match headers.get_all(ORIGIN).iter().find(|origin| !is_allowed(origin.as_bytes())) {
        Some(origin) => Err(forbidden("origin", origin.as_bytes())),
        None => Ok(headers.get(ORIGIN).cloned()),
    }
}

fn forbidden(kind: &str, name: &[u8]) -> Refusal {
    let message = format!("the {kind} {} is not allowed: the server needs --allow-{kind} for it", name.escape_ascii());
    Refusal::new(StatusCode::FORBIDDEN, "forbidden", message)
}

fn has_key(access: &Access, headers: &HeaderMap) -> bool {
    let sent = || {
        let (scheme, secret) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        ApiKey::new(secret.trim_start()).ok().filter(|_| scheme.eq_ignore_ascii_case("bearer"))
    };
    access.keys.is_empty() || sent().is_some_and(|key| key.is_among(&access.keys))
}

fn preflight(headers: &HeaderMap) -> Response {
    let mut allowed = HeaderMap::from_iter([
        (ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST")),
        (ACCESS_CONTROL_MAX_AGE, PREFLIGHT_SECONDS.into()),
    ]);
    let wanted = headers.get(ACCESS_CONTROL_REQUEST_HEADERS);
    allowed.extend(wanted.map(|names| (ACCESS_CONTROL_ALLOW_HEADERS, names.clone())));
    (StatusCode::NO_CONTENT, allowed).into_response()
}
