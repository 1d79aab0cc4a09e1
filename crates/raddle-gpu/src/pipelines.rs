//! Compiling each shader once, and many at a time.

use std::collections::{HashMap, HashSet};
use std::num::NonZero;
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;
use raddle_backend::Fault;
use raddle_shaders::Shader;

use crate::script::{BoundLaunch, Script};

/// Shader compilers recurse over expressions, and expect as much stack as a main thread has.
const COMPILER_STACK_BYTES: usize = 8 << 20;

/// A device's compiled shaders. Each has a lock of its own, so that a thread that compiles ahead holds up only those
/// who need the very shader that it is at.
pub struct Pipelines<P>(Mutex<HashMap<Shader, Arc<Slot<P>>>>);

type Slot<P> = Mutex<Option<Arc<P>>>;

impl<P> Default for Pipelines<P> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<P: Send + Sync> Pipelines<P> {
    /// The pipeline of each of the script's [launches](Script::launches). New shaders are compiled in parallel.
    pub fn for_script(
        &self,
        script: &Script,
        compile: impl Fn(&BoundLaunch) -> Result<P, Fault> + Sync,
    ) -> Result<Vec<Arc<P>>, Fault> {
        let slot_for = |launch: &BoundLaunch| {
            let mut known = self.0.lock();
            known
                .get(&launch.shader)
                .cloned()
                .unwrap_or_else(|| known.entry(launch.shader.clone()).or_default().clone())
        };
        let wanted: Vec<_> = script.launches.iter().map(|launch| (launch, slot_for(launch))).collect();
        let fill = |(launch, slot): &(&BoundLaunch, Arc<Slot<P>>)| match &mut *slot.lock() {
            Some(pipeline) => Ok(pipeline.clone()),
            empty => Ok(empty.insert(Arc::new(compile(launch).map_err(|fault| launch.explain(fault))?)).clone()),
        };
        let mut seen = HashSet::new();
        let is_new = |slot: &Slot<P>| slot.try_lock().is_none_or(|pipeline| pipeline.is_none());
        let new: Vec<_> = wanted.iter().filter(|(_, slot)| seen.insert(Arc::as_ptr(slot)) && is_new(slot)).collect();
        // Asking for the cores reads files, which a program of one copy would feel.
        let cores = if new.len() > 1 { thread::available_parallelism().map_or(1, NonZero::get) } else { 1 };
        let workers = cores.min(new.len());
        let backlog = Mutex::new(new);
        let work = || std::iter::from_fn(|| backlog.lock().pop()).try_for_each(|job| fill(job).map(drop));
        thread::scope(|scope| {
            let start = |_| thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, work);
            let started: Vec<_> = (0..workers).map(start).collect();
            // Every worker must be joined here, or the scope would pass its panic on.
            let outcomes = started.into_iter().map(|worker| match worker {
                Ok(worker) => worker.join().unwrap_or_else(|panic| Err(Fault::from_panic(&*panic))),
                Err(error) => Err(Fault::Failed(format!("a thread to compile shaders cannot be started: {error}"))),
            });
            outcomes.collect::<Vec<_>>().into_iter().collect::<Result<(), Fault>>()
        })?;
        wanted.iter().map(fill).collect()
    }
}
