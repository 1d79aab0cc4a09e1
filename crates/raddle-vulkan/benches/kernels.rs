//! Times the kernels of a decoder layer one by one: `cargo bench -p raddle-vulkan -- [FILTER]...`.
//!
//! A case runs if it matches any filter. A filter such as `1b,8b/Q4_K/tokens=1,tokens=512` lists parts that a case's
//! name must have, each with its alternatives. `RADDLE_GPU` turns features off, as for any program.
//!
//! A time includes the barrier after the kernel. Each repeat reads other weights, as the next layer would, so that no
//! cache helps.

use std::error::Error;
use std::num::NonZero;
use std::thread;
use std::time::{Duration, Instant};

use raddle_backend::{
    ALIGNMENT, Buffer, BufferId, BufferSpec, Command, Device, DeviceKind, Dispatch, Program, Region, Timing, Usage,
};
use raddle_ir::{
    Activation, AttentionOutput, DType, Epilogue, ExtentId, Extents, Fusion, Kernel, MatrixUse, Mixture, Op, Operand,
    PAGE_TOKENS, Paging, Rows, SegmentKind, TensorType, Weighting,
};

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

const TOKENS: Rows = Rows::Extent(ExtentId::new(0));
const VOCABULARY: u32 = 128_256;
const NOISE_BYTES: u64 = 8 << 20;
const INDEX_BYTES: u64 = 1 << 20;

/// An idle GPU lowers its clocks within a second, and takes as long to raise them. So all cases are compiled first, and
/// then timed in turn, for at least so long and so often.
const LEAST_TIME: Duration = Duration::from_secs(2);
const LEAST_ROUNDS: u32 = 6;

const NOISE: BufferId = BufferId::new(0);
const INDICES: BufferId = BufferId::new(1);
const WEIGHTS: BufferId = BufferId::new(2);
const WORK: BufferId = BufferId::new(3);

struct Model {
    name: &'static str,
    width: u32,
    ffn: u32,
    heads: u32,
    kv_heads: u32,
    head_dim: u32,
}

const MODELS: [Model; 5] = [
    Model { name: "0.6b", width: 1024, ffn: 3072, heads: 16, kv_heads: 8, head_dim: 128 },
    Model { name: "1b", width: 2048, ffn: 8192, heads: 32, kv_heads: 8, head_dim: 64 },
    Model { name: "8b", width: 4096, ffn: 14336, heads: 32, kv_heads: 8, head_dim: 128 },
    Model { name: "14b", width: 5120, ffn: 13824, heads: 40, kv_heads: 8, head_dim: 128 },
    Model { name: "30b-a3b", width: 2048, ffn: 768, heads: 32, kv_heads: 4, head_dim: 128 },
];

/// Mixtures with the widths of those models, Mixtral's and Qwen3's: their experts, and how many a token chooses.
const MIXTURES: [(&Model, u32, u32); 2] = [(&MODELS[2], 8, 2), (&MODELS[4], 128, 8)];

/// How weights lie in the device's memory.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    Home,
    File,
}

/// What the cases of a matmul vary.
#[derive(Clone, Copy)]
struct Setting<'a> {
    device: &'a Device,
    dtype: DType,
    layout: Layout,
    tokens: u32,
}

impl Setting<'_> {
    fn name(&self, model: &Model, role: &str) -> String {
        format!("{}/{}/{:?}/{role}/tokens={}", model.name, self.dtype, self.layout, self.tokens)
    }

    fn matrix(&self, dtype: DType, rows: u32, cols: u32) -> Operand {
        let matrix = operand(dtype, rows, cols);
        let home = self.device.backend().home_layout(&matrix.ty, MatrixUse::MatMul);
        Operand { home: home.filter(|_| self.layout == Layout::Home), ..matrix }
    }
}

#[derive(Clone)]
struct Case {
    name: String,
    kernel: Kernel,
    /// The contents of the `U32` operands, in order.
    indices: Vec<Vec<u32>>,
    /// Weights or KV pages that one run reads.
    bytes: f64,
    operations: f64,
}

fn operand(dtype: DType, rows: impl Into<Rows>, cols: u32) -> Operand {
    Operand { ty: TensorType::new(dtype, rows, cols), first_col: 0, stride: cols, home: None }
}

fn kernel(op: Op, tokens: u32, mut operands: Vec<Operand>, result_cols: u32) -> Kernel {
    let inputs = operands.len();
    operands.push(operand(DType::F32, TOKENS, result_cols));
    Kernel { op, operands, inputs, capacity: Extents([tokens, 1, 1, 1]) }
}

