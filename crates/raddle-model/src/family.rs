//! The families of models, and what sets each apart.

use raddle_ir::Activation;

use crate::error::ErrorKind;

/// The families that the decoder covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Family {
    /// Llama 1 to 3, SmolLM and their kin; Mistral, which may have a window; and Mixtral, which has experts.
    Llama,
    /// Qwen 2 and 2.5: Llama with biases on queries, keys and values.
    Qwen2,
    /// Qwen 3: Llama with a norm on each query and key head.
    Qwen3,
    /// Qwen 3 with experts.
    Qwen3Moe,
    /// Qwen 3.5: Qwen 3 with gated attention, and with most layers recurrent.
    Qwen35,
    /// Qwen 3.5 with experts, and a gated one that every token uses.
    Qwen35Moe,
    /// GPT-2: learned positions, layer norms, biases and no gate.
    Gpt2,
    /// Phi-1.5 and Phi-2: GPT-2 with RoPE, and with attention and feed-forward side by side.
    Phi2,
    /// Phi-3 and Phi-4: Llama with fused matrices.
    Phi3,
    /// Gemma 3: norms after each block too, and a window in most layers.
    Gemma3,
    /// Gemma 4: Gemma 3 with normed values. It may share KV pools, have an embedding for each layer, or have experts.
    Gemma4,
}

/// What all the models of a family have in common.
#[derive(Clone, Copy)]
pub(crate) struct Traits {
    /// The architecture's name in GGUF.
    pub name: &'static str,
    /// The `model_type`s of `config.json`.
    pub model_types: &'static [&'static str],
    pub block: Block,
    pub norm: NormKind,
    pub biases: Biases,
    pub activation: Activation,
    pub has_ffn_gate: bool,
    pub has_head_norms: bool,
    /// Whether each head's result is multiplied by the sigmoid of a further projection.
    pub has_attention_gate: bool,
    /// Whether the embedding is multiplied by the square root of its width.
    pub scales_embedding: bool,
}

/// How a layer's mixer and feed-forward block are joined to the residual stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Block {
    /// One after the other, each behind a norm.
    Serial,
    /// The same, with a norm on each one's result too.
    Sandwich,
    /// Both read one norm.
    Parallel,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NormKind {
    Rms,
    /// An RMS norm whose weights `transformers` stores less one.
    RmsFromOne,
    /// Also takes away the mean, and adds a bias.
    Layer,
}

/// Which of a layer's matrices have a bias.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Biases {
    None,
    Qkv,
    All,
}

const LLAMA: Traits = Traits {
    name: "llama",
    model_types: &["llama", "mistral", "ministral", "mixtral"],
    block: Block::Serial,
    norm: NormKind::Rms,
    biases: Biases::None,
    activation: Activation::Silu,
    has_ffn_gate: true,
    has_head_norms: false,
    has_attention_gate: false,
    scales_embedding: false,
};
const QWEN3: Traits = Traits { name: "qwen3", model_types: &["qwen3"], has_head_norms: true, ..LLAMA };
const QWEN35: Traits = Traits {
    name: "qwen35",
    model_types: &["qwen3_5_text"],
    norm: NormKind::RmsFromOne,
    has_attention_gate: true,
    ..QWEN3
};
const GPT2: Traits = Traits {
    name: "gpt2",
    model_types: &["gpt2"],
    norm: NormKind::Layer,
    biases: Biases::All,
    activation: Activation::GeluTanh,
    has_ffn_gate: false,
    ..LLAMA
};
const GEMMA3: Traits = Traits {
    name: "gemma3",
    model_types: &["gemma3_text"],
    block: Block::Sandwich,
    norm: NormKind::RmsFromOne,
    activation: Activation::GeluTanh,
    scales_embedding: true,
    ..QWEN3
};

impl Family {
    const ALL: [Self; 11] = [
        Self::Llama,
        Self::Qwen2,
        Self::Qwen3,
        Self::Qwen3Moe,
        Self::Qwen35,
        Self::Qwen35Moe,
        Self::Gpt2,
        Self::Phi2,
        Self::Phi3,
        Self::Gemma3,
        Self::Gemma4,
    ];

    pub(crate) fn traits(self) -> Traits {
        match self {
            Self::Llama => LLAMA,
            Self::Qwen2 => Traits { name: "qwen2", model_types: &["qwen2"], biases: Biases::Qkv, ..LLAMA },
            Self::Qwen3 => QWEN3,
            Self::Qwen3Moe => Traits { name: "qwen3moe", model_types: &["qwen3_moe"], ..QWEN3 },
            Self::Qwen35 => QWEN35,
            Self::Qwen35Moe => Traits { name: "qwen35moe", model_types: &["qwen3_5_moe_text"], ..QWEN35 },
            Self::Gpt2 => GPT2,
            Self::Phi2 => Traits { name: "phi2", model_types: &["phi"], block: Block::Parallel, ..GPT2 },
            Self::Phi3 => Traits { name: "phi3", model_types: &["phi3"], ..LLAMA },
            Self::Gemma3 => GEMMA3,
            Self::Gemma4 => {
                let model_types = &["gemma4_text", "gemma4_unified_text"];
                Traits { name: "gemma4", model_types, norm: NormKind::Rms, ..GEMMA3 }
            }
        }
    }

    /// The architecture's name in GGUF.
    pub fn name(self) -> &'static str {
        self.traits().name
    }

    pub(crate) fn named(name: &str) -> Result<Self, ErrorKind> {
        let known = Self::ALL.into_iter().find(|family| family.name() == name);
        known.ok_or_else(|| ErrorKind::UnknownArchitecture(name.to_owned()))
    }

    pub(crate) fn of_model_type(name: &str) -> Result<Self, ErrorKind> {
        let known = Self::ALL.into_iter().find(|family| family.traits().model_types.contains(&name));
        known.ok_or_else(|| ErrorKind::UnknownArchitecture(name.to_owned()))
    }

    /// All the names, for a message.
    pub(crate) fn list() -> String {
        Self::ALL.map(Self::name).join(", ")
    }
}
