//! A server on a tiny model, and a client that can say anything to it.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::num::NonZeroUsize;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use raddle::devices::Selection;
use raddle::text::TextData;
use raddle::{Engine, EngineOptions, Model};
use serde_json::Value;
use tokio::sync::oneshot;

use super::fixture;
use crate::{Language, Server, ServerOptions};

pub(super) const MODEL: &str = "families/llama.gguf";
pub(super) const CHAT: &str = "/v1/chat/completions";
pub(super) const TEXT: &str = "/v1/completions";

/// Only a test that has failed waits this long.
pub(super) const PATIENCE: Duration = Duration::from_secs(120);

pub(super) struct Running {
    pub address: SocketAddr,
    /// Dropping it makes the server drain.
    pub stop: Option<oneshot::Sender<()>>,
    pub thread: JoinHandle<()>,
}

#[derive(Debug)]
pub(super) struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

pub(super) fn engine_options() -> EngineOptions {
    let devices: Selection = "cpu".parse().unwrap();
    EngineOptions { devices, threads: Some(NonZeroUsize::MIN), sequences: 2, ..EngineOptions::default() }
}

impl Running {
    pub fn new(options: ServerOptions) -> Self {
        Self::on(Engine::load(&Model::open(fixture(MODEL)).unwrap(), &engine_options()).unwrap(), options)
    }

    pub fn on(engine: Engine, options: ServerOptions) -> Self {
        let language = Language::new(&TextData::read(fixture(MODEL)).unwrap()).unwrap();
        let server = Server::bind(([127, 0, 0, 1], 0).into(), options).unwrap();
        let (address, (stop, stopped)) = (server.address(), oneshot::channel());
        assert!(TcpStream::connect(address).is_err(), "it takes connections that it cannot answer yet");
        let (listens, listening) = mpsc::channel();
        let until = async move {
            listens.send(()).unwrap();
            stopped.await.ok();
        };
        let thread = thread::spawn(|| server.run_until(engine, language, until).unwrap());
        listening.recv().unwrap();
        Self { address, stop: Some(stop), thread }
    }

    /// Opens a connection and sends these bytes.
    pub fn say(&self, bytes: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(bytes.as_bytes()).unwrap();
        stream
    }

    /// In HTTP/1.0, whose replies come unframed and end with the connection.
    pub fn send(&self, start: &str, headers: &[&str], body: &str) -> TcpStream {
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        self.say(&format!("{start} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len()))
    }

    pub fn get(&self, path: &str, headers: &[&str]) -> Reply {
        Reply::read(self.send(&format!("GET {path}"), headers, ""))
    }

    pub fn post(&self, path: &str, body: &Value) -> Reply {
        Reply::read(self.send(&format!("POST {path}"), &[], &body.to_string()))
    }

    /// Sends a request's head, and returns once the server has taken it and asks for the body.
    pub fn take_seat(&self, body: &str) -> TcpStream {
        let length = body.len();
        let head = format!("Expect: 100-continue\r\nConnection: close\r\nContent-Length: {length}");
        let (mut stream, mut answer) = (self.say(&format!("POST {TEXT} HTTP/1.1\r\n{head}\r\n\r\n")), [0; 25]);
        stream.read_exact(&mut answer).unwrap();
        assert_eq!(&answer, b"HTTP/1.1 100 Continue\r\n\r\n");
        stream
    }
}

impl Reply {
    pub fn read(mut stream: TcpStream) -> Self {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap_or_else(|| panic!("no reply: {text:?}"));
        Self { status: head[9..12].parse().unwrap(), head: head.to_owned(), body: body.to_owned() }
    }

    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{self:?}");
        serde_json::from_str(&self.body).unwrap()
    }

    /// The chunks of a stream that ended well.
    pub fn chunks(&self) -> Vec<Value> {
        let events = self.body.strip_suffix("data: [DONE]\n\n").unwrap_or_else(|| panic!("{self:?}"));
        events
            .lines()
            .filter_map(|line| line.strip_prefix("data: "))
            .map(|it| serde_json::from_str(it).unwrap())
            .collect()
    }

    /// The error, which must have this status and OpenAI's form.
    #[track_caller]
    pub fn error(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{self:?}");
        let error = serde_json::from_str::<Value>(&self.body).unwrap()["error"].take();
        assert!(["message", "type", "code"].iter().all(|key| error[key].is_string()) && error.get("param").is_some());
        error
    }
}