fn matmuls(setting: Setting<'_>, model: &Model) -> [Case; 7] {
    let Setting { dtype, tokens, .. } = setting;
    let &Model { width, ffn, heads, kv_heads, head_dim, .. } = model;
    let case = |role: &str, cols: u32, rows: &[u32], last: DType, epilogue: Epilogue| {
        let norm = (epilogue != Epilogue::Residual).then_some(1e-5);
        let mut operands = vec![operand(DType::F32, TOKENS, cols)];
        operands.extend(norm.map(|_| operand(DType::F32, 1, cols)));
        let mut bytes = 0;
        for (index, &height) in rows.iter().enumerate() {
            let matrix = setting.matrix(if index + 1 == rows.len() { last } else { dtype }, height, cols);
            bytes += matrix.bytes(&Extents::ONES);
            operands.push(matrix);
        }
        operands.extend((epilogue == Epilogue::Residual).then(|| operand(DType::F32, TOKENS, rows[0])));
        let all_rows: u32 = rows.iter().sum();
        let op = Op::FusedMatMul(Fusion { norm, segments: vec![SegmentKind::Plain; rows.len()], epilogue });
        Case {
            name: setting.name(model, role),
            kernel: kernel(op, tokens, operands, if epilogue == Epilogue::None { all_rows } else { rows[0] }),
            indices: Vec::new(),
            bytes: bytes as f64,
            operations: 2.0 * f64::from(all_rows) * f64::from(cols) * f64::from(tokens),
        }
    };
    let qkv = [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim];
    [
        case("qkv", width, &qkv, dtype, Epilogue::None),
        case("qk+Q6_K", width, &qkv, DType::Q6_K, Epilogue::None),
        case("out", heads * head_dim, &[width], dtype, Epilogue::Residual),
        case("gate", width, &[ffn, ffn], dtype, Epilogue::Gate(Activation::Silu)),
        case("down", ffn, &[width], dtype, Epilogue::Residual),
        case("router", width, &[128], DType::F32, Epilogue::None),
        case("logits", width, &[VOCABULARY], dtype, Epilogue::None),
    ]
}

/// Experts that the tokens choose at random.
fn experts(setting: Setting<'_>, (model, held, count): (&Model, u32, u32)) -> Case {
    let (Setting { dtype, tokens, .. }, &Model { width, ffn, .. }) = (setting, model);
    let (x, up) = (operand(DType::F32, TOKENS, width), setting.matrix(dtype, held * ffn, width));
    let routing = [operand(DType::F32, TOKENS, held), operand(DType::U32, TOKENS, count)];
    let rest = [up, up, setting.matrix(dtype, held * width, ffn), operand(DType::F32, 1, width), x];
    let (activation, weighting) = (Activation::Silu, Weighting::Chosen);
    let mixture = Mixture { activation, weighting, first: 0, held, scaled: false, norm: Some(1e-5), residual: true };
    let choose = |token: u32| {
        let mut experts = Vec::from_iter(0..held);
        experts.sort_by_key(|&expert| noise(u64::from(1 + token * held + expert)));
        experts.into_iter().take(count as usize)
    };
    let choices: Vec<u32> = (0..tokens).flat_map(choose).collect();
    let chosen = (0..held).filter(|expert| choices.contains(expert)).count();
    Case {
        name: setting.name(model, "experts"),
        kernel: kernel(Op::Experts(mixture), tokens, [&[x][..], &routing, &rest].concat(), width),
        indices: vec![choices],
        bytes: 3.0 * chosen as f64 * dtype.bytes(u64::from(width * ffn)) as f64,
        operations: 6.0 * f64::from(width * ffn) * f64::from(tokens * count),
    }
}

