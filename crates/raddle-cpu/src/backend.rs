//! The backend as the scheduler sees it.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::{env, io, thread};

use raddle_backend::sync::Mutex;
use raddle_backend::{
    Backend, Bindings, Capabilities, Command, DeviceInfo, DeviceKind, Executable, Fault, Memory, Support, Timing, Usage,
};
use raddle_ir::{Blob, HomeLayout, Kernel, MatrixUse, TensorType};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use crate::deferred::{Deferred, Resolved};
use crate::isa::{Detected, Isa, with_simd};
use crate::pool::Pool;
use crate::program::{self, Program};
use crate::{matmul, memory};

/// How to open the CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuOptions {
    /// How many threads compute. By default one for each physical core, but no more than the process's affinity mask
    /// and its control group's quota allow.
    pub threads: Option<NonZeroUsize>,
    /// The instruction set. By default the one that `RADDLE_ISA` names, or else the fastest.
    pub isa: Option<Isa>,
}

/// Why the CPU could not be opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CpuError {
    /// No instruction set has this name.
    #[error("there is no instruction set {0:?}: unset RADDLE_ISA, or set it to one of {all}", all = list(&Isa::ALL))]
    UnknownIsa(String),
    /// The processor lacks the instruction set.
    #[error("this processor lacks {0}: unset RADDLE_ISA, or choose one of {has}", has = list(&Isa::available()))]
    MissingIsa(Isa),
    /// The system refused a thread.
    #[error("cannot start {threads} threads ({cause}): ask for fewer")]
    Threads {
        /// How many were wanted.
        threads: NonZeroUsize,
        /// The system's answer.
        cause: io::Error,
    },
}

fn list(isas: &[Isa]) -> String {
    isas.iter().map(|isa| isa.name()).collect::<Vec<_>>().join(", ")
}

/// The host's processor. It runs every op.
pub struct Cpu {
    info: DeviceInfo,
    isa: Isa,
    simd: Detected,
    threads: usize,
    pool: Arc<Mutex<Pool>>,
}

impl Cpu {
    /// Chooses the instruction set and starts the threads, which sleep until there is work.
    pub fn new(options: CpuOptions) -> Result<Self, CpuError> {
        let isa = match (options.isa, env::var_os("RADDLE_ISA").filter(|name| !name.is_empty())) {
            (Some(isa), _) => isa,
            (None, Some(name)) => name.to_string_lossy().parse()?,
            (None, None) => Isa::available()[0],
        };
        let simd = isa.detect().ok_or(CpuError::MissingIsa(isa))?;
        let threads = options.threads.unwrap_or_else(default_threads);
        let pool = Pool::new(threads).map_err(|cause| CpuError::Threads { threads, cause })?;

        let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
        let system = System::new_with_specifics(wanted.with_memory(MemoryRefreshKind::nothing().with_ram()));
        let processor = system.cpus().first().map_or("processor", |cpu| cpu.brand().trim());
        let memory = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
        let info = DeviceInfo {
            name: "cpu".to_owned(),
            description: format!("{processor}, {isa}, {threads} thread{}", if threads.get() == 1 { "" } else { "s" }),
            kind: DeviceKind::Cpu,
            memory_bytes: (memory > 0).then_some(memory),
            capabilities: Capabilities::HOST,
        };
        Ok(Self { info, isa, simd, threads: threads.get(), pool: Arc::new(Mutex::new(pool)) })
    }

    /// The instruction set that it computes with.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// How many threads compute.
    pub fn threads(&self) -> usize {
        self.threads
    }
}

/// One thread fills a core's vector units, so a second one on the same core would only compete for its cache.
fn default_threads() -> NonZeroUsize {
    let allowed = thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    System::physical_core_count().and_then(NonZeroUsize::new).map_or(allowed, |cores| cores.min(allowed))
}

// SAFETY: kernels reach memory only through their operands and scratch, with every row and index checked. `submit`
// finishes each command, on all threads, before it starts the next or returns.
unsafe impl Backend for Cpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn support(&self, kernel: &Kernel) -> Option<Support> {
        Some(Support { scratch_bytes: program::scratch_bytes(kernel, self.threads) as u64 })
    }

    fn home_layout(&self, ty: &TensorType, usage: MatrixUse) -> Option<HomeLayout> {
        (usage == MatrixUse::MatMul).then(|| with_simd!(self.simd, simd => matmul::home_layout(simd, ty)))
    }

    fn pack(&self, ty: &TensorType, rows: &[u8], group: &mut [u8]) {
        with_simd!(self.simd, simd => matmul::pack(simd, ty, rows, group));
    }

    fn defer(&self, ty: &TensorType, blob: &Blob) -> Result<Option<Box<dyn Memory>>, Fault> {
        Ok(Deferred::new(self.simd, *ty, blob)?.map(|matrix| Box::new(matrix) as _))
    }

    fn settle(&self, weights: &[&dyn Memory]) -> Result<(), Fault> {
        // Taking turns with the runs costs less than competing with their threads for the cores.
        let pool = &mut *self.pool.lock();
        weights.iter().filter_map(|&memory| Deferred::of(memory)).try_for_each(|matrix| matrix.pack(pool))
    }

    fn allocate(&self, bytes: u64, _usage: Usage) -> Result<Box<dyn Memory>, Fault> {
        Ok(Box::new(memory::allocate(bytes)?))
    }

    fn compile(
        &self,
        commands: &[Command],
        memory: Bindings<'_>,
        timing: Timing,
    ) -> Result<Box<dyn Executable>, Fault> {
        let commands = commands.iter().map(|command| Resolved::new(command, memory)).collect::<Result<_, _>>()?;
        Ok(Box::new(Program::new(commands, self.simd, self.pool.clone(), self.threads, timing)))
    }
}
