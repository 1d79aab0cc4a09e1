//! Sums a trace by kind of dispatch.

use std::collections::BTreeMap;

use raddle::ir::{Cost, Kernel};
use raddle::sched::Trace;

#[derive(Default)]
struct Total {
    count: usize,
    seconds: f64,
    cost: Cost,
}

/// The op, and for a matmul its matrices.
fn kind(kernel: &Kernel) -> String {
    let segments = kernel.op.projection(&kernel.operands).into_iter().flat_map(|roles| roles.segments);
    segments.fold(kernel.op.name().to_owned(), |kind, segment| format!("{kind} {}", segment.matrix.ty))
}

/// A table of the devices' time, the largest first. Attention is costed as if every token saw `context` positions.
pub fn table(trace: &Trace, context: u32) -> String {
    let mut totals: BTreeMap<String, Total> = BTreeMap::new();
    for event in trace.events.iter().filter(|event| event.track != "host") {
        let kinds: Vec<String> = event.kernels.iter().map(kind).collect();
        let name = if kinds.is_empty() { "copy".to_owned() } else { kinds.join(" + ") };
        let total = totals.entry(format!("{}: {name}", event.track)).or_default();
        total.count += 1;
        total.seconds += (event.time.end - event.time.start).as_secs_f64();
        for cost in event.kernels.iter().map(|kernel| kernel.cost(&event.live, context)) {
            total.cost.bytes += cost.bytes;
            total.cost.operations += cost.operations;
        }
    }
    let all: f64 = totals.values().map(|total| total.seconds).sum();
    let mut rows = Vec::from_iter(totals);
    rows.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
    let lines = rows.iter().map(|(name, Total { count, seconds, cost })| {
        let (share, each) = (100.0 * seconds / all, 1e6 * seconds / *count as f64);
        let (bandwidth, rate) = (cost.bytes / seconds / 1e9, cost.operations / seconds / 1e9);
        format!("{share:5.1}% {count:7} {each:10.1} {bandwidth:8.1} {rate:9.0}  {name}\n")
    });
    format!("{:>6} {:>7} {:>10} {:>8} {:>9}\n", "time", "count", "us each", "GB/s", "GOP/s")
        + &lines.collect::<String>()
}
