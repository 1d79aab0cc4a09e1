//! The sizes and type mixes of real models, by name.

use raddle_ir::DType;

/// The types of a file's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mix {
    /// All of one type.
    Only(DType),
    /// One type, with `Q6_K` for the output. Most of llama.cpp's mixes are such.
    Mostly(DType),
    /// `Q4_K`, with `Q6_K` for the output and for the value and down matrices of half the layers.
    Q4KM,
}

impl Mix {
    /// `q4_k_m`, or the name of a weight type in either case. Types coarser than `Q6_K` get that for the output.
    pub fn named(name: &str) -> Option<Self> {
        if name.eq_ignore_ascii_case("q4_k_m") {
            return Some(Self::Q4KM);
        }
        let dtype = DType::WEIGHTS.into_iter().find(|dtype| dtype.to_string().eq_ignore_ascii_case(name))?;
        Some(if dtype.bytes(256) < DType::Q6_K.bytes(256) { Self::Mostly(dtype) } else { Self::Only(dtype) })
    }
}

/// What a model has beyond the sizes of a [`Shape`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    /// Nothing.
    Llama,
    /// Biases on queries, keys and values.
    Qwen2,
    /// A norm on each query and key head.
    Qwen3,
    /// Those norms, and a mixture of experts that are each as wide as the shape's feed-forward block.
    Qwen3Moe {
        /// The experts in a layer.
        experts: u32,
        /// How many of them each token uses.
        used: u32,
    },
    /// Llama with 8 such experts, of which each token uses 2.
    Mixtral,
    /// Qwen 3 with gated attention in every fourth layer, and in the others a DeltaNet of 16 and 32 heads of 128.
    Qwen35,
    /// The same with 256 experts, of which each token uses 8, and a shared one.
    Qwen35Moe,
    /// 1,024 learned positions, layer norms and biases.
    Gpt2,
    /// Layer norms, biases, a parallel block, and RoPE on 32 elements of a head.
    Phi2,
    /// Fused matrices.
    Phi3,
    /// Norms after each block, and a window of 1,024 in five layers of six.
    Gemma3,
    /// The same with a window of 512, heads twice as wide where there is none, an embedding of 256 for each layer, and
    /// shared KV in the last three sevenths of the layers.
    Gemma4,
}

impl Architecture {
    /// The experts in a layer, and how many of them each token uses.
    pub(crate) fn experts(self) -> Option<(u32, u32)> {
        match self {
            Self::Qwen3Moe { experts, used } => Some((experts, used)),
            Self::Mixtral => Some((8, 2)),
            Self::Qwen35Moe => Some((256, 8)),
            _ => None,
        }
    }
}

/// A model's sizes. Its trained context is 131,072, unless its positions are learned.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the usual names of a decoder's sizes")]
pub struct Shape {
    pub architecture: Architecture,
    pub layers: u32,
    pub hidden: u32,
    pub feed_forward: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_dim: u32,
    pub vocab: u32,
    pub is_tied: bool,
    pub mix: Mix,
}

impl Shape {
    /// Small enough for any test.
    pub const TINY: Self = Self::new(Architecture::Llama, 3, [256, 512], [4, 2, 64], 1000);
    /// The same with experts.
    pub const TINY_MOE: Self =
        Self { architecture: Architecture::Qwen3Moe { experts: 8, used: 2 }, feed_forward: 256, ..Self::TINY };
    /// Qwen3 0.6B.
    pub const POINT_SIX_B: Self = Self::new(Architecture::Qwen3, 28, [1024, 3072], [16, 8, 128], 151_936).tied();
    /// Llama 3.2 1B.
    pub const ONE_B: Self = Self::new(Architecture::Llama, 16, [2048, 8192], [32, 8, 64], 128_256).tied();
    /// Llama 3.1 8B.
    pub const EIGHT_B: Self = Self::new(Architecture::Llama, 32, [4096, 14336], [32, 8, 128], 128_256);
    /// Qwen2.5 14B.
    pub const FOURTEEN_B: Self = Self::new(Architecture::Qwen2, 48, [5120, 13824], [40, 8, 128], 152_064);
    /// Qwen3 30B-A3B.
    pub const THIRTY_B_A3B: Self =
        Self::new(Architecture::Qwen3Moe { experts: 128, used: 8 }, 48, [2048, 768], [32, 4, 128], 151_936);

    /// The shapes that have a name.
    pub const NAMED: &[(&str, Self)] = &[
        ("tiny", Self::TINY),
        ("tiny-moe", Self::TINY_MOE),
        ("0.6b", Self::POINT_SIX_B),
        ("1b", Self::ONE_B),
        ("8b", Self::EIGHT_B),
        ("14b", Self::FOURTEEN_B),
        ("30b-a3b", Self::THIRTY_B_A3B),
        ("30b-a3b-8l", Self { layers: 8, ..Self::THIRTY_B_A3B }),
        ("mixtral-8x7b", Self::new(Architecture::Mixtral, 32, [4096, 14336], [32, 8, 128], 32_000)),
        ("qwen3.5-4b", Self::new(Architecture::Qwen35, 32, [2560, 9216], [16, 4, 256], 248_320).tied()),
        ("qwen3.5-35b-a3b", Self::new(Architecture::Qwen35Moe, 40, [2048, 512], [16, 2, 256], 248_320)),
        ("gpt2", Self::new(Architecture::Gpt2, 12, [768, 3072], [12, 12, 64], 50_257).tied()),
        ("phi-2", Self::new(Architecture::Phi2, 32, [2560, 10240], [32, 32, 80], 51_200)),
        ("phi-3-mini", Self::new(Architecture::Phi3, 32, [3072, 8192], [32, 32, 96], 32_064)),
        ("gemma3-4b", Self::new(Architecture::Gemma3, 34, [2560, 10240], [8, 4, 256], 262_144).tied()),
        ("gemma4-e4b", Self::new(Architecture::Gemma4, 42, [2560, 10240], [8, 2, 256], 262_144).tied()),
    ];

    const fn new(
        architecture: Architecture,
        layers: u32,
        [hidden, feed_forward]: [u32; 2],
        [heads, kv_heads, head_dim]: [u32; 3],
        vocab: u32,
    ) -> Self {
        let (is_tied, mix) = (false, Mix::Q4KM);
        Self { architecture, layers, hidden, feed_forward, heads, kv_heads, head_dim, vocab, is_tied, mix }
    }

    const fn tied(self) -> Self {
        Self { is_tied: true, ..self }
    }

    /// One of [`NAMED`](Self::NAMED) in Q4_K_M, or in the [mix](Mix::named) that follows a colon.
    pub fn named(name: &str) -> Option<Self> {
        let (name, mix) = name.split_once(':').unwrap_or((name, "q4_k_m"));
        let (_, shape) = Self::NAMED.iter().find(|(known, _)| known.eq_ignore_ascii_case(name))?;
        Some(Self { mix: Mix::named(mix)?, ..*shape })
    }
}
