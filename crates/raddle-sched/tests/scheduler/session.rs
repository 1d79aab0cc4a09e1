//! The ring, states and misuse, through a session.

use raddle_backend::Timing;
use raddle_ir::{Builder, DType, Extents, OutputId};
use raddle_sanitizer::Hazard;
use raddle_sched::{Machine, Planner, Session, SessionOptions};
use raddle_sim::{Faults, Interpreter, Pace, SimOptions, Value};

use crate::machines::{open, prefer};
use crate::passes::Chain;

fn late() -> SimOptions {
    SimOptions { pace: Pace::Late, ..SimOptions::unified("igpu") }
}

fn session(chain: &Chain, machine: &Machine, options: SessionOptions) -> Session {
    Session::new(Planner::new(&chain.graph, machine, &prefer([]), Extents::ONES).unwrap(), options).unwrap()
}

#[test]
fn the_host_fills_the_next_slot_without_waiting() {
    let (chain, faults) = (Chain::new(1), Faults::default());
    let (machine, _) = open([SimOptions { faults: faults.clone(), ..late() }]);
    let mut session = session(&chain, &machine, SessionOptions::default());
    session.prepare(Extents::ONES).unwrap();
    let calls = [(); 4].map(|()| {
        let before = faults.calls();
        chain.submit(&mut session, &[1.0; 8]).unwrap();
        faults.calls() - before
    });
    // A submission is one call into the backend, and a wait is another.
    assert_eq!(calls, [1, 1, 2, 2]);
}

#[test]
fn classes_prepared_in_the_background_are_made_once_and_run() {
    let g = Builder::new();
    let rows = g.extent("rows");
    let (input, x) = g.input("x", DType::F32, rows, 1);
    let (output, capacity) = (g.output(x + x), |count| Extents::ONES.with(rows, count));
    let graph = g.finish().unwrap();
    // The last one is past the limit.
    let capacities = [1, 2, 3, 4, 5].map(capacity);
    let calls = [&capacities[..0], &capacities[..]].map(|in_background| {
        let faults = Faults::default();
        let (machine, sanitizer) = open([SimOptions { faults: faults.clone(), ..late() }]);
        let planner = Planner::new(&graph, &machine, &prefer([]), capacity(4)).unwrap();
        let mut session = Session::new(planner, SessionOptions::default()).unwrap();
        session.prepare(capacity(2)).unwrap();
        session.prepare_in_background(&in_background[..in_background.len() / 2]);
        session.prepare_in_background(in_background);
        for count in [4, 1, 2, 3, 1] {
            let class = session.prepare(capacity(count)).unwrap();
            let mut run = session.begin(class, capacity(count)).unwrap();
            run.set(input, &vec![1.5f32; count as usize]).unwrap();
            let ticket = run.submit().unwrap();
            assert_eq!(*session.read(ticket, output).unwrap(), vec![3.0; count as usize]);
        }
        assert!(session.prepare(capacity(5)).is_err() && session.plans().count() == 4);
        drop(session);
        assert!(sanitizer.take_reports().is_empty());
        faults.calls()
    });
    assert_eq!(calls[0], calls[1]);
}

/// Adds two rows into a state through one slot, and gives the sum and the hazards.
fn accumulate(is_guarded: bool) -> (Vec<f32>, Vec<Hazard>) {
    let g = Builder::new();
    let ((row, x), (index, zero)) = (g.input("row", DType::F32, 1, 2), g.input("index", DType::U32, 1, 1));
    let total = g.state("total", 1, 2);
    let output = g.output(total.set_rows(total.value() + x, zero).value());
    let (machine, sanitizer) = open([late()]);
    let planner = Planner::new(&g.finish().unwrap(), &machine, &prefer([]), Extents::ONES).unwrap();
    let mut session = Session::new(planner, SessionOptions { slots: 1, ..SessionOptions::default() }).unwrap();
    let class = session.prepare(Extents::ONES).unwrap();
    let tickets = [[1.0, 2.0], [10.0, 20.0]].map(|values: [f32; 2]| {
        let mut run = session.begin(class, Extents::ONES).unwrap();
        // SAFETY: not upheld, on purpose. The late simulator has no thread, so nothing reads at the same instant.
        if is_guarded { run.set(row, &values) } else { unsafe { run.set_unguarded(row, &values) } }.unwrap();
        run.set(index, &[0u32]).unwrap();
        run.submit().unwrap()
    });
    let sum = session.read(tickets[1], output).unwrap().to_vec();
    (sum, sanitizer.take_reports().iter().map(|report| report.hazard).collect())
}

