//! What the backend says about itself and its runs, and how it meets extreme numbers.

use std::num::NonZeroUsize;

use bytemuck::cast_slice;
use fastrand::Rng;
use raddle_backend::{Backend, BufferId, BufferSpec, Command, Device, Dispatch, Fault, Region, Timing, Usage};
use raddle_cpu::{Cpu, CpuOptions, Isa};
use raddle_ir::{Blob, Builder, DType, Extents, MatrixUse, TensorType};
use raddle_quant::{Encoding, Field};
use raddle_sim::Value;

use crate::runner::{Layout, Runner};

#[test]
fn the_description_names_the_choices() {
    let cpu = Cpu::new(CpuOptions { threads: NonZeroUsize::new(3), isa: Some(Isa::Portable) }).unwrap();
    assert_eq!(cpu.info().name, "cpu");
    assert!(cpu.info().description.ends_with(", portable, 3 threads"), "{}", cpu.info().description);
    assert!(cpu.info().memory_bytes > Some(1 << 20));
}

#[test]
fn an_unknown_instruction_set_is_named_with_the_known_ones() {
    assert!(Isa::ALL.iter().all(|isa| isa.name().parse::<Isa>().unwrap() == *isa));
    let message = "sse".parse::<Isa>().unwrap_err().to_string();
    assert!(
        message.contains("\"sse\"") && message.contains("amx, avx512, avx-vnni, avx2, neon, portable"),
        "{message}"
    );
}

#[test]
fn a_packed_matrix_is_as_large_as_in_its_file_and_a_table_stays_there() {
    for cpu in Isa::available().into_iter().filter_map(|isa| crate::open(isa, 1)) {
        for ty in DType::WEIGHTS.map(|dtype| TensorType::new(dtype, 64, 768)) {
            assert_eq!(cpu.home_layout(&ty, MatrixUse::MatMul).unwrap().bytes(64), ty.bytes(&Extents::ONES));
            assert_eq!(cpu.home_layout(&ty, MatrixUse::Table), None);
        }
    }
}

/// A table that is also multiplied by is kept only in its packed form.
#[test]
fn a_packed_matrix_gives_its_rows_back() {
    const ROWS: u32 = 37;
    for device in Isa::available().into_iter().map(|isa| Device::new(crate::open(isa, 1).unwrap(), None).unwrap()) {
        for dtype in DType::WEIGHTS {
            let (g, cols) = (Builder::new(), 303_usize.next_multiple_of(dtype.block_len()));
            let matrix = Value::random(&mut Rng::with_seed(1), dtype, ROWS as usize, cols, 1.0);
            let table = g.weight("table", dtype, ROWS, cols as u32, Blob::new(matrix.bytes.clone()));
            let rows = table.rows(g.weight("indices", DType::U32, ROWS, 1, Blob::new(Vec::from_iter(0..ROWS))));
            g.output(rows);
            g.output(rows.matmul(table));
            let graph = g.finish().unwrap();
            let mut runner = Runner::new(&device, &graph, Extents::ONES, Layout::Home);
            runner.run(&[], Extents::ONES);
            let found = runner.buffer(graph.outputs()[0]).read(0..u64::from(ROWS) * cols as u64 * 4).unwrap();
            assert!(cast_slice::<u8, f32>(&found) == matrix.floats(), "{}, {dtype}", device.info().description);
        }
    }
}

#[test]
fn memory_that_the_system_refuses_is_a_fault() {
    let cpu = crate::open(Isa::Portable, 1).unwrap();
    for bytes in [1 << 60, u64::MAX] {
        assert!(matches!(cpu.allocate(bytes, Usage::Weights), Err(Fault::OutOfMemory)));
    }
}

