//! Sums a trace by kind of dispatch, and compares each with its device's limits.

use std::collections::BTreeMap;

use raddle::ir::{Cost, Kernel};
use raddle::sched::{Machine, Rates, Trace};

#[derive(Default)]
struct Total {
    count: usize,
    seconds: f64,
    cost: Cost,
}

/// The op and its matrices.
fn kind(kernel: &Kernel) -> String {
    let matrices = kernel.op.matrices().into_iter().map(|matrix| kernel.operands[matrix].ty);
    matrices.fold(kernel.op.name().to_owned(), |kind, matrix| format!("{kind} {matrix}"))
}

/// The GB/s and GOP/s of a device's fastest kernels.
fn limits(rates: &Rates) -> (f64, f64) {
    (rates.bandwidth.max(rates.file_bandwidth), rates.arithmetic.max(rates.float_arithmetic))
}

/// A table of the devices' time, the largest first. Attention is costed as if every token saw `context` positions.
pub fn table(trace: &Trace, context: u32, machine: &Machine) -> String {
    let mut totals = BTreeMap::<_, Total>::new();
    for event in &trace.events {
        let Some(device) = machine.ids().find(|&device| machine[device].info().name == event.track) else { continue };
        let kinds: Vec<String> = event.kernels.iter().map(kind).collect();
        let name = if kinds.is_empty() { "copy".to_owned() } else { kinds.join(" + ") };
        let total = totals.entry((device, format!("{}: {name}", event.track))).or_default();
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

    let has_kernels = |&device: &_| rows.iter().any(|((user, _), total)| *user == device && total.cost.bytes > 0.0);
    let devices = machine.ids().filter(has_kernels).map(|device| {
        let (name, (bandwidth, rate)) = (&machine[device].info().name, limits(machine.rates(device)));
        format!("{name}: measured limits of {bandwidth} GB/s and {rate} GOP/s\n")
    });
    let header =
        format!("{:>6} {:>7} {:>10} {:>8} {:>9} {:>15}\n", "time", "count", "us each", "GB/s", "GOP/s", "of the limit");
    let lines = rows.iter().map(|((device, name), Total { count, seconds, cost })| {
        let (share, each) = (100.0 * seconds / all, 1e6 * seconds / *count as f64);
        let (bandwidth, rate) = (cost.bytes / seconds / 1e9, cost.operations / seconds / 1e9);
        let (most_bandwidth, most_rate) = limits(machine.rates(*device));
        let (of_memory, of_arithmetic) = (100.0 * bandwidth / most_bandwidth, 100.0 * rate / most_rate);
        let (reached, limit) =
            if of_arithmetic > of_memory { (of_arithmetic, "arithmetic") } else { (of_memory, "bandwidth") };
        format!("{share:5.1}% {count:7} {each:10.1} {bandwidth:8.1} {rate:9.0} {reached:3.0}% {limit:10}  {name}\n")
    });
    devices.chain([header]).chain(lines).collect()
}
