//! When the host and each device did what.

use std::ops::Range;
use std::time::Instant;

use raddle_backend::{Command, Span};
use raddle_ir::{Extents, Kernel};
use serde_json::{Value, json};

use super::ring::Slot;
use crate::error::Error;
use crate::plan::Plan;

const HOST: &str = "host";

/// What a session did while it was timed.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// In no particular order.
    pub events: Vec<TraceEvent>,
    runs: usize,
}

/// Something that took time: the host filling a ring slot, or the commands between two barriers.
#[derive(Clone, Debug)]
pub struct TraceEvent {
    /// `host`, or a device's name.
    pub track: String,
    /// The nodes and copies, or `fill`.
    pub name: String,
    /// The number of the run, from 0.
    pub run: usize,
    /// Its live rows.
    pub live: Extents,
    /// The kernels that ran.
    pub kernels: Vec<Kernel>,
    /// By the device's own clock where it has one, on the host's scale.
    pub time: Range<Instant>,
}

impl Trace {
    /// Notes that the host has filled a slot since `begun`, and gives the run's number.
    pub(super) fn add_run(&mut self, begun: Instant, live: Extents) -> usize {
        let (track, name, run) = (HOST.to_owned(), "fill".to_owned(), self.runs);
        self.events.push(TraceEvent { track, name, run, live, kernels: Vec::new(), time: begun..Instant::now() });
        self.runs += 1;
        run
    }

    /// Waits for the slot's run, and adds its times if they have not been added yet.
    pub(super) fn collect(&mut self, plan: &Plan, slot: &mut Slot) -> Result<(), Error> {
        let Some((run, ticket)) = slot.untraced.take().zip(slot.ticket) else { return Ok(()) };
        for (step, program) in plan.steps.iter().zip(&slot.programs) {
            for Span { commands, time } in program.spans()? {
                let (mut names, mut kernels) = (Vec::new(), Vec::new());
                for command in step.commands.get(commands).unwrap_or_default() {
                    match command {
                        Command::Dispatch(dispatch) => {
                            names.push(dispatch.name.clone());
                            kernels.push(dispatch.kernel.clone());
                        }
                        Command::Copy { name, .. } => names.push(format!("copy {name}")),
                        Command::Barrier => {}
                    }
                }
                let track = plan.devices[step.device.index()].clone();
                self.events.push(TraceEvent { track, name: names.join(", "), run, live: ticket.live, kernels, time });
            }
        }
        Ok(())
    }

    /// The trace in the JSON form that Perfetto opens, with a track for the host and one for each queue.
    pub fn to_perfetto(&self) -> String {
        let origin = self.events.iter().map(|event| event.time.start).min();
        let micros = |time: Instant| origin.map_or(0.0, |origin| (time - origin).as_secs_f64() * 1e6);
        let (mut tracks, mut events) = (vec![HOST], Vec::new());
        for TraceEvent { track, name, run, time, .. } in &self.events {
            if !tracks.contains(&track.as_str()) {
                tracks.push(track);
            }
            let (thread, start) = (tracks.iter().take_while(|known| *known != track).count() + 1, micros(time.start));
            let duration = micros(time.end) - start;
            events.push(json!({ "ph": "X", "pid": 1, "tid": thread, "name": name, "ts": start, "dur": duration, "args": { "run": run } }));
        }
        let names = (1..).zip(tracks).map(|(thread, name)| {
            json!({ "ph": "M", "pid": 1, "tid": thread, "name": "thread_name", "args": { "name": name } })
        });
        json!({ "traceEvents": Value::from_iter(names.chain(events)) }).to_string()
    }
}
