//! An object of `config.json`, with typed access.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::ErrorKind;

/// Keys that `transformers` does not read for a family change nothing, so unlike in GGUF an unknown one is harmless.
#[derive(Clone, Default, Deserialize)]
pub(super) struct Settings(pub Map<String, Value>);

impl Settings {
    /// A setting that may be absent or null, but may not be of another type.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, ErrorKind> {
        let value = self.0.get(key).unwrap_or(&Value::Null);
        Deserialize::deserialize(value).map_err(|error| ErrorKind::Malformed(format!("{key}: {error}")))
    }

    /// The first of several names for one setting that is present.
    pub fn any<T: DeserializeOwned>(&self, keys: &[&str]) -> Result<Option<T>, ErrorKind> {
        keys.iter().find_map(|key| self.get(key).transpose()).transpose()
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, ErrorKind> {
        self.get(key)?.ok_or_else(|| ErrorKind::MissingSetting(key.to_owned()))
    }

    /// Accepts a setting only with a value at which it changes nothing.
    pub fn allow<T: DeserializeOwned>(&self, key: &str, is_neutral: impl Fn(T) -> bool) -> Result<(), ErrorKind> {
        if self.get(key)?.is_none_or(is_neutral) { Ok(()) } else { Err(self.refusal(key)) }
    }

    pub fn refusal(&self, key: &str) -> ErrorKind {
        ErrorKind::unsupported(key, format!("{:.80}", self.0.get(key).unwrap_or(&Value::Null).to_string()))
    }
}
