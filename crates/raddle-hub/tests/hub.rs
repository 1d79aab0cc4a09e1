//! Fetching, against a small hub on the loopback interface.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;

use raddle_hub::{Error, Hub, Location, RepoName};
use serde_json::json;
use tempfile::TempDir;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const SETTINGS: [&str; 3] = ["config.json", "tokenizer.json", "tokenizer_config.json"];

#[derive(Default)]
struct Server {
    /// The files of `acme/tiny`.
    files: BTreeMap<String, String>,
    /// Requests whose first line contains the text are answered with the status, or hung up on if there is none.
    failure: Option<(&'static str, Option<u16>)>,
    requests: usize,
}

impl Server {
    fn answer(&mut self, mut stream: TcpStream) {
        let head: Vec<_> = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|l| !l.is_empty()).collect();
        let path = head[0].split([' ', '?']).nth(1).unwrap();
        let file = path.rsplit('/').next().unwrap();
        self.requests += 1;
        let (status, body) = match self.failure {
            Some((text, None)) if head[0].contains(text) => return,
            Some((text, Some(status))) if head[0].contains(text) => (status, "refused".to_owned()),
            _ if path.starts_with("/api/models/acme/tiny") => {
                let siblings: Vec<_> = self.files.keys().map(|name| json!({ "rfilename": name })).collect();
                (200, json!({ "id": "acme/tiny", "sha": COMMIT, "siblings": siblings }).to_string())
            }
            _ if path.starts_with("/acme/tiny/resolve/") => (200, self.files[file].clone()),
            _ => (401, String::new()),
        };
        let headers = format!("ETag: \"{file}\"\r\nX-Repo-Commit: {COMMIT}\r\nContent-Length: {}", body.len());
        let body = if head[0].starts_with("HEAD") { "" } else { &body };
        write!(stream, "HTTP/1.1 {status} -\r\n{headers}\r\nConnection: close\r\n\r\n{body}").unwrap();
    }
}

struct Fixture {
    server: Arc<Mutex<Server>>,
    hub: Hub,
    cache: TempDir,
}

impl Fixture {
    fn serving(weights: &[&str]) -> Self {
        let files = SETTINGS.iter().chain(weights).map(|name| (name.to_string(), format!("the content of {name}")));
        let server = Arc::new(Mutex::new(Server { files: files.collect(), ..Server::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let cache = TempDir::new().unwrap();
        let hub = Hub::new(&format!("http://{}", listener.local_addr().unwrap()), cache.path()).unwrap();
        let shared = server.clone();
        thread::spawn(move || listener.incoming().for_each(|stream| shared.lock().unwrap().answer(stream.unwrap())));
        Self { server, hub, cache }
    }

    fn with_index(self, shards: [&str; 2]) -> Self {
        let index = json!({ "weight_map": { "a": shards[0], "b": shards[1], "c": shards[1] } }).to_string();
        self.server.lock().unwrap().files.insert("model.safetensors.index.json".to_owned(), index);
        self
    }

    fn fail(&self, failure: Option<(&'static str, Option<u16>)>) {
        self.server.lock().unwrap().failure = failure;
    }

    fn fetch(&self) -> Result<PathBuf, Error> {
        self.hub.fetch(&name("acme/tiny"), |_| {})
    }
}

fn name(name: &str) -> RepoName {
    RepoName::parse(name).unwrap()
}

fn assert_holds(folder: &Path, beside_settings: &[&str]) {
    let found: BTreeSet<_> = fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name()).collect();
    assert_eq!(found, SETTINGS.iter().chain(beside_settings).map(Into::into).collect());
}

#[test]
fn fetches_only_what_the_model_needs_into_the_standard_layout() {
    let needless = ["pytorch_model.bin", "onnx/model.onnx", "consolidated.safetensors", "README.md"];
    let fixture = Fixture::serving(&[&needless[..], &["model.safetensors", "chat_template.jinja"]].concat());
    let last_reports = Arc::new(Mutex::new(BTreeMap::new()));
    let reports = last_reports.clone();
    let folder = fixture.hub.fetch(&name("acme/tiny"), move |now| {
        reports.lock().unwrap().insert(now.file.to_owned(), (now.done, now.total));
    });
    let folder = folder.unwrap();
    assert_eq!(folder, fixture.cache.path().join("models--acme--tiny/snapshots").join(COMMIT));
    assert_holds(&folder, &["model.safetensors", "chat_template.jinja"]);
    let size = fs::metadata(folder.join("model.safetensors")).unwrap().len();
    assert_eq!(last_reports.lock().unwrap()["model.safetensors"], (size, size));
}

#[test]
fn a_cached_model_needs_no_request() {
    let fixture = Fixture::serving(&["model.safetensors"]);
    let folder = fixture.fetch().unwrap();
    fixture.server.lock().unwrap().requests = 0;
    assert_eq!(fixture.fetch().unwrap(), folder);
    assert_eq!(fixture.server.lock().unwrap().requests, 0);
}

#[test]
fn a_failed_shard_is_neither_kept_nor_taken_for_cached() {
    let shards = ["one.safetensors", "two.safetensors"];
    let fixture = Fixture::serving(&[shards[0], shards[1], "stale.safetensors"]).with_index(shards);
    fixture.fail(Some(("GET /acme/tiny/resolve/0123456789abcdef0123456789abcdef01234567/two", Some(403))));
    assert!(matches!(fixture.fetch(), Err(Error::Download { cause, .. }) if cause.contains(shards[1])));
    fixture.fail(None);
    let folder = fixture.fetch().unwrap();
    assert_holds(&folder, &["model.safetensors.index.json", shards[0], shards[1]]);
    assert_eq!(fs::read_to_string(folder.join(shards[1])).unwrap(), "the content of two.safetensors");

    fs::remove_file(folder.join(shards[0])).unwrap();
    assert!(fixture.fetch().unwrap().join(shards[0]).exists());
}

#[test]
fn an_index_cannot_name_other_files() {
    for shard in ["../outside.safetensors", "pytorch_model.bin"] {
        let fixture = Fixture::serving(&["one.safetensors"]).with_index(["one.safetensors", shard]);
        assert!(matches!(fixture.fetch(), Err(Error::Download { cause, .. }) if cause.contains(shard)));
    }
}

#[test]
fn failures_name_their_cause() {
    let fixture = Fixture::serving(&["model.safetensors"]);
    assert!(matches!(fixture.hub.fetch(&name("acme/other"), |_| {}), Err(Error::NotFound(_))));
    fixture.fail(Some(("/resolve/", Some(401))));
    assert!(matches!(fixture.fetch(), Err(Error::Gated(_))));
    fixture.fail(Some(("/", None)));
    assert!(matches!(fixture.fetch(), Err(Error::Network { .. })));
    let pickled = Fixture::serving(&["pytorch_model.bin"]).fetch();
    assert!(matches!(pickled, Err(Error::MissingFile { file, .. }) if file == "model.safetensors"));
}

#[test]
fn only_owner_and_repo_is_a_name_on_the_hub() {
    for argument in ["HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen2.5-0.5B", "acme/tiny-GGUF"] {
        assert_eq!(Location::of(argument), Location::Hub(name(argument)));
    }
    // Tests run in the crate's folder, where the first of these exists.
    for argument in ["src/lib.rs", "foo/model.gguf", "foo/x.SafeTensors", "model", "./a", "../a", "/a/b", "a/b/c", "a/"]
    {
        assert_eq!(Location::of(argument), Location::Path(argument.into()));
    }
}
