//! Measures a device's [`Rates`] by running small graphs on it, as any program would.

use std::cell::OnceCell;
use std::time::Instant;

use raddle_backend::{BufferSpec, Usage};
use raddle_ir::{Blob, DType, Extents, Graph};

use super::Rates;
use super::probes::{Blocks, PROMPT, WIDTH, attentions, noise, trifles};
use crate::error::Error;
use crate::executor::{Session, SessionOptions, copy};
use crate::machine::{DeviceId, Machine};
use crate::planner::Planner;
use crate::seat::Seat;

/// A run that takes this long is exact enough, and is not made larger.
const ENOUGH_SECONDS: f64 = 0.02;

/// Each measurement is repeated for this long, which also lets a GPU raise its clocks.
const REPEAT_SECONDS: f64 = 0.1;

/// The probes for a rate, as their hidden width and their count. The last one's 1.3 GB are several times what a
/// server's last cache holds.
const SIZES: [(u32, u32); 4] = [(256, 1), (WIDTH, 1), (3 * WIDTH, 2), (3 * WIDTH, 13)];

/// Matmuls in the probe for a launch, and turns in that for a hand-over.
const TRIFLES: u32 = 32;
const TURNS: u32 = 16;

/// Measures `device` in a few seconds, with about `room` bytes of memory at most. What cannot be measured, such as the
/// disk or an op that the device lacks, stays as the machine has it.
pub fn calibrate(machine: &Machine, device: DeviceId, room: u64) -> Result<Rates, Error> {
    let (bench, known) = (Bench { machine, device, room }, *machine.rates(device));
    let (home, is_host) = (Seat::Loaded(device), machine.capabilities(device).runs_on_host);
    let (Some(one), Some(many)) = (bench.time(&trifles(1)?, |_| home)?, bench.time(&trifles(1 + TRIFLES)?, |_| home)?)
    else {
        return Ok(known);
    };
    let launch = (many - one).max(0.0) / f64::from(TRIFLES);
    // A lone run wakes the device, and then the host.
    let hand_over = ((one - launch) / 2.0).max(bench.turn()?.unwrap_or(0.0) - launch).max(0.0);

    let blocks = |dtypes, seat, tokens| bench.blocks(dtypes, seat, tokens, one, launch);
    let quantized = [DType::Q4_K, DType::Q6_K];
    let bandwidth = blocks(quantized, home, 1)?.unwrap_or(known.bandwidth);
    let file_bandwidth = if is_host { blocks(quantized, Seat::Mapped(device), 1)? } else { None };
    let rates = Rates {
        bandwidth,
        // The home layout is never the slower; only a busy machine makes it seem so.
        file_bandwidth: file_bandwidth.unwrap_or(0.6 * bandwidth).min(0.99 * bandwidth),
        arithmetic: blocks(quantized, home, PROMPT)?.unwrap_or(known.arithmetic),
        float_arithmetic: blocks([DType::F16; 2], home, PROMPT)?.unwrap_or(known.float_arithmetic),
        attention: bench.attention(one)?.unwrap_or(known.attention),
        link: bench.link(one)?.unwrap_or(known.link),
        launch: 1e6 * launch,
        hand_over: 1e6 * hand_over,
    };
    Ok(rates.rounded())
}

/// Billions of `work` a second, of a run that took `seconds` with its `overhead`.
fn rate(work: f64, seconds: f64, overhead: f64) -> f64 {
    1e-9 * work / (seconds - overhead).max(seconds / 4.0)
}

/// The median time of the runs that fit in [`REPEAT_SECONDS`], after one that warms up.
fn typical(mut run: impl FnMut() -> Result<(), Error>) -> Result<f64, Error> {
    run()?;
    let mut times: Vec<f64> = Vec::new();
    while times.iter().sum::<f64>() < REPEAT_SECONDS {
        let start = Instant::now();
        run()?;
        times.push(start.elapsed().as_secs_f64());
    }
    times.sort_unstable_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

struct Bench<'a> {
    machine: &'a Machine,
    device: DeviceId,
    room: u64,
}

