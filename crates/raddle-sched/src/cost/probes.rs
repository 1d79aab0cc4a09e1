//! The graphs by which a device is measured. They have no inputs, and next to no output.

use raddle_ir::{
    Activation, Blob, Builder, DType, Experts, Graph, GraphError, PAGE_TOKENS, Tensor, TokenPlaces, Weighting,
};

/// Columns of the activations.
pub(super) const WIDTH: u32 = 4096;

/// Tokens of a prompt.
pub(super) const PROMPT: u32 = 512;

/// Gated feed-forward blocks in a row, as in a model.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    /// Of the gate and up matrices, and of the down matrix.
    pub(super) dtypes: [DType; 2],
    pub(super) width: u32,
    pub(super) hidden: u32,
    pub(super) count: u32,
    pub(super) form: Form,
}

/// What is particular about some [`Blocks`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Plain,
    /// A stage with next to no work follows each block.
    Interludes,
    /// For one token. The hidden width is shared among this many experts, which are all chosen.
    Mixture(u32),
}

impl Blocks {
    /// Each block is two dispatches.
    pub(super) fn dispatches(self) -> u32 {
        2 * self.count
    }

    fn matrix_elements(self) -> u64 {
        u64::from(self.width) * u64::from(self.hidden)
    }

    /// Those of a prompt.
    pub(super) fn operations(self) -> f64 {
        6.0 * f64::from(PROMPT) * self.matrix_elements() as f64 * f64::from(self.count)
    }

    pub(super) fn bytes(self) -> u64 {
        let [up, down] = self.dtypes.map(|dtype| dtype.bytes(self.matrix_elements()));
        (2 * up + down) * u64::from(self.count)
    }

    /// `matrix` gives the bytes of each weight, by their number.
    pub(super) fn graph(self, tokens: u32, matrix: impl Fn(usize) -> Blob) -> Result<Graph, GraphError> {
        let (g, [up, down]) = (Builder::new(), self.dtypes);
        let weight = |dtype: DType, rows, cols| {
            g.weight("probe", dtype, rows, cols, matrix(dtype.bytes(self.matrix_elements()) as usize))
        };
        let (Self { width, hidden, .. }, mut x) = (self, ones(&g, tokens, self.width));
        for _ in 0..self.count {
            g.stage("block");
            let normed = x.rms_norm(ones(&g, 1, width), 1e-5);
            let [gate, up] = [(); 2].map(|()| weight(up, hidden, width));
            x = x + if let Form::Mixture(count) = self.form {
                let (activation, weighting) = (Activation::Silu, Weighting::Chosen);
                let down = weight(down, count * width, hidden / count);
                let experts = Experts { gate, up, down, scales: None, activation, weighting };
                normed.experts(experts, ones(&g, 1, count), indices(&g, 1, Vec::from_iter(0..count)))
            } else {
                let [gate, up] = [gate, up].map(|matrix| normed.matmul(matrix));
                (gate.silu() * up).matmul(weight(down, width, hidden))
            };
            if self.form == Form::Interludes {
                g.stage("interlude");
                x = x.relu();
            }
        }
        g.output(x.columns(0, 16));
        g.finish()
    }
}

/// `bytes` bytes that are small numbers of either sign in every type, and vary, since a processor that multiplies
/// constants draws less power and runs faster.
pub(super) fn noise(bytes: usize) -> Blob {
    let word = |index: u32| index.wrapping_mul(0x9e37_79b9).rotate_left(13) & 0x87ff_87ff | 0x0400_0400;
    Blob::new(Vec::from_iter((0..bytes.div_ceil(4) as u32).map(word))).slice(0..bytes).expect("it has as many")
}

/// `count` tiny matmuls in a row.
pub(super) fn trifles(count: u32) -> Result<Graph, GraphError> {
    let g = Builder::new();
    let mut x = ones(&g, 1, 256);
    for _ in 0..count {
        x = x.rms_norm(ones(&g, 1, 256), 1e-5).matmul(ones(&g, 256, 256));
    }
    g.output(x.columns(0, 16));
    g.finish()
}

/// `count` attentions in a row, of a prompt that follows `depth` tokens.
pub(super) fn attentions(depth: u32, count: u32) -> Result<Graph, GraphError> {
    let (g, pages) = (Builder::new(), (depth + PROMPT).div_ceil(PAGE_TOKENS));
    let at = TokenPlaces {
        pages: indices(&g, 1, Vec::from_iter(0..pages)),
        sequences: indices(&g, PROMPT, vec![0; PROMPT as usize]),
        positions: indices(&g, PROMPT, Vec::from_iter(depth..depth + PROMPT)),
    };
    let pool = g.kv_pool("probe", pages, 8, 128);
    g.output((0..count).fold(ones(&g, PROMPT, WIDTH), |x, _| pool.attend(x, at, 1.0)).columns(0, 16));
    g.finish()
}

fn indices(g: &Builder, rows: u32, values: Vec<u32>) -> Tensor<'_> {
    g.weight("probe", DType::U32, rows, values.len() as u32 / rows, Blob::new(values))
}

fn ones(g: &Builder, rows: u32, cols: u32) -> Tensor<'_> {
    g.weight("ones", DType::F32, rows, cols, Blob::new(vec![1.0f32; (rows * cols) as usize]))
}
