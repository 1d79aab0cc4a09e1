//! Commands as a GPU runs them: shader launches and copies, between barriers.

use std::ops::Range;

use raddle_backend::{ALIGNMENT, Bindings, Command, Dispatch, Fault, Memory, Region, Support};
use raddle_ir::{Extents, Kernel, Mode, Rows, TensorType};
use raddle_shaders::{Binding, Features, Launch, Shader};

use crate::adapter::Limits;

/// Shaders see buffers as arrays of up to this many bytes an element.
pub const BINDING_GRANULE: u64 = 16;

/// Whether the shaders can compute `kernel` with `features`.
pub fn support(features: &Features, kernel: &Kernel) -> Option<Support> {
    raddle_shaders::lower(features, kernel).map(|lowered| Support { scratch_bytes: lowered.scratch_bytes })
}

/// `region`, if a shader may bind it under `limits`.
pub fn check_binding(region: Region, limits: &Limits) -> Result<Region, Fault> {
    if region.offset.is_multiple_of(ALIGNMENT) && region.bytes <= limits.binding {
        return Ok(region);
    }
    let rule = format!("starts at a multiple of {ALIGNMENT} and has at most {} bytes", limits.binding);
    Err(Fault::Invalid(format!("{region} cannot be bound: a binding {rule}")))
}

/// A list of commands as launches and copies.
#[derive(Clone, Debug, Default)]
pub struct Script {
    /// The work in order, with a barrier before each interval and after the last. There is at least one.
    pub intervals: Vec<Interval>,
    /// What [`Step::Launch`] refers to.
    pub launches: Vec<BoundLaunch>,
    /// What [`Step::Transfer`] refers to.
    pub transfers: Vec<Transfer>,
}

/// The commands between two of the plan's barriers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interval {
    /// Their positions.
    pub commands: Range<usize>,
    /// Their steps, with a barrier between each phase and the next. Phase `n` holds the `n`-th launch of every
    /// dispatch, so independent dispatches share their inner barriers. There is at least one, which may be empty.
    pub phases: Vec<Vec<Step>>,
}

/// One call to the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The one of [`Script::launches`] at this index.
    Launch(usize),
    /// The one of [`Script::transfers`] at this index.
    Transfer(usize),
}

/// A launch of a shader, with its memory.
#[derive(Clone, Debug)]
pub struct BoundLaunch {
    /// The node's name.
    pub name: String,
    /// What to run.
    pub shader: Shader,
    /// What is behind each of its bindings.
    pub resources: Vec<Resource>,
    /// The grid.
    pub workgroups: [u32; 3],
}

/// What is behind a shader's binding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// The uniform buffer with the live row counts.
    Extents,
    /// A storage buffer, with exactly the range to bind.
    Storage(Region, Mode),
}

/// A copy between buffers.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// The source.
    pub from: Region,
    /// The destination.
    pub to: Region,
    ty: Option<TensorType>,
}

impl Transfer {
    /// Fails unless its ends lie in two different allocations of type `M`: two ids may name one buffer.
    pub fn check_ends<M: Memory>(&self, memory: Bindings<'_>) -> Result<(), Fault> {
        let Self { from, to, .. } = self;
        if std::ptr::eq::<M>(memory.get::<M>(from.buffer)?, memory.get::<M>(to.buffer)?) {
            return Err(Fault::Invalid(format!("to copy {from} to {to}, they must lie in different buffers")));
        }
        Ok(())
    }

    /// How many bytes a run with `live` rows must copy: a multiple of 4, and not zero.
    pub fn bytes(&self, live: &Extents) -> u64 {
        self.ty.map_or(u64::MAX, |ty| ty.bytes(live)).clamp(1, self.from.bytes).next_multiple_of(4)
    }

    /// How many bytes the run with the fewest rows need not copy.
    pub fn slack(&self) -> u64 {
        match self.ty {
            Some(TensorType { rows: Rows::Extent(_), .. }) => {
                self.from.bytes.saturating_sub(self.bytes(&Extents::ONES))
            }
            _ => 0,
        }
    }
}