#[test]
fn a_deferred_matrix_cannot_be_the_tokens_as_well() {
    let (g, blob) = (Builder::new(), Blob::new(vec![1.0f32; 64 * 64]));
    let square = g.weight("square", DType::F32, 64, 64, blob.clone());
    g.output(square.matmul(square));
    let (graph, ty) = (g.finish().unwrap(), TensorType::new(DType::F32, 64, 64));
    let device = Device::new(crate::open(Isa::Portable, 1).unwrap(), None).unwrap();
    let mut kernel = graph.kernel(graph.nodes().next().unwrap().1, Extents::ONES, |_| None);
    kernel.operands[1].home = device.backend().home_layout(&ty, MatrixUse::MatMul);

    let work = || device.allocate(BufferSpec { name: String::new(), bytes: 1 << 20, usage: Usage::Work }).unwrap();
    let buffers = [device.defer("square", &ty, &blob).unwrap().unwrap(), work(), work(), work()];
    let region = |index| Region { buffer: BufferId::new(index), offset: 0, bytes: buffers[index].spec().bytes };
    let compile = |tokens: usize| {
        let (regions, tensors) = ([tokens, 0, 2].map(region).into(), [""; 3].map(str::to_owned).into());
        let dispatch =
            Dispatch { name: "product".to_owned(), kernel: kernel.clone(), regions, tensors, scratch: Some(region(3)) };
        device.compile("", &[], &[Command::Dispatch(dispatch)], &buffers, Timing::Off).err().map(|error| error.fault)
    };
    assert_eq!(compile(1), None);
    assert_eq!(
        compile(0),
        Some(Fault::Invalid("product must take a deferred weight whole, in its home layout".into()))
    );
}

#[test]
fn each_dispatch_has_a_span() {
    let g = Builder::new();
    g.output(g.input("x", DType::F32, 1, 8).1.silu().relu());
    let device = Device::new(crate::open(Isa::Portable, 1).unwrap(), None).unwrap();
    let mut runner = Runner::new(&device, &g.finish().unwrap(), Extents::ONES, Layout::Home);
    (0..2).for_each(|_| runner.run(&[], Extents::ONES));
    let spans = runner.program.spans().unwrap();
    assert_eq!(spans.iter().map(|span| span.commands.clone()).collect::<Vec<_>>(), [0..1, 2..3]);
    assert!(spans[0].time.end <= spans[1].time.start);
}

/// Random numbers never come near the limits of the 16-bit sums. Rows of one repeated byte, against activations that
/// all round to ±127, reach them.
#[test]
fn the_largest_products_neither_saturate_nor_wrap() {
    for device in Isa::available().into_iter().map(|isa| Device::new(crate::open(isa, 1).unwrap(), None).unwrap()) {
        for dtype in DType::WEIGHTS.into_iter().filter(|dtype| dtype.block_format().is_some()) {
            let format = dtype.block_format().unwrap();
            let row = |byte: u8| {
                let mut block = vec![byte; format.bytes];
                format.offset.factor().into_iter().chain([format.d]).for_each(|factor| factor.write(1.0, &mut block));
                if let Some(Field { parts: [scales], encoding: Encoding::Signed }) = format.scales {
                    block[scales.start.byte..][..format.groups()].fill(0x80);
                }
                block.repeat(256 / format.len)
            };
            let matrix = [0x00, 0x77, 0x7f, 0x80, 0xff].map(row).concat();
            let mut values = [0.0; 5 * 256];
            dtype.decode(&matrix, &mut values);

            // Enough tokens for a matrix unit to take them.
            let (g, x) = (Builder::new(), [[127.0f32; 256], [-127.0; 256]].repeat(64));
            let (input, tokens) = g.input("x", DType::F32, 128, 256);
            g.output(tokens.matmul(g.weight("matrix", dtype, 5, 256, Blob::new(matrix))));
            let graph = g.finish().unwrap();
            let mut runner = Runner::new(&device, &graph, Extents::ONES, Layout::Home);
            runner.run(&[(input, cast_slice(&x))], Extents::ONES);
            let found = runner.buffer(graph.outputs()[0]).read(0..128 * 5 * 4).unwrap();
            for (index, found) in cast_slice::<u8, f32>(&found).iter().enumerate() {
                let expected = values[index % 5 * 256..][..256].iter().sum::<f32>() * x[index / 5][0];
                let name = &device.info().description;
                assert!((found - expected).abs() <= 1e-6 * expected.abs(), "{name}, {dtype}: {found}, not {expected}");
            }
        }
    }
}
