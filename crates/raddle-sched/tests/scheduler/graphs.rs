//! Random graphs with views, in-place state and indirect accesses, and random inputs for them.

use fastrand::Rng;
use proptest::prelude::*;
use raddle_ir::{
    Activation, Blob, Builder, DType, Experts, ExtentId, Extents, Graph, InputId, KvPool, Pairing, Rows, State,
    StateId, Tensor, TokenPlaces, TokenSlots, Weighting,
};
use raddle_sim::Value;

pub const MAX_NODES: usize = 200;
const TOKENS: ExtentId = ExtentId::new(0);
const PICKS: ExtentId = ExtentId::new(1);
/// The capacities of the size classes. The last is the limit.
pub const CLASSES: [Extents; 2] = [Extents::ONES, Extents([5, 3, 1, 1])];
const STATE_ROWS: u32 = 6;
const TABLE_ROWS: u32 = 40;
const WIDTHS: [u32; 4] = [4, 8, 8, 32];
/// The most nodes that one gene adds, with their outputs' copies.
const GENE_NODES: usize = 9;

/// One piece of a graph. The choices pick among whatever exists by then, so that any list is a graph, and shrinks.
#[derive(Clone, Copy, Debug)]
pub struct Gene {
    kind: u8,
    choices: [u8; 3],
}

/// Lists of genes. Most are short, because small graphs reach corner cases sooner and cost less.
pub fn genes() -> impl Strategy<Value = Vec<Gene>> {
    let gene = || (0u8..17, any::<[u8; 3]>()).prop_map(|(kind, choices)| Gene { kind, choices });
    prop_oneof![
        24 => prop::collection::vec(gene(), 1..12),
        7 => prop::collection::vec(gene(), 12..32),
        1 => prop::collection::vec(gene(), 32..160),
    ]
}

/// A graph and what a run needs to know about it.
pub struct Sample {
    pub graph: Graph,
    inputs: [InputId; 6],
    /// The states that some node uses, each with its number of rows.
    pub states: Vec<(StateId, u32)>,
}

#[derive(Clone, Copy)]
struct Item<'g> {
    tensor: Tensor<'g>,
    rows: Rows,
    is_used: bool,
}

