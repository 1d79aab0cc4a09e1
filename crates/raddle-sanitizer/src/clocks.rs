//! Who is ordered after whom.

use std::collections::VecDeque;

use raddle_backend::{DeviceInfo, QueueKey};
use smallvec::SmallVec;

/// Something that does one numbered thing after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Actor {
    /// All the program's own threads.
    Host,
    /// The thread that does the host's part of a device's submissions.
    Relay(usize),
    /// A device's commands.
    Queue(usize),
}

/// An actor's `tick`-th action.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Epoch {
    pub(crate) actor: Actor,
    pub(crate) tick: u64,
}

/// The latest action of each actor that is known to be complete.
#[derive(Clone, Debug, Default)]
pub(crate) struct Clock {
    host: u64,
    devices: SmallVec<[Progress; 4]>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Progress {
    relay: u64,
    queue: u64,
    /// The commands whose writes a closing barrier has shown to the host and to other devices.
    shown: u64,
}

impl Clock {
    fn progress(&self, device: usize) -> Progress {
        self.devices.get(device).copied().unwrap_or_default()
    }

    fn progress_mut(&mut self, device: usize) -> &mut Progress {
        self.devices.resize(self.devices.len().max(device + 1), Progress::default());
        &mut self.devices[device]
    }

    pub(crate) fn includes(&self, Epoch { actor, tick }: Epoch) -> bool {
        tick <= match actor {
            Actor::Host => self.host,
            Actor::Relay(device) => self.progress(device).relay,
            Actor::Queue(device) => self.progress(device).queue,
        }
    }

    /// Whether what was written at `epoch` has left its queue's caches.
    pub(crate) fn shows(&self, epoch: Epoch) -> bool {
        if let Actor::Queue(device) = epoch.actor { epoch.tick <= self.progress(device).shown } else { true }
    }

    pub(crate) fn advance(&mut self, Epoch { actor, tick }: Epoch) {
        *match actor {
            Actor::Host => &mut self.host,
            Actor::Relay(device) => &mut self.progress_mut(device).relay,
            Actor::Queue(device) => &mut self.progress_mut(device).queue,
        } = tick;
    }

    pub(crate) fn show(&mut self, device: usize, tick: u64) {
        self.progress_mut(device).shown = tick;
    }

    pub(crate) fn join(&mut self, other: &Self) {
        self.host = self.host.max(other.host);
        for (device, other) in other.devices.iter().enumerate() {
            let own = self.progress_mut(device);
            *own = Progress {
                relay: own.relay.max(other.relay),
                queue: own.queue.max(other.queue),
                shown: own.shown.max(other.shown),
            };
        }
    }
}

/// A device's two actors.
#[derive(Default)]
pub(crate) struct Lane {
    /// `None` once the device is closed. The next one takes over the lane and counts on.
    key: Option<QueueKey>,
    pub(crate) name: String,
    pub(crate) runs_on_host: bool,
    /// Counts the actions of both actors.
    pub(crate) ticks: u64,
    pub(crate) relay: Clock,
    pub(crate) queue: Clock,
    /// What is known once each submission is complete, for those that the host has not waited for.
    pub(crate) completions: VecDeque<Completion>,
}

pub(crate) struct Completion {
    pub(crate) value: u64,
    pub(crate) end: Epoch,
    pub(crate) clock: Clock,
}

#[derive(Default)]
pub(crate) struct Clocks {
    /// Every later action, of any actor, is ordered after what this includes.
    pub(crate) host: Clock,
    pub(crate) lanes: Vec<Lane>,
}

impl Clocks {
    pub(crate) fn open(&mut self, key: QueueKey, info: &DeviceInfo) {
        let vacant = self.lanes.iter().position(|lane| lane.key.is_none()).unwrap_or(self.lanes.len());
        self.lanes.resize_with(self.lanes.len().max(vacant + 1), Lane::default);
        let (name, runs_on_host, ticks) = (info.name.clone(), info.capabilities.runs_on_host, self.lanes[vacant].ticks);
        self.lanes[vacant] = Lane { key: Some(key), name, runs_on_host, ticks, ..Lane::default() };
    }

    pub(crate) fn close(&mut self, key: QueueKey) {
        if let Some(device) = self.device(key) {
            self.lanes[device].key = None;
        }
    }

    pub(crate) fn device(&self, key: QueueKey) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.key == Some(key))
    }

    pub(crate) fn host_action(&mut self) -> Epoch {
        self.host.host += 1;
        Epoch { actor: Actor::Host, tick: self.host.host }
    }

    /// What is known once a queue has reached `value`, unless the host knows it already.
    pub(crate) fn completion(&self, key: QueueKey, value: u64) -> Option<Clock> {
        let completions = &self.lanes[self.device(key)?].completions;
        completions.iter().find(|completion| completion.value == value).map(|completion| completion.clock.clone())
    }

    pub(crate) fn host_waited(&mut self, key: QueueKey, value: u64) {
        if let Some(clock) = self.completion(key, value) {
            self.host.join(&clock);
            for lane in &mut self.lanes {
                lane.completions.retain(|completion| !self.host.includes(completion.end));
            }
        }
    }
}
