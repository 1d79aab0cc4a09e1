//! The pool's protocol, explored by loom under `--cfg loom` and on real threads otherwise.

use super::*;

fn pool(threads: usize) -> Pool {
    Pool::new(NonZeroUsize::new(threads).unwrap()).unwrap()
}

#[cfg(loom)]
fn explore(preemptions: usize, scenario: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(scenario);
}

#[cfg(not(loom))]
fn explore(_preemptions: usize, scenario: fn()) {
    (0..200).for_each(|_| scenario());
}

/// Runs phases in which each task reads what another one wrote in the phase before. The cells are relaxed, so only
/// the pool can order them.
fn relay(threads: usize, tasks: usize, phases: usize) {
    let mut pool = pool(threads);
    let cells: Vec<AtomicUsize> = (0..tasks * (phases + 1)).map(|_| AtomicUsize::new(0)).collect();
    cells[..tasks].iter().for_each(|cell| cell.store(1, Relaxed));
    for phase in 1..=phases {
        let (before, after) = cells[(phase - 1) * tasks..].split_at(tasks);
        let outcome = pool.run(tasks, 1, |_, range| {
            range.for_each(|task| after[task].store(before[(task + 1) % tasks].load(Relaxed) + 1, Relaxed));
        });
        assert_eq!(outcome, Ok(()));
        after[..tasks].iter().for_each(|cell| assert_eq!(cell.load(Relaxed), phase + 1));
    }
}

#[test]
fn each_phase_sees_the_one_before() {
    explore(3, || relay(2, 2, 2));
}

#[test]
fn the_caller_sees_the_writes_of_every_worker() {
    explore(1, || relay(3, 2, 1));
}

#[test]
fn a_sleeping_worker_is_woken_for_a_phase() {
    explore(3, || {
        let (arrived, bell) = (Mutex::new(0), Condvar::default());
        // Neither task ends until both have begun, so the caller cannot do them alone.
        let outcome = pool(2).run(2, 1, |_, _| {
            *arrived.lock() += 1;
            bell.notify_all();
            drop(bell.wait_until(arrived.lock(), |arrived| *arrived == 2));
        });
        assert_eq!(outcome, Ok(()));
    });
}

#[test]
fn dropping_an_idle_pool_ends_its_threads() {
    explore(3, || {
        let board = Arc::downgrade(&pool(3).board);
        assert_eq!(board.strong_count(), 0);
    });
}

#[test]
fn a_panic_becomes_a_fault_and_the_pool_goes_on() {
    explore(2, || {
        let mut pool = pool(2);
        let outcome = pool.run(2, 1, |_, range| {
            if range.contains(&1) {
                std::panic::resume_unwind(Box::new("planted"));
            }
        });
        assert_eq!(outcome, Err(Fault::Failed("the backend panicked: planted".to_owned())));
        assert_eq!(pool.run(2, 1, |_, _| ()), Ok(()));
    });
}

#[test]
#[cfg(not(loom))]
fn every_item_is_done_once() {
    for (threads, items, grain) in [(1, 10, 3), (2, 0, 1), (3, 1000, 7), (16, 5, 1), (16, 4097, 1)] {
        let counts: Vec<AtomicUsize> = (0..items).map(|_| AtomicUsize::new(0)).collect();
        let outcome = pool(threads).run(items, grain, |worker, range| {
            assert!(worker < threads && range.start.is_multiple_of(grain));
            range.for_each(|item| _ = counts[item].fetch_add(1, Relaxed));
        });
        assert_eq!(outcome, Ok(()));
        assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
    }
}
