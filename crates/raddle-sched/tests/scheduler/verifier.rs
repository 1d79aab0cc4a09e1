//! The verifier's rules that the mutation test does not reach, each broken by hand.

use raddle_backend::{BufferId, Command, Dispatch, Usage};
use raddle_ir::{Builder, DType, Extents, Op, UnaryOp};
use raddle_sched::{DeviceId, Holds, Plan, Planner, Rule, StepId, verify};
use raddle_sim::SimOptions;

use crate::machines::{open, prefer};
use crate::passes::Chain;

fn dispatch(plan: &mut Plan, step: usize) -> &mut Dispatch {
    let found = plan.steps[step]
        .commands
        .iter_mut()
        .find_map(|it| if let Command::Dispatch(it) = it { Some(it) } else { None });
    found.unwrap()
}

fn buffer(plan: &Plan, device: usize, usage: Usage) -> usize {
    plan.buffers.iter().position(|it| (it.device, it.usage) == (DeviceId::new(device), usage)).unwrap()
}

#[test]
fn each_rule_is_enforced() {
    let (machine, _) = open([SimOptions::host("cpu"), SimOptions { scratch_bytes: 64, ..SimOptions::discrete("gpu") }]);
    let sound = Planner::new(&Chain::new(2).graph, &machine, &prefer([0, 1]), Extents::ONES)
        .unwrap()
        .plan(Extents::ONES)
        .unwrap();
    type Edit = fn(&mut Plan);
    let edits: [(Rule, Edit); 14] = [
        (Rule::NoDeadlock, |plan| plan.steps[0].waits.push(StepId::new(1))),
        (Rule::NoDeadlock, |plan| plan.steps[1].waits.push(StepId::new(1))),
        (Rule::Faithful, |plan| dispatch(plan, 0).kernel.op = Op::Unary(UnaryOp::Relu)),
        (Rule::Faithful, |plan| drop(plan.steps.pop())),
        (Rule::InBounds, |plan| dispatch(plan, 0).regions[0].offset = 1 << 20),
        (Rule::InBounds, |plan| dispatch(plan, 0).regions[0].bytes -= 4),
        (Rule::InBounds, |plan| dispatch(plan, 0).regions[0].buffer = BufferId::new(999)),
        (Rule::InBounds, |plan| dispatch(plan, 1).scratch = None),
        (Rule::Reachable, |plan| dispatch(plan, 1).regions[0].buffer = BufferId::new(buffer(plan, 0, Usage::Work))),
        (Rule::Reachable, |plan| plan.outputs[0].buffer = BufferId::new(buffer(plan, 1, Usage::Work))),
        (Rule::RunsApart, |plan| {
            let shared = buffer(plan, 1, Usage::Upload);
            plan.buffers[shared].holds = Holds::Arena;
        }),
        // The gate's matrix in the place of the other one, which has the same shape.
        (Rule::RightValue, |plan| dispatch(plan, 0).regions.swap(2, 3)),
        (Rule::RightValue, |plan| plan.inputs.clear()),
        (Rule::RightValue, |plan| {
            let Some(Command::Copy { ty: Some(ty), .. }) = plan.steps[1].commands.last_mut() else { unreachable!() };
            ty.rows = 1.into();
        }),
    ];
    for (index, (rule, edit)) in edits.into_iter().enumerate() {
        let mut plan = sound.clone();
        edit(&mut plan);
        assert_eq!(verify(&plan, &machine).map_err(|violation| violation.rule), Err(rule), "edit {index}");
    }
}

#[test]
fn a_state_cannot_be_read_from_a_stale_twin() {
    let g = Builder::new();
    let (state, index) = (g.state("state", 1, 4), g.input("index", DType::U32, 1, 1).1);
    state.set_rows(state.value().relu(), index);
    let (machine, _) = open([SimOptions::host("cpu")]);
    let mut plan =
        Planner::new(&g.finish().unwrap(), &machine, &prefer([]), Extents::ONES).unwrap().plan(Extents::ONES).unwrap();
    plan.buffers.push(plan.buffers[buffer(&plan, 0, Usage::State)].clone());
    dispatch(&mut plan, 0).regions[0].buffer = BufferId::new(plan.buffers.len() - 1);
    assert_eq!(verify(&plan, &machine).map_err(|violation| violation.rule), Err(Rule::RunsApart));
}
