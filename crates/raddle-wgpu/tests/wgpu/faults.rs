//! What wgpu would panic on comes back as an error.

use std::error::Error;

use raddle_backend::{Device, Fault, Timing, Usage};
use raddle_gpu::testing::{Chain, RoundTrip, allocate, assert_refuses_copy_onto_itself, copy};
use raddle_wgpu::testing::{self, Failure};
use raddle_wgpu::{Adapter, Options};

use crate::open;

fn session(adapter: &Adapter, options: &Options) -> Result<(), Box<dyn Error>> {
    let device = Device::new(Box::new(adapter.open_with(options)?), None)?;
    let mut trip = RoundTrip::new(&device, Timing::On)?;
    assert_eq!(trip.run(7, 2)?[0], 7);
    trip.program.spans()?;
    Ok(Chain::new(&device)?.run(2)?)
}

#[test]
fn a_failure_of_any_call_is_a_clean_error() {
    let Some(adapter) = testing::adapter().map(testing::with_receipts) else { return };
    let kinds = [
        (Failure::OutOfMemory, "out of memory"),
        (Failure::DeviceLost, "the device was lost"),
        (Failure::Panic, "panicked"),
    ];
    for (failure, words) in kinds {
        for call in 0.. {
            testing::fail_call(&adapter, call, failure);
            let outcome = session(&adapter, &Options::minimal());
            if testing::disarm(&adapter) {
                outcome.expect("a session after all the failed ones");
                assert!(call >= 20, "only {call} calls were reached");
                break;
            }
            let found = outcome.expect_err("a failure was lost").to_string();
            assert!(found.contains(words), "{failure:?} at call {call}: {found}");
        }
    }
}

#[test]
fn work_that_is_dropped_in_silence_is_a_lost_device() {
    let Some(adapter) = testing::adapter().map(testing::with_receipts) else { return };
    // Staged, a run is a copy in, a pass, and a copy out.
    for dropped in 0..3 {
        let device = Device::new(Box::new(adapter.open_with(&Options::minimal()).unwrap()), None).unwrap();
        let mut chain = Chain::new(&device).unwrap();
        [1, 1, 1, 1, 5].into_iter().try_for_each(|rows| chain.run(rows)).unwrap();
        testing::cut_pass(&adapter, dropped);
        assert!(matches!(chain.run(2).unwrap_err().fault, Fault::Lost(why) if why.contains("dropped work")));
        assert!(allocate(&device, 256, Usage::Work).is_err());
    }
}

#[test]
fn a_lost_device_fails_every_call_and_a_new_one_works() {
    let Some(adapter) = testing::adapter() else { return };
    for _ in 0..2 {
        let backend = adapter.open().unwrap();
        let lose = testing::device_loss(&backend);
        let device = Device::new(Box::new(backend), None).unwrap();
        let mut trip = RoundTrip::new(&device, Timing::Off).unwrap();
        assert_eq!(trip.run(7, 1).unwrap()[0], 7);
        lose();
        for error in [trip.run(8, 1).err(), allocate(&device, 256, Usage::Work).err()] {
            assert!(matches!(&error, Some(error) if matches!(error.fault, Fault::Lost(_))), "{error:?}");
        }
    }
}

#[test]
fn misuse_of_staging_buffers_is_refused_and_the_device_goes_on() {
    let Some(device) = open(&Options::minimal()) else { return };
    let buffers = [Usage::Readback, Usage::Work].map(|usage| allocate(&device, 256, usage).unwrap());
    let errors = [
        device.compile("backwards", &[], &[copy(0, 1, 256, None)], &buffers, Timing::Off).err(),
        buffers[0].write_bytes(0, &[1]).err(),
        buffers[1].read(0..4).err(),
    ];
    for error in errors {
        assert!(matches!(&error, Some(error) if matches!(error.fault, Fault::Invalid(_))), "{error:?}");
    }
    assert_eq!(RoundTrip::new(&device, Timing::Off).unwrap().run(7, 1).unwrap()[0], 7);
}

#[test]
fn another_devices_buffer_is_refused() {
    let Some((first, second)) = open(&Options::default()).zip(open(&Options::default())) else { return };
    let buffers = [&first, &second].map(|device| allocate(device, 256, Usage::Work).unwrap());
    let error = first.compile("across", &[], &[copy(0, 1, 256, None)], &buffers, Timing::Off).err().unwrap();
    assert!(error.to_string().contains("not in this device's memory"), "{error}");
}

#[test]
fn a_copy_onto_itself_is_refused() {
    let Some(device) = open(&Options::default()) else { return };
    assert_refuses_copy_onto_itself(&device);
}
