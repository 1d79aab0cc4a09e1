//! Measures a device's [`Rates`] by running small graphs on it, as any program would.

use std::cell::OnceCell;
use std::time::{Duration, Instant};

use raddle_backend::{BufferSpec, Usage};
use raddle_ir::{Blob, DType, Extents, Graph};

use super::Rates;
use super::probes::{Blocks, Form, PROMPT, WIDTH, attentions, noise, trifles};
use super::rates::IDLE_SECONDS;
use crate::error::Error;
use crate::executor::{Session, SessionOptions, copy};
use crate::machine::{DeviceId, Machine};
use crate::planner::Planner;
use crate::seat::Seat;

/// A run that takes this long is exact enough, and is not made larger.
const ENOUGH_SECONDS: f64 = 0.02;

/// Each measurement is repeated for this long.
const REPEAT_SECONDS: f64 = 0.15;

/// How long a GPU takes to raise its clocks, after idling while its pipelines were compiled.
const WARM_UP_SECONDS: f64 = 0.4;

/// The probes for a rate, as their hidden width and their count. The last one's 1.3 GB are several times what a
/// server's last cache holds.
const SIZES: [(u32, u32); 4] = [(256, 1), (WIDTH, 1), (3 * WIDTH, 2), (3 * WIDTH, 13)];

/// Matmuls in the probe for a launch, and turns in that for a hand-over.
const TRIFLES: u32 = 32;
const TURNS: u32 = 32;

/// A small model's width, at which a prompt cannot fill a large GPU.
const NARROW: u32 = WIDTH / 2;

/// The chosen experts of a fine-grained mixture, and the hidden width of each.
const EXPERTS: (u32, u32) = (8, 768);

/// As most files have them.
const QUANTIZED: [DType; 2] = [DType::Q4_K, DType::Q6_K];

/// Measures `device` in a few seconds, with about `room` bytes of memory at most. What cannot be measured, such as the
/// disk or an op that the device lacks, stays as the machine has it.
pub fn calibrate(machine: &Machine, device: DeviceId, room: u64) -> Result<Rates, Error> {
    let (bench, known) = (Bench { machine, device, room, one: 0.0, launch: 0.0 }, *machine.rates(device));
    let (home, is_host) = (Seat::Loaded(device), machine.capabilities(device).runs_on_host);
    let trifles = |count| bench.time(&trifles(count)?, Aim::Latency, |_| home);
    let (Some(one), Some(many)) = (trifles(1)?, trifles(1 + TRIFLES)?) else { return Ok(known) };
    let launch = (many - one).max(0.0) / f64::from(TRIFLES);
    let bench = Bench { one, launch, ..bench };

    let reading = bench.largest(QUANTIZED, home, 1)?;
    let bandwidth = reading.map_or(known.bandwidth, Timed::bandwidth);
    let wake = reading.filter(|_| is_host).map_or(Ok(0.0), |awake| bench.wake(awake))?;
    let from_file = if is_host { bench.largest(QUANTIZED, Seat::Mapped(device), 1)? } else { None };
    let (arithmetic, ramp) = bench.arithmetic()?.unwrap_or((known.arithmetic, 0.0));
    let rates = Rates {
        bandwidth,
        // The home layout is never the slower; only a busy machine makes it seem so.
        file_bandwidth: from_file.map_or(0.6 * bandwidth, Timed::bandwidth).min(0.99 * bandwidth),
        arithmetic,
        float_arithmetic: bench
            .largest([DType::F16; 2], home, PROMPT)?
            .map_or(known.float_arithmetic, Timed::arithmetic),
        attention: bench.attention()?.unwrap_or(known.attention),
        link: bench.link()?.unwrap_or(known.link),
        launch: 1e6 * launch,
        ramp: 1e6 * ramp,
        mixture: 0.0,
        wake: 1e6 * wake,
        // A lone run goes there and back too, from a host that sleeps.
        hand_over: 1e6 * (bench.turn()?.unwrap_or(one) - launch).max(0.0) / 2.0,
    };
    let mixture = reading.map_or(Ok(0.0), |dense| bench.mixture(dense.blocks, &rates))?;
    Ok(Rates { mixture: 1e6 * mixture, ..rates }.rounded())
}

/// The part of `seconds` that is not `overhead`.
fn net(seconds: f64, overhead: f64) -> f64 {
    (seconds - overhead).max(seconds / 4.0)
}

/// What a time is wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Aim {
    /// A latency, or a rate that does not depend on the clocks.
    Latency,
    /// A rate at full speed.
    Rate,
    /// The same if the probe takes [long enough](ENOUGH_SECONDS). If not, a larger one follows.
    RateIfSlow,
    /// A rate with a pause before each run, as for another device's long turn.
    RateAfterIdling,
}

