//! The CPU reads a weight from its file until it has been packed, with the same results, and never afterwards.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use fastrand::Rng;
use raddle::ir::{Blob, BlobSource, Builder, DType, Extents};
use raddle::sched::{Packing, Planner, Preferences, Session, SessionOptions};
use raddle_sim::Value;

use crate::rig::{Rig, cpu, is_identical};

const WIDTH: u32 = 256;

/// A matrix that tells when its end has been released, and that can be wiped.
#[derive(Clone)]
struct File {
    words: Arc<[AtomicU32]>,
    is_released: Arc<AtomicBool>,
}

impl BlobSource for File {
    fn bytes(&self) -> &[u8] {
        // SAFETY: the words are initialised, and are wiped only while nothing runs.
        unsafe { std::slice::from_raw_parts(self.words.as_ptr().cast(), size_of_val(&*self.words)) }
    }

    fn release(&self, range: Range<usize>) {
        self.is_released.fetch_or(range.end == self.bytes().len(), Relaxed);
    }
}

/// Loads a gate, whose matrices end in the middle of a strip, and a table that is also a matrix.
fn load(rig: &Rig, packing: Packing) -> (Session, Vec<File>, impl Fn(&mut Session) -> Vec<f32> + use<>) {
    let (g, mut rng, mut files) = (Builder::new(), Rng::with_seed(1), Vec::new());
    let [table, gate, up] = [DType::Q6_K, DType::Q4_K, DType::F16].map(|dtype| {
        let bytes = Value::random(&mut rng, dtype, 70, WIDTH as usize, 0.1).bytes;
        let words = bytes.as_chunks().0.iter().map(|&word| AtomicU32::new(u32::from_ne_bytes(word))).collect();
        files.push(File { words, is_released: Arc::default() });
        g.weight("matrix", dtype, 70, WIDTH, Blob::new(files[files.len() - 1].clone()))
    });
    let (input, ids) = g.input("ids", DType::U32, 3, 1);
    let x = table.rows(ids);
    let output = g.output((x.matmul(gate).silu() * x.matmul(up)).concat(x.matmul(table)));
    let planner = Planner::new(&g.finish().unwrap(), &rig.devices.machine, &Preferences::default(), Extents::ONES);
    let session = Session::new(planner.unwrap(), SessionOptions { packing, ..SessionOptions::default() }).unwrap();
    let run = move |session: &mut Session| {
        let class = session.prepare(Extents::ONES).unwrap();
        let mut run = session.begin(class, Extents::ONES).unwrap();
        run.set(input, &[69u32, 0, 33]).unwrap();
        let ticket = run.submit().unwrap();
        session.read(ticket, output).unwrap().to_vec()
    };
    (session, files, run)
}

#[test]
fn deferred_weights_are_packed_from_the_second_run_on() {
    let rig = Rig::new([cpu()]).unwrap();
    let (mut session, _, run) = load(&rig, Packing::AtLoad);
    let expected = run(&mut session);
    assert!(expected.iter().all(|&value| value != 0.0));

    let (mut session, files, run) = load(&rig, Packing::Deferred);
    let released = || files.iter().filter(|file| file.is_released.load(Relaxed)).count();
    assert!(is_identical(&run(&mut session), &expected));
    assert_eq!(released(), 0);
    let is_done = |_: &u32| {
        assert!(is_identical(&run(&mut session), &expected));
        released() == files.len()
    };
    assert!((0..1_000_000).find(is_done).is_some(), "nothing packs the weights");

    session.pack().unwrap();
    files.iter().flat_map(|file| &*file.words).for_each(|word| word.store(0, Relaxed));
    (0..2).for_each(|_| assert!(is_identical(&run(&mut session), &expected)));
}

#[test]
fn deferred_weights_can_be_packed_before_any_run() {
    let rig = Rig::new([cpu()]).unwrap();
    let [(mut eager, _, run), (mut deferred, files, _)] = [Packing::AtLoad, Packing::Deferred].map(|it| load(&rig, it));
    deferred.pack().unwrap();
    files.iter().flat_map(|file| &*file.words).for_each(|word| word.store(0, Relaxed));
    assert!(is_identical(&run(&mut deferred), &run(&mut eager)));
}