impl Bench<'_> {
    /// The time of a run with each stage in the `seat` for its name, if they can run there.
    fn time(&self, graph: &Graph, seat: impl Fn(&str) -> Seat) -> Result<Option<f64>, Error> {
        let seats = Vec::from_iter(graph.stages().iter().map(|name| seat(name)));
        let planner = match Planner::seated(graph, self.machine, seats.clone(), Extents::ONES) {
            Err(Error::Unsupported { .. }) => return Ok(None),
            planner => planner?,
        };
        if !planner.placed.nodes().all(|(_, node, device)| device == seats[node.stage.index()].device()) {
            return Ok(None);
        }
        let mut session = Session::new(planner, SessionOptions { slots: 1, ..SessionOptions::default() })?;
        let class = session.prepare(Extents::ONES)?;
        typical(|| session.begin(class, Extents::ONES)?.submit().and_then(|_| session.drain())).map(Some)
    }

    /// GB/s of weights for one token, or GOP/s for more, by the largest probe that fits and is quick enough.
    fn blocks(&self, dtypes: [DType; 2], seat: Seat, tokens: u32, one: f64, launch: f64) -> Result<Option<f64>, Error> {
        let mut found = None;
        let sizes = SIZES.map(|(hidden, count)| Blocks { dtypes, hidden, count, has_interludes: false });
        let activations = |blocks: &Blocks| 16 * u64::from(tokens) * u64::from(WIDTH + blocks.hidden);
        for blocks in sizes.into_iter().filter(|blocks| blocks.bytes() + activations(blocks) <= self.room) {
            // Weights that are copied to the device may share their source.
            let source = OnceCell::<Blob>::new();
            let shared = |bytes| source.get_or_init(|| noise(2 * (WIDTH * blocks.hidden) as usize)).slice(0..bytes);
            let matrix = |bytes| {
                matches!(seat, Seat::Loaded(_)).then(|| shared(bytes)).flatten().unwrap_or_else(|| noise(bytes))
            };
            let Some(seconds) = self.time(&blocks.graph(tokens, matrix)?, |_| seat)? else { break };
            let work =
                if tokens == 1 { blocks.bytes() as f64 } else { 2.0 * f64::from(tokens) * blocks.weights() as f64 };
            found = Some(rate(work, seconds, one + launch * f64::from(blocks.dispatches() - 1)));
            if seconds > ENOUGH_SECONDS {
                break;
            }
        }
        Ok(found)
    }

    /// How much longer the processor takes over a block if a GPU has a turn after it. That is the way there and back,
    /// and all that the processor's threads lose by waiting.
    fn turn(&self) -> Result<Option<f64>, Error> {
        let is_host = |device: &DeviceId| self.machine.capabilities(*device).runs_on_host;
        let Some(host) = self.machine.ids().find(is_host).filter(|_| !is_host(&self.device)) else { return Ok(None) };
        let blocks = Blocks { dtypes: [DType::Q4_K; 2], hidden: WIDTH, count: TURNS, has_interludes: true };
        let source = OnceCell::new();
        let graph = blocks.graph(1, |bytes| source.get_or_init(|| noise(bytes)).clone())?;
        let in_turns = |stage: &str| if stage == "interlude" { Seat::Loaded(self.device) } else { Seat::Mapped(host) };
        let times = self.time(&graph, in_turns)?.zip(self.time(&graph, |_| Seat::Mapped(host))?);
        Ok(times.map(|(in_turns, alone)| (in_turns - alone) / f64::from(TURNS)))
    }

    fn attention(&self, overhead: f64) -> Result<Option<f64>, Error> {
        let mut found = None;
        for (depth, count) in [(0, 1), (2048, 1), (2048, 16)].into_iter().filter(|_| self.room >= 64 << 20) {
            let Some(seconds) = self.time(&attentions(depth, count)?, |_| Seat::Loaded(self.device))? else { break };
            let operations = 4.0 * f64::from(PROMPT * WIDTH) * f64::from((depth + PROMPT / 2) * count);
            found = Some(rate(operations, seconds, overhead));
            if seconds > ENOUGH_SECONDS {
                break;
            }
        }
        Ok(found)
    }

    /// The rate of a copy from the memory in which streamed weights would lie.
    fn link(&self, overhead: f64) -> Result<Option<f64>, Error> {
        let device = &self.machine[self.device];
        let capabilities = device.info().capabilities;
        let bytes = (self.room / 4).min(256 << 20).min(capabilities.allocation_limit) / 4 * 4;
        if !Seat::can_stream_to(&capabilities) || bytes == 0 {
            return Ok(None);
        }
        let allocate = |usage| device.allocate(BufferSpec { name: "probe".to_owned(), bytes, usage });
        let (from, to) = (allocate(Usage::Readback)?, allocate(Usage::Work)?);
        let mut guard = from.write(0..bytes)?;
        guard.fill(1);
        guard.finish()?;
        // Dropping a program waits for it.
        let seconds = typical(|| copy(device, (&from, 0), (&to, 0), bytes).map(drop))?;
        Ok(Some(rate(bytes as f64, seconds, overhead)))
    }
}
