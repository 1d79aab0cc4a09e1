//! Mixtures of experts, as two matmuls with a row of the scratch for each slot between them.
//!
//! A *slot* is one choice of one token. While few slots share an expert, each streams its own in two launches. Beyond
//! that they are sorted by expert and multiplied in tiles, and a last launch adds up each token's.

use raddle_ir::{DType, Epilogue, Mixture, MixtureInputs, Mode, Operand, Projection, Segment, TensorType, Weighting};

use super::{MatMul, Routing, stream, tiles, tiling};
use crate::draft::{Draft, MAX_ITERATIONS, Site, Target};
use crate::launch::{Launch, Lowered};
use crate::shader::wgsl;

/// The most choices of a token and experts of a layer, which bound the shaders' length and loops.
const MAX_CHOICES: u32 = 64;
const MAX_EXPERTS: u32 = 2000;

pub(crate) fn lower(target: Target<'_>, mixture: &Mixture) -> Option<Lowered> {
    let choices = Choices { target, mixture, roles: mixture.roles((0..).map(Site::Operand))? };
    if choices.count() > MAX_CHOICES || choices.experts() > MAX_EXPERTS {
        return None;
    }
    let sorts = choices.slots() > choices.experts();
    sorts.then(|| choices.by_expert()).flatten().or_else(|| choices.by_slot())
}

/// Where the table that `sort_slots.wgsl` writes lies in the scratch, in vectors.
#[derive(Clone, Copy)]
pub(super) struct Sorted {
    /// The most slots in a batch.
    pub tokens: u32,
    /// The most batches.
    pub batches: u32,
    start: u32,
}

impl Sorted {
    pub fn add(&self, draft: &mut Draft<'_>) {
        draft.set("BATCHES_AT", self.start).set("ORDER_AT", self.start + self.batches);
    }
}

/// A mixture's operands.
pub(super) struct Choices<'a> {
    target: Target<'a>,
    mixture: &'a Mixture,
    roles: MixtureInputs<Site>,
}

