//! Inputs that a run does not write.

use raddle_ir::{Builder, DType, Extents};
use raddle_sched::{Planner, Session, SessionOptions};
use raddle_sim::{Pace, SimOptions};

use crate::machines::{open, prefer};

#[test]
fn an_input_that_is_left_holds_zeros_or_earlier_values() {
    let g = Builder::new();
    let (input, x) = g.input("x", DType::F32, 1, 2);
    let output = g.output(x + x);
    let (machine, sanitizer) = open([SimOptions { pace: Pace::Late, ..SimOptions::unified("igpu") }]);
    let planner = Planner::new(&g.finish().unwrap(), &machine, &prefer([]), Extents::ONES).unwrap();
    let mut session = Session::new(planner, SessionOptions { slots: 1, ..SessionOptions::default() }).unwrap();
    let class = session.prepare(Extents::ONES).unwrap();
    let found = [None, Some([1.0f32, 2.0]), None].map(|values| {
        let mut run = session.begin(class, Extents::ONES).unwrap();
        if let Some(values) = values { run.set(input, &values) } else { run.leave(input) }.unwrap();
        let ticket = run.submit().unwrap();
        session.read(ticket, output).unwrap().to_vec()
    });
    assert_eq!(found, [[0.0, 0.0], [2.0, 4.0], [2.0, 4.0]]);
    assert!(sanitizer.take_reports().is_empty());
}
