//! A small hub on the loopback interface, which serves `acme/tiny`.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use percent_encoding::percent_decode_str;
use raddle_hub::{Error, Hub, RepoName};
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Copy)]
pub enum Fault {
    Status(u16),
    HangUp,
    /// Only so many bytes of each answer arrive.
    After(usize),
    /// Nothing arrives past this place in the file.
    At(usize),
    IgnoreRange,
    Garble,
}

#[derive(Debug)]
pub struct Request {
    /// The method and the decoded path.
    pub line: String,
    pub token: Option<String>,
    pub start: Option<usize>,
}

#[derive(Default)]
pub struct Server {
    pub files: BTreeMap<String, String>,
    pub commit: String,
    /// What befalls the requests whose line contains the text.
    pub fault: Option<(&'static str, Fault)>,
    pub requests: Vec<Request>,
    port: u16,
}

pub fn sha256(content: &str) -> String {
    Sha256::digest(content).iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Server {
    fn answer(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |prefix: &str| head.iter().find_map(|line| line.strip_prefix(prefix));
        let [method, target, _] = head[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{head:?}") };
        let line = format!("{method} {}", percent_decode_str(target).decode_utf8().unwrap());
        let fault = self.fault.filter(|(text, _)| line.contains(text)).map(|(_, fault)| fault);
        let start = header("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap());
        self.requests.push(Request { line, token: header("authorization: Bearer ").map(str::to_owned), start });

        let (mut status, headers, mut body) = self.route(target);
        let start = start.filter(|_| status == 200 && !matches!(fault, Some(Fault::IgnoreRange)));
        if let Some(start) = start {
            (status, body) = (206, body.split_off(start));
        }
        let length = body.len();
        match fault {
            Some(Fault::HangUp) => return,
            Some(Fault::Status(other)) => status = other,
            Some(Fault::After(bytes)) => body.truncate(bytes),
            Some(Fault::At(place)) => body.truncate(place.saturating_sub(start.unwrap_or(0))),
            Some(Fault::Garble) => body.reverse(),
            Some(Fault::IgnoreRange) | None => {}
        }
        let head = format!("HTTP/1.1 {status} -\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n");
        stream.write_all(&[head.as_bytes(), if method == "HEAD" { &[] } else { &body }].concat()).ok();
    }

    /// As on the real hub, weights lie on another host, and small files behind a redirection on the same one.
    fn route(&self, target: &str) -> (u16, String, Vec<u8>) {
        let content = |file: &str| &self.files[&*percent_decode_str(file).decode_utf8().unwrap()];
        if target == "/api/models/acme/tiny" {
            let siblings: Vec<_> = self.files.keys().map(|name| json!({ "rfilename": name })).collect();
            let info = json!({ "id": "acme/tiny", "sha": self.commit, "siblings": siblings });
            (200, String::new(), info.to_string().into())
        } else if let Some(file) = target.strip_prefix(&format!("/acme/tiny/resolve/{}/", self.commit)) {
            if !file.ends_with(".gguf") && !file.ends_with(".safetensors") {
                return (307, format!("Location: /small/{file}\r\n"), Vec::new());
            }
            let (etag, size, port) = (sha256(content(file)), content(file).len(), self.port);
            let linked = format!("X-Linked-ETag: \"{etag}\"\r\nX-Linked-Size: {size}\r\n");
            (302, format!("{linked}Location: http://localhost:{port}/large/{file}\r\n"), Vec::new())
        } else if let Some(file) = target.strip_prefix("/small/").or(target.strip_prefix("/large/")) {
            (200, format!("ETag: W/\"{:.40}\"\r\n", sha256(content(file))), content(file).clone().into())
        } else {
            (401, String::new(), Vec::new())
        }
    }
}

pub struct Mock {
    server: Arc<Mutex<Server>>,
    pub endpoint: String,
    pub cache: TempDir,
}

pub fn content(file: &str) -> String {
    format!("the content of {file}")
}

impl Mock {
    pub fn serving(files: &[&str]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let files = files.iter().map(|&file| (file.to_owned(), content(file))).collect();
        let server = Server { files, commit: COMMIT.to_owned(), port: address.port(), ..Server::default() };
        let server = Arc::new(Mutex::new(server));
        let shared = server.clone();
        thread::spawn(move || listener.incoming().for_each(|stream| shared.lock().unwrap().answer(stream.unwrap())));
        Self { server, endpoint: format!("http://{address}"), cache: TempDir::with_prefix("modèles à moi ").unwrap() }
    }

    pub fn server(&self) -> MutexGuard<'_, Server> {
        self.server.lock().unwrap()
    }

    pub fn hub(&self) -> Hub {
        Hub::new(&self.endpoint, self.cache.path()).unwrap()
    }

    pub fn fetch(&self, name: &str) -> Result<PathBuf, Error> {
        self.hub().fetch(&RepoName::parse(name).unwrap(), |_| {})
    }

    pub fn repo(&self) -> PathBuf {
        self.cache.path().join("models--acme--tiny")
    }

    pub fn snapshot(&self) -> PathBuf {
        self.repo().join("snapshots").join(COMMIT)
    }

    /// Where each download of weights has been asked to start, since the last call.
    pub fn starts(&self) -> Vec<Option<usize>> {
        self.server().requests.drain(..).filter(|it| it.line.starts_with("GET /large")).map(|it| it.start).collect()
    }
}
