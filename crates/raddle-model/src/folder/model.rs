//! Finds the language model among a folder's tensors.

use super::settings::Settings;
use super::{CONFIG, Folder, GENERATION_CONFIG, QUANTIZE_CONFIG, optional};
use crate::config::Config;
use crate::error::{At, ErrorKind, Result};
use crate::family::{Biases, Family};
use crate::tensors::{Stored, Tensors};
use crate::weights::{Format, Gptq, Role, Weights, Zeros};

/// What may stand before the names of the language model's tensors, and before that of its output matrix.
const PREFIXES: [(&str, &str); 5] = [
    ("model.", ""),
    ("model.language_model.", ""),
    ("language_model.model.", "language_model."),
    ("transformer.", ""),
    ("", ""),
];

impl Folder {
    pub fn model(&self) -> Result<(Config, Weights)> {
        // A folder that is no model at all is better described by its lack of weights than of settings.
        self.weight_files()?;
        let (settings, config_path): (Settings, _) = (self.json(CONFIG)?, self.path.join(CONFIG));
        let mut config = settings.config().at(&config_path)?;
        let generation: Settings = optional(self.json(GENERATION_CONFIG))?.unwrap_or_default();
        config.suppressed =
            generation.get("suppress_tokens").at(&self.path.join(GENERATION_CONFIG))?.unwrap_or_default();
        let gptq = match settings.get::<Settings>("quantization_config").at(&config_path)? {
            Some(own) => Some(own.gptq().at(&config_path)),
            None => optional(self.json::<Settings>(QUANTIZE_CONFIG))?
                .map(|own| own.gptq().at(&self.path.join(QUANTIZE_CONFIG))),
        };
        let (gptq, mut tensors, family) = (gptq.transpose()?, self.tensors()?, config.family);

        let embedding = Role::Embedding.names(family).1;
        let prefixes = PREFIXES.into_iter().find(|(root, _)| tensors.contains(&format!("{root}{embedding}.weight")));
        let (root, head) = prefixes.unwrap_or(PREFIXES[0]);
        let format = Format::Folder { root, head, gptq };
        let output = format.stem(Role::Output, family);
        if root.contains("language_model") {
            tensors.discard(|name| !name.starts_with(root) && !name.starts_with(&output));
        }
        tensors.discard(is_idle);
        discard_zero_biases(&mut tensors, family);
        // Some tied checkpoints store the output matrix as well, and then it counts.
        config.tied_embedding &= !["weight", "qweight"].iter().any(|end| tensors.contains(&format!("{output}.{end}")));
        let weights = Weights::claim(tensors, format, &config).at(&self.path)?;
        Ok((config, weights))
    }
}

/// Older checkpoints hold frequencies and masks that are computed afresh, and some have layers that draft further
/// tokens.
fn is_idle(name: &str) -> bool {
    name.starts_with("mtp.")
        || [".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"].iter().any(|ending| name.ends_with(ending))
}

/// AutoGPTQ gives a bias of zeros to each matrix that had none.
fn discard_zero_biases(tensors: &mut Tensors, family: Family) {
    let is_needed = |stem: &str| match family.traits().biases {
        Biases::None => false,
        Biases::Qkv => ["q_proj", "k_proj", "v_proj"].iter().any(|ending| stem.ends_with(ending)),
        Biases::All => true,
    };
    let is_filler = |tensor: &&Stored| {
        let stem = tensor.name.strip_suffix(".bias");
        stem.is_some_and(|stem| !is_needed(stem) && tensors.contains(&format!("{stem}.qweight")))
            && tensor.bytes.bytes().iter().all(|&byte| byte == 0)
    };
    let fillers: Vec<String> = tensors.iter().filter(is_filler).map(|tensor| tensor.name.clone()).collect();
    tensors.discard(|name| fillers.binary_search_by(|filler| filler.as_str().cmp(name)).is_ok());
}

impl Settings {
    /// Groups and their order are read from the tensors, since they may differ from matrix to matrix.
    fn gptq(&self) -> Result<Gptq, ErrorKind> {
        self.allow("quant_method", |method: String| method == "gptq")?;
        self.allow("pack_dtype", |name: String| name == "int32")?;
        self.allow("is_marlin_format", |is_marlin: bool| !is_marlin)?;
        self.allow("rotation", |_: serde_json::Value| false)?;
        if self.require::<u32>("bits")? != 4 {
            return Err(self.refusal("bits"));
        }
        let zeros = match self.any::<String>(&["checkpoint_format", "format"])?.as_deref() {
            None | Some("gptq") => Zeros::LessOne,
            Some("gptq_v2") => Zeros::Plain,
            Some(other) => return Err(ErrorKind::unsupported("checkpoint_format", other)),
        };
        Ok(Gptq { zeros, is_symmetric: self.get("sym")?.unwrap_or(true) })
    }
}
