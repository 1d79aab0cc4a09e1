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
mod share;
mod simple;

use std::collections::HashSet;

use raddle_backend::{Backend, Device, DeviceKind};

use self::case::Case;
use self::runner::Outcome;
pub use self::share::Share;

/// Declares one test for each [`Suite`].
///
/// The expression gives an `Option<Box<dyn Backend>>`, where `None` skips. Every plain op must be supported, unless
/// a list of [op names](raddle_ir::Op::name) follows: then those must be, and others are checked where they are.
/// In place of that list, `share: ` and a [`Share`] thin the slow suites on a software GPU.
///
/// ```
/// # use raddle_sim::{Sim, SimOptions};
/// raddle_sim::conformance!(Some(Box::new(Sim::new(SimOptions::host("sim")))));
/// ```
#[macro_export]
macro_rules! conformance {
    ($backend:expr) => {
        $crate::conformance!($backend, share: $crate::conformance::Share::WHOLE);
    };
    ($backend:expr, share: $share:expr) => {
        $crate::conformance!(@all $backend, $crate::conformance::Required::PlainOps, $share);
    };
    ($backend:expr, $ops:expr) => {
        $crate::conformance!(@all $backend, $crate::conformance::Required::Ops(&$ops), $crate::conformance::Share::WHOLE);
    };
    (@all $backend:expr, $required:expr, $share:expr) => {
        $crate::conformance!(@each $backend, $required, $share,
            elementwise Elementwise, rows Rows, rope Rope, matmul MatMul, fused_matmul FusedMatMul, attention Attention,
            experts Experts, recurrent Recurrent, sample Sample);
    };
    (@each $backend:expr, $required:expr, $share:expr, $($test:ident $suite:ident),*) => {$(
        #[test]
        fn $test() {
            if let Some(backend) = $backend {
                $crate::conformance::assert_conforms(backend, $crate::conformance::Suite::$suite, $required, $share);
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

    /// Those of `cases` that `share` holds, and any with an op that would otherwise not run. A suite with few
    /// shaders keeps them all.
    fn thin(self, cases: impl Iterator<Item = Case>, share: Share, kind: DeviceKind) -> Vec<Case> {
        let is_quick = !matches!(self, Self::MatMul | Self::FusedMatMul | Self::Attention | Self::Experts);
        let mut cases = Vec::from_iter(cases.enumerate());
        let mut kept = Vec::from_iter(cases.extract_if(.., |(index, _)| is_quick || share.holds(*index, kind)));
        let mut ops: HashSet<&str> = kept.iter().flat_map(|(_, case)| case.ops()).collect();
        for (index, case) in cases {
            if case.ops().any(|op| !ops.contains(op)) {
                ops.extend(case.ops());
                kept.push((index, case));
            }
        }
        kept.into_iter().map(|(_, case)| case).collect()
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
    check_share(device, suite, required, Share::WHOLE)
}

fn check_share(device: &Device, suite: Suite, required: Required<'_>, share: Share) -> Report {
    let filter = std::env::var("RADDLE_CASE").unwrap_or_default();
    let named = suite.cases().into_iter().filter(|case| case.name.contains(&filter));
    let mut report = Report::default();
    for case in &suite.thin(named, if filter.is_empty() { share } else { Share::WHOLE }, device.info().kind) {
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
pub fn assert_conforms(backend: Box<dyn Backend>, suite: Suite, required: Required<'_>, share: Share) {
    let device = Device::new(backend, None).unwrap_or_else(|error| panic!("{error}"));
    let Report { passed, declined, failures } = check_share(&device, suite, required, share);
    let summary = format!("{}: {passed} passed, {declined} declined, {} failed", device.info().name, failures.len());
    assert!(failures.is_empty(), "{summary}\n{}", failures.join("\n"));
    println!("{summary}");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_keeps_every_op_and_thins_only_software() {
        let ops = |cases: &[Case]| HashSet::<&str>::from_iter(cases.iter().flat_map(Case::ops));
        for suite in [Suite::Attention, Suite::Experts] {
            let thin = |kind| suite.thin(suite.cases().into_iter(), Share::one_in(5, 0), kind);
            let (whole, part) = (thin(DeviceKind::DiscreteGpu), thin(DeviceKind::Software));
            assert_eq!((whole.len(), ops(&part)), (suite.cases().len(), ops(&whole)));
            assert!(part.len() < whole.len() || std::env::var_os("RADDLE_ONE_IN").is_some());
        }
    }
}
