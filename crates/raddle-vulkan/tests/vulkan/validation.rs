//! That synchronization validation is really on, and that nothing it says is lost.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;
use raddle_backend::{Barriers, Command, Device, Event, Observer, Timing, Usage};
use raddle_gpu::testing::{Chain, RoundTrip, allocate, copy};
use raddle_vulkan::{Adapter, testing};

use crate::open;

/// Compiles two dependent copies, of which the backend drops the barrier.
fn plant_hazard(adapter: &Adapter) -> raddle_backend::Error {
    let device = open(adapter, &Default::default()).unwrap();
    let buffers = [(); 3].map(|()| allocate(&device, 256, Usage::Work).unwrap());
    let commands = [copy(0, 1, 256, None), Command::Barrier, copy(1, 2, 256, None)];
    device.compile("sound", &[], &commands, &buffers, Timing::Off).unwrap();
    // SAFETY: the program is never run.
    unsafe { testing::drop_barrier(adapter, 1) };
    device.compile("racy", &[], &commands, &buffers, Timing::Off).err().expect("the hazard went unnoticed")
}

#[test]
fn a_dropped_barrier_fails_the_call() {
    let Some(adapter) = testing::validated_adapter() else { return };
    let error = plant_hazard(&adapter).to_string();
    assert!(error.contains("compiling racy") && error.contains("SYNC-HAZARD-READ-AFTER-WRITE"), "{error}");
    assert_eq!(testing::take_validation_messages(&adapter).len(), 1);
}

#[test]
fn a_dropped_barrier_between_shaders_is_found_too() {
    let Some(adapter) = testing::validated_adapter() else { return };
    let device = open(&adapter, &Default::default()).unwrap();
    // SAFETY: the program is never run.
    unsafe { testing::drop_barrier(&adapter, 2) };
    let error = Chain::new(&device).err().expect("the hazard went unnoticed").to_string();
    assert!(error.contains("SYNC-HAZARD-READ-AFTER-WRITE") && error.contains("vkCmdDispatch"), "{error}");
    testing::take_validation_messages(&adapter);
}

#[test]
fn a_message_that_was_ignored_panics_at_teardown() {
    let Some(adapter) = testing::validated_adapter() else { return };
    plant_hazard(&adapter);
    let panic = catch_unwind(AssertUnwindSafe(|| drop(adapter))).unwrap_err();
    assert!(panic.downcast_ref::<String>().unwrap().contains("SYNC-HAZARD"));
}

#[derive(Default)]
struct LastBarriers(Mutex<Option<Barriers>>);

impl Observer for LastBarriers {
    fn observe(&self, event: &Event<'_>) {
        if let Event::Submitted(submission) = event {
            *self.0.lock() = Some(submission.work.barriers.clone());
        }
    }
}

#[test]
fn observers_see_the_barriers_that_were_really_recorded() {
    let Some(adapter) = testing::adapter() else { return };
    let seen = Arc::new(LastBarriers::default());
    let device = Device::new(Box::new(adapter.open().unwrap()), Some(seen.clone())).unwrap();
    RoundTrip::new(&device, Timing::Off).unwrap().run(1, 1).unwrap();
    assert_eq!(seen.0.lock().take(), Some(Barriers::At(vec![0, 1, 3])));
    // SAFETY: only the barrier to the host is lost, and the results are not looked at.
    unsafe { testing::drop_barrier(&adapter, 2) };
    RoundTrip::new(&device, Timing::Off).unwrap().run(1, 1).unwrap();
    assert_eq!(seen.0.lock().take(), Some(Barriers::At(vec![0, 1])));
}
