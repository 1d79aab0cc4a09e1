//! Starts the copy of each streamed weight early, so that it can run while its GPU computes.

use super::copies::{Schedule, Task};
use crate::machine::Machine;

/// Moves the copies for each node to just after the last but one node that had any. So a GPU holds the weights of two
/// nodes at a time: those that it works on, and those that are coming in.
///
/// No copy moves ahead of its GPU's first dispatch, by which a transfer queue knows that earlier runs are over.
pub fn prefetch(mut schedule: Schedule, machine: &Machine) -> Schedule {
    for device in machine.ids().filter(|&device| machine.transfer_queue(device).is_some()) {
        let steps: Vec<usize> = (0..schedule.steps.len()).filter(|&at| schedule.steps[at].device == device).collect();
        // Each task that stays, with its step and the copies that are to follow it.
        let mut tasks: Vec<(usize, Task, Vec<Task>)> = Vec::new();
        // After which task the next node's copies go, and those of the node after it.
        let mut anchors: Option<[usize; 2]> = None;
        let mut is_fed = false;
        for step in steps {
            for task in std::mem::take(&mut schedule.steps[step].tasks) {
                match anchors {
                    Some([next, _]) if schedule.streams(&task) => {
                        tasks[next].2.push(task);
                        is_fed = true;
                        continue;
                    }
                    _ if !matches!(task, Task::Run { .. }) => {}
                    None => anchors = Some([tasks.len(); 2]),
                    Some([_, later]) if std::mem::take(&mut is_fed) => anchors = Some([later, tasks.len()]),
                    Some(_) => {}
                }
                tasks.push((step, task, Vec::new()));
            }
        }
        for (step, task, copies) in tasks {
            schedule.steps[step].tasks.extend(std::iter::once(task).chain(copies));
        }
    }
    schedule
}
