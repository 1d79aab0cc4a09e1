//! A backend of your own: it knows five plain ops, and the scheduler gives the rest to the CPU.
//!
//! It simply computes inside `submit`. The thread, the timeline, the guards and the sanitizer come with
//! [`Device`](raddle::backend::Device).
//!
//! ```text
//! cargo run --example custom_backend     # runs a graph across this backend and the CPU
//! cargo test --example custom_backend    # checks it against the reference interpreter
//! ```

use std::error::Error;

use raddle::backend::{
    Backend, Bindings, Capabilities, Command, DeviceInfo, DeviceKind, Executable, Fault, HostCommand, HostDispatch,
    HostMemory, Memory, Support, Timing, Usage,
};
use raddle::devices::open_cpu;
use raddle::ir::{BinaryOp, Blob, Builder, DType, Extents, Kernel, Op, UnaryOp};
use raddle::sched::{Machine, Planner, Preferences, Session, SessionOptions};

struct Plain(DeviceInfo);

impl Plain {
    fn new() -> Self {
        Self(DeviceInfo {
            name: "plain".to_owned(),
            description: "scalar loops".to_owned(),
            kind: DeviceKind::Cpu,
            memory_bytes: None,
            capabilities: Capabilities::HOST,
        })
    }
}

// SAFETY: commands run one after another inside `submit`, and touch only the live rows of their operands.
unsafe impl Backend for Plain {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn support(&self, kernel: &Kernel) -> Option<Support> {
        matches!(kernel.op, Op::Unary(_) | Op::Binary(_) | Op::MatMul).then(Support::default)
    }

    fn allocate(&self, bytes: u64, _usage: Usage) -> Result<Box<dyn Memory>, Fault> {
        Ok(Box::new(HostMemory::zeroed(bytes)?))
    }

    fn compile(&self, commands: &[Command], memory: Bindings<'_>, _: Timing) -> Result<Box<dyn Executable>, Fault> {
        let resolve = |command| HostCommand::resolve(command, |region| memory.host_ptr(region));
        Ok(Box::new(PlainProgram {
            commands: commands.iter().map(resolve).collect::<Result<_, _>>()?,
            row: Vec::new(),
        }))
    }
}

struct PlainProgram {
    commands: Vec<HostCommand>,
    /// One decoded row of a matrix.
    row: Vec<f32>,
}

impl Executable for PlainProgram {
    unsafe fn submit(&mut self, live: &Extents, _value: u64) -> Result<(), Fault> {
        for command in &self.commands {
            // SAFETY: the caller promises that the memory is alive, and ours for the whole submission.
            unsafe {
                match command {
                    HostCommand::Dispatch(dispatch) => compute(dispatch, live, &mut self.row)?,
                    copy_or_barrier => copy_or_barrier.copy(live),
                }
            }
        }
        Ok(())
    }
}

/// # Safety
/// The operands' memory is alive and nothing else writes it; the result overlaps no input.
unsafe fn compute(dispatch: &HostDispatch, live: &Extents, decoded: &mut Vec<f32>) -> Result<(), Fault> {
    // SAFETY: as the caller promises. Only live rows are touched.
    unsafe {
        match (&dispatch.kernel.op, &dispatch.operands[..]) {
            (Op::Unary(function), [x, out]) => {
                for row in 0..out.rows(live) {
                    for (out, &x) in out.row_mut::<f32>(row).iter_mut().zip(x.row::<f32>(row)) {
                        *out = match function {
                            UnaryOp::Silu => x / (1.0 + (-x).exp()),
                            UnaryOp::Relu => x.max(0.0),
                        };
                    }
                }
            }
            (Op::Binary(function), [a, b, out]) => {
                for row in 0..out.rows(live) {
                    // A right side of one row applies to every row.
                    let pairs = a.row::<f32>(row).iter().zip(b.row::<f32>(row % b.rows(live)));
                    for (out, (a, b)) in out.row_mut::<f32>(row).iter_mut().zip(pairs) {
                        *out = match function {
                            BinaryOp::Add => a + b,
                            BinaryOp::Mul => a * b,
                        };
                    }
                }
            }
            (Op::MatMul, [x, matrix, out]) => {
                decoded.resize(matrix.layout.ty.cols as usize, 0.0);
                for col in 0..matrix.rows(live) {
                    matrix.layout.ty.dtype.decode(matrix.row(col), decoded);
                    for row in 0..out.rows(live) {
                        out.row_mut::<f32>(row)[col] =
                            x.row::<f32>(row).iter().zip(&*decoded).map(|(x, w)| x * w).sum();
                    }
                }
            }
            (op, _) => return Err(Fault::Invalid(format!("{op} is not supported"))),
        }
    }
    Ok(())
}

raddle_sim::conformance!(Some(Box::new(Plain::new())), ["silu", "relu", "add", "mul", "matmul"]);

fn main() -> Result<(), Box<dyn Error>> {
    let g = Builder::new();
    let (input, x) = g.input("x", DType::F32, 1, 2);
    let norm = g.weight("norm", DType::F32, 1, 2, Blob::from_values(&[1.0f32, 1.0]));
    let swap = g.weight("swap", DType::F32, 2, 2, Blob::from_values(&[0.0f32, 1.0, 1.0, 0.0]));
    let output = g.output(x + x.matmul(swap).rms_norm(norm, 0.0).relu());

    // Everything prefers the first device, and the norm, which it lacks, goes to the second.
    let machine = Machine::new(vec![Box::new(Plain::new()), open_cpu(None)?])?;
    let planner = Planner::new(&g.finish()?, &machine, &Preferences::default(), Extents::ONES)?;
    let mut session = Session::new(planner, SessionOptions::default())?;
    let class = session.prepare(Extents::ONES)?;
    session.plans().for_each(|plan| print!("{plan}"));

    let mut run = session.begin(class, Extents::ONES)?;
    run.set(input, &[4.0f32, -4.0])?;
    let ticket = run.submit()?;
    let result = session.read(ticket, output)?;
    println!("{:?}", &*result);
    assert_eq!(*result, [4.0, -3.0]);
    Ok(())
}
