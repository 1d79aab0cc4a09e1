//! The few numbers that stand for a device's speed, and a kernel's time by them.

use raddle_backend::DeviceKind;
use raddle_ir::{Extents, Kernel, Op, Reach};
use serde::{Deserialize, Serialize};

/// Attention and a mixture of experts each work in about this many phases, which wait for each other as dispatches do.
const PHASES: f64 = 4.0;

/// After idling for this long, a processor's threads are asleep.
pub(super) const IDLE_SECONDS: f64 = 0.002;

/// How fast a device runs Raddle's kernels. [`calibrate`](crate::calibrate) measures it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rates {
    /// GB/s at which kernels read memory, and weights in their home layout.
    pub bandwidth: f64,
    /// GB/s at which they read quantized weights in the file's layout.
    pub file_bandwidth: f64,
    /// GOP/s in a large matmul by quantized weights.
    pub arithmetic: f64,
    /// GOP/s in one by float weights.
    pub float_arithmetic: f64,
    /// GOP/s in a prompt's attention.
    pub attention: f64,
    /// GB/s at which weights come in: from the host's memory to a GPU, or from the disk to the processor.
    pub link: f64,
    /// Microseconds that a dispatch takes besides its work.
    pub launch: f64,
    /// Microseconds more that a large matmul takes while only a part of the device is at work, as it begins and ends.
    #[serde(default)]
    pub ramp: f64,
    /// Microseconds more that a mixture takes for reading its experts in short runs.
    #[serde(default)]
    pub mixture: f64,
    /// Microseconds more that a processor's work takes if its threads have fallen asleep before it.
    #[serde(default)]
    pub wake: f64,
    /// Microseconds from the end of what a submission waits for to its own start. A GPU's figure holds for the way
    /// back to the processor too.
    pub hand_over: f64,
}

impl Rates {
    /// A modest device of its kind, for one that has not been measured.
    pub const fn typical(kind: DeviceKind) -> Self {
        let (bandwidth, arithmetic, link, launch, hand_over) = match kind {
            DeviceKind::Cpu => (40.0, 800.0, 1.5, 2.0, 20.0),
            DeviceKind::IntegratedGpu => (60.0, 2500.0, 20.0, 10.0, 100.0),
            DeviceKind::DiscreteGpu => (250.0, 20000.0, 12.0, 5.0, 60.0),
            DeviceKind::Software => (1.0, 10.0, 5.0, 50.0, 100.0),
        };
        let (file_bandwidth, float_arithmetic, attention) = (0.8 * bandwidth, arithmetic / 3.0, arithmetic / 4.0);
        let [ramp, mixture, wake] = [0.0; 3];
        Self {
            bandwidth,
            file_bandwidth,
            arithmetic,
            float_arithmetic,
            attention,
            link,
            launch,
            ramp,
            mixture,
            wake,
            hand_over,
        }
    }

    /// The rates, and the latencies.
    fn figures(&mut self) -> ([&mut f64; 6], [&mut f64; 5]) {
        let Self {
            bandwidth,
            file_bandwidth,
            arithmetic,
            float_arithmetic,
            attention,
            link,
            launch,
            ramp,
            mixture,
            wake,
            hand_over,
        } = self;
        (
            [bandwidth, file_bandwidth, arithmetic, float_arithmetic, attention, link],
            [launch, ramp, mixture, wake, hand_over],
        )
    }

    /// Whether every rate is a positive number, and no latency is negative.
    pub fn is_plausible(&self) -> bool {
        let mut copy = *self;
        let (rates, latencies) = copy.figures();
        rates.into_iter().all(|rate| (1e-6..1e12).contains(rate))
            && latencies.into_iter().all(|latency| (0.0..1e12).contains(latency))
    }

    /// How long `kernel` takes with `live` rows that each attend to `context` positions: its launch, and the longer
    /// of its memory traffic and its arithmetic.
    pub(crate) fn kernel_seconds(&self, kernel: &Kernel, live: &Extents, context: u32) -> f64 {
        let cost = kernel.cost(live, context);
        let quantized = kernel.operands.iter().find(|operand| operand.ty.dtype.block_format().is_some());
        let is_paged = (0..kernel.inputs).any(|input| matches!(kernel.access(input).reach, Reach::Paged { .. }));
        let (bandwidth, arithmetic) = match quantized {
            _ if is_paged => (self.bandwidth, self.attention),
            Some(matrix) if matrix.home.is_none() => (self.file_bandwidth, self.arithmetic),
            Some(_) => (self.bandwidth, self.arithmetic),
            None => (self.bandwidth, self.float_arithmetic),
        };
        let (reading, computing) = (1e-9 * cost.bytes / bandwidth, 1e-9 * cost.operations / arithmetic);
        match kernel.op {
            // An expert gets too few tokens to fill its tiles, or to hide the reading behind them.
            Op::Experts(_) => self.mixture_seconds(reading + 2.0 * computing),
            _ if is_paged => 1e-6 * PHASES * self.launch + reading.max(computing),
            _ => 1e-6 * self.launch + reading.max(computing + computing.min(1e-6 * self.ramp)),
        }
    }

    /// How long `work` seconds take after `idle` seconds.
    pub(super) fn seconds_after(&self, idle: f64, work: f64) -> f64 {
        work + if idle > IDLE_SECONDS { work.min(1e-6 * self.wake) } else { 0.0 }
    }

    /// The time of a mixture whose reading and arithmetic take `work` seconds.
    pub(super) fn mixture_seconds(&self, work: f64) -> f64 {
        1e-6 * PHASES * self.launch + work + work.min(1e-6 * self.mixture)
    }

    /// To the three digits that a measurement is good for at best.
    pub(super) fn rounded(mut self) -> Self {
        let (rates, latencies) = self.figures();
        for value in rates.into_iter().chain(latencies) {
            *value = format!("{value:.2e}").parse().unwrap_or(*value);
        }
        self
    }

    /// How long `bytes` take to come in over the [link](Self::link).
    pub(crate) fn link_seconds(&self, bytes: f64) -> f64 {
        1e-9 * bytes / self.link
    }

    pub(crate) fn hand_over_seconds(&self) -> f64 {
        1e-6 * self.hand_over
    }
}