impl Script {
    /// Chooses the shaders for `commands`.
    pub fn new(features: &Features, commands: &[Command]) -> Result<Self, Fault> {
        let mut script = Self::default();
        let mut interval = Interval::starting_at(0);
        for (position, command) in commands.iter().enumerate() {
            let first = script.launches.len();
            match command {
                Command::Barrier => {
                    script.intervals.push(std::mem::replace(&mut interval, Interval::starting_at(position + 1)));
                    continue;
                }
                Command::Copy { name, from, to, .. } if !can_copy(from, to) => {
                    let rule = "have the same length, be aligned to 4 and lie in different buffers";
                    return Err(Fault::Invalid(format!("to copy {name}, {from} and {to} must {rule}")));
                }
                Command::Copy { from, .. } if from.bytes == 0 => {}
                &Command::Copy { ty, from, to, .. } => {
                    interval.add([Step::Transfer(script.transfers.len())]);
                    script.transfers.push(Transfer { from, to, ty });
                }
                Command::Dispatch(dispatch) => {
                    let unsupported = || Fault::Invalid(format!("no shader computes {}", dispatch.name));
                    for launch in raddle_shaders::lower(features, &dispatch.kernel).ok_or_else(unsupported)?.launches {
                        script.launches.push(BoundLaunch::new(dispatch, launch)?);
                    }
                    interval.add((first..script.launches.len()).map(Step::Launch));
                }
            }
            interval.commands.end = position + 1;
        }
        script.intervals.push(interval);
        Ok(script)
    }

    /// Obeys WebGPU's rule that no launch binds one buffer both read-only and writable, even over different ranges:
    /// such bindings all become writable. The others, which weights always are, stay read-only. `buffer` identifies the
    /// buffer that a region lies in.
    pub fn unify_access<B: PartialEq>(&mut self, buffer: impl Fn(Region) -> B) {
        for BoundLaunch { shader, resources, .. } in &mut self.launches {
            let written = resources.iter().filter_map(|resource| match *resource {
                Resource::Storage(region, Mode::Write) => Some(buffer(region)),
                _ => None,
            });
            let written: Vec<B> = written.collect();
            for (binding, resource) in resources.iter_mut().enumerate() {
                if let Resource::Storage(region, mode) = resource
                    && written.contains(&buffer(*region))
                {
                    *mode = Mode::Write;
                    shader.declare_writable(binding);
                }
            }
        }
    }
}

fn can_copy(from: &Region, to: &Region) -> bool {
    from.buffer != to.buffer && from.bytes == to.bytes && (from.offset | to.offset | from.bytes).is_multiple_of(4)
}

impl Interval {
    fn starting_at(position: usize) -> Self {
        Self { commands: position..position, phases: vec![Vec::new()] }
    }

    /// Adds steps that must follow each other, and are independent of all the others.
    fn add(&mut self, chain: impl IntoIterator<Item = Step>) {
        for (phase, step) in chain.into_iter().enumerate() {
            match self.phases.get_mut(phase) {
                Some(steps) => steps.push(step),
                None => self.phases.push(vec![step]),
            }
        }
    }
}

impl BoundLaunch {
    fn new(dispatch: &Dispatch, launch: Launch) -> Result<Self, Fault> {
        let resource = |binding: &Binding| {
            let (region, mode) = match *binding {
                Binding::Extents => return Ok(Resource::Extents),
                Binding::Operand(position, mode) => (dispatch.regions.get(position).copied(), mode),
                Binding::Scratch(mode) => (dispatch.scratch, mode),
            };
            let missing = || Fault::Invalid(format!("{} has no memory for {binding:?}", dispatch.name));
            let region = region.filter(|region| region.bytes > 0).ok_or_else(missing)?;
            Ok(Resource::Storage(Region { bytes: region.bytes.next_multiple_of(BINDING_GRANULE), ..region }, mode))
        };
        let resources = launch.bindings.iter().map(resource).collect::<Result<_, Fault>>()?;
        Ok(Self { name: dispatch.name.clone(), shader: launch.shader, resources, workgroups: launch.workgroups })
    }

    /// Names the shader and the node in a fault from compiling this launch.
    pub(crate) fn explain(&self, fault: Fault) -> Fault {
        match fault {
            Fault::Failed(why) => Fault::Failed(format!("shader {} for {}: {why}", self.shader.name(), self.name)),
            other => other,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn independent_chains_share_their_inner_barriers() {
        let mut interval = Interval::starting_at(0);
        interval.add([0, 1].map(Step::Launch));
        interval.add([Step::Transfer(0)]);
        interval.add([2, 3, 4].map(Step::Launch));
        let first = vec![Step::Launch(0), Step::Transfer(0), Step::Launch(2)];
        assert_eq!(interval.phases, [first, vec![Step::Launch(1), Step::Launch(3)], vec![Step::Launch(4)]]);
    }

    #[test]
    fn intervals_lie_between_the_barriers() {
        let region = |buffer| Region { buffer: raddle_backend::BufferId::new(buffer), offset: 0, bytes: 4 };
        let copy = || Command::Copy { name: String::new(), ty: None, from: region(0), to: region(1) };
        let commands = [copy(), copy(), Command::Barrier, copy(), Command::Barrier];
        let script = Script::new(&Features::MINIMAL, &commands).unwrap();
        let positions: Vec<_> = script.intervals.iter().map(|interval| interval.commands.clone()).collect();
        assert_eq!(positions, [0..2, 3..4, 5..5]);
    }
}
