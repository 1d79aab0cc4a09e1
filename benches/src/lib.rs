//! GGUF files with the shapes and type mixes of real models, and seeded random weights.
//!
//! Speed and memory depend only on shapes and types, so such a file times like the real one in any engine. It has no
//! tokenizer.

use std::fs::File;
use std::io::{BufWriter, Result, Seek, Write};
use std::path::Path;

use fastrand::Rng;
use raddle_ir::DType;
use raddle_sim::Value;

const ALIGNMENT: u64 = 32;

/// A matrix repeats after about this many random elements, which makes large files quick to write.
const TILE_ELEMENTS: u32 = 1 << 20;

/// The types of a file's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mix {
    /// All of one type.
    Only(DType),
    /// `Q4_K`, with `Q6_K` for the output and for the value and down matrices of half the layers.
    Q4KM,
}

/// Whether the weights are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fill {
    /// Seeded random numbers that keep activations near unit size.
    Random,
    /// A hole in the file, for planning without running.
    Nothing,
}

/// A `llama` model.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the usual names of a decoder's sizes")]
pub struct Shape {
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

struct Tensor {
    name: String,
    dtype: DType,
    rows: u32,
    cols: u32,
}

impl Shape {
    /// Small enough for any test.
    pub const TINY: Self = Self::new(3, [256, 512], [4, 2, 64], 1000);
    /// Llama 3.2 1B.
    pub const ONE_B: Self = Self { is_tied: true, ..Self::new(16, [2048, 8192], [32, 8, 64], 128_256) };
    /// Llama 3.1 8B.
    pub const EIGHT_B: Self = Self::new(32, [4096, 14336], [32, 8, 128], 128_256);
    /// Qwen2.5 14B, but for its biases.
    pub const FOURTEEN_B: Self = Self::new(48, [5120, 13824], [40, 8, 128], 152_064);

    const fn new(
        layers: u32,
        [hidden, feed_forward]: [u32; 2],
        [heads, kv_heads, head_dim]: [u32; 3],
        vocab: u32,
    ) -> Self {
        Self { layers, hidden, feed_forward, heads, kv_heads, head_dim, vocab, is_tied: false, mix: Mix::Q4KM }
    }

    /// The shape called `1b`, `8b` or `14b`.
    pub fn named(name: &str) -> Option<Self> {
        let known = [("1b", Self::ONE_B), ("8b", Self::EIGHT_B), ("14b", Self::FOURTEEN_B)];
        known.into_iter().find_map(|(known, shape)| (known == name).then_some(shape))
    }

    fn tensors(&self) -> Vec<Tensor> {
        let (base, fine) = if let Mix::Only(dtype) = self.mix { (dtype, dtype) } else { (DType::Q4_K, DType::Q6_K) };
        let (hidden, queries, keys) = (self.hidden, self.heads * self.head_dim, self.kv_heads * self.head_dim);
        let tensor = |name: &str, dtype, rows, cols| Tensor { name: format!("{name}.weight"), dtype, rows, cols };
        let mut tensors = vec![tensor("token_embd", if self.is_tied { fine } else { base }, self.vocab, hidden)];
        for layer in 0..self.layers {
            let middle = self.layers / 8..self.layers * 7 / 8;
            let varying = if middle.contains(&layer) && (layer - middle.start) % 3 != 2 { base } else { fine };
            let parts = [
                ("attn_norm", DType::F32, 1, hidden),
                ("attn_q", base, queries, hidden),
                ("attn_k", base, keys, hidden),
                ("attn_v", varying, keys, hidden),
                ("attn_output", base, hidden, queries),
                ("ffn_norm", DType::F32, 1, hidden),
                ("ffn_gate", base, self.feed_forward, hidden),
                ("ffn_up", base, self.feed_forward, hidden),
                ("ffn_down", varying, hidden, self.feed_forward),
            ];
            tensors.extend(
                parts.map(|(name, dtype, rows, cols)| tensor(&format!("blk.{layer}.{name}"), dtype, rows, cols)),
            );
        }
        tensors.push(tensor("output_norm", DType::F32, 1, hidden));
        tensors.extend((!self.is_tied).then(|| tensor("output", fine, self.vocab, hidden)));
        tensors
    }

