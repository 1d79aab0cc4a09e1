//! One access: who made it, when, and how to tell the user.

use std::panic::Location;
use std::sync::Arc;

use raddle_backend::{BufferKey, Command, Relay, Work};
use raddle_ir::Mode;

use crate::clocks::{Actor, Clocks, Epoch};

#[derive(Clone)]
pub(crate) struct Access {
    pub(crate) epoch: Epoch,
    pub(crate) mode: Mode,
    /// The handle that it went through.
    pub(crate) buffer: BufferKey,
    pub(crate) site: Site,
}

/// Where in the program an access comes from.
#[derive(Clone)]
pub(crate) enum Site {
    Guard(&'static Location<'static>),
    Raw(&'static Location<'static>),
    Free,
    /// A relay or a command by its position, and an operand of it.
    Work {
        run: Arc<Run>,
        position: usize,
        operand: usize,
    },
}

/// One submission.
pub(crate) struct Run {
    pub(crate) work: Arc<Work>,
    pub(crate) value: u64,
    pub(crate) caller: &'static Location<'static>,
}

impl PartialEq for Access {
    fn eq(&self, other: &Self) -> bool {
        (self.epoch, self.buffer) == (other.epoch, other.buffer)
    }
}

impl Access {
    /// The name of the tensor that it touches, if it touches just one.
    pub(crate) fn tensor(&self) -> Option<&str> {
        let Site::Work { run, position, operand } = &self.site else { return None };
        if let Actor::Relay(_) = self.epoch.actor {
            return if let Relay::Copy { name, .. } = &run.work.relays[*position] { Some(name) } else { None };
        }
        match &run.work.commands[*position] {
            Command::Dispatch(dispatch) => Some(dispatch.tensors.get(*operand).map_or("scratch", String::as_str)),
            Command::Copy { name, ty: Some(_), .. } => Some(name),
            Command::Copy { .. } | Command::Barrier => None,
        }
    }

    /// The device that it belongs to, or `the host`.
    pub(crate) fn actor_name<'a>(&self, clocks: &'a Clocks) -> &'a str {
        match self.epoch.actor {
            Actor::Host => "the host",
            Actor::Relay(device) | Actor::Queue(device) => &clocks.lanes[device].name,
        }
    }

    /// Whether it goes through the processor's caches.
    pub(crate) fn is_host_side(&self, clocks: &Clocks) -> bool {
        if let Actor::Queue(device) = self.epoch.actor { clocks.lanes[device].runs_on_host } else { true }
    }

    pub(crate) fn describe(&self, clocks: &Clocks) -> String {
        let verb = if self.mode == Mode::Write { "write" } else { "read" };
        let (run, position) = match &self.site {
            Site::Guard(caller) => return format!("{verb} by the host, through a guard, at {caller}"),
            Site::Raw(caller) => return format!("{verb} by the host, with no guard, at {caller}"),
            Site::Free => return "free by the host".to_owned(),
            Site::Work { run, position, .. } => (run, *position),
        };
        let device = self.actor_name(clocks);
        let what = match (self.epoch.actor, run.work.relays.get(position), run.work.commands.get(position)) {
            (Actor::Relay(_), Some(Relay::Copy { name, .. }), _) => {
                format!("{verb} by the host's copy of {name:?} for {device}")
            }
            (Actor::Relay(_), Some(Relay::Flush(_)), _) => format!("flush for {device}"),
            (Actor::Relay(_), ..) => format!("invalidation for {device}"),
            (.., Some(Command::Dispatch(dispatch))) => format!("{verb} by node {:?} on {device}", dispatch.name),
            _ => format!("{verb} by a copy on {device}"),
        };
        format!("{what}, in submission {} ({}), queued at {}", run.value, run.work.name, run.caller)
    }

    /// The edge that would order this access after `earlier`, and how to get it.
    pub(crate) fn missing_edge(&self, earlier: &Self, clocks: &Clocks) -> (String, &'static str) {
        let value = if let Site::Work { run, .. } = &earlier.site { run.value } else { 0 };
        let (waiter, device) = (self.actor_name(clocks), earlier.actor_name(clocks));
        let remedy = match self.site {
            Site::Work { .. } if self.epoch.actor == earlier.epoch.actor => {
                let remedy =
                    "if the plan has this barrier, the backend has dropped it; if not, the plan was not verified";
                return (format!("a barrier on {device} between the two"), remedy);
            }
            Site::Work { .. } => "pass that submission's timepoint among this one's waits",
            Site::Raw(_) => {
                "go through a guard (Run::set, Buffer::write or Buffer::read), which waits for the range's last use"
            }
            Site::Guard(_) => {
                "a guard knows only its own buffer: use one buffer for these bytes, or wait for the other's work"
            }
            Site::Free => "let the program wait when it is dropped, or wait for its last run before",
        };
        (format!("a wait by {waiter} for submission {value} of {device}"), remedy)
    }
}
