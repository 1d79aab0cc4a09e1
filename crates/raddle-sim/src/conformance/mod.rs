//! Checks every op of a backend against the interpreter, with awkward sizes, views and poisoned surroundings.
//!
//! Each case is a small graph. All its tensors share one buffer, with NaNs between them, in their unused rows and in
//! the columns that views leave out. After a run, the results must match, and every byte that the kernels do not
//! [declare](raddle_ir::Kernel::access) as written must be as it was.

mod attention;
mod case;
mod experts;
mod matmul;
mod recurrent;
mod runner;
mod sample;
mod simple;

use raddle_backend::{Backend, Device};

use self::case::Case;
use self::runner::Outcome;

/// Declares one test for each [`Suite`].
///
/// The expression gives an `Option<Box<dyn Backend>>`, where `None` skips. Every plain op must be supported, unless
/// a list of [op names](raddle_ir::Op::name) follows: then those must be, and others are checked where they are.
///
/// ```
/// # use raddle_sim::{Sim, SimOptions};
/// raddle_sim::conformance!(Some(Box::new(Sim::new(SimOptions::host("sim")))));
/// ```
#[macro_export]
macro_rules! conformance {
    ($backend:expr) => {
        $crate::conformance!(@all $backend, $crate::conformance::Required::PlainOps);
    };
    ($backend:expr, $ops:expr) => {
        $crate::conformance!(@all $backend, $crate::conformance::Required::Ops(&$ops));
    };
    (@all $backend:expr, $required:expr) => {
        $crate::conformance!(@each $backend, $required,
            elementwise Elementwise, rows Rows, rope Rope, matmul MatMul, fused_matmul FusedMatMul, attention Attention,
            experts Experts, recurrent Recurrent, sample Sample);
    };
    (@each $backend:expr, $required:expr, $($test:ident $suite:ident),*) => {$(
        #[test]
        fn $test() {
            if let Some(backend) = $backend {
                $crate::conformance::assert_conforms(backend, $crate::conformance::Suite::$suite, $required);
            }
        }
    )*};
}

/// A group of cases.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suite {
    /// Unary and binary ops, norms and concatenation.
    Elementwise,
    /// Getting and setting rows by index.
    Rows,
    /// RoPE and its table.
    Rope,
    /// Plain matmuls of every weight type.
    MatMul,
    /// Every form of fused matmul.
    FusedMatMul,
    /// The KV pool: writing, attending, both at once, merging.
    Attention,
    /// Routing, and mixtures of experts.
    Experts,
    /// The causal convolution and the delta rule.
    Recurrent,
    /// Drawing tokens, and carrying them from run to run.
    Sample,
}

impl Suite {
    /// Every suite.
    pub const ALL: [Self; 9] = [
        Self::Elementwise,
        Self::Rows,
        Self::Rope,
        Self::MatMul,
        Self::FusedMatMul,
        Self::Attention,
        Self::Experts,
        Self::Recurrent,
        Self::Sample,
    ];

    fn cases(self) -> Vec<Case> {
        match self {
            Self::Elementwise => simple::elementwise(),
            Self::Rows => simple::rows(),
            Self::Rope => simple::rope(),
            Self::MatMul => matmul::plain(),
            Self::FusedMatMul => matmul::fused(),
            Self::Attention => attention::cases(),
            Self::Experts => experts::cases(),
            Self::Recurrent => recurrent::cases(),
            Self::Sample => sample::cases(),
        }
    }
}

/// The ops that a backend must support in every case.
#[derive(Clone, Copy, Debug)]
pub enum Required<'a> {
    /// All but the fused ones.
    PlainOps,
    /// Those with these names.
    Ops(&'a [&'a str]),
}

/// How a backend did on a suite.
#[derive(Debug, Default)]
pub struct Report {
    /// Cases that matched.
    pub passed: usize,
    /// Cases with an op that the backend declines, and may.
    pub declined: usize,
    /// What went wrong in each other case.
    pub failures: Vec<String>,
}

/// Runs `suite` on `device`. If `RADDLE_CASE` is set, only the cases whose names contain it run.
pub fn check(device: &Device, suite: Suite, required: Required<'_>) -> Report {
    let filter = std::env::var("RADDLE_CASE").unwrap_or_default();
    let mut report = Report::default();
    for case in suite.cases().iter().filter(|case| case.name.contains(&filter)) {
        match (runner::run(device, case), required) {
            (Ok(Outcome::Passed), _) => report.passed += 1,
            (Ok(Outcome::Declined(op)), Required::PlainOps) if op.starts_with("fused_") => report.declined += 1,
            (Ok(Outcome::Declined(op)), Required::Ops(ops)) if !ops.contains(&op) => report.declined += 1,
            (Ok(Outcome::Declined(op)), _) => report.failures.push(format!("{}: {op} is not supported", case.name)),
            (Err(problem), _) => report.failures.push(format!("{}: {problem}", case.name)),
        }
    }
    report
}

/// The body of each test of [`conformance!`].
///
/// # Panics
/// With a list of the cases that failed.
pub fn assert_conforms(backend: Box<dyn Backend>, suite: Suite, required: Required<'_>) {
    let device = Device::new(backend, None).unwrap_or_else(|error| panic!("{error}"));
    let Report { passed, declined, failures } = check(&device, suite, required);
    let summary = format!("{}: {passed} passed, {declined} declined, {} failed", device.info().name, failures.len());
    assert!(failures.is_empty(), "{summary}\n{}", failures.join("\n"));
}
