//! Loading an engine, and planning again if memory runs out in spite of the budgets.

use std::sync::{Mutex, PoisonError};

use raddle_backend::Fault;
use raddle_model::Model;
use raddle_sched::{Claim, Progress, Purpose};

use super::Engine;
use super::blueprint::{Blueprint, Rated};
use super::options::EngineOptions;
use crate::devices::Opened;
use crate::error::{Error, Result};

/// How often loading is tried. Each failure lowers a budget.
const ATTEMPTS: usize = 4;

/// Held from reading the budgets to reserving a part of them, so that two threads do not plan with the same room.
static PLANNING: Mutex<()> = Mutex::new(());

/// What happens while an engine is loaded.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Loading<'a> {
    /// This is about to be loaded.
    Planned(&'a Blueprint),
    /// Weights are being read.
    Weights {
        /// The bytes so far.
        done: u64,
        /// The bytes in all.
        total: u64,
    },
    /// An allocation has failed. Everything is freed, and the model is planned again.
    Refused {
        /// The pool that has less room than it said.
        pool: &'a str,
        /// The most that the next plan takes of it.
        budget: u64,
    },
}

impl Engine {
    /// Opens the devices that `options` name, and loads `model` on them.
    pub fn load(model: &Model, options: &EngineOptions) -> Result<Self> {
        Self::load_on(&Opened::open(&options.devices, options.threads)?, model, options, &mut |_| {})
    }

    /// Loads `model` on devices that are open already, and tells `watch` how that goes.
    pub fn load_on(
        devices: &Opened,
        model: &Model,
        options: &EngineOptions,
        watch: &mut dyn FnMut(Loading<'_>),
    ) -> Result<Self> {
        let (mut devices, mut learned) = (devices.clone(), Vec::new());
        loop {
            let turn = PLANNING.lock().unwrap_or_else(PoisonError::into_inner);
            let blueprint = Blueprint::within(&mut devices, model, options, &learned, Rated::IfItMatters)?;
            let reservation = blueprint.reserve();
            drop(turn);
            watch(Loading::Planned(&blueprint));
            let (budgets, mut claims) = (blueprint.budgets.clone(), Vec::<Claim>::new());
            let loaded = Self::load_blueprint(blueprint, reservation, &mut |Progress { done, total, next }| {
                claims.push(next);
                watch(Loading::Weights { done, total });
            });
            match (&loaded, claims.pop()) {
                (Err(Error::Scheduler(raddle_sched::Error::Device(error))), Some(refused))
                    if error.fault == Fault::OutOfMemory && learned.len() + 1 < ATTEMPTS =>
                {
                    let pool = budgets.pool_of(refused.device, refused.usage);
                    let held = budgets.taken(claims.iter().filter(|claim| claim.purpose != Purpose::MappedWeights));
                    // The real limit lies somewhere within the refused buffer, and the driver needs some room too.
                    let reached = held[pool.index()] + refused.bytes / 2;
                    learned.push((pool, reached - reached / 8));
                    watch(Loading::Refused { pool: &budgets[pool].name, budget: reached - reached / 8 });
                }
                _ => return loaded,
            }
        }
    }
}