struct Grower<'g> {
    g: &'g Builder,
    rng: Rng,
    items: Vec<Item<'g>>,
    states: [State<'g>; 2],
    pools: [KvPool<'g>; 2],
    ids: Tensor<'g>,
    picks: Tensor<'g>,
    places: TokenPlaces<'g>,
    weights: usize,
    /// At least as many as the graph has.
    nodes: usize,
}

impl Sample {
    pub fn new(genes: &[Gene]) -> Self {
        let g = Builder::new();
        let (tokens, picked) = (g.extent("tokens"), g.extent("picks"));
        let (x_id, x) = g.input("x", DType::F32, tokens, 8);
        let index = |name: &str, rows: Rows, cols: u32| g.input(name, DType::U32, rows, cols);
        let (ids, picks) = (index("ids", tokens.into(), 1), index("picks", picked.into(), 1));
        let (pages, sequences) = (index("pages", 2.into(), 2), index("sequences", tokens.into(), 1));
        let positions = index("positions", tokens.into(), 1);
        let mut grower = Grower {
            g: &g,
            rng: Rng::with_seed(genes.len() as u64),
            items: vec![Item { tensor: x, rows: tokens.into(), is_used: false }],
            states: ["state0", "state1"].map(|name| g.state(name, STATE_ROWS, 8)),
            pools: ["pool0", "pool1"].map(|name| g.kv_pool(name, 4, 1, 2)),
            ids: ids.1,
            picks: picks.1,
            places: TokenPlaces { pages: pages.1, sequences: sequences.1, positions: positions.1 },
            weights: 0,
            nodes: 1,
        };
        for (index, gene) in genes.iter().enumerate() {
            if gene.choices[2] % 3 != 0 {
                g.stage(&format!("stage{index}"));
            }
            if grower.nodes + GENE_NODES <= MAX_NODES {
                grower.grow(*gene);
            }
        }
        grower.items.iter().filter(|item| !item.is_used).for_each(|item| _ = g.output(item.tensor));
        let states = grower.states.map(|state| (state.id(), STATE_ROWS)).into_iter();
        let mut states: Vec<(StateId, u32)> = states.chain(grower.pools.map(|pool| (pool.id(), 4))).collect();
        let inputs = [x_id, ids.0, picks.0, pages.0, sequences.0, positions.0];
        let graph = g.finish().unwrap();
        let consumers = graph.consumers();
        states.retain(|(state, _)| !consumers[state.0.index()].is_empty());
        Self { graph, inputs, states }
    }

    /// Inputs for a run of random size within `capacity`. Some indices miss on purpose.
    pub fn random_run(&self, rng: &mut Rng, capacity: Extents) -> (Extents, Vec<(InputId, Value)>) {
        let (tokens, picks) = (rng.u32(1..=capacity[TOKENS]), rng.u32(1..=capacity[PICKS]));
        let x = Value::random(rng, DType::F32, tokens as usize, 8, 1.0);
        let mut column = |rows: u32, draw: fn(&mut Rng) -> u32| {
            Value::from_indices(1, &(0..rows).map(|_| draw(rng)).collect::<Vec<_>>())
        };
        let values = [
            x,
            column(tokens, |rng| if rng.bool() { rng.u32(..=STATE_ROWS) } else { rng.u32(..=TABLE_ROWS) }),
            column(picks, |rng| rng.u32(..=STATE_ROWS)),
            Value::from_indices(2, &[2, 0, 1, 3]),
            column(tokens, |rng| rng.u32(..2)),
            column(tokens, |rng| rng.u32(..4) + if rng.u8(..8) == 0 { 64 } else { 0 }),
        ];
        (Extents::ONES.with(TOKENS, tokens).with(PICKS, picks), self.inputs.into_iter().zip(values).collect())
    }
}

impl<'g> Grower<'g> {
    fn weight(&mut self, rows: u32, cols: u32) -> Tensor<'g> {
        let dtype = if rows > 1 && cols == 32 { DType::WEIGHTS[self.rng.usize(..6)] } else { DType::F32 };
        let scale = if rows > 1 { (cols as f32).sqrt().recip() } else { 1.0 };
        let value = Value::random(&mut self.rng, dtype, rows as usize, cols as usize, scale);
        self.weights += 1;
        self.g.weight(&format!("w{}", self.weights), dtype, rows, cols, Blob::new(value.bytes))
    }

    /// One of the items that `suits`, counting back from the newest. Half of all choices fall on the last few.
    fn take(&mut self, choice: u8, suits: impl Fn(&Item) -> bool) -> Option<Item<'g>> {
        let count = self.items.iter().filter(|item| suits(item)).count();
        let back = usize::from(if choice < 128 { choice % 3 } else { choice }).checked_rem(count)?;
        let item = self.items.iter_mut().rev().filter(|item| suits(item)).nth(back)?;
        item.is_used = true;
        Some(*item)
    }

    fn put(&mut self, tensor: Tensor<'g>, rows: Rows, nodes: usize) {
        self.items.push(Item { tensor, rows, is_used: false });
        self.nodes += nodes;
    }

    /// `cols` columns of an item that has `rows` rows and is wide enough.
    fn part(&mut self, choice: u8, rows: Rows, cols: u32) -> Option<Tensor<'g>> {
        let tensor = self.take(choice, |item| item.rows == rows && item.tensor.cols() >= cols)?.tensor;
        Some(tensor.columns(u32::from(choice) % (tensor.cols() - cols + 1), cols))
    }

    fn grow(&mut self, Gene { kind, choices: [a, b, c] }: Gene) -> Option<()> {
        let (tokens, width, which) = (Rows::from(TOKENS), WIDTHS[usize::from(b) % 4], usize::from(c) % 2);
        let first =
            |grower: &mut Self| grower.take(a, |_| true).map(|item| (item.tensor, item.rows, item.tensor.cols()));
        let (tensor, rows, nodes) = match kind {
            0 => first(self).map(|(x, rows, _)| (if b % 2 == 0 { x.silu() } else { x.relu() }, rows, 1))?,
            1 | 2 => {
                let (x, rows, cols) = first(self)?;
                let other = self.part(b, rows, cols)?;
                (if kind == 1 { x + other } else { x * other }, rows, 1)
            }
            3 => first(self).map(|(x, rows, cols)| (x.matmul(self.weight(width, cols)), rows, 1))?,
            4 => first(self).map(|(x, rows, cols)| (x.rms_norm(self.weight(1, cols), 1e-3), rows, 1))?,
            5 => first(self)
                .map(|(x, rows, cols)| (x.columns(u32::from(b) % cols.div_ceil(2), cols.div_ceil(2)), rows, 1))?,
            6 => {
                let (x, rows, _) = first(self)?;
                (x.columns(0, x.cols().min(24)).concat(self.part(b, rows, 1)?), rows, 1)
            }
            7 => (first(self)?.0.rows(self.picks), PICKS.into(), 1),
            8 => {
                let table = self.weight(TABLE_ROWS, width);
                let rows = table.rows(self.ids);
                (if which == 0 { rows } else { rows.matmul(table) }, tokens, 2)
            }
            9 if b % 4 == 2 => {
                let (x, taps) = (self.part(a, tokens, 4)?, self.weight(3, 4));
                let at = TokenSlots { slots: self.ids, positions: self.places.positions };
                let (state, sums) = self.states[which].convolve(x, taps, None, at);
                self.states[which] = state;
                (sums, tokens, 1)
            }
            9 => {
                let (rows, indices) = if b % 2 == 0 { (tokens, self.ids) } else { (PICKS.into(), self.picks) };
                self.states[which] = self.states[which].set_rows(self.part(a, rows, 8)?, indices);
                (self.states[which].value().rows(self.picks), PICKS.into(), 2)
            }
            10 => match (self.states[which].value(), b % 3) {
                (state, 0) => (state.rows(self.ids), tokens, 1),
                (state, 1) => (state.matmul(self.weight(width, 8)), STATE_ROWS.into(), 1),
                (state, _) => (self.part(a, tokens, 8)?.matmul(state), tokens, 1),
            },
            11 => {
                let [q, k, v] = [(a, 4), (b, 2), (c, 2)].map(|(choice, cols)| self.part(choice, tokens, cols));
                let (mut q, mut k) = (q?, k?);
                if a % 2 == 0 {
                    [q, k] = [q, k].map(|heads| heads.rms_norm(self.weight(1, 2), 1e-3));
                }
                if b % 2 == 0 {
                    let table = self.places.positions.rope_table(self.weight(1, 1));
                    [q, k] = [q, k].map(|heads| heads.rope(table, Pairing::Halves));
                }
                self.pools[which] = self.pools[which].write(k, v?, self.places);
                (self.pools[which].attend(q, self.places, 0.5), tokens, 7)
            }
            12 => {
                let table = self.places.positions.rope_table(self.weight(1, 2));
                (self.part(a, tokens, 8)?.rope(table, [Pairing::Halves, Pairing::Neighbours][which]), tokens, 2)
            }
            13 => {
                let (x, rows, cols) = first(self)?;
                let normal = x.rms_norm(self.weight(1, cols), 1e-3);
                let (gate, up) = (normal.matmul(self.weight(width, cols)), normal.matmul(self.weight(width, cols)));
                let hidden = if which == 0 { gate.silu() * up } else { gate * up.relu() };
                (x + hidden.matmul(self.weight(cols, width)), rows, 7)
            }
            14 => {
                let (x, rows, cols) = first(self)?;
                let normal = x.rms_norm(self.weight(1, cols), 1e-3);
                let (q, k) = (
                    normal.matmul(self.weight(width, cols)) + self.weight(1, width),
                    normal.matmul(self.weight(4, cols)),
                );
                self.put(q.relu(), rows, 5);
                (k.silu(), rows, 1)
            }
            15 => {
                let (x, rows, cols) = first(self)?;
                let normal = x.rms_norm(self.weight(1, cols), 1e-3);
                let logits = normal.matmul(self.weight(5, cols));
                let experts = Experts {
                    gate: self.weight(5 * 4, cols),
                    up: self.weight(5 * 4, cols),
                    down: self.weight(5 * cols, 4),
                    scales: None,
                    activation: Activation::Silu,
                    weighting: [Weighting::Chosen, Weighting::All][which],
                };
                (x + normal.experts(experts, logits, logits.route(2)), rows, 5)
            }
            _ => {
                // An output that other nodes go on to use.
                self.nodes += 1;
                return first(self).map(|(x, ..)| _ = self.g.output(x));
            }
        };
        self.put(tensor, rows, nodes);
        Some(())
    }
}
