//! Each fault, at every backend call of a small run in turn, gives a clean error.

use std::sync::Arc;

use raddle_backend::Fault;
use raddle_ir::Extents;
use raddle_sched::{Error, Planner, Session, SessionOptions};
use raddle_sim::{Failure, Faults, Pace, SimOptions};

use crate::machines::{open, prefer};
use crate::passes::Chain;

fn run(faults: &Faults) -> Result<Vec<f32>, Error> {
    let mut incoherent = SimOptions::unified("gpu0");
    incoherent.capabilities.coherent = false;
    let devices = [SimOptions::host("cpu"), incoherent, SimOptions::staged("gpu1")];
    let (machine, sanitizer) = open(devices.map(|it| SimOptions { pace: Pace::Late, faults: faults.clone(), ..it }));
    let chain = Chain::new(4);
    let outcome = (|| {
        let planner = Planner::new(&chain.graph, &machine, &prefer([0, 1, 2, 0]), Extents::ONES)?;
        let mut session = Session::new(planner, SessionOptions::default())?;
        let mut tickets = Vec::new();
        for _ in 0..3 {
            tickets.push(chain.submit(&mut session, &[1.0; 8])?);
        }
        let [first, again] = [(); 2].map(|()| session.read(tickets[2], chain.output).map(|output| output.to_vec()));
        // Only a failure to map or invalidate the output itself may pass; after any other, there is no result.
        let may_pass = |error: &Error| error.to_string().contains(", accessing ");
        assert!(first.as_ref().err().is_none_or(may_pass) || again.is_err(), "{first:?}, and then {again:?}");
        first.and(again)
    })();
    drop(machine);
    assert_eq!(sanitizer.take_reports(), []);
    assert_eq!(sanitizer.summary().records, 0, "a buffer has leaked");
    assert_eq!(Arc::strong_count(&sanitizer), 1, "a device has leaked");
    outcome
}

#[test]
fn every_fault_at_every_call_is_an_error_that_names_its_place() {
    let counter = Faults::default();
    let expected = run(&counter).unwrap();
    assert!(counter.calls() > 50);
    for failure in [Failure::OutOfMemory, Failure::DeviceLost, Failure::Panic] {
        for call in 0..counter.calls() {
            let faults = Faults::at(call, failure);
            match run(&faults) {
                Err(Error::Device(error)) => {
                    assert!(["cpu", "gpu0", "gpu1"].contains(&error.device.as_str()) && !error.step.is_empty());
                    assert_eq!(error.fault == Fault::OutOfMemory, failure == Failure::OutOfMemory, "{error}");
                }
                // Threads may spare a wait that the first run made, and then the last calls never come.
                Ok(found) if faults.calls() <= call => assert_eq!(found, expected),
                other => panic!("{failure:?} at call {call} gave {other:?}"),
            }
        }
    }
    assert_eq!(run(&Faults::default()).unwrap(), expected);
}
