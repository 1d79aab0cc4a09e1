//! Weights that are used where they lie in a mapped file.

use std::io::Write;

use memmap2::Mmap;
use raddle_backend::{Backend, DeviceKind, Timing, Usage};
use raddle_gpu::testing::{allocate, copy};
use raddle_ir::{Blob, BlobSource, Extents};
use raddle_vulkan::{Imports, MemoryPath, Options, testing};

use crate::open;

const BYTES: usize = 100_000;

struct Mapped(Mmap);

impl BlobSource for Mapped {
    fn bytes(&self) -> &[u8] {
        &self.0
    }
}

fn mapped_file() -> Blob {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&Vec::from_iter((0..3 * BYTES).map(|at| (at % 251) as u8))).unwrap();
    // SAFETY: nobody else has the file.
    Blob::new(Mapped(unsafe { Mmap::map(&file) }.unwrap()))
}

#[test]
fn neighbours_in_a_read_only_file_are_read_in_place() {
    // Real drivers may refuse.
    let Some(adapter) = testing::adapter().filter(|it| it.info().kind == DeviceKind::Software) else { return };
    let (device, file) = (open(&adapter, &Options::default()).unwrap(), mapped_file());
    let weights = [32, 32 + BYTES].map(|start| file.slice(start..start + BYTES).unwrap());
    let shared = weights.each_ref().map(|blob| device.share("weight", blob).expect("lavapipe imports"));
    for (blob, shared) in weights.iter().zip(shared) {
        assert_eq!(shared.read(0..4).unwrap().as_ptr(), blob.bytes().as_ptr());
        let buffers = [shared, allocate(&device, BYTES as u64, Usage::Readback).unwrap()];
        let mut program =
            device.compile("read", &[], &[copy(0, 1, BYTES as u64, None)], &buffers, Timing::Off).unwrap();
        // SAFETY: it is one command, and no other device is involved.
        unsafe { device.submit(&mut program, Extents::ONES, []) }.unwrap();
        assert!(*buffers[1].read(0..BYTES as u64).unwrap() == *blob.bytes());
        assert!(device.compile("write", &[], &[copy(1, 0, 4, None)], &buffers, Timing::Off).is_err());
    }
}

#[test]
fn what_cannot_or_may_not_be_imported_is_declined() {
    let Some(adapter) = testing::adapter() else { return };
    let file = mapped_file();
    assert!(adapter.open().unwrap().import(&file.slice(8..BYTES).unwrap()).is_none());
    let all = Options::default();
    for options in [Options { imports: Imports::Nothing, ..all.clone() }, Options { memory: MemoryPath::Staged, ..all }]
    {
        assert!(adapter.open_with(&options).unwrap().import(&file).is_none());
    }
}

#[test]
fn a_driver_that_fails_on_an_import_is_given_none_and_the_device_goes_on() {
    let Some(adapter) = testing::adapter() else { return };
    let file = mapped_file();
    for call in 0.. {
        let device = open(&adapter, &Options::default()).unwrap();
        testing::fail_call(&adapter, call, testing::DriverError::DeviceLost);
        let shared = device.share("weight", &file);
        if testing::disarm(&adapter) {
            break;
        }
        assert!(shared.is_none(), "the failure of call {call} was lost");
        allocate(&device, 256, Usage::State).unwrap();
    }
}
