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

/// A device's compiled shaders.
pub struct Pipelines<P>(Mutex<HashMap<Shader, Arc<P>>>);

impl<P> Default for Pipelines<P> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<P: Send + Sync> Pipelines<P> {
    /// The pipeline of each of the script's [launches](Script::launches). New shaders are compiled in parallel,
    /// and if there were any, `save` is called afterwards.
    pub fn for_script(
        &self,
        script: &Script,
        compile: impl Fn(&BoundLaunch) -> Result<P, Fault> + Sync,
        save: impl FnOnce(),
    ) -> Result<Vec<Arc<P>>, Fault> {
        let mut known = self.0.lock();
        let mut seen = HashSet::new();
        let is_new = |launch: &&BoundLaunch| !known.contains_key(&launch.shader) && seen.insert(launch.shader.clone());
        let new: Vec<&BoundLaunch> = script.launches.iter().filter(is_new).collect();
        let workers = thread::available_parallelism().map_or(1, NonZero::get).min(new.len());
        let (backlog, compiled) = (Mutex::new(new), Mutex::new(&mut *known));
        let next = || backlog.lock().pop();
        let work = || {
            while let Some(launch) = next() {
                let pipeline = compile(launch).map_err(|fault| launch.explain(fault))?;
                compiled.lock().insert(launch.shader.clone(), Arc::new(pipeline));
            }
            Ok(())
        };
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
        if workers > 0 {
            save();
        }
        Ok(script.launches.iter().map(|launch| known[&launch.shader].clone()).collect())
    }
}
