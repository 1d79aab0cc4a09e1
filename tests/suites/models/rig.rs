//! Devices, models and measures that the suites share.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use raddle::backend::Backend;
use raddle::devices::{Opened, open_cpu};
use raddle::ir::{Extents, Graph};
use raddle::model::{CacheSize, DecoderGraph};
use raddle::sanitizer::Sanitizer;
use raddle::sched::{DeviceId, Machine, Planner, Preferences, Session, SessionOptions};
use raddle::{Blueprint, Engine, EngineOptions, Model};
use raddle_bench::{Fill, Shape};
use safetensors::SafeTensors;

/// The most mean KL divergence from float32 that unquantized weights may give.
pub const FLOAT_BAR: f64 = 1e-4;

/// Devices that share a model's layers. When it is dropped, the sanitizer must have nothing to report.
pub struct Rig {
    pub devices: Opened,
    pub sanitizer: Arc<Sanitizer>,
}

pub fn cpu() -> Option<Box<dyn Backend>> {
    Some(open_cpu(None).unwrap())
}

pub fn vulkan() -> Option<Box<dyn Backend>> {
    Some(Box::new(raddle_vulkan::testing::adapter()?.open().unwrap()))
}

pub fn wgpu() -> Option<Box<dyn Backend>> {
    Some(Box::new(raddle_wgpu::testing::adapter()?.open().unwrap()))
}

impl Rig {
    /// `None` if a backend is missing, which has been said aloud.
    pub fn new(backends: impl IntoIterator<Item = Option<Box<dyn Backend>>>) -> Option<Self> {
        let sanitizer = Arc::new(Sanitizer::default());
        let machine =
            Machine::with_observer(backends.into_iter().collect::<Option<_>>()?, Some(sanitizer.clone())).unwrap();
        Some(Self { devices: Opened::from_machine(machine), sanitizer })
    }

    pub fn engine(&self, model: &Model, options: &EngineOptions) -> Engine {
        Engine::new(Blueprint::on(&self.devices, model, options).unwrap()).unwrap()
    }

    /// The logits of every token. Each device must have had work.
    pub fn score(&self, model: &Model, tokens: &[u32], micro_batch: u32) -> Vec<f32> {
        let options = EngineOptions { context: Some(tokens.len() as u32), micro_batch, ..EngineOptions::default() };
        let (mut engine, mut logits) = (self.engine(model, &options), Vec::new());
        let sequence = engine.new_sequence();
        let keep = |rows: &[f32]| {
            logits.extend_from_slice(rows);
            raddle::Result::Ok(())
        };
        engine.score(sequence, tokens, keep).unwrap();
        let has_work = |device: DeviceId| engine.plans().all(|plan| plan.dispatches_on(device).next().is_some());
        assert!(self.devices.machine.ids().all(has_work));
        logits
    }

    /// Drives a decoder's graph by hand, so that a test can change the graph or break the rules. Gives the logits of
    /// the last micro-batch.
    pub fn drive(
        &self,
        io: &DecoderGraph,
        graph: &Graph,
        tokens: &[u32],
        micro_batch: usize,
        writes: TokenWrites,
    ) -> Vec<f32> {
        let planner = Planner::new(graph, &self.devices.machine, &Preferences::default(), rows(io, micro_batch));
        drive(planner.unwrap(), io, tokens, micro_batch, writes)
    }
}

/// The extents of a step in which every token gets logits.
pub fn rows(io: &DecoderGraph, count: usize) -> Extents {
    Extents::ONES.with(io.tokens, count as u32).with(io.outputs, count as u32)
}

