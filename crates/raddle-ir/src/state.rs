//! Building with what lasts from run to run: plain and recurrent states, and KV pools.

use raddle_quant::DType;

use crate::builder::{Builder, Tensor};
use crate::graph::{Origin, StateId};
use crate::op::{Activation, Op};
use crate::paging::{AttentionOutput, Paging};
use crate::recurrence::DeltaRule;
use crate::tensor::TensorType;

impl Builder {
    /// Declares an `F32` tensor that starts as zeros and keeps its contents from run to run.
    pub fn state(&self, name: &str, rows: u32, cols: u32) -> State<'_> {
        self.typed_state(name, TensorType::new(DType::F32, rows, cols))
    }

    /// Declares an `F16` KV cache of `pages` pages for one attention layer.
    pub fn kv_pool(&self, name: &str, pages: u32, kv_heads: u32, head_dim: u32) -> KvPool<'_> {
        self.pool(name, pages, Paging::new(kv_heads, head_dim))
    }

    /// Declares a KV cache of any type, with or without a window.
    pub fn pool(&self, name: &str, pages: u32, paging: Paging) -> KvPool<'_> {
        KvPool { state: self.typed_state(name, TensorType::new(paging.dtype, pages, paging.page_cols())), paging }
    }

    fn typed_state(&self, name: &str, ty: TensorType) -> State<'_> {
        let version = self.declare(name, ty, Origin::State);
        State { id: StateId(version.view.tensor), version }
    }
}

/// One version of a state. Updating it gives the next version; using this one after that is a mistake.
#[derive(Clone, Copy)]
pub struct State<'g> {
    id: StateId,
    version: Tensor<'g>,
}

impl<'g> State<'g> {
    /// The name by which a session snapshots and restores the state.
    pub fn id(self) -> StateId {
        self.id
    }

    /// This version's contents.
    pub fn value(self) -> Tensor<'g> {
        self.version
    }

    /// Replaces the rows that `indices` names; see [`Op::SetRows`].
    pub fn set_rows(self, values: Tensor<'g>, indices: Tensor<'g>) -> Self {
        Self { version: self.version.builder.apply(Op::SetRows, &[self.version, values, indices]), ..self }
    }

    /// The next version, and the result of an [`Op::CausalConv`].
    pub fn convolve(
        self,
        x: Tensor<'g>,
        taps: Tensor<'g>,
        activation: Option<Activation>,
        at: TokenSlots<'g>,
    ) -> (Self, Tensor<'g>) {
        self.advance(Op::CausalConv { activation }, &[self.version, x, taps, at.slots, at.positions])
    }

    /// The next version, and the result of an [`Op::DeltaRule`].
    pub fn delta_rule(
        self,
        rule: DeltaRule,
        [qkv, a, b]: [Tensor<'g>; 3],
        rates: Tensor<'g>,
        at: TokenSlots<'g>,
    ) -> (Self, Tensor<'g>) {
        self.advance(Op::DeltaRule(rule), &[self.version, qkv, a, b, rates, at.slots, at.positions])
    }

    fn advance(self, op: Op, inputs: &[Tensor<'g>]) -> (Self, Tensor<'g>) {
        let (version, result) = self.version.builder.update(op, inputs);
        (Self { version, ..self }, result)
    }
}

/// Where the tokens of a step are for a recurrent [`Op`].
#[derive(Clone, Copy)]
pub struct TokenSlots<'g> {
    /// Each token's row of the state.
    pub slots: Tensor<'g>,
    /// Each token's position in its sequence.
    pub positions: Tensor<'g>,
}

/// Where the tokens of a step are in their sequences; see [`Paging`].
#[derive(Clone, Copy)]
pub struct TokenPlaces<'g> {
    /// A row of page numbers for each sequence.
    pub pages: Tensor<'g>,
    /// Each token's row of `pages`.
    pub sequences: Tensor<'g>,
    /// Each token's position in its sequence.
    pub positions: Tensor<'g>,
}

/// One version of a layer's paged KV cache.
#[derive(Clone, Copy)]
pub struct KvPool<'g> {
    state: State<'g>,
    paging: Paging,
}

impl<'g> KvPool<'g> {
    /// The name by which a session snapshots and restores the pool.
    pub fn id(self) -> StateId {
        self.state.id
    }

    /// This version, as an input for [`Builder::apply`].
    pub fn value(self) -> Tensor<'g> {
        self.state.version
    }

    /// Stores the tokens' keys and values; see [`Op::KvWrite`].
    pub fn write(self, keys: Tensor<'g>, values: Tensor<'g>, at: TokenPlaces<'g>) -> Self {
        let inputs = [self.state.version, keys, values, at.pages, at.sequences, at.positions];
        let version = keys.builder.apply(Op::KvWrite(self.paging), &inputs);
        Self { state: State { version, ..self.state }, ..self }
    }

    /// Causal attention over what the pool holds; see [`Op::Attention`].
    pub fn attend(self, queries: Tensor<'g>, at: TokenPlaces<'g>, scale: f32) -> Tensor<'g> {
        let op = Op::Attention { paging: self.paging, scale, output: AttentionOutput::Whole };
        queries.builder.apply(op, &[queries, self.state.version, at.pages, at.sequences, at.positions])
    }
}