impl Aim {
    /// For a probe with `larger` ones left to try.
    fn before(larger: usize) -> Self {
        if larger == 0 { Self::Rate } else { Self::RateIfSlow }
    }
}

struct Bench<'a> {
    machine: &'a Machine,
    device: DeviceId,
    room: u64,
    /// The time of a run of one dispatch with next to no work, and what each further one adds.
    one: f64,
    launch: f64,
}

/// A probe, and the time of its work without the launches.
#[derive(Clone, Copy)]
struct Timed {
    blocks: Blocks,
    seconds: f64,
}

impl Timed {
    /// GB/s of weights, for one token.
    fn bandwidth(self) -> f64 {
        1e-9 * self.blocks.bytes() as f64 / self.seconds
    }

    /// GOP/s, for a prompt.
    fn arithmetic(self) -> f64 {
        1e-9 * self.blocks.operations() / self.seconds
    }

    /// The GOP/s and the ramp, in seconds, that explain both this prompt's time and a `small` one's.
    fn with_ramp(self, small: Self) -> (f64, f64) {
        let each = |it: Self| [it.blocks.operations(), it.seconds].map(|all| all / f64::from(it.blocks.dispatches()));
        let ([operations, seconds], [small_operations, small_seconds]) = (each(self), each(small));
        let share = small_operations / operations;
        let ramp = ((small_seconds - share * seconds) / (1.0 - share)).clamp(0.0, seconds / 2.0);
        (1e-9 * operations / (seconds - ramp), ramp)
    }
}

