//! Random graphs, on random machines, under random timing, over overlapping runs, equal the interpreter.

use std::cell::Cell;
use std::collections::VecDeque;

use fastrand::Rng;
use proptest::prelude::*;
use raddle_ir::{Mixture, Op, OutputId};
use raddle_sched::{Planner, Session, SessionOptions, Ticket};
use raddle_sim::{Interpreter, SimOptions, Value};

use crate::graphs::{CLASSES, Gene, MAX_NODES, Sample, genes};
use crate::machines::{devices, open, random_seats, runner, submit};

/// What the cases have covered.
#[derive(Clone, Copy, Debug, Default)]
struct Coverage {
    cases: u32,
    spanning: u32,
    fused: u32,
    slabs: u32,
    /// Cases with copies on a transfer queue.
    streamed: u32,
    /// Cases with slabs whose sharded graph is not within 1% of the original: now and then a graph blows rounding up.
    strayed: u32,
    most_nodes: usize,
}

fn check_outputs(session: &Session, ticket: Ticket, expected: &[Value]) -> Result<(), TestCaseError> {
    for (index, expected) in expected.iter().enumerate() {
        let (found, expected) = (session.read(ticket, OutputId::new(index))?, expected.floats());
        let is_same = |(a, b): (&f32, &f32)| a == b || (a.is_nan() && b.is_nan());
        let is_equal = found.len() == expected.len() && found.iter().zip(&expected).all(is_same);
        prop_assert!(is_equal, "output {index} is {:?}, not {expected:?}", &*found);
    }
    Ok(())
}

fn check(genes: &[Gene], devices: Vec<SimOptions>, seed: u64, coverage: &mut Coverage) -> Result<(), TestCaseError> {
    let (sample, (mut machine, sanitizer), mut rng) = (Sample::new(genes), open(devices), Rng::with_seed(seed));
    let seats = random_seats(&sample.graph, &mut machine, &mut rng);
    let mut planner = Planner::seated(&sample.graph, &machine, seats, CLASSES[1])?;
    planner.expect(&CLASSES[..rng.usize(..=2)])?;
    let placed = planner.placement().clone();
    // Merging slabs, or parts of a mixture, rounds differently, so there the exact answer is that of the sharded graph.
    let is_merged = |op: &Op| matches!(op, Op::AttentionMerge { .. } | Op::Experts(Mixture { first: 1.., .. }));
    let has_slabs = placed.graph.nodes().any(|(_, node)| is_merged(&node.op));
    let mut reference = Interpreter::new(if has_slabs { &placed.graph } else { &sample.graph });
    let (mut unsharded, mut has_strayed) = (has_slabs.then(|| Interpreter::new(&sample.graph)), false);

    let slots = rng.usize(1..=3);
    let mut session = Session::new(planner, SessionOptions { slots, ..SessionOptions::default() })?;
    let mut unread: [VecDeque<(Ticket, Vec<Value>)>; 2] = Default::default();
    for _ in 0..rng.usize(2..=5) {
        let size = usize::from(rng.u8(..5) > 0);
        // Half of the runs that lose their slot go unread, so that nothing but the ring holds the host back.
        if let Some((ticket, expected)) = (unread[size].len() == slots).then(|| unread[size].pop_front()).flatten()
            && rng.bool()
        {
            check_outputs(&session, ticket, &expected)?;
        }
        let (class, (live, inputs)) = (session.prepare(CLASSES[size])?, sample.random_run(&mut rng, CLASSES[size]));
        let expected = reference.run(&inputs);
        let originals = unsharded.iter_mut().flat_map(|original| original.run(&inputs));
        let mut pairs = originals.zip(&expected).flat_map(|(a, b)| a.floats().into_iter().zip(b.floats()));
        has_strayed |= pairs.any(|(a, b)| (a - b).abs() > 0.01 * (1.0 + a.abs()));
        unread[size].push_back((submit(&mut session, class, live, &inputs)?, expected));
    }
    unread.iter().flatten().try_for_each(|(ticket, expected)| check_outputs(&session, *ticket, expected))?;
    for &(state, rows) in sample.states.iter().filter(|_| !has_slabs) {
        let expected = reference.value(state.0);
        let found = Value { bytes: session.snapshot(state, 0..rows)?, ..*expected };
        let numbers = |value: &Value| Vec::from_iter(value.floats().into_iter().map(|x| (!x.is_nan()).then_some(x)));
        prop_assert!(found.bytes == expected.bytes || numbers(&found) == numbers(expected), "{state:?} differs");
    }

    let is_fused =
        session.plans().any(|plan| plan.graph.nodes().any(|(_, node)| matches!(node.op, Op::FusedMatMul(_))));
    let is_streamed =
        session.plans().any(|plan| plan.steps.iter().any(|step| step.device.index() >= machine.ids().len()));
    drop((session, machine));
    let reports = sanitizer.take_reports();
    prop_assert!(reports.is_empty(), "{}", reports[0]);
    coverage.cases += 1;
    coverage.spanning += u32::from(placed.devices.iter().any(|&device| device != placed.devices[0]));
    coverage.fused += u32::from(is_fused);
    coverage.slabs += u32::from(has_slabs);
    coverage.streamed += u32::from(is_streamed);
    coverage.strayed += u32::from(has_strayed);
    coverage.most_nodes = coverage.most_nodes.max(sample.graph.nodes().len());
    Ok(())
}

/// `RADDLE_CASES` and `RADDLE_SEED` make it a soak.
#[test]
fn runs_equal_the_interpreter() {
    let setting = |name: &str| std::env::var(name).ok().map(|text| text.parse::<u32>().unwrap());
    let (cases, seed) = (setting("RADDLE_CASES").unwrap_or(2000), setting("RADDLE_SEED").unwrap_or(0));
    let total = Cell::new(Coverage::default());
    let outcome = runner(cases, seed.into()).run(&(genes(), devices(), any::<u64>()), |(genes, devices, seed)| {
        let mut coverage = total.get();
        check(&genes, devices, seed, &mut coverage).map(|()| total.set(coverage))
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    let coverage = total.get();
    println!("{coverage:?}");
    assert!(coverage.spanning >= cases / 2 && coverage.fused >= cases / 4 && coverage.slabs >= cases / 50);
    assert!(coverage.streamed >= cases / 100 && coverage.strayed <= coverage.slabs / 1000);
    assert!((MAX_NODES * 3 / 4..=MAX_NODES).contains(&coverage.most_nodes));
}