#[test]
fn overwriting_an_input_in_use_corrupts_and_the_guard_does_not() {
    assert_eq!(accumulate(true), (vec![11.0, 22.0], vec![]));
    assert_eq!(accumulate(false), (vec![20.0, 40.0], vec![Hazard::WriteAfterRead]));
}

#[test]
fn a_state_can_be_put_back() {
    for device in [SimOptions::host("cpu"), SimOptions { pace: Pace::Late, ..SimOptions::staged("web") }] {
        let g = Builder::new();
        let ((row, x), (index, at)) = (g.input("row", DType::F32, 1, 2), g.input("index", DType::U32, 1, 1));
        let state = g.state("state", 3, 2);
        let (id, output) = (state.id(), g.output(state.set_rows(state.value().rows(at) + x, at).value()));
        let (machine, sanitizer) = open([device]);
        let planner = Planner::new(&g.finish().unwrap(), &machine, &prefer([]), Extents::ONES).unwrap();
        let mut session = Session::new(planner, SessionOptions::default()).unwrap();
        let class = session.prepare(Extents::ONES).unwrap();
        let add = |session: &mut Session, at: u32, value: f32| {
            let mut run = session.begin(class, Extents::ONES).unwrap();
            run.set(row, &[value, -value]).and_then(|()| run.set(index, &[at])).and_then(|()| run.submit()).unwrap()
        };
        add(&mut session, 1, 1.0);
        let snapshot = session.snapshot(id, 1..2).unwrap();
        add(&mut session, 1, 10.0);
        add(&mut session, 2, 100.0);
        session.restore(id, 1, &snapshot).unwrap();
        let ticket = add(&mut session, 1, 2.0);
        assert_eq!(*session.read(ticket, output).unwrap(), [0.0, 0.0, 3.0, -3.0, 100.0, -100.0]);
        assert!(session.snapshot(id, 2..4).is_err() && session.restore(id, 3, &snapshot).is_err());
        assert_eq!(sanitizer.take_reports(), []);
    }
}

#[test]
fn misuse_is_an_error_and_spoils_nothing() {
    let (chain, (machine, _)) = (Chain::new(1), open([late()]));
    let mut session = session(&chain, &machine, SessionOptions::default());
    let class = session.prepare(Extents::ONES).unwrap();
    let tickets = [1.0, 2.0, 3.0].map(|value| chain.submit(&mut session, &[value; 8]).unwrap());
    let errors = [
        (session.read(tickets[0], chain.output).err(), "the run's slot has been reused"),
        (session.read(tickets[2], OutputId::new(1)).err(), "the graph has no output 1"),
        (session.prepare(Extents([2, 1, 1, 1])).err(), "the capacities [2, 1, 1, 1] must be"),
        (session.begin(class, Extents([0, 1, 1, 1])).err(), "the row counts [0, 1, 1, 1] must be"),
        (session.begin(class, Extents::ONES).unwrap().submit().err(), "the input x was not set"),
        (
            session.begin(class, Extents::ONES).unwrap().set(chain.input, &[0.0f32; 7]).err(),
            "x takes 8 of F32 in this run, not 7 of F32",
        ),
        (
            session.begin(class, Extents::ONES).unwrap().set(chain.input, &[0u32; 8]).err(),
            "x takes 8 of F32 in this run, not 8 of U32",
        ),
    ];
    for (error, expected) in errors {
        assert!(
            error.as_ref().is_some_and(|error| error.to_string().starts_with(expected)),
            "{error:?} for {expected}"
        );
    }
    let expected = Interpreter::new(&chain.graph).run(&[(chain.input, Value::from_floats(8, &[2.0; 8]))]);
    assert_eq!(*session.read(tickets[1], chain.output).unwrap(), expected[0].floats());
}

#[test]
fn a_trace_has_every_run_on_every_track() {
    let (chain, (machine, _)) = (Chain::new(2), open(["a", "b"].map(SimOptions::host)));
    let planner = Planner::new(&chain.graph, &machine, &prefer([0, 1]), Extents::ONES).unwrap();
    let mut session =
        Session::new(planner, SessionOptions { timing: Timing::On, ..SessionOptions::default() }).unwrap();
    (0..5).for_each(|_| _ = chain.submit(&mut session, &[1.0; 8]).unwrap());
    let trace = session.take_trace().unwrap();
    for run in 0..5 {
        let on =
            |track: &str| trace.events.iter().find(|event| (event.run, event.track.as_str()) == (run, track)).unwrap();
        assert!(on("host").time.end <= on("a").time.start && on("a").time.end <= on("b").time.start);
    }
    let json: serde_json::Value = serde_json::from_str(&trace.to_perfetto()).unwrap();
    assert_eq!(json["traceEvents"].as_array().unwrap().len(), 3 + 3 * 5);
}