fn noise(index: u64) -> u64 {
    let mixed = index.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// `sequences` with `depth` positions each in the pool, which share `tokens` new ones equally.
fn attention(model: &Model, tokens: u32, sequences: u32, depth: u32) -> Case {
    let paging = Paging::new(model.kv_heads, model.head_dim);
    let (new, cols) = (tokens / sequences, model.heads * model.head_dim);
    let pages = (depth + new).div_ceil(PAGE_TOKENS).max(64);
    let operands = vec![
        operand(DType::F32, TOKENS, cols),
        operand(DType::F16, sequences * pages, paging.page_cols()),
        operand(DType::U32, sequences, pages),
        operand(DType::U32, TOKENS, 1),
        operand(DType::U32, TOKENS, 1),
    ];
    let op = Op::Attention { paging, scale: (model.head_dim as f32).sqrt().recip(), output: AttentionOutput::Whole };
    let positions: Vec<u32> = (0..tokens).map(|token| depth + token % new).collect();
    Case {
        name: format!("{}/attention/tokens={tokens}/sequences={sequences}/depth={depth}", model.name),
        kernel: kernel(op, tokens, operands, cols),
        bytes: f64::from(sequences * (depth + new)) * f64::from(4 * paging.token_cols()),
        operations: positions.iter().map(|&position| f64::from(position + 1) * f64::from(4 * cols)).sum(),
        indices: vec![(0..sequences * pages).collect(), (0..tokens).map(|token| token / new).collect(), positions],
    }
}

fn cases(device: &Device) -> Vec<Case> {
    let mut cases = Vec::new();
    for dtype in DType::BLOCKS.into_iter().chain([DType::F16]) {
        for layout in [Layout::Home, Layout::File] {
            for setting in (0..=12).map(|power| Setting { device, dtype, layout, tokens: 1 << power }) {
                cases.extend(MODELS.iter().flat_map(|model| matmuls(setting, model)));
                cases.extend(MIXTURES.map(|mixture| experts(setting, mixture)));
            }
        }
    }
    for model in &MODELS {
        for (tokens, sequences) in [(1, 1), (16, 16), (32, 32), (512, 1)] {
            cases.extend([0, 100, 2000, 16384].map(|depth| attention(model, tokens, sequences, depth)));
        }
    }
    cases
}

/// Repeats of one case.
struct Chain {
    program: Program,
    live: Extents,
    repeats: u32,
    /// What to write to the indices first, and where.
    indices: Vec<(u64, Vec<u8>)>,
    best: Duration,
}

struct Bench {
    device: Device,
    buffers: [Buffer; 4],
}

impl Bench {
    fn new(device: Device) -> Outcome<Self> {
        let large = if device.info().kind == DeviceKind::DiscreteGpu { 3072 << 20 } else { 256 << 20 };
        let allocate = |bytes, usage| device.allocate(BufferSpec { name: format!("{usage:?}"), bytes, usage });
        let buffers = [
            allocate(NOISE_BYTES, Usage::Upload)?,
            allocate(INDEX_BYTES, Usage::Upload)?,
            allocate(large, Usage::Work)?,
            allocate(large, Usage::Work)?,
        ];
        // Without the top bit of its exponent, every half and every float is below 2.
        let noise = (1..=NOISE_BYTES).map(|i| (noise(i) >> 56) as u8 & 0xbf);
        buffers[NOISE.index()].write_bytes(0, &noise.collect::<Vec<_>>())?;
        let copy = |buffer, offset| Command::Copy {
            name: "noise".to_owned(),
            ty: None,
            from: Region { buffer: NOISE, offset: 0, bytes: NOISE_BYTES },
            to: Region { buffer, offset, bytes: NOISE_BYTES },
        };
        let copies =
            (0..large).step_by(NOISE_BYTES as usize).flat_map(|offset| [copy(WEIGHTS, offset), copy(WORK, offset)]);
        let bench = Self { device, buffers };
        bench.time(&mut bench.chain(&copies.collect::<Vec<_>>(), Extents::ONES)?)?;
        Ok(bench)
    }

    fn chain(&self, commands: &[Command], live: Extents) -> Outcome<Chain> {
        let program = self.device.compile("benchmark", &[], commands, &self.buffers, Timing::Off)?;
        Ok(Chain { program, live, repeats: 1, indices: Vec::new(), best: Duration::MAX })
    }

    fn time(&self, chain: &mut Chain) -> Outcome<()> {
        chain
            .indices
            .iter()
            .try_for_each(|(offset, bytes)| self.buffers[INDICES.index()].write_bytes(*offset, bytes))?;
        let start = Instant::now();
        // SAFETY: the regions have their operands' sizes, and a barrier follows each dispatch.
        unsafe { self.device.submit(&mut chain.program, chain.live, []) }?.wait()?;
        chain.best = chain.best.min(start.elapsed());
        Ok(())
    }

    /// A few milliseconds of the case, or `None` if the device cannot run or hold it.
    fn repeat(&self, case: &Case) -> Outcome<Option<Chain>> {
        let slowness = if self.device.info().kind == DeviceKind::DiscreteGpu { 1.0 } else { 20.0 };
        let guess = slowness * (5e-6 + case.bytes / 2e12 + case.operations / 2e14);
        let (repeats, mut indices) = (((2e-3 / guess) as u32).clamp(2, 250), Vec::new());
        let Some(support) = self.device.backend().support(&case.kernel) else { return Ok(None) };
        let (mut commands, mut used) = (Vec::new(), [0; 4]);
        let size = |buffer: BufferId| self.buffers[buffer.index()].spec().bytes;
        let mut fits = true;
        for _ in 0..repeats {
            (used[INDICES.index()], used[WORK.index()]) = (0, 0);
            let mut place = |buffer: BufferId, bytes: u64| {
                let used = &mut used[buffer.index()];
                if *used + bytes > size(buffer) {
                    fits &= buffer == WEIGHTS && bytes <= size(buffer);
                    *used = 0;
                }
                fits &= bytes <= self.device.info().capabilities.binding_limit;
                let offset = std::mem::replace(used, (*used + bytes).next_multiple_of(ALIGNMENT));
                Region { buffer, offset, bytes }
            };
            let region = |operand: &Operand| {
                let buffer = match operand.ty.dtype {
                    DType::U32 => INDICES,
                    DType::F32 => WORK,
                    _ => WEIGHTS,
                };
                place(buffer, operand.bytes(&case.kernel.capacity))
            };
            let regions: Vec<Region> = case.kernel.operands.iter().map(region).collect();
            let scratch = (support.scratch_bytes > 0).then(|| place(WORK, support.scratch_bytes));
            let offsets = regions.iter().filter(|region| region.buffer == INDICES).map(|region| region.offset);
            let bytes = |indices: &Vec<u32>| indices.iter().flat_map(|index| index.to_le_bytes()).collect();
            indices = offsets.zip(case.indices.iter().map(bytes)).collect();
            let (name, kernel, tensors) = (case.name.clone(), case.kernel.clone(), vec![String::new(); regions.len()]);
            commands
                .extend([Command::Dispatch(Dispatch { name, kernel, regions, tensors, scratch }), Command::Barrier]);
        }
        fits.then(|| Ok(Chain { repeats, indices, ..self.chain(&commands, case.kernel.capacity)? })).transpose()
    }

    /// The seconds that a dispatch of each chain takes.
    fn measure(&self, chains: &mut [Option<Chain>]) -> Outcome<Vec<Option<f64>>> {
        let (start, mut rounds, mut idle) = (Instant::now(), 0, self.chain(&[Command::Barrier], Extents::ONES)?);
        while rounds < LEAST_ROUNDS || start.elapsed() < LEAST_TIME {
            chains.iter_mut().flatten().chain([&mut idle]).try_for_each(|chain| self.time(chain))?;
            rounds += 1;
        }
        let seconds = |chain: &Chain| chain.best.saturating_sub(idle.best).as_secs_f64() / f64::from(chain.repeats);
        Ok(chains.iter().map(|chain| chain.as_ref().map(seconds)).collect())
    }
}

fn matches(name: &str, filter: &str) -> bool {
    filter.split('/').all(|wanted| wanted.split(',').any(|alternative| name.split('/').any(|part| part == alternative)))
}

fn main() -> Outcome<()> {
    let filters: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let bench = &Bench::new(Device::new(Box::new(raddle_vulkan::adapters()?[0].open()?), None)?)?;
    println!("{}", bench.device.info().description);
    let mut cases = cases(&bench.device);
    cases.retain(|case| filters.is_empty() || filters.iter().any(|filter| matches(&case.name, filter)));
    let mut chains = Vec::new();
    for batch in cases.chunks(thread::available_parallelism().map_or(1, NonZero::get)) {
        let compiled: Outcome<Vec<_>> = thread::scope(|scope| {
            let workers: Vec<_> = batch.iter().map(|case| scope.spawn(|| bench.repeat(case))).collect();
            workers.into_iter().map(|worker| worker.join().map_err(|_| "compiling panicked")?).collect()
        });
        chains.extend(compiled?);
    }
    for (case, seconds) in cases.iter().zip(bench.measure(&mut chains)?) {
        let Some(seconds) = seconds else { continue };
        let (bandwidth, rate) = (case.bytes / seconds / 1e9, case.operations / seconds / 1e12);
        println!("{:56} {:9.1} us {bandwidth:7.0} GB/s {rate:7.1} TOP/s", case.name, seconds * 1e6);
    }
    Ok(())
}
