//! Times the kernels of a decoder layer one by one: `cargo bench -p raddle-vulkan -- [FILTER]...`.
//!
//! A case runs if its name contains any filter. Its time includes the barrier after it. Each repeat reads other
//! weights, as the next layer would, so that no cache helps.

use std::error::Error;
use std::time::{Duration, Instant};

use raddle_backend::{
    ALIGNMENT, Buffer, BufferId, BufferSpec, Command, Device, DeviceKind, Dispatch, Region, Timing, Usage,
};
use raddle_ir::{
    Activation, AttentionOutput, DType, Epilogue, ExtentId, Extents, Fusion, Kernel, MatrixUse, Op, Operand,
    PAGE_TOKENS, Paging, Rows, SegmentKind, TensorType,
};

type Outcome<T> = Result<T, Box<dyn Error>>;

const TOKENS: Rows = Rows::Extent(ExtentId::new(0));
const VOCABULARY: u32 = 128_256;
const NOISE_BYTES: u64 = 8 << 20;
const INDEX_BYTES: u64 = 1 << 20;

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

const MODELS: [Model; 4] = [
    Model { name: "0.6b", width: 1024, ffn: 3072, heads: 16, kv_heads: 8, head_dim: 128 },
    Model { name: "1b", width: 2048, ffn: 8192, heads: 32, kv_heads: 8, head_dim: 64 },
    Model { name: "8b", width: 4096, ffn: 14336, heads: 32, kv_heads: 8, head_dim: 128 },
    Model { name: "14b", width: 5120, ffn: 13824, heads: 40, kv_heads: 8, head_dim: 128 },
];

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

fn matmuls(device: &Device, model: &Model, dtype: DType, tokens: u32) -> [Case; 6] {
    let &Model { width, ffn, heads, kv_heads, head_dim, .. } = model;
    let case = |role: &str, cols: u32, rows: &[u32], last: DType, epilogue: Epilogue| {
        let norm = (epilogue != Epilogue::Residual).then_some(1e-5);
        let mut operands = vec![operand(DType::F32, TOKENS, cols)];
        operands.extend(norm.map(|_| operand(DType::F32, 1, cols)));
        let mut bytes = 0;
        for (index, &height) in rows.iter().enumerate() {
            let matrix = operand(if index + 1 == rows.len() { last } else { dtype }, height, cols);
            bytes += matrix.bytes(&Extents::ONES);
            operands.push(Operand { home: device.backend().home_layout(&matrix.ty, MatrixUse::MatMul), ..matrix });
        }
        operands.extend((epilogue == Epilogue::Residual).then(|| operand(DType::F32, TOKENS, rows[0])));
        let all_rows: u32 = rows.iter().sum();
        let op = Op::FusedMatMul(Fusion { norm, segments: vec![SegmentKind::Plain; rows.len()], epilogue });
        Case {
            name: format!("{}/{dtype}/{role}/tokens={tokens}/", model.name),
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
        case("logits", width, &[VOCABULARY], dtype, Epilogue::None),
    ]
}

/// `sequences` with `depth` positions each in the pool, which share `tokens` new ones equally.
fn attention(model: &Model, tokens: u32, sequences: u32, depth: u32) -> Case {
    let paging = Paging { kv_heads: model.kv_heads, head_dim: model.head_dim, first_page: 0 };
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
        name: format!("{}/attention/tokens={tokens}/sequences={sequences}/depth={depth}/", model.name),
        kernel: kernel(op, tokens, operands, cols),
        bytes: f64::from(sequences * (depth + new)) * f64::from(4 * paging.token_cols()),
        operations: positions.iter().map(|&position| f64::from(position + 1) * f64::from(4 * cols)).sum(),
        indices: vec![(0..sequences * pages).collect(), (0..tokens).map(|token| token / new).collect(), positions],
    }
}

fn cases(device: &Device) -> Vec<Case> {
    let mut cases = Vec::new();
    for model in &MODELS {
        for dtype in [DType::Q4_K, DType::Q6_K, DType::Q4_0, DType::Q8_0, DType::F16] {
            let sizes = [1, 2, 4, 8, 16, 64, 512, 2048];
            cases.extend(sizes.into_iter().flat_map(|tokens| matmuls(device, model, dtype, tokens)));
        }
        for (tokens, sequences) in [(1, 1), (16, 16), (32, 32), (512, 1)] {
            cases.extend([0, 100, 2000, 16384].map(|depth| attention(model, tokens, sequences, depth)));
        }
    }
    cases
}

