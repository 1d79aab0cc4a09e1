//! The parts of a layer through which a token sees earlier ones, and the states that they keep.

use raddle_ir::{
    Activation, Blob, DType, DeltaRule, ExtentId, InputId, KvPool, Paging, Pairing, StateId, Tensor, TokenPlaces,
    TokenSlots,
};

use super::cache::CacheSize;
use super::layer::Decoder;
use crate::config::{Mixer, Recurrent};
use crate::rope::Rope;
use crate::weights::{Attention, DeltaNet, MixerWeights, Norm};

/// What the mixers of all layers share.
pub(super) struct Mixers<'g> {
    decoder: Decoder<'g>,
    full: Span<'g>,
    sliding: Option<Span<'g>>,
    slots: Option<(InputId, Tensor<'g>)>,
    slot_count: u32,
    pub rewind: Option<u32>,
    pub kv_pools: Vec<StateId>,
}

/// What the layers with one kind of attention share.
#[derive(Clone, Copy)]
struct Span<'g> {
    paging: Paging,
    pages: u32,
    places: TokenPlaces<'g>,
    angles: Option<(Tensor<'g>, Pairing)>,
    /// The pool of the last such layer that has one.
    pool: Option<KvPool<'g>>,
}

impl<'g> Mixers<'g> {
    pub fn new(decoder: Decoder<'g>, cache: CacheSize, tokens: ExtentId, places: TokenPlaces<'g>) -> Self {
        let Decoder { g, config } = decoder;
        let span = |name: &str, kind: Mixer, rope: &Rope| {
            let (kv_heads, head_dim) = config.heads_of(kind);
            let angles = (rope.width > 0).then(|| {
                let frequencies = Blob::new(rope.frequencies(cache.reach()));
                let table = places.positions.rope_table(g.weight(name, DType::F32, 1, rope.width / 2, frequencies));
                (if rope.amplitude == 1.0 { table } else { table.scale(rope.amplitude) }, rope.pairing)
            });
            let paging = Paging { dtype: cache.dtype, ..Paging::new(kv_heads, head_dim) };
            Span { paging, pages: cache.pages, places, angles, pool: None }
        };
        let full = span("rope_frequencies", Mixer::Full, &config.rope);

        let sliding = config.sliding.as_ref().filter(|_| config.mixers.contains(&Mixer::Sliding));
        let rings = sliding.and_then(|sliding| cache.rings(sliding.window));
        let rewind = if config.mixers.contains(&Mixer::Recurrent) { Some(0) } else { rings.map(|rings| rings.rewind) };
        let slots = rewind.map(|_| g.input("slots", DType::U32, tokens, 1));
        let sliding = sliding.map(|sliding| {
            let mut span = span("sliding_rope_frequencies", Mixer::Sliding, &sliding.rope);
            span.paging.window = Some(sliding.window).filter(|&window| window < cache.reach());
            if let (Some(rings), Some((_, slots))) = (rings, slots) {
                let pages = g.weight("rings", DType::U32, cache.slots, cache.pages_per_sequence, rings.table(cache));
                (span.pages, span.places) = (rings.pages, TokenPlaces { pages, sequences: slots, ..places });
            }
            span
        });
        Self { decoder, full, sliding, slots, slot_count: cache.slots, rewind, kv_pools: Vec::new() }
    }

    pub fn slot_input(&self) -> Option<InputId> {
        self.slots.map(|(input, _)| input)
    }

    /// From here on, the layers have only the `wanted` tokens, and store nothing.
    pub fn keep_tokens(&mut self, wanted: Tensor<'g>) {
        let positions = self.full.places.positions.rows(wanted);
        for span in std::iter::once(&mut self.full).chain(&mut self.sliding) {
            span.places = TokenPlaces { sequences: span.places.sequences.rows(wanted), positions, ..span.places };
            span.angles = span.angles.map(|(table, pairing)| (table.rows(wanted), pairing));
        }
    }

    /// The heads side by side, before the output matrix.
    pub fn mix(&mut self, x: Tensor<'g>, weights: &MixerWeights, layer: u32) -> Tensor<'g> {
        match weights {
            MixerWeights::Attention(attention) => self.attention(x, attention, layer),
            MixerWeights::DeltaNet(net) => self.delta_net(x, net, layer),
        }
    }

    fn attention(&mut self, x: Tensor<'g>, weights: &Attention, layer: u32) -> Tensor<'g> {
        let decoder = self.decoder;
        let span = self.sliding.as_mut().filter(|_| weights.kind == Mixer::Sliding).unwrap_or(&mut self.full);
        let Span { paging, pages, places, angles, .. } = *span;
        let rotate = |heads: Tensor<'g>, norm: Option<&Norm>| {
            let heads = decoder.optional_norm(heads, norm);
            angles.map_or(heads, |(table, pairing)| heads.partial_rope(table, pairing, paging.head_dim))
        };
        let mut project = decoder.projector(x);
        let q = project(&weights.query);
        if let Some(memory) = &weights.memory {
            let k = project(&memory.key);
            let v = decoder.optional_norm(memory.value.as_ref().map_or(k, &mut project), memory.value_norm.as_ref());
            let pool = decoder.g.pool(&format!("kv{layer}"), pages, paging);
            self.kv_pools.push(pool.id());
            span.pool = Some(pool.write(rotate(k, memory.key_norm.as_ref()), v, places));
        }
        let gate = weights.gate.as_ref().map(project);
        let pool = span.pool.expect("checked settings give each kind of layer a pool before one shares it");
        let heads = pool.attend(rotate(q, weights.query_norm.as_ref()), places, decoder.config.attention_scale);
        gate.map_or(heads, |gate| gate.activate(Activation::Sigmoid) * heads)
    }

    fn delta_net(&self, x: Tensor<'g>, net: &DeltaNet, layer: u32) -> Tensor<'g> {
        let (decoder, Recurrent { key_heads, key_dim, value_heads, value_dim, taps }) = (self.decoder, net.sizes);
        let rule = DeltaRule { key_heads, key_dim, value_heads, value_dim, sharing: net.sharing };
        let (_, slots) = self.slots.expect("a recurrent layer makes the graph have slots");
        let at = TokenSlots { slots, positions: self.full.places.positions };
        let state = |name: &str, cols: u32| decoder.g.state(&format!("{name}{layer}"), self.slot_count, cols);

        let [qkv, gate, step, strength] = [&net.qkv, &net.gate, &net.step, &net.strength].map(decoder.projector(x));
        let recent = state("recent", (taps - 1) * net.taps.cols);
        let (_, qkv) = recent.convolve(qkv, decoder.matrix(&net.taps), Some(Activation::Silu), at);
        let memory = state("memory", rule.state_cols());
        let (_, heads) = memory.delta_rule(rule, [qkv, step, strength], decoder.matrix(&net.rates), at);
        gate.silu() * decoder.norm(heads, &net.norm)
    }
}
