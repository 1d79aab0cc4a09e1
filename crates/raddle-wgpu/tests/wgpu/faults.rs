//! What wgpu would panic on comes back as an error.

use raddle_backend::{Device, Fault, Timing, Usage};
use raddle_gpu::testing::{RoundTrip, allocate, assert_refuses_copy_onto_itself, copy};
use raddle_wgpu::{Options, testing};

use crate::open;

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
