//! Finds a model in the cache, or brings it there.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use crate::cache::{self, Cache};
use crate::choice::Choice;
use crate::client::Client;
use crate::error::{Error, Result};
use crate::location::RepoName;
use crate::transfer::{self, Progress};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);

/// A hub, and the cache that Raddle shares with its other clients.
pub struct Hub {
    client: Client,
    cache: PathBuf,
    offline: bool,
}

impl Hub {
    /// The hub, cache and token that `HF_ENDPOINT`, `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN` and `HF_TOKEN_PATH` select,
    /// with `HF_HUB_OFFLINE` and `HF_HUB_DOWNLOAD_TIMEOUT`.
    pub fn from_env() -> Result<Self> {
        let caches = path_in("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path_in("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let in_home = |name| Some(home.as_ref()?.join(name));
        let cache = path_in("HF_HUB_CACHE").or_else(|| in_home("hub"));
        let cache = cache.ok_or_else(|| Error::Setup("there is no home folder for the cache; set HF_HOME".into()))?;

        let patience = text_in("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        let patience = patience.map_or(DEFAULT_PATIENCE, |seconds| Duration::from_secs(seconds.into()));
        let client = Client::new(text_in("HF_ENDPOINT").as_deref().unwrap_or(DEFAULT_ENDPOINT), patience)?;
        let offline = text_in("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        let hub = Self { client, cache, offline: ["1", "on", "yes", "true"].contains(&offline.as_str()) };

        let saved_token = || fs::read_to_string(path_in("HF_TOKEN_PATH").or_else(|| in_home("token"))?).ok();
        Ok(hub.with_token(&text_in("HF_TOKEN").or_else(saved_token).unwrap_or_default()))
    }

    /// The hub at `endpoint`, with its cache in `cache`, and no token.
    pub fn new(endpoint: &str, cache: &Path) -> Result<Self> {
        Ok(Self { client: Client::new(endpoint, DEFAULT_PATIENCE)?, cache: cache.to_owned(), offline: false })
    }

    /// Sends this access token to the hub's own host. An empty one is no token.
    #[must_use]
    pub fn with_token(mut self, token: &str) -> Self {
        self.client.token = Some(token.trim().to_owned()).filter(|token| !token.is_empty());
        self
    }

    /// The folder of a model's settings, tokenizer and safetensors weights, or its GGUF file. Of a split file this is
    /// the first part, with the others beside it. Nothing else is downloaded.
    ///
    /// A cached model is used as it is, without a request. A download that broke off is resumed.
    pub fn fetch(&self, name: &RepoName, progress: impl FnMut(Progress<'_>)) -> Result<PathBuf> {
        let cache = Cache::new(&self.cache, name);
        match cached(&cache, name) {
            Some(path) => Ok(path),
            None if self.offline => Err(Error::Offline(name.clone())),
            None => self.download(&cache, name, progress),
        }
    }

    fn download(&self, cache: &Cache, name: &RepoName, mut progress: impl FnMut(Progress<'_>)) -> Result<PathBuf> {
        // All files come from one commit, even if the repository changes meanwhile.
        let listing = self.client.list(name)?;
        let (choice, snapshot) = (Choice::among(&listing.files, name)?, cache.snapshot(&listing.commit));
        let mut add = |file: &String| {
            if snapshot.join(file).exists() {
                return Ok(());
            }
            let remote = self.client.describe(name, &listing, file)?;
            cache.add(&listing.commit, file, &remote.etag, |path| transfer::complete(&remote, path, &mut progress))
        };
        choice.files().iter().try_for_each(&mut add)?;
        let shards = choice.shards(&snapshot).map_err(|error| Error::download(name, format!("its index: {error}")))?;
        shards.iter().try_for_each(add)?;
        cache.set_latest(&listing.commit)?;
        Ok(choice.path(&snapshot))
    }
}

fn cached(cache: &Cache, name: &RepoName) -> Option<PathBuf> {
    let whole = |snapshot: &Path| {
        let files = cache::files(snapshot);
        Choice::among(&files, name).ok().filter(|choice| choice.shards(snapshot).is_ok_and(|it| it.is_subset(&files)))
    };
    // Each quantization stays under the commit at which it was downloaded. A folder under another commit than the
    // latest may be of another branch.
    let latest = cache.latest().and_then(|snapshot| Some(whole(&snapshot)?.path(&snapshot)));
    latest.or_else(|| {
        let gguf = |snapshot: PathBuf| Some(whole(&snapshot).filter(Choice::is_gguf)?.path(&snapshot));
        cache.snapshots().into_iter().find_map(gguf)
    })
}

fn text_in(variable: &str) -> Option<String> {
    env::var(variable).ok().filter(|text| !text.is_empty())
}

/// Service files and `.env` files leave a `~` as it is, and Python's client expands it.
fn path_in(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable).filter(|path| !path.is_empty())?);
    Some(path.strip_prefix("~").ok().zip(env::home_dir()).map_or(path.clone(), |(rest, home)| home.join(rest)))
}
