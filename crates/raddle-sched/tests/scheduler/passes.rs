//! What the passes make of small graphs.

use fastrand::Rng;
use raddle_backend::{Command, Relay};
use raddle_ir::{Blob, Builder, DType, Extents, Graph, InputId, Op, OutputId, Tensor, TokenPlaces};
use raddle_sched::passes::{fuse, insert_copies, shard, split};
use raddle_sched::{DeviceId, Error, Holds, Plan, Planner, Session, StepId, Ticket};
use raddle_sim::{Interpreter, SimOptions, Value};

use crate::machines::{open, prefer};

pub fn weight<'g>(g: &'g Builder, name: &str, rows: u32, cols: u32) -> Tensor<'g> {
    let mut rng = Rng::with_seed(name.bytes().map(u64::from).sum());
    g.weight(
        name,
        DType::F32,
        rows,
        cols,
        Blob::new(Value::random(&mut rng, DType::F32, rows as usize, cols as usize, 0.4).bytes),
    )
}

/// Gated feed-forward layers, a stage each, over rows of 8.
pub struct Chain {
    pub graph: Graph,
    pub input: InputId,
    pub output: OutputId,
}

impl Chain {
    pub fn new(layers: usize) -> Self {
        let g = Builder::new();
        let (input, mut x) = g.input("x", DType::F32, g.extent("tokens"), 8);
        for layer in 0..layers {
            g.stage(&format!("layer{layer}"));
            let weight = |name: &str, rows, cols| weight(&g, &format!("{name}{layer}"), rows, cols);
            let normal = x.rms_norm(weight("norm", 1, 8), 1e-5);
            x = x
                + (normal.matmul(weight("gate", 16, 8)).silu() * normal.matmul(weight("up", 16, 8)))
                    .matmul(weight("down", 8, 16));
        }
        let output = g.output(x);
        Self { graph: g.finish().unwrap(), input, output }
    }

    pub fn submit(&self, session: &mut Session, row: &[f32]) -> Result<Ticket, Error> {
        let class = session.prepare(Extents::ONES)?;
        let mut run = session.begin(class, Extents::ONES)?;
        run.set(self.input, row)?;
        run.submit()
    }
}

fn plan(graph: &Graph, devices: impl IntoIterator<Item = SimOptions>, stages: impl IntoIterator<Item = usize>) -> Plan {
    Planner::new(graph, &open(devices).0, &prefer(stages), Extents::ONES).unwrap().plan(Extents::ONES).unwrap()
}

fn copies(plan: &Plan) -> usize {
    let on_devices = plan.steps.iter().flat_map(|step| &step.commands).filter(|it| matches!(it, Command::Copy { .. }));
    on_devices.count()
        + plan.steps.iter().flat_map(|step| &step.relays).filter(|it| matches!(it, Relay::Copy { .. })).count()
}

#[test]
fn each_pass_prints_its_result() {
    let mut incoherent = SimOptions::unified("igpu");
    incoherent.capabilities.coherent = false;
    let (machine, _) = open([
        SimOptions::host("cpu"),
        incoherent,
        SimOptions { lacks: vec!["fused_matmul"], ..SimOptions::staged("web") },
    ]);
    let graph = Chain::new(3).graph;
    let planner = Planner::new(&graph, &machine, &prefer([0, 1, 2]), Extents::ONES).unwrap();
    let fused = fuse(planner.placement(), &machine, Extents::ONES).unwrap();
    let splits = split(&fused, &machine);
    let schedule = insert_copies(fused.clone(), &splits, &machine, Extents::ONES).unwrap();
    let plan = planner.plan(Extents::ONES).unwrap();
    insta::assert_snapshot!(format!("{graph}\n{fused}\n{splits}\n{schedule}\n{plan}\n{}", plan.to_dot()));
}

#[test]
fn unified_memory_needs_no_copy() {
    let devices = || [SimOptions::host("cpu"), SimOptions::unified("igpu")];
    assert_eq!(copies(&plan(&Chain::new(4).graph, devices(), [1, 1, 1, 1])), 0);
    assert_eq!(copies(&plan(&Chain::new(4).graph, devices(), [0, 1, 0, 1])), 0);
}

#[test]
fn memory_does_not_grow_with_depth() {
    let devices = || [SimOptions::host("cpu"), SimOptions::discrete("gpu")];
    let bytes = |layers: usize| {
        let plan = plan(&Chain::new(layers).graph, devices(), (0..layers).map(|layer| layer / 2 % 2));
        [0, 1].map(|device| plan.bytes_on(DeviceId::new(device), |holds| matches!(holds, Holds::Arena | Holds::Slot)))
    };
    assert_eq!(bytes(12), bytes(120));
}

