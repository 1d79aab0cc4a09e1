//! The simulator passes the conformance suite in each memory model.

use raddle_backend::Backend;
use raddle_sim::{Pace, Sim, SimOptions};

fn sim(options: SimOptions) -> Option<Box<dyn Backend>> {
    Some(Box::new(Sim::new(options)))
}

mod host {
    use super::*;
    raddle_sim::conformance!(sim(SimOptions::host("sim")));
}

mod staged_and_not_coherent {
    use super::*;
    raddle_sim::conformance!({
        let mut options = SimOptions { pace: Pace::Seeded(1), scratch_bytes: 100, ..SimOptions::staged("sim") };
        options.capabilities.coherent = false;
        sim(options)
    });
}
