//! Breaks plans one edit at a time. The verifier and the sanitizer must each agree with the brute-force oracle, on the
//! mutants that are faulty and on those that are not.

use std::cell::RefCell;
use std::collections::BTreeMap;

use fastrand::Rng;
use proptest::prelude::*;
use raddle_backend::{Command, Region, Relay};
use raddle_ir::OutputId;
use raddle_sched::{Holds, Machine, Plan, Planner, Session, SessionOptions, verify};

use crate::graphs::{CLASSES, Sample, genes};
use crate::machines::{devices, open, random_preferences, runner, submit};
use crate::oracle::{Runs, is_faulty};

const OVERLAPS_PER_PLAN: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Wait,
    Barrier,
    Copy,
    Flush,
    Overlap,
}

#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    mutants: u32,
    faulty: u32,
    /// Faulty in the one run that the sanitizer saw.
    hazardous: u32,
}

/// The plan without each of its waits, barriers, copies and flushes in turn.
fn removals(plan: &Plan) -> Vec<(Kind, Plan)> {
    let mut mutants = Vec::new();
    for (index, step) in plan.steps.iter().enumerate() {
        let mut edit = |kind: Kind, change: &dyn Fn(&mut raddle_sched::Step)| {
            let mut mutant = plan.clone();
            change(&mut mutant.steps[index]);
            mutants.push((kind, mutant));
        };
        (0..step.waits.len()).for_each(|at| edit(Kind::Wait, &|step| _ = step.waits.remove(at)));
        for (at, relay) in step.relays.iter().enumerate() {
            edit(if matches!(relay, Relay::Copy { .. }) { Kind::Copy } else { Kind::Flush }, &|step| {
                _ = step.relays.remove(at)
            });
        }
        for (at, command) in step.commands.iter().enumerate().filter(|(_, it)| !matches!(it, Command::Dispatch(_))) {
            edit(if *command == Command::Barrier { Kind::Barrier } else { Kind::Copy }, &|step| {
                _ = step.commands.remove(at)
            });
        }
    }
    mutants
}

/// Every mention of a region in the steps, with the name of its tensor.
fn mentions(plan: &mut Plan) -> Vec<(&str, &mut Region)> {
    let mut all: Vec<(&str, &mut Region)> = Vec::new();
    for step in &mut plan.steps {
        for relay in &mut step.relays {
            if let Relay::Copy { name, from, to, .. } = relay {
                all.extend([(name.as_str(), from), (name.as_str(), to)]);
            }
        }
        for command in &mut step.commands {
            match command {
                Command::Copy { name, from, to, .. } => all.extend([(name.as_str(), from), (name.as_str(), to)]),
                Command::Dispatch(it) => {
                    all.extend(it.tensors.iter().map(String::as_str).zip(&mut it.regions));
                    all.extend(it.scratch.as_mut().map(|region| ("scratch", region)));
                }
                Command::Barrier => {}
            }
        }
    }
    all
}

/// The plan with one tensor moved onto another in the same sort of memory, which may or may not be alive then.
fn overlap(plan: &Plan, machine: &Machine, rng: &mut Rng) -> Option<(Kind, Plan)> {
    let mut mutant = plan.clone();
    let buffer = |region: &Region| &plan.buffers[region.buffer.index()];
    // A flush names a buffer and no tensor, so it could not follow the move.
    let is_movable = |region: &Region| match buffer(region) {
        it if it.holds == Holds::Slot => {
            it.name.starts_with("exchange") && machine[it.device].info().capabilities.coherent
        }
        it => it.holds == Holds::Arena,
    };
    let mut all = mentions(&mut mutant);
    all.retain(|(_, region)| is_movable(region));
    let (name, old) = all.get(rng.usize(..all.len().max(1))).map(|(name, region)| (*name, **region))?;
    let is_target = |region: &Region| {
        let is_elsewhere = (region.buffer, region.offset) != (old.buffer, old.offset);
        is_elsewhere && (buffer(region).device, buffer(region).usage) == (buffer(&old).device, buffer(&old).usage)
    };
    let targets: Vec<Region> = all.iter().map(|(_, region)| **region).filter(is_target).collect();
    let new = Region { bytes: old.bytes, ..rng.choice(targets)? };
    all.into_iter().filter(|(other, region)| (*other, **region) == (name, old)).for_each(|(_, region)| *region = new);
    let target = &mut mutant.buffers[new.buffer.index()];
    target.bytes = target.bytes.max(new.range().end);
    let limit = machine[target.device].info().capabilities.allocation_limit;
    (target.bytes <= limit).then_some((Kind::Overlap, mutant))
}