impl Choices<'_> {
    /// Choices of each token.
    pub fn count(&self) -> u32 {
        self.target.cols(self.roles.choices)
    }

    /// Experts in the matrices.
    pub fn held(&self) -> u32 {
        self.mixture.held
    }

    /// Experts in the layer.
    fn experts(&self) -> u32 {
        self.target.cols(self.roles.logits)
    }

    fn slots(&self) -> u32 {
        self.target.rows(self.roles.x).saturating_mul(self.count())
    }

    /// A row for each slot, as wide as `like`.
    fn for_slots(&self, like: Site) -> Site {
        let ty = TensorType::new(DType::F32, self.target.operand(self.roles.x).ty.rows, self.target.cols(like));
        Site::Slots { like: Operand { ty, first_col: 0, stride: ty.cols, home: None }, choices: self.count() }
    }

    /// The size of those rows, in whole cache lines of vectors.
    fn slot_vectors(&self, like: Site) -> Option<u32> {
        let vectors = (u64::from(self.slots()) * u64::from(self.target.cols(like))).div_ceil(32) * 8;
        Target::scratch(vectors).map(|_| vectors as u32)
    }

    fn first<'m>(&'m self, routing: Routing<'m>) -> MatMul<'m> {
        let MixtureInputs { x, norm, gate, up, down, .. } = self.roles;
        let segments = [gate, up].map(|matrix| Segment { matrix, bias: None }).into();
        let epilogue = Epilogue::Gate(self.mixture.activation);
        let roles = Projection { x, norm, segments, epilogue, residual: None, factor: None };
        MatMul::new(self.target, roles, self.for_slots(down), routing)
    }

    fn second<'m>(&'m self, routing: Routing<'m>) -> MatMul<'m> {
        let MixtureInputs { x, down, residual, .. } = self.roles;
        let (out, residual) = match routing {
            Routing::Gather(_) => (Site::Operand(self.target.kernel.inputs), residual),
            _ => (self.for_slots(x), None),
        };
        let segments = vec![Segment { matrix: down, bias: None }];
        let epilogue = if residual.is_some() { Epilogue::Residual } else { Epilogue::None };
        let roles = Projection { x: self.for_slots(down), norm: None, segments, epilogue, residual, factor: None };
        MatMul::new(self.target, roles, out, routing)
    }

    fn by_slot(&self) -> Option<Lowered> {
        let hidden = Lowered { scratch_bytes: 16 * u64::from(self.slot_vectors(self.roles.down)?), launches: vec![] };
        let first = stream::lower(&self.first(Routing::Spread(self)))?;
        Some(hidden.then(first).then(stream::lower(&self.second(Routing::Gather(self)))?))
    }

    fn by_expert(&self) -> Option<Lowered> {
        // Experts are chosen unevenly, and a second batch for a few slots more would read the weights again.
        let mean = self.slots().div_ceil(self.experts());
        let [first, second] = [self.first(Routing::Spread(self)), self.second(Routing::Spread(self))];
        let tokens = tiling::batch_slots(&[&first, &second], mean + 2 * mean.isqrt())?;
        let batches = (self.slots().checked_add(self.held() * (tokens - 1))? / tokens).min(self.slots());
        // The second matmul's results replace its input, which it has staged by then.
        let start = self.slot_vectors(self.roles.down)?.max(self.slot_vectors(self.roles.x)?);
        let sorted = Sorted { tokens, batches, start };
        let free = start.checked_add(batches + self.slots().div_ceil(4))?.next_multiple_of(8);
        let routing = Routing::Grouped(self, sorted);
        let [first, second] = [self.first(routing), self.second(routing)].map(|matmul| MatMul { free, ..matmul });
        Some(
            Lowered::from(self.sort(sorted)?)
                .then(tiles::lower(&first)?)
                .then(tiles::lower(&second)?)
                .then(self.mix()?),
        )
    }

    /// Adds `held_expert()`.
    pub fn add(&self, draft: &mut Draft<'_>) {
        self.add_choices(draft).set("WEIGHS", false);
    }

    /// Adds `held_expert()` and `slot_weight()`.
    pub fn add_weighted(&self, draft: &mut Draft<'_>) {
        self.add_choices(draft).set("WEIGHS", true).input("logits", self.roles.logits);
        draft.set("AMONG_CHOSEN", self.mixture.weighting == Weighting::Chosen).set("SCALED", self.mixture.scaled);
        if let Some(scales) = self.roles.scales {
            draft.input("expert_scales", scales);
        }
    }

    fn add_choices<'d, 't>(&self, draft: &'d mut Draft<'t>) -> &'d mut Draft<'t> {
        draft.include(wgsl!("choices")).operand("choices", self.roles.choices, "vec4<u32>");
        draft.view("choices", &self.target.operand(self.roles.choices)).set("FIRST_EXPERT", self.mixture.first)
    }

    fn sort(&self, sorted: Sorted) -> Option<Launch> {
        let (features, held) = (self.target.features, self.held());
        let threads = features.threads(self.slots().max(held).next_power_of_two().clamp(64, 1024));
        let iterations = 3 * self.slots().div_ceil(threads) + held.div_ceil(threads) * held + sorted.batches;
        if iterations > MAX_ITERATIONS || 8 * held + 48 > features.shared_bytes {
            return None;
        }
        let mut draft = self.target.draft(wgsl!("sort_slots"), threads);
        self.add(&mut draft);
        sorted.add(&mut draft);
        draft.scratch("table", "u32", Mode::Write).set("EXPERTS", held);
        draft.set("TILE_TOKENS", sorted.tokens).set("BATCHES", sorted.batches);
        draft.launch(1)
    }

    fn mix(&self) -> Option<Launch> {
        let (target, width) = (self.target, self.target.cols(self.roles.x));
        let threads = target.features.threads(width.div_ceil(4).next_power_of_two().min(256));
        let mut draft = target.draft(wgsl!("mix_slots"), threads);
        self.add_weighted(&mut draft);
        draft.input("slots", self.for_slots(self.roles.x)).result_in_quads([width].into_iter());
        if let Some(residual) = self.roles.residual {
            draft.input("residual", residual);
        }
        draft.set("RESIDUAL", self.mixture.residual).set("EXPERTS", self.held());
        draft.launch(target.rows(self.roles.x))
    }
}