struct Bench {
    device: Device,
    buffers: [Buffer; 4],
}

impl Bench {
    fn new(device: Device) -> Outcome<Self> {
        let large = if device.info().kind == DeviceKind::DiscreteGpu { 1152 << 20 } else { 256 << 20 };
        let allocate = |bytes, usage| device.allocate(BufferSpec { name: format!("{usage:?}"), bytes, usage });
        let buffers = [
            allocate(NOISE_BYTES, Usage::Upload)?,
            allocate(INDEX_BYTES, Usage::Upload)?,
            allocate(large, Usage::Work)?,
            allocate(large, Usage::Work)?,
        ];
        // Without the top bit of its exponent, every half and every float is below 2.
        let noise =
            (1..=NOISE_BYTES).map(|i| (i.wrapping_pow(3).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8 & 0xbf);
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
        bench.time(&copies.collect::<Vec<_>>(), Extents::ONES, 1)?;
        Ok(bench)
    }

    /// The shortest of `runs` runs.
    fn time(&self, commands: &[Command], live: Extents, runs: u32) -> Outcome<Duration> {
        let mut program = self.device.compile("benchmark", &[], commands, &self.buffers, Timing::Off)?;
        (0..runs).try_fold(Duration::MAX, |best, _| {
            let start = Instant::now();
            // SAFETY: the regions have their operands' sizes, and a barrier follows each dispatch.
            unsafe { self.device.submit(&mut program, live, []) }?.wait()?;
            Ok(best.min(start.elapsed()))
        })
    }

    /// `repeats` dispatches of the case, or `None` if the device cannot run or hold it.
    fn commands(&self, case: &Case, repeats: u32) -> Outcome<Option<Vec<Command>>> {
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
            for (region, indices) in regions.iter().filter(|region| region.buffer == INDICES).zip(&case.indices) {
                let bytes: Vec<u8> = indices.iter().flat_map(|index| index.to_le_bytes()).collect();
                self.buffers[INDICES.index()].write_bytes(region.offset, &bytes)?;
            }
            let (name, kernel, tensors) = (case.name.clone(), case.kernel.clone(), vec![String::new(); regions.len()]);
            commands
                .extend([Command::Dispatch(Dispatch { name, kernel, regions, tensors, scratch }), Command::Barrier]);
        }
        Ok(fits.then_some(commands))
    }

    /// Seconds for each dispatch: what a long chain of them takes beyond a single one.
    fn measure(&self, case: &Case) -> Outcome<Option<f64>> {
        let time = |repeats| -> Outcome<Option<f64>> {
            let Some(commands) = self.commands(case, repeats)? else { return Ok(None) };
            Ok(Some(self.time(&commands, case.kernel.capacity, 4)?.as_secs_f64()))
        };
        let Some(single) = time(1)? else { return Ok(None) };
        let more = ((0.02 / single) as u32).clamp(1, 400);
        Ok(time(1 + more)?.map(|chain| (chain - single) / f64::from(more)))
    }
}

fn main() -> Outcome<()> {
    let filters: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let bench = Bench::new(Device::new(Box::new(raddle_vulkan::adapters()?[0].open()?), None)?)?;
    println!("{}", bench.device.info().description);
    let mut cases = cases(&bench.device);
    cases.retain(|case| filters.is_empty() || filters.iter().any(|filter| case.name.contains(filter)));
    // An idle GPU takes a second to raise its clocks.
    let start = Instant::now();
    while let Some(case) = cases.first().filter(|_| start.elapsed() < Duration::from_secs(1)) {
        bench.measure(case)?;
    }
    for case in &cases {
        let Some(seconds) = bench.measure(case)? else { continue };
        let (bandwidth, rate) = (case.bytes / seconds / 1e9, case.operations / seconds / 1e12);
        println!("{:56} {:9.1} us {bandwidth:7.0} GB/s {rate:7.1} TOP/s", case.name, seconds * 1e6);
    }
    Ok(())
}
