//! Plans as text, JSON and DOT.

use std::fmt::{self, Write};

use raddle_backend::{BufferId, Command, Region, Relay};
use raddle_ir::dot_escape;
use serde_json::{Value, json};

use crate::machine::DeviceId;
use crate::plan::{Holds, Plan, Step, StepId};

const SORTS: [&str; 4] = ["weights", "state", "arena", "ring slot"];

fn sort(holds: Holds) -> &'static str {
    SORTS[match holds {
        Holds::Weight(..) => 0,
        Holds::State(_) => 1,
        Holds::Arena => 2,
        Holds::Slot => 3,
    }]
}

fn size(bytes: u64) -> String {
    if bytes < 100 << 10 { format!("{bytes} B") } else { format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)) }
}

fn relay_text(relay: &Relay) -> String {
    match relay {
        Relay::Invalidate(buffer) => format!("host: invalidate {buffer}"),
        Relay::Copy { name, from, to, .. } => format!("host: copy {name} {from} -> {to}"),
        Relay::Flush(buffer) => format!("host: flush {buffer}"),
    }
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(" ")
}

/// The memory of each device, the buffers that runs work in, and each step with its waits and commands.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let capacities = self.graph.extents().iter().zip(self.capacity.0);
        writeln!(f, "capacity: {}", list(capacities.map(|(name, capacity)| format!("{name}={capacity}"))))?;
        for (index, name) in self.devices.iter().enumerate() {
            let totals = SORTS
                .map(|it| format!("{it} {}", size(self.bytes_on(DeviceId::new(index), |holds| sort(holds) == it))));
            writeln!(f, "{name}: {}", totals.join(", "))?;
        }
        for (index, buffer) in
            self.buffers.iter().enumerate().filter(|(_, it)| matches!(it.holds, Holds::Arena | Holds::Slot))
        {
            let (id, device) = (BufferId::new(index), &self.devices[buffer.device.index()]);
            writeln!(f, "{id} = {} on {device}, {:?}, {}", buffer.name, buffer.usage, size(buffer.bytes))?;
        }
        for (index, step) in self.steps.iter().enumerate() {
            let waits = if step.waits.is_empty() { String::new() } else { format!(" after {}", list(&step.waits)) };
            writeln!(f, "{} on {}{waits}", StepId::new(index), self.devices[step.device.index()])?;
            step.relays.iter().try_for_each(|relay| writeln!(f, "  {}", relay_text(relay)))?;
            step.commands.iter().try_for_each(|command| writeln!(f, "  {}", self.command_text(command)))?;
        }
        writeln!(f, "outputs: {}", list(&self.outputs))
    }
}

impl Plan {
    fn command_text(&self, command: &Command) -> String {
        let place = |region: &Region| match &self.buffers[region.buffer.index()] {
            buffer if matches!(buffer.holds, Holds::Arena | Holds::Slot) => region.to_string(),
            buffer => buffer.name.clone(),
        };
        match command {
            Command::Dispatch(dispatch) => {
                let (inputs, result) = dispatch.regions.split_at(dispatch.kernel.inputs);
                let result: String = result.iter().map(|region| format!(" -> {region}")).collect();
                let scratch = dispatch.scratch.map_or(String::new(), |region| format!(", scratch {region}"));
                format!(
                    "{}: {}({}){result}{scratch}",
                    dispatch.name,
                    dispatch.kernel.op,
                    list(inputs.iter().map(place))
                )
            }
            Command::Copy { name, from, to, .. } => format!("copy {name} {from} -> {to}"),
            Command::Barrier => "barrier".to_owned(),
        }
    }

    /// The whole plan as JSON. Devices, buffers and steps refer to each other by their positions in these lists.
    pub fn to_json(&self) -> String {
        let region = |it: &Region| json!({ "buffer": it.buffer.index(), "offset": it.offset, "bytes": it.bytes });
        let copy = |name: &str, from: &Region, to: &Region| json!({ "kind": "copy", "tensor": name, "from": region(from), "to": region(to) });
        let step = |step: &Step| {
            let relays = step.relays.iter().map(|relay| match relay {
                Relay::Invalidate(buffer) => json!({ "kind": "invalidate", "buffer": buffer.index() }),
                Relay::Copy { name, from, to, .. } => copy(name, from, to),
                Relay::Flush(buffer) => json!({ "kind": "flush", "buffer": buffer.index() }),
            });
            let commands = step.commands.iter().map(|command| match command {
                Command::Dispatch(it) => json!({
                    "kind": "dispatch",
                    "node": it.name,
                    "op": it.kernel.op.name(),
                    "tensors": it.tensors,
                    "regions": Value::from_iter(it.regions.iter().map(region)),
                    "scratch": it.scratch.as_ref().map(region),
                }),
                Command::Copy { name, from, to, .. } => copy(name, from, to),
                Command::Barrier => json!({ "kind": "barrier" }),
            });
            json!({
                "device": step.device.index(),
                "waits": Value::from_iter(step.waits.iter().map(|wait| wait.index())),
                "relays": Value::from_iter(relays),
                "commands": Value::from_iter(commands),
            })
        };
        let buffers = self.buffers.iter().map(|it| {
            let usage = format!("{:?}", it.usage).to_lowercase();
            json!({ "name": it.name, "device": it.device.index(), "usage": usage, "bytes": it.bytes, "holds": sort(it.holds) })
        });
        let inputs =
            self.inputs.iter().map(|(input, at)| json!({ "tensor": self.graph[input.0].name, "region": region(at) }));
        let plan = json!({
            "capacity": Value::from_iter(self.graph.extents().iter().cloned().zip(self.capacity.0)),
            "devices": self.devices,
            "buffers": Value::from_iter(buffers),
            "inputs": Value::from_iter(inputs),
            "steps": Value::from_iter(self.steps.iter().map(step)),
            "outputs": Value::from_iter(self.outputs.iter().map(region)),
        });
        format!("{plan:#}\n")
    }

    /// The steps in Graphviz's language: a cluster for each device, solid edges for waits, and dotted ones for the
    /// order of a queue.
    pub fn to_dot(&self) -> String {
        let mut dot = "digraph plan {\n  node [shape = box]\n".to_owned();
        let mut line = |text: fmt::Arguments<'_>| writeln!(dot, "{text}").expect("a string takes any text");
        let steps = || self.steps.iter().enumerate().map(|(index, step)| (StepId::new(index), step));
        for (device, name) in self.devices.iter().enumerate() {
            line(format_args!("  subgraph cluster_{device} {{\n    label = \"{}\"", dot_escape(name)));
            let mut previous = None;
            for (id, step) in steps().filter(|(_, step)| step.device.index() == device) {
                let names: Vec<&str> = step.dispatches().map(|dispatch| dispatch.name.as_str()).collect();
                let copies = step.commands.iter().filter(|command| matches!(command, Command::Copy { .. }));
                let mut label = vec![id.to_string()];
                label.extend(step.relays.iter().map(relay_text));
                label.push(match names[..] {
                    [first, _, _, .., last] => format!("{first} … {last}\n{} dispatches", names.len()),
                    _ => names.join("\n"),
                });
                label.extend(copies.map(|copy| self.command_text(copy)));
                line(format_args!("    {id} [label = \"{}\"]", dot_escape(&label.join("\n"))));
                if let Some(previous) = previous.replace(id) {
                    line(format_args!("    {previous} -> {id} [style = dotted]"));
                }
            }
            line(format_args!("  }}"));
        }
        steps().for_each(|(id, step)| step.waits.iter().for_each(|wait| line(format_args!("  {wait} -> {id}"))));
        dot + "}\n"
    }
}