#[test]
fn the_checkers_agree_with_brute_force() {
    let tallies: RefCell<BTreeMap<Kind, Tally>> = RefCell::default();
    let small_graphs = genes().prop_map(|genes| genes[..genes.len().min(20)].to_vec());
    let outcome = runner(520, 1).run(&(small_graphs, devices(), any::<u64>()), |(genes, devices, seed)| {
        let (sample, (machine, sanitizer), mut rng) =
            (Sample::new(&genes), open(devices.clone()), Rng::with_seed(seed));
        let preferences = random_preferences(&sample.graph, &machine, &mut rng);
        let plan = Planner::new(&sample.graph, &machine, &preferences, CLASSES[1])?.plan(CLASSES[1])?;
        prop_assert!(!is_faulty(&plan, &machine, Runs::All), "the oracle rejects\n{plan}");
        prop_assert!(sanitizer.take_reports().is_empty());

        let overlaps: Vec<_> = (0..OVERLAPS_PER_PLAN).filter_map(|_| overlap(&plan, &machine, &mut rng)).collect();
        for (kind, mutant) in removals(&plan).into_iter().chain(overlaps) {
            let (faulty, verdict) = (is_faulty(&mutant, &machine, Runs::All), verify(&mutant, &machine));
            prop_assert_eq!(verdict.is_err(), faulty, "{:?}: the verifier says {:?} of\n{}", kind, verdict, mutant);

            let (live, inputs) = sample.random_run(&mut rng, CLASSES[1]);
            let hazardous = is_faulty(&mutant, &machine, Runs::One(live, &inputs));
            let (machine, sanitizer) = open(devices.clone());
            let planner = Planner::new(&sample.graph, &machine, &preferences, CLASSES[1])?;
            let mut session = Session::new(planner, SessionOptions { slots: 1, ..SessionOptions::default() })?;
            // SAFETY: not upheld, on purpose. The simulator's memory is plain numbers, and any of them are valid.
            let class = unsafe { session.install(mutant.clone()) }?;
            // A faulty plan may make a device fail, but only after the sanitizer has seen the fault.
            let ran = submit(&mut session, class, live, &inputs).and_then(|ticket| {
                (0..mutant.outputs.len()).try_for_each(|output| session.read(ticket, OutputId::new(output)).map(drop))
            });
            drop(session);
            let reports = sanitizer.take_reports();
            prop_assert_eq!(
                !reports.is_empty(),
                hazardous,
                "{:?}: the sanitizer says {:?} of\n{}",
                kind,
                reports,
                mutant
            );
            prop_assert!(faulty || (ran.is_ok() && !hazardous), "{kind:?}: a sound plan gave {ran:?}");

            let mut tallies = tallies.borrow_mut();
            let tally = tallies.entry(kind).or_default();
            *tally = Tally {
                mutants: tally.mutants + 1,
                faulty: tally.faulty + u32::from(faulty),
                hazardous: tally.hazardous + u32::from(hazardous),
            };
        }
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));

    let tallies = tallies.into_inner();
    tallies.iter().for_each(|(kind, tally)| println!("{kind:?}: {tally:?}"));
    assert_eq!(tallies.len(), 5);
    assert!(tallies.values().all(|tally| tally.hazardous >= 1000), "too few faulty mutants: {tallies:?}");
    // Both checkers must have had something to stay silent about, and something that only some indices reveal.
    assert!(tallies[&Kind::Overlap].faulty < tallies[&Kind::Overlap].mutants);
    assert!(tallies.values().any(|tally| tally.hazardous < tally.faulty));
    // Nothing in a plan is idle: in particular, no wait is implied by others.
    assert!([Kind::Wait, Kind::Barrier, Kind::Copy].iter().all(|kind| tallies[kind].faulty == tallies[kind].mutants));
}
