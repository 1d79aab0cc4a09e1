//! Chooses a model's files, and brings them into the cache.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, fs, io};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFClientBuilder, HFClientSync, HFRepositorySync, RepoTypeModel};
use serde::Deserialize;

use crate::error::{Error, Result};
use crate::location::RepoName;

const CONFIG: &str = "config.json";
const REQUIRED: [&str; 3] = [CONFIG, "tokenizer.json", "tokenizer_config.json"];
const OPTIONAL: [&str; 3] = ["generation_config.json", "special_tokens_map.json", "chat_template.jinja"];
const SINGLE_FILE: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";

/// How far the download of one file has come. Files come one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress<'a> {
    /// The file's name.
    pub file: &'a str,
    /// The bytes that have arrived.
    pub done: u64,
    /// The file's size, or 0 if the hub does not give it.
    pub total: u64,
}

type Report = Arc<dyn Fn(Progress<'_>) + Send + Sync>;

/// A hub, and the cache that Raddle shares with its other clients.
pub struct Hub {
    client: HFClientSync,
    offline: bool,
}

impl Hub {
    /// The hub and cache that `HF_ENDPOINT`, `HF_TOKEN`, `HF_HOME`, `HF_HUB_CACHE` and `HF_HUB_OFFLINE` select.
    pub fn from_env() -> Result<Self> {
        let offline = env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        Ok(Self {
            offline: ["1", "on", "yes", "true"].contains(&offline.as_str()),
            ..Self::build(HFClient::builder())?
        })
    }

    /// The hub at `endpoint`, with its cache in `cache`.
    pub fn new(endpoint: &str, cache: &Path) -> Result<Self> {
        Self::build(HFClient::builder().endpoint(endpoint).cache_dir(cache))
    }

    fn build(builder: HFClientBuilder) -> Result<Self> {
        Ok(Self { client: builder.build_sync().map_err(|error| Error::Setup(error.to_string()))?, offline: false })
    }

    /// The folder of a model's settings, tokenizer and safetensors weights. Nothing else is downloaded.
    ///
    /// A cached model is used as it is, without a request. `progress` may be called from any thread.
    pub fn fetch(&self, name: &RepoName, progress: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Result<PathBuf> {
        let repo = Repo { name, remote: self.client.model(&name.owner, &name.repo), report: Arc::new(progress) };
        match repo.cached() {
            Some(folder) => Ok(folder),
            None if self.offline => Err(Error::Offline(name.clone())),
            None => repo.download(),
        }
    }
}

struct Repo<'a> {
    name: &'a RepoName,
    remote: HFRepositorySync<RepoTypeModel>,
    report: Report,
}

impl Repo<'_> {
    /// The optional files are downloaded first, so they are there if the others are.
    fn cached(&self) -> Option<PathBuf> {
        let folder = self.remote.snapshot_download().local_files_only(true).send().ok()?;
        let has = |file: &str| folder.join(file).exists();
        let has_shards = || shards(&folder.join(SHARD_INDEX)).is_ok_and(|shards| shards.iter().all(|file| has(file)));
        (REQUIRED.into_iter().all(has) && (has(SINGLE_FILE) || has_shards())).then_some(folder)
    }

    fn download(&self) -> Result<PathBuf> {
        let info = self.remote.info().send().map_err(|error| Error::of_listing(self.name, error))?;
        let listed: BTreeSet<_> = info.siblings.into_iter().flatten().map(|file| file.rfilename).collect();
        let is_sharded = listed.contains(SHARD_INDEX) && !listed.contains(SINGLE_FILE);
        let weights = if is_sharded { SHARD_INDEX } else { SINGLE_FILE };
        if let Some(file) = [weights].into_iter().chain(REQUIRED).find(|file| !listed.contains(*file)) {
            return Err(Error::MissingFile { name: self.name.clone(), file: file.to_owned() });
        }

        // All files come from one commit, even if the repository changes meanwhile.
        let commit = info.sha.as_deref();
        for file in OPTIONAL.into_iter().chain(REQUIRED).filter(|file| listed.contains(*file)) {
            self.download_file(file, commit)?;
        }
        let mut path = self.download_file(weights, commit)?;
        if is_sharded {
            for shard in shards(&path).map_err(|error| Error::download(self.name, format!("{SHARD_INDEX}: {error}")))? {
                self.download_file(&shard, commit)?;
            }
        }
        // Only a request by branch records the commit that the branch is at, by which the cache is found again.
        self.remote.download_file().filename(CONFIG).send().map_err(|error| Error::of_file(self.name, error))?;
        path.pop();
        Ok(path)
    }

    fn download_file(&self, file: &str, commit: Option<&str>) -> Result<PathBuf> {
        let relay = Arc::new(Relay { file: file.to_owned(), total: AtomicU64::new(0), report: self.report.clone() });
        let request = self.remote.download_file().filename(file).maybe_revision(commit).progress(relay.clone());
        let path = request.send().map_err(|error| Error::of_file(self.name, error))?;
        keep_if_whole(&path, relay.total.load(Ordering::Relaxed))
            .map_err(|error| Error::download(self.name, format!("{file}: {error}")))?;
        Ok(path)
    }
}

/// hf-hub 1.0 caches whatever body a download returns, even that of an error, and would trust it for ever.
fn keep_if_whole(path: &Path, announced: u64) -> io::Result<()> {
    let size = fs::metadata(path)?.len();
    if announced == 0 || size == announced {
        return Ok(());
    }
    fs::remove_file(fs::canonicalize(path)?)?;
    Err(io::Error::other(format!("{size} bytes arrived instead of {announced}; try again")))
}

/// The files that a shard index names. Each becomes a path in the cache, so it must be a plain safetensors file name.
fn shards(index: &Path) -> io::Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index: Index = serde_json::from_slice(&fs::read(index)?)?;
    let check = |file: String| {
        if file.ends_with(".safetensors") && Path::new(&file).file_name() == Some(file.as_ref()) {
            Ok(file)
        } else {
            Err(io::Error::other(format!("{file} is not a safetensors file beside the index")))
        }
    };
    index.weight_map.into_values().map(check).collect()
}

/// Passes hf-hub's events for one file on as [`Progress`].
struct Relay {
    file: String,
    total: AtomicU64,
    report: Report,
}

impl ProgressHandler for Relay {
    fn on_progress(&self, event: &ProgressEvent) {
        let done = match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                self.total.store(*total_bytes, Ordering::Relaxed);
                0
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) if let [file] = &files[..] => {
                file.bytes_completed
            }
            _ => return,
        };
        (self.report)(Progress { file: &self.file, done, total: self.total.load(Ordering::Relaxed) });
    }
}