/// [`Rig::drive`] for any placement.
pub fn drive(planner: Planner, io: &DecoderGraph, tokens: &[u32], micro_batch: usize, writes: TokenWrites) -> Vec<f32> {
    let mut session = Session::new(planner, SessionOptions { slots: 1, ..SessionOptions::default() }).unwrap();
    let class = session.prepare(rows(io, micro_batch)).unwrap();
    let tickets = (0..).step_by(micro_batch).zip(tokens.chunks(micro_batch)).map(|(start, batch)| {
        let (mut run, count) = (session.begin(class, rows(io, batch.len()))?, batch.len() as u32);
        match writes {
            TokenWrites::Guarded => run.set(io.token_ids, batch)?,
            // SAFETY: not upheld, on purpose. It is used with a late device, which has no thread of its own.
            TokenWrites::Racing => unsafe { run.set_unguarded(io.token_ids, batch) }?,
        }
        run.set(io.positions, &Vec::from_iter(start..start + count))?;
        run.set(io.sequence_rows, &vec![0u32; batch.len()])?;
        io.slots.map_or(Ok(()), |slots| run.set(slots, &vec![0u32; batch.len()]))?;
        run.set(io.output_rows, &Vec::from_iter(0..count))?;
        run.set(io.page_table, &Vec::from_iter(0..io.graph[io.page_table.0].ty.cols))?;
        run.submit()
    });
    let tickets: Vec<_> = tickets.collect::<Result<_, _>>().unwrap();
    session.read(tickets[tickets.len() - 1], io.logits).unwrap().to_vec()
}

impl Drop for Rig {
    fn drop(&mut self) {
        if let (Some(report), false) = (self.sanitizer.take_reports().first(), std::thread::panicking()) {
            panic!("{report}");
        }
    }
}

#[derive(Clone, Copy)]
pub enum TokenWrites {
    Guarded,
    Racing,
}

/// The graph for one sequence of up to `tokens` tokens.
pub fn decoder(model: &Model, tokens: usize) -> DecoderGraph {
    model.graph(CacheSize::new(tokens as u32, 1, tokens as u32)).unwrap()
}

pub fn synthetic(shape: Shape) -> Model {
    let file = tempfile::NamedTempFile::new().unwrap();
    shape.write(file.path(), Fill::Random).unwrap();
    Model::open(file.path()).unwrap()
}

pub fn random_tokens(count: usize, model: &Model) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(count as u64);
    (0..count).map(|_| rng.u32(..model.config().vocab)).collect()
}

pub fn smollm2() -> Option<Model> {
    smollm2_folder().map(|folder| Model::open(folder).unwrap())
}

pub fn smollm2_folder() -> Option<PathBuf> {
    let folder = std::env::var_os("RADDLE_TEST_SMOLLM2").map(PathBuf::from);
    if folder.is_none() {
        // The test harness captures `eprintln!`, but not the stream itself.
        writeln!(std::io::stderr(), "SKIPPED: a test on real weights; `cargo xtask test` downloads them").ok();
    }
    folder
}

/// A tensor from a file under `data`.
pub fn reference<T: bytemuck::Pod>(file: &str, tensor: &str) -> Vec<T> {
    let bytes = std::fs::read(Path::new("data").join(file)).unwrap();
    bytemuck::pod_collect_to_vec(SafeTensors::deserialize(&bytes).unwrap().tensor(tensor).unwrap().data())
}

pub fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let max = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    let log_sum = max + logits.iter().map(|&logit| (f64::from(logit) - max).exp()).sum::<f64>().ln();
    logits.iter().map(|&logit| f64::from(logit) - log_sum).collect()
}

pub fn mean_kl(expected: &[f32], found: &[f32], vocab: u32) -> f64 {
    assert_eq!(expected.len(), found.len());
    let rows = expected.chunks(vocab as usize).zip(found.chunks(vocab as usize));
    let count = rows.len() as f64;
    let kl = |(p, q): (&[f32], &[f32])| {
        log_softmax(p).iter().zip(log_softmax(q)).map(|(p, q)| p.exp() * (p - q)).sum::<f64>()
    };
    rows.map(kl).sum::<f64>() / count
}

/// Whether two lists of finite logits have the same bits.
pub fn is_identical(a: &[f32], b: &[f32]) -> bool {
    a.iter().all(|logit| logit.is_finite())
        && bytemuck::cast_slice::<f32, u32>(a) == bytemuck::cast_slice::<f32, u32>(b)
}