impl Bench<'_> {
    /// The median time of `run`, once it has warmed up.
    fn typical(&self, aim: Aim, mut run: impl FnMut() -> Result<(), Error>) -> Result<f64, Error> {
        let mut repeat = |seconds: f64| {
            let (begun, mut times) = (Instant::now(), Vec::new());
            while times.is_empty() || begun.elapsed().as_secs_f64() < seconds {
                if aim == Aim::RateAfterIdling {
                    std::thread::sleep(Duration::from_secs_f64(2.0 * IDLE_SECONDS));
                }
                let start = Instant::now();
                run()?;
                times.push(start.elapsed().as_secs_f64());
            }
            times.sort_unstable_by(f64::total_cmp);
            Ok::<_, Error>(times[times.len() / 2])
        };
        let first = repeat(0.0)?;
        if aim == Aim::RateIfSlow && first < ENOUGH_SECONDS {
            return Ok(first);
        } else if aim != Aim::Latency && self.machine.has_watchdog(self.device) {
            repeat(WARM_UP_SECONDS)?;
        }
        repeat(REPEAT_SECONDS)
    }

    /// The time of a run with each stage in the `seat` for its name, if they can run there.
    fn time(&self, graph: &Graph, aim: Aim, seat: impl Fn(&str) -> Seat) -> Result<Option<f64>, Error> {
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
        self.typical(aim, || session.begin(class, Extents::ONES)?.submit().and_then(|_| session.drain())).map(Some)
    }

    /// Times `blocks`, if they can run in `seat`.
    fn blocks(&self, blocks: Blocks, seat: Seat, tokens: u32, aim: Aim) -> Result<Option<Timed>, Error> {
        // Weights that are copied to the device may share their source.
        let source = OnceCell::<Blob>::new();
        let shared = |bytes| source.get_or_init(|| noise(2 * (blocks.width * blocks.hidden) as usize)).slice(0..bytes);
        let matrix =
            |bytes| matches!(seat, Seat::Loaded(_)).then(|| shared(bytes)).flatten().unwrap_or_else(|| noise(bytes));
        let overhead = self.one + self.launch * f64::from(blocks.dispatches() - 1);
        let seconds = self.time(&blocks.graph(tokens, matrix)?, aim, |_| seat)?;
        Ok(seconds.map(|seconds| Timed { blocks, seconds: net(seconds, overhead) }))
    }

    /// The largest of the [`SIZES`] that fits and is quick enough.
    fn largest(&self, dtypes: [DType; 2], seat: Seat, tokens: u32) -> Result<Option<Timed>, Error> {
        let mut found = None;
        let all = SIZES.map(|(hidden, count)| Blocks { dtypes, width: WIDTH, hidden, count, form: Form::Plain });
        let fits = |it: &Blocks| it.bytes() + 16 * u64::from(tokens) * u64::from(it.width + it.hidden) <= self.room;
        let fitting = Vec::from_iter(all.into_iter().filter(fits));
        for (larger, &blocks) in (0..fitting.len()).rev().zip(&fitting) {
            let Some(timed) = self.blocks(blocks, seat, tokens, Aim::before(larger))? else { break };
            if found.insert(timed).seconds > ENOUGH_SECONDS {
                break;
            }
        }
        Ok(found)
    }

    /// GOP/s and the ramp. A device that is too slow for the wide probes is filled by any matmul.
    fn arithmetic(&self) -> Result<Option<(f64, f64)>, Error> {
        let home = Seat::Loaded(self.device);
        let Some(large) = self.largest(QUANTIZED, home, PROMPT)? else { return Ok(None) };
        let narrow = Blocks { width: NARROW, hidden: WIDTH, ..large.blocks };
        let small = if large.blocks.hidden > WIDTH { self.blocks(narrow, home, PROMPT, Aim::Rate)? } else { None };
        Ok(Some(small.map_or((large.arithmetic(), 0.0), |small| large.with_ramp(small))))
    }

    /// How much longer the probe that was timed `awake` takes after a pause.
    fn wake(&self, awake: Timed) -> Result<f64, Error> {
        let woken = self.blocks(awake.blocks, Seat::Loaded(self.device), 1, Aim::RateAfterIdling)?;
        Ok(woken.map_or(0.0, |woken| (woken.seconds - awake.seconds).max(0.0)))
    }

    /// How much longer a mixture takes than `rates` say. Its probe is as large as the `dense` one that gave the
    /// bandwidth, so that caches help both alike.
    fn mixture(&self, dense: Blocks, rates: &Rates) -> Result<f64, Error> {
        let one =
            Blocks { width: NARROW, hidden: EXPERTS.0 * EXPERTS.1, count: 1, form: Form::Mixture(EXPERTS.0), ..dense };
        let count = (dense.bytes() / one.bytes()) as u32;
        let timed = if count > 0 {
            self.blocks(Blocks { count, ..one }, Seat::Loaded(self.device), 1, Aim::Rate)?
        } else {
            None
        };
        let each =
            timed.map_or(0.0, |timed| timed.seconds / f64::from(count) + self.launch * f64::from(one.dispatches()));
        Ok((each - rates.mixture_seconds(1e-9 * one.bytes() as f64 / rates.bandwidth)).max(0.0))
    }

    /// How much longer the processor takes over a block if a GPU has a turn after it. That is the way there and back,
    /// and all that the processor's threads lose by waiting.
    fn turn(&self) -> Result<Option<f64>, Error> {
        let is_host = |device: &DeviceId| self.machine.capabilities(*device).runs_on_host;
        let Some(host) = self.machine.ids().find(is_host).filter(|_| !is_host(&self.device)) else { return Ok(None) };
        let blocks =
            Blocks { dtypes: [DType::Q4_K; 2], width: NARROW, hidden: NARROW, count: TURNS, form: Form::Interludes };
        let source = OnceCell::new();
        let graph = blocks.graph(1, |bytes| source.get_or_init(|| noise(bytes)).clone())?;
        let in_turns = |stage: &str| if stage == "interlude" { Seat::Loaded(self.device) } else { Seat::Mapped(host) };
        let times =
            self.time(&graph, Aim::Latency, in_turns)?.zip(self.time(&graph, Aim::Latency, |_| Seat::Mapped(host))?);
        Ok(times.map(|(in_turns, alone)| (in_turns - alone) / f64::from(TURNS)))
    }

    fn attention(&self) -> Result<Option<f64>, Error> {
        let mut found = None;
        let sizes = [(0, 1), (2048, 1), (2048, 16)];
        for (larger, (depth, count)) in (0..sizes.len()).rev().zip(sizes).filter(|_| self.room >= 64 << 20) {
            let (graph, aim) = (attentions(depth, count)?, Aim::before(larger));
            let Some(seconds) = self.time(&graph, aim, |_| Seat::Loaded(self.device))? else { break };
            let operations = 4.0 * f64::from(PROMPT * WIDTH) * f64::from((depth + PROMPT / 2) * count);
            found = Some(1e-9 * operations / net(seconds, self.one));
            if seconds > ENOUGH_SECONDS {
                break;
            }
        }
        Ok(found)
    }

    /// The rate of a copy from the memory in which streamed weights would lie.
    fn link(&self) -> Result<Option<f64>, Error> {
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
        let seconds = self.typical(Aim::Latency, || copy(device, (&from, 0), (&to, 0), bytes).map(drop))?;
        Ok(Some(1e-9 * bytes as f64 / net(seconds, self.one)))
    }
}
