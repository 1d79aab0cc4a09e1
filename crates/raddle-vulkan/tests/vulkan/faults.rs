//! Every call to the driver fails in turn. The validation layer watches for leaks and for misuse on the way out.

use std::error::Error;

use raddle_backend::Timing;
use raddle_gpu::testing::{Chain, RoundTrip};
use raddle_vulkan::testing::{self, DriverError};
use raddle_vulkan::{Adapter, MemoryPath, Options};

use crate::open;

fn session(adapter: &Adapter) -> Result<(), Box<dyn Error>> {
    let device = open(adapter, &Options { memory: MemoryPath::NonCoherent, ..Options::default() })?;
    let mut trip = RoundTrip::new(&device, Timing::On)?;
    assert_eq!(trip.run(7, 2)?[0], 7);
    trip.program.spans()?;
    Chain::new(&device)?.run(2)?;
    Ok(())
}

#[test]
fn a_failure_of_any_call_is_a_clean_error() {
    let Some(adapter) = testing::validated_adapter() else { return };
    let kinds = [
        (DriverError::OutOfMemory, "out of memory"),
        (DriverError::DeviceLost, "the device was lost"),
        (DriverError::Unknown, "failed with ERROR_UNKNOWN"),
    ];
    for (error, words) in kinds {
        let mut failures = 0;
        for call in 0.. {
            testing::fail_call(&adapter, call, error);
            let outcome = session(&adapter);
            if testing::disarm(&adapter) {
                outcome.expect("a session after all the failed ones");
                break;
            }
            match outcome {
                Err(found) => {
                    assert!(found.to_string().contains(words), "call {call}: {found}");
                    failures += 1;
                }
                // The allocator has smaller blocks and other heaps to try.
                Ok(()) => assert_eq!(error, DriverError::OutOfMemory, "the failure of call {call} was lost"),
            }
        }
        assert!(failures >= 20, "only {failures} calls were reached");
    }
}
