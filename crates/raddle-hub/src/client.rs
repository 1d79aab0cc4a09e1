//! The requests that the hub answers.

use std::collections::BTreeSet;
use std::io::{BufReader, Read};
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use crate::cache::{is_id, is_inside};
use crate::error::{Error, Result};
use crate::location::RepoName;

const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');
const MAX_LISTING_BYTES: u64 = 64 << 20;

pub(crate) struct Client {
    agent: Agent,
    endpoint: String,
    pub token: Option<String>,
}

/// A repository's main branch.
pub(crate) struct Listing {
    pub commit: String,
    pub files: BTreeSet<String>,
    /// The place of that commit's files.
    url: String,
}

/// A file on the hub, and what is known of it before its download.
pub(crate) struct RemoteFile<'a> {
    client: &'a Client,
    url: String,
    pub repo: &'a RepoName,
    pub name: &'a str,
    pub etag: String,
    pub size: u64,
    /// The hub gives this for large files.
    pub sha256: Option<String>,
}

impl Client {
    /// `patience` bounds each wait for the network, and not a whole download.
    pub fn new(endpoint: &str, patience: Duration) -> Result<Self> {
        if !endpoint.parse::<Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https"))) {
            return Err(Error::Setup(format!("HF_ENDPOINT must start with https:// or http://, but is `{endpoint}`")));
        }
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("raddle/", env!("CARGO_PKG_VERSION")))
            // Large files come from other hosts, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            // Sizes and ranges count the bytes of the file itself.
            .accept_encoding("identity")
            .timeout_connect(Some(patience))
            .timeout_per_read(Some(patience));
        Ok(Self { agent: config.build().new_agent(), endpoint: endpoint.trim_end_matches('/').to_owned(), token: None })
    }

    pub fn list(&self, name: &RepoName) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Info {
            id: Option<String>,
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let request = self.authorized(self.agent.get(format!("{}/api/models/{}", self.endpoint, name.id)));
        let response = request.call().map_err(|error| match error {
            // The hub answers 401 for a repository that does not exist, so as not to give private ones away.
            ureq::Error::StatusCode(401 | 403 | 404) => Error::NotFound(name.clone()),
            other => failure(name, "the list of files", other),
        })?;
        let body = BufReader::new(response.into_body().into_reader().take(MAX_LISTING_BYTES));
        let info = serde_json::from_reader(body).ok().filter(|info: &Info| is_id(&info.sha)).ok_or_else(|| {
            Error::download(name, format!("{} did not answer with a list of files; check HF_ENDPOINT", self.endpoint))
        })?;
        // A repository that was renamed would cost each request a redirection.
        let id = info.id.as_deref().and_then(RepoName::parse).unwrap_or_else(|| name.clone()).id;
        Ok(Listing {
            url: format!("{}/{id}/resolve/{}", self.endpoint, info.sha),
            commit: info.sha,
            files: info.siblings.into_iter().map(|file| file.rfilename).filter(|file| is_inside(file)).collect(),
        })
    }

    pub fn describe<'a>(&'a self, repo: &'a RepoName, listing: &Listing, name: &'a str) -> Result<RemoteFile<'a>> {
        let url = format!("{}/{}", listing.url, utf8_percent_encode(name, ESCAPED_IN_PATHS));
        let head = || self.authorized(self.agent.head(&url));
        let failed = |error| failure(repo, name, error);
        // The redirection to a large file describes it. What lies behind has another entity tag.
        let mut response = head().config().max_redirects(0).build().call().map_err(failed)?;
        let linked_etag = header(&response, "x-linked-etag");
        if response.status().is_redirection() && header(&response, "x-linked-size").is_none() {
            response = head().call().map_err(failed)?;
        }
        let size = header(&response, "x-linked-size").or_else(|| header(&response, "content-length"));
        let etag = linked_etag.clone().or_else(|| header(&response, "etag")).filter(|etag| is_id(etag));
        let Some((etag, size)) = etag.zip(size.and_then(|size| size.parse().ok())) else {
            return Err(Error::download(repo, format!("the hub gives no usable size and ETag for {name}")));
        };
        let sha256 = linked_etag.filter(|etag| etag.len() == 64);
        Ok(RemoteFile { client: self, url, repo, name, etag, size, sha256 })
    }

    fn authorized(&self, request: RequestBuilder<WithoutBody>) -> RequestBuilder<WithoutBody> {
        match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }
}

impl RemoteFile<'_> {
    /// Asks for the content from `start` on. Gives where the answer starts, since a server may send everything.
    pub fn open(&self, start: u64) -> Result<(u64, impl Read)> {
        let mut request = self.client.authorized(self.client.agent.get(&self.url));
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        let response = request.call().map_err(|error| failure(self.repo, self.name, error))?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { start } else { 0 };
        Ok((start, response.into_body().into_reader()))
    }
}

/// A header's value, without the quotes and the mark of a weak entity tag.
fn header(response: &Response<Body>, name: &str) -> Option<String> {
    Some(response.headers().get(name)?.to_str().ok()?.trim_start_matches("W/").trim_matches('"').to_owned())
}

fn failure(name: &RepoName, what: &str, error: ureq::Error) -> Error {
    match error {
        ureq::Error::StatusCode(401 | 403) => Error::Gated(name.clone()),
        ureq::Error::StatusCode(404) => Error::MissingFile { name: name.clone(), file: what.to_owned() },
        ureq::Error::StatusCode(429) => Error::download(name, "the hub asks for fewer requests: wait, or set HF_TOKEN"),
        ureq::Error::StatusCode(status) => Error::download(name, format!("the hub answers {status} for {what}")),
        other => Error::Network { name: name.clone(), cause: other.to_string() },
    }
}
