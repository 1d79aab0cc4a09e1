//! Measures a device's [`Rates`] by running small graphs on it, as any program would.

use std::time::Instant;

use raddle_backend::{BufferSpec, Device, Usage};
use raddle_ir::{Blob, Builder, DType, Extents, Graph, PAGE_TOKENS, Tensor, TokenPlaces};

use super::Rates;
use crate::error::Error;
use crate::executor::{Session, SessionOptions, copy};
use crate::machine::{DeviceId, Machine};
use crate::planner::Planner;
use crate::seat::Seat;

/// The most memory that a measurement takes. It is more than the last cache of any device holds.
const MOST_BYTES: u64 = 512 << 20;

/// A measurement that takes this long is exact enough, and is not made larger.
const ENOUGH_SECONDS: f64 = 0.01;

/// Each measurement is repeated for this long, which also lets a GPU raise its clocks.
const REPEAT_SECONDS: f64 = 0.05;

/// Columns of the matrices.
const WIDTH: u32 = 4096;

/// Tokens of a prompt.
const PROMPT: u32 = 256;

/// Measures `device` in about a second, with at most `room` bytes of memory. What cannot be measured, such as the
/// disk or an op that the device lacks, stays as the machine has it.
pub fn calibrate(machine: &Machine, device: DeviceId, room: u64) -> Result<Rates, Error> {
    let bench = Bench { machine: machine.only(device), room: room.min(MOST_BYTES) };
    let (home, known) = (Seat::Loaded(DeviceId::new(0)), *machine.rates(device));
    let tiny = |count| bench.time(chain(DType::F32, 64, 64, count, 1)?, home);
    let (Some(one), Some(many)) = (tiny(1)?, tiny(65)?) else { return Ok(known) };
    let launch = (many - one).max(0.0) / 64.0;

    // The rate of the largest chain that fits and is quick enough, in units of 1e9 for each `per_weight`.
    let matmuls = |dtype: DType, seat: Seat, tokens: u32, per_weight: f64| {
        let mut rate = None;
        for (rows, count) in [(64, 1), (WIDTH / 4, 1), (WIDTH, 2), (4 * WIDTH, 2), (4 * WIDTH, 12)] {
            let weights = u64::from(rows) * u64::from(WIDTH) * u64::from(count);
            if dtype.bytes(weights) > bench.room {
                break;
            }
            let Some(seconds) = bench.time(chain(dtype, rows, WIDTH, count, tokens)?, seat)? else { break };
            let overhead = one + launch * f64::from(count - 1);
            rate = Some(1e-9 * per_weight * weights as f64 / (seconds - overhead).max(seconds / 4.0));
            if seconds > ENOUGH_SECONDS {
                break;
            }
        }
        Ok::<_, Error>(rate)
    };
    let (bytes, operations) = (DType::Q4_K.bytes(256) as f64 / 256.0, f64::from(2 * PROMPT));
    let bandwidth = matmuls(DType::Q4_K, home, 1, bytes)?.unwrap_or(known.bandwidth);
    let (file_bandwidth, link) = if bench.machine.capabilities(DeviceId::new(0)).runs_on_host {
        (matmuls(DType::Q4_K, Seat::Mapped(DeviceId::new(0)), 1, bytes)?, None)
    } else {
        (None, bench.link(&machine[device], one)?)
    };
    let rates = Rates {
        bandwidth,
        // The home layout is never the slower; only a busy machine makes it seem so.
        file_bandwidth: file_bandwidth
            .unwrap_or(bandwidth * known.file_bandwidth / known.bandwidth)
            .min(0.99 * bandwidth),
        arithmetic: matmuls(DType::Q4_K, home, PROMPT, operations)?.unwrap_or(known.arithmetic),
        float_arithmetic: matmuls(DType::F16, home, PROMPT, operations)?.unwrap_or(known.float_arithmetic),
        attention: bench.attention(one)?.unwrap_or(known.attention),
        link: link.unwrap_or(known.link),
        launch: 1e6 * launch,
        // A lone run wakes the device, and then the host.
        hand_over: 1e6 * (one - launch).max(0.0) / 2.0,
    };
    Ok(rates.rounded())
}

fn filled<T: bytemuck::Pod + Send + Sync>(g: &Builder, dtype: DType, rows: u32, cols: u32, word: T) -> Tensor<'_> {
    let words = dtype.bytes(u64::from(rows) * u64::from(cols)) as usize / size_of::<T>();
    g.weight("probe", dtype, rows, cols, Blob::new(vec![word; words]))
}

