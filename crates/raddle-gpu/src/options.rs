//! How an adapter is opened.

use std::path::PathBuf;

use raddle_backend::Fault;
use raddle_shaders::Features;

use crate::adapter::{AdapterInfo, Limits};
use crate::diagnosis::Unavailable;

/// The variable with which users turn things off, as words between commas.
const VARIABLE: &str = "RADDLE_GPU";

type Switch = fn(&mut Options, &mut Features);

/// The words of [`VARIABLE`].
const SWITCHES: [(&str, Switch); 9] = [
    ("minimal", |options, features| {
        (*options, *features) = (Options { cache: options.cache.take(), ..Options::minimal() }, Features::MINIMAL);
    }),
    ("no-subgroups", |_, features| (features.subgroups, features.matrices) = (None, Vec::new())),
    ("no-f16", |_, features| (features.f16, features.matrices) = (false, Vec::new())),
    ("no-dot-products", |_, features| features.int8_dot = false),
    ("no-matrices", |_, features| features.matrices.clear()),
    ("no-lane-elements", |_, features| features.lane_elements = false),
    ("no-cache", |options, _| options.cache = None),
    ("no-import", |options, _| options.imports = Imports::Nothing),
    ("import-all", |options, _| options.imports = Imports::All),
];

/// How an adapter is opened. The default uses all that it has, and touches no file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// What kernels may use, in place of all that the adapter offers. [`Features::int8_dot`],
    /// [`Features::lane_elements`] and [`Features::compute_units`] only steer the choice of kernels, and may be
    /// anything.
    pub features: Option<Features>,
    /// Limits to obey besides the adapter's.
    pub limits: Option<Limits>,
    /// How data gets to and from the host.
    pub memory: MemoryPath,
    /// Which weights are used where they lie in their file.
    pub imports: Imports,
    /// A folder in which compiled pipelines are kept for later processes. Its files may be deleted at any time.
    pub cache: Option<PathBuf>,
}

/// How data gets to and from the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MemoryPath {
    /// In the way that suits the device.
    #[default]
    Native,
    /// As on a discrete GPU: weights and results are copied through buffers that the host can map.
    Staged,
    /// As `Native`, but mapped memory is flushed and invalidated even if it is coherent. wgpu always does that itself.
    NonCoherent,
}

/// Which weights keep their file's layout, so that a device with unified memory can import them in place of a copy.
/// What the driver refuses is copied after all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Imports {
    /// None.
    Nothing,
    /// Tables that are only looked up, which lose no speed by it.
    #[default]
    Tables,
    /// Matrices too. Loading is then nearly free, and kernels are slower.
    All,
}

impl Options {
    /// What a program should use for `adapter`: pipelines are kept in the user's cache folder, and the variable
    /// `RADDLE_GPU` is obeyed.
    pub fn from_environment(adapter: &AdapterInfo) -> Result<Self, Unavailable> {
        let cache = dirs::cache_dir().map(|folder| folder.join("raddle").join("pipelines"));
        let words = std::env::var_os(VARIABLE).unwrap_or_default();
        Ok(Self { cache, ..Self::default() }.switched(&words.to_string_lossy(), adapter.features.clone())?)
    }

    fn switched(mut self, words: &str, mut features: Features) -> Result<Self, Fault> {
        let words: Vec<&str> = words.split(',').map(str::trim).filter(|word| !word.is_empty()).collect();
        let known = SWITCHES.map(|(word, _)| word);
        if let Some(word) = words.iter().find(|word| !known.contains(word)) {
            return Err(Fault::Invalid(format!("{VARIABLE} holds {word:?}: write any of {}", known.join(", "))));
        }
        for (_, switch) in SWITCHES.iter().filter(|(word, _)| words.contains(word)) {
            switch(&mut self, &mut features);
        }
        Ok(Self { features: Some(features), ..self })
    }

    /// WebGPU's default limits, and nothing optional.
    pub fn minimal() -> Self {
        Self {
            features: Some(Features::MINIMAL),
            limits: Some(Limits::MINIMAL),
            memory: MemoryPath::Staged,
            imports: Imports::Nothing,
            cache: None,
        }
    }

    /// The features and limits with which `adapter` is to be opened, or why it cannot be.
    pub fn resolve(&self, adapter: &AdapterInfo) -> Result<(Features, Limits), Unavailable> {
        adapter.obstacle.clone().map_or(Ok(()), Err)?;
        let features = self.features.as_ref().unwrap_or(&adapter.features);
        Unavailable::unless_offered(&adapter.product, &adapter.features, features)?;
        let (own, asked) = (adapter.limits, self.limits.unwrap_or(adapter.limits));
        let limits =
            Limits { binding: own.binding.min(asked.binding), allocation: own.allocation.min(asked.allocation) };
        Ok((Features { max_binding_bytes: limits.aligned().binding, ..features.clone() }, limits.aligned()))
    }
}

#[cfg(test)]
mod tests {
    use raddle_shaders::{MatrixShape, Subgroups};

    use super::*;

    #[test]
    fn a_word_turns_off_its_feature_and_what_needs_it() {
        let subgroups = Some(Subgroups { min: 32, max: 32, selectable: false });
        let matrices = vec![MatrixShape { m: 16, n: 16, k: 16 }];
        let all = Features { subgroups, f16: true, int8_dot: true, matrices, ..Features::MINIMAL };
        let switched = |words| Options::default().switched(words, all.clone());
        assert_eq!(switched("").unwrap().features.as_ref(), Some(&all));
        assert_eq!(switched("minimal").unwrap(), Options::minimal());
        let Options { features, imports, .. } = switched("no-f16, no-dot-products,no-import").unwrap();
        assert_eq!((features, imports), (Some(Features { subgroups, ..Features::MINIMAL }), Imports::Nothing));
        let refusal = switched("no-f16,fast").unwrap_err().to_string();
        assert!(refusal.starts_with("RADDLE_GPU holds \"fast\": write any of minimal, no-subgroups"), "{refusal}");
    }
}
