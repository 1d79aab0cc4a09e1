//! The seats of a model's parts, and their reasons, in words.

use raddle_ir::StageId;
use raddle_sched::{Budgets, DeviceId, Machine, Part, PartKind, Reason, Seat};
use serde::Serialize;

use crate::engine::blueprint::Blueprint;

/// Parts of a model that sit alike, for the same reason.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Choice {
    /// Which: `the embedding`, `attention of 40 layers`.
    pub parts: String,
    /// Where, and how their weights are held.
    pub seat: String,
    /// Their weights and states.
    pub bytes: u64,
    /// Why.
    pub reason: String,
}

struct Group {
    role: &'static str,
    seat: Seat,
    reason: Reason,
    stages: Vec<StageId>,
    bytes: u64,
    /// A device that runs some of their nodes in the seat's place.
    stand_in: Option<DeviceId>,
}

pub(super) fn of(Blueprint { placement, budgets, options, .. }: &Blueprint) -> Vec<Choice> {
    let (seating, machine) = (&placement.seating, placement.planner.machine());
    let has_experts =
        |part: Part| seating.iter().any(|it| it.part.stage == part.stage && it.part.kind == PartKind::Sparse);
    let role = |part: Part| match part.kind {
        _ if part.stage.index() == 0 => "the embedding",
        _ if seating.last().is_some_and(|last| last.part.stage == part.stage) => "the output",
        PartKind::Stateful => "attention",
        PartKind::Sparse => "experts",
        PartKind::Dense | PartKind::Glue if has_experts(part) => "routers and shared weights",
        PartKind::Dense | PartKind::Glue => "feed-forward",
    };
    let mut groups: Vec<Group> = Vec::new();
    let mut stand_ins = vec![None; seating.len()];
    for (_, node, device) in placement.planner.placement().nodes() {
        if device != seating[node.stage.index()].seat.device() {
            stand_ins[node.stage.index()] = Some(device);
        }
    }
    for ((seated, claims), stand_in) in seating.iter().zip(placement.planner.stage_claims()).zip(stand_ins) {
        if seated.part.kind == PartKind::Glue {
            continue;
        }
        let (role, seat, mut reason) = (role(seated.part), seated.seat, seated.reason);
        let bytes = claims.iter().map(|claim| claim.bytes).sum();
        let is_end = role.starts_with("the ");
        let is_alike = |it: &Group| {
            (it.role, it.seat, it.stand_in) == (role, seat, stand_in) && (is_end || same_sort(&it.reason, &reason))
        };
        let Some(group) = groups.iter_mut().find(|group| is_alike(group)) else {
            groups.push(Group { role, seat, reason, stages: vec![seated.part.stage], bytes, stand_in });
            continue;
        };
        if let (Reason::NoRoom { seconds, bytes, .. }, Reason::NoRoom { seconds: more, bytes: larger, .. }) =
            (&mut reason, group.reason)
        {
            (*seconds, *bytes) = (*seconds + more, *bytes + larger);
        }
        (group.reason, group.bytes) = (reason, group.bytes + bytes);
        group.stages.push(seated.part.stage);
        group.stages.dedup();
    }
    let choice = |Group { role, seat, reason, stages, bytes, stand_in }: Group| Choice {
        parts: match stages.len() {
            _ if role.starts_with("the ") => role.to_owned(),
            1 => format!("{role} of 1 layer"),
            layers => format!("{role} of {layers} layers"),
        },
        seat: match role {
            "the embedding" if machine[seat.device()].info().capabilities.runs_on_host => {
                seat_words(Seat::Loaded(seat.device()), machine)
            }
            _ => seat_words(seat, machine),
        },
        bytes,
        reason: match reason {
            Reason::OnlySeat if options.gpu_layers.is_some() => "-ngl asks for it".to_owned(),
            reason => reason_words(reason, machine, budgets),
        } + &stand_in.map_or(String::new(), |device| {
            format!(", but {} runs the nodes that cannot run there", machine[device].info().name)
        }),
    };
    groups.sort_by_key(|group| (group.seat.device(), group.seat != Seat::Loaded(group.seat.device())));
    groups.into_iter().map(choice).collect()
}

fn same_sort(a: &Reason, b: &Reason) -> bool {
    match (a, b) {
        (Reason::NoRoom { quickest, pool, .. }, Reason::NoRoom { quickest: other, pool: its, .. }) => {
            (quickest, pool) == (other, its)
        }
        _ => a == b,
    }
}

fn seat_words(seat: Seat, machine: &Machine) -> String {
    let name = &machine[seat.device()].info().name;
    match seat {
        Seat::Loaded(_) => name.clone(),
        Seat::Mapped(_) => format!("{name}, from the mapped file"),
        Seat::Paged(_) => format!("{name}, from the disk"),
        Seat::Streamed { gpu, .. } => format!("{name}, streamed to {} for prompts", machine[gpu].info().name),
    }
}

fn reason_words(reason: Reason, machine: &Machine, budgets: &Budgets) -> String {
    match reason {
        Reason::OnlySeat => "the chosen devices have room for everything".to_owned(),
        Reason::Quickest => "nowhere is quicker".to_owned(),
        Reason::Neighbours => "handing over to a quicker device and back would take longer than it saves".to_owned(),
        Reason::NoRoom { quickest, pool, seconds, bytes } => {
            let (seat, pool) = (seat_words(quickest, machine), &budgets[pool].name);
            let gain = seconds / (bytes.max(1) as f64 / f64::from(1 << 30));
            format!(
                "on {seat} it would save {gain:.2} s of a request for each GiB, but the room in {pool} goes to what saves more"
            )
        }
    }
}