/// `count` matmuls in a row. Each has its norm, as in a model, which also keeps the numbers ordinary.
fn chain(dtype: DType, rows: u32, cols: u32, count: u32, tokens: u32) -> Result<Graph, Error> {
    let g = Builder::new();
    let mut x = filled(&g, DType::F32, tokens, cols, 1.0f32);
    for _ in 0..count {
        // In every type, these bytes are small positive numbers.
        let matrix = filled(&g, dtype, rows, cols, 0x2c2c_2c2c_u32);
        x = x.rms_norm(filled(&g, DType::F32, 1, cols, 1.0f32), 1e-5).matmul(matrix).columns(0, rows.min(cols));
    }
    g.output(x.columns(0, 16));
    Ok(g.finish()?)
}

/// `count` attentions in a row, in which each token of a prompt is the last of `context`.
fn attentions(context: u32, count: u32) -> Result<Graph, Error> {
    let (g, pages) = (Builder::new(), context / PAGE_TOKENS);
    let at = TokenPlaces {
        pages: g.weight("pages", DType::U32, 1, pages, Blob::new(Vec::from_iter(0..pages))),
        sequences: filled(&g, DType::U32, PROMPT, 1, 0u32),
        positions: filled(&g, DType::U32, PROMPT, 1, context - 1),
    };
    let pool = g.kv_pool("pool", pages, 8, 128);
    let heads = (0..count).fold(filled(&g, DType::F32, PROMPT, WIDTH, 1.0f32), |x, _| pool.attend(x, at, 1.0));
    g.output(heads.columns(0, 16));
    Ok(g.finish()?)
}

/// The shortest of the runs that fit in [`REPEAT_SECONDS`], which are at least two.
fn fastest(mut run: impl FnMut() -> Result<(), Error>) -> Result<f64, Error> {
    let (first, mut best) = (Instant::now(), f64::INFINITY);
    for done in 0.. {
        if done >= 2 && first.elapsed().as_secs_f64() > REPEAT_SECONDS {
            break;
        }
        let start = Instant::now();
        run()?;
        best = best.min(start.elapsed().as_secs_f64());
    }
    Ok(best)
}

/// A machine of one device.
struct Bench {
    machine: Machine,
    room: u64,
}

impl Bench {
    /// The time of a run, if the device can run `graph`.
    fn time(&self, graph: Graph, seat: Seat) -> Result<Option<f64>, Error> {
        let planner = match Planner::seated(&graph, &self.machine, vec![seat; graph.stages().len()], Extents::ONES) {
            Err(Error::Unsupported { .. }) => return Ok(None),
            planner => planner?,
        };
        let mut session = Session::new(planner, SessionOptions::default())?;
        let class = session.prepare(Extents::ONES)?;
        fastest(|| session.begin(class, Extents::ONES)?.submit().and_then(|_| session.drain())).map(Some)
    }

    fn attention(&self, overhead: f64) -> Result<Option<f64>, Error> {
        let mut rate = None;
        for (context, count) in [(PAGE_TOKENS, 1), (2048, 1), (2048, 16)] {
            let Some(seconds) = self.time(attentions(context, count)?, Seat::Loaded(DeviceId::new(0)))? else { break };
            let operations = 4.0 * f64::from(PROMPT * WIDTH) * f64::from(context * count);
            rate = Some(1e-9 * operations / (seconds - overhead).max(seconds / 4.0));
            if seconds > ENOUGH_SECONDS {
                break;
            }
        }
        Ok(rate)
    }

    /// The rate of a copy from the memory in which streamed weights would lie.
    fn link(&self, device: &Device, overhead: f64) -> Result<Option<f64>, Error> {
        let capabilities = device.info().capabilities;
        let bytes = (self.room / 8).min(capabilities.allocation_limit) / 4 * 4;
        if !Seat::can_stream_to(&capabilities) || bytes == 0 {
            return Ok(None);
        }
        let allocate = |usage| device.allocate(BufferSpec { name: "probe".to_owned(), bytes, usage });
        let (from, to) = (allocate(Usage::Readback)?, allocate(Usage::Work)?);
        let mut guard = from.write(0..bytes)?;
        guard.fill(1);
        guard.finish()?;
        // Dropping a program waits for it.
        let seconds = fastest(|| copy(device, (&from, 0), (&to, 0), bytes).map(drop))?;
        Ok(Some(1e-9 * bytes as f64 / (seconds - overhead).max(seconds / 4.0)))
    }
}