    fn header(&self, tensors: &[Tensor]) -> Vec<u8> {
        // GGUF's numbers for the types of metadata.
        const UINT32: u32 = 4;
        const FLOAT32: u32 = 6;
        const STRING: u32 = 8;
        let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
        let integers = [
            ("block_count", self.layers),
            ("context_length", 131_072),
            ("embedding_length", self.hidden),
            ("feed_forward_length", self.feed_forward),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", self.head_dim),
            ("attention.value_length", self.head_dim),
            ("vocab_size", self.vocab),
        ];
        let floats = [("rope.freq_base", 5e5f32), ("attention.layer_norm_rms_epsilon", 1e-5)];
        let strings = [("general.architecture", "llama"), ("tokenizer.ggml.model", "none")];
        let mut entries = Vec::from(strings.map(|(key, text)| (key.to_owned(), STRING, string(text))));
        entries.extend(integers.map(|(key, value)| (format!("llama.{key}"), UINT32, value.to_le_bytes().to_vec())));
        entries.extend(floats.map(|(key, value)| (format!("llama.{key}"), FLOAT32, value.to_le_bytes().to_vec())));

        let mut header = [&b"GGUF"[..], &3u32.to_le_bytes()].concat();
        header.extend([tensors.len(), entries.len()].map(|count| (count as u64).to_le_bytes()).concat());
        for (key, kind, value) in entries {
            header.extend([string(&key), kind.to_le_bytes().to_vec(), value].concat());
        }
        let mut offset = 0u64;
        for tensor in tensors {
            let dimensions = if tensor.rows == 1 { &[tensor.cols][..] } else { &[tensor.cols, tensor.rows] };
            header.extend(string(&tensor.name));
            header.extend((dimensions.len() as u32).to_le_bytes());
            header.extend(dimensions.iter().flat_map(|&size| u64::from(size).to_le_bytes()));
            header.extend(type_number(tensor.dtype).to_le_bytes());
            header.extend(offset.to_le_bytes());
            offset += tensor.bytes().next_multiple_of(ALIGNMENT);
        }
        header.resize(header.len().next_multiple_of(ALIGNMENT as usize), 0);
        header
    }

    /// Writes the model to `path`.
    pub fn write(&self, path: &Path, fill: Fill) -> Result<()> {
        let (tensors, mut file, mut rng) = (self.tensors(), BufWriter::new(File::create(path)?), Rng::with_seed(0));
        file.write_all(&self.header(&tensors))?;
        for tensor in &tensors {
            let mut left = tensor.bytes().next_multiple_of(ALIGNMENT) as usize;
            if fill == Fill::Random {
                let scale = if tensor.rows == 1 { 1.0 } else { (tensor.cols as f32).sqrt().recip() };
                let rows = tensor.rows.min(TILE_ELEMENTS.div_ceil(tensor.cols));
                let tile = Value::random(&mut rng, tensor.dtype, rows as usize, tensor.cols as usize, scale).bytes;
                while left > 0 {
                    left -= file.write(&tile[..tile.len().min(left)])?;
                }
            }
            file.seek_relative(left as i64)?;
        }
        let end = file.stream_position()?;
        file.into_inner()?.set_len(end)
    }
}

impl Tensor {
    fn bytes(&self) -> u64 {
        self.dtype.bytes(u64::from(self.rows) * u64::from(self.cols))
    }
}

/// GGUF's number for a type.
fn type_number(dtype: DType) -> u32 {
    match dtype {
        DType::F32 => 0,
        DType::F16 => 1,
        DType::Q4_0 => 2,
        DType::Q4_1 => 3,
        DType::Q5_0 => 6,
        DType::Q5_1 => 7,
        DType::Q8_0 => 8,
        DType::Q2_K => 10,
        DType::Q3_K => 11,
        DType::Q4_K => 12,
        DType::Q5_K => 13,
        DType::Q6_K => 14,
        DType::IQ4_NL => 20,
        DType::IQ4_XS => 23,
        DType::U32 => 26,
        DType::BF16 => 30,
        DType::MXFP4 => 39,
    }
}