#[test]
fn independent_branches_run_at_once_and_implied_waits_are_dropped() {
    let g = Builder::new();
    g.stage("root");
    let root = g.input("x", DType::F32, 1, 8).1.relu();
    let left = root.silu();
    g.stage("right");
    let right = root.relu();
    g.stage("join");
    g.output(root + right + left);
    let plan = plan(&g.finish().unwrap(), ["a", "b", "c"].map(SimOptions::host), [0, 1, 2]);
    let steps: Vec<(usize, Vec<usize>)> = plan
        .steps
        .iter()
        .map(|step| (step.device.index(), step.waits.iter().copied().map(StepId::index).collect()))
        .collect();
    // The right branch waits for the root alone, and the join need not wait for the root, which that branch implies.
    assert_eq!(steps, [(0, vec![]), (0, vec![]), (1, vec![0]), (2, vec![2]), (2, vec![1])]);
}

/// As a layer hands its residual, its norm, its router's logits and its choices to experts on another device.
#[test]
fn results_that_one_node_needs_together_leave_in_one_step() {
    let g = Builder::new();
    g.stage("router");
    let first = g.input("x", DType::F32, 1, 8).1.relu();
    let second = first.matmul(weight(&g, "router", 8, 8));
    g.stage("experts");
    g.output(first * second);
    let plan = plan(&g.finish().unwrap(), [SimOptions::discrete("gpu"), SimOptions::host("cpu")], [0, 1]);
    assert_eq!(Vec::from_iter(plan.steps.iter().map(|step| step.nodes.len())), [2, 1]);
}

#[test]
fn an_op_that_a_backend_lacks_runs_on_another() {
    let lacking = || SimOptions { lacks: vec!["silu", "fused_matmul"], ..SimOptions::discrete("gpu") };
    let graph = Chain::new(1).graph;
    let plan = plan(&graph, [lacking(), SimOptions::host("cpu")], [0]);
    assert_eq!(Vec::from_iter(plan.dispatches_on(DeviceId::new(1)).map(|it| it.kernel.op.name())), ["silu"]);

    let error = Planner::new(&graph, &open([lacking()]).0, &prefer([0]), Extents::ONES).err().unwrap().to_string();
    assert!(error.starts_with("layer0/silu.2(F32[e0, 16]) cannot run on gpu"), "{error}");
}

#[test]
fn sharding_keeps_the_result() {
    let g = Builder::new();
    let index = |name: &str, rows: u32, cols| g.input(name, DType::U32, rows, cols);
    let inputs = [index("ids", 200, 1), index("pages", 1, 4), index("sequences", 200, 1), index("positions", 200, 1)];
    let [ids, pages, sequences, positions] = inputs.map(|input| input.1);
    let (table, places) = (weight(&g, "table", 300, 4), TokenPlaces { pages, sequences, positions });
    let x = table.rows(ids);
    let pool = g.kv_pool("pool", 5, 1, 2).write(x.columns(0, 2), x.columns(2, 2), places);
    g.output(pool.attend(x, places, 4.0).matmul(table));
    let inputs = inputs.map(|input| input.0);
    let graph = g.finish().unwrap();

    let mut small = SimOptions::discrete("gpu");
    small.capabilities.binding_limit = 1024;
    let sharded = shard(&graph, &open([small]).0, &prefer([0])).unwrap().graph;
    let count = |op: fn(&Op) -> bool| sharded.nodes().filter(|(_, node)| op(&node.op)).count();
    assert_eq!((count(|op| *op == Op::MatMul), count(|op| matches!(op, Op::Attention { .. }))), (5, 3));

    let values = [
        (1, Vec::from_iter((0..200).map(|i| i * 7 % 300))),
        (4, vec![4, 0, 3, 1]),
        (1, vec![0; 200]),
        (1, Vec::from_iter(0..200)),
    ];
    let inputs: Vec<_> =
        inputs.into_iter().zip(values.map(|(cols, values)| Value::from_indices(cols, &values))).collect();
    let [expected, found] = [&graph, &sharded].map(|graph| Interpreter::new(graph).run(&inputs)[0].floats());
    assert!(expected.iter().any(|x| x.abs() > 0.1) && expected.len() == found.len());
    assert!(expected.iter().zip(found).all(|(expected, found)| (expected - found).abs() < 1e-6));
}

#[test]
fn names_stay_text_in_json_and_dot() {
    let (g, name) = (Builder::new(), "a\"] -> b [label = \"\\N &lt;");
    g.stage(name);
    g.output(g.input(name, DType::F32, 1, 8).1.relu());
    let graph = g.finish().unwrap();
    let plan = plan(&graph, [SimOptions::host(name)], [0]);
    let json: serde_json::Value = serde_json::from_str(&plan.to_json()).unwrap();
    assert_eq!((&json["devices"][0], &json["inputs"][0]["tensor"]), (&name.into(), &name.into()));
    for dot in [plan.to_dot(), graph.to_dot()] {
        assert!(dot.contains(r#"a\"] -> b [label = \"\\N &amp;lt;"#) && !dot.contains(name), "{dot}");
    }
}
