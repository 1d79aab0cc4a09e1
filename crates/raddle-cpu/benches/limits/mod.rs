//! What the hardware can do at best, measured with loops that do nothing else.

use std::arch::asm;
use std::hint::black_box;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Instant;

use memmap2::MmapMut;
use raddle_cpu::Isa;
use raddle_ir::DType;

/// The loops, for an instruction set and a number of threads. Rates are per second, for all threads together.
pub struct Limits {
    isa: Isa,
    threads: usize,
    memory: MmapMut,
}

const ROUNDS: usize = 100_000;

impl Limits {
    /// `isa` must be available. `bytes` is more than the caches hold.
    pub fn new(isa: Isa, threads: usize, bytes: usize) -> Self {
        assert!(Isa::available().contains(&isa));
        let mut memory = MmapMut::map_anon(bytes).unwrap();
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        memory.fill(1);
        Self { isa, threads, memory }
    }

    /// Bytes read from memory.
    pub fn reads(&self) -> f64 {
        let share = self.memory.len() / self.threads;
        best_rate(self.threads, |thread| read(&self.memory[thread * share..][..share]))
    }

    /// Additions and multiplications with weights of type `dtype`, or NaN if there is no loop for the instruction set.
    pub fn arithmetic(&self, dtype: DType) -> f64 {
        // SAFETY: the processor has the instruction set.
        best_rate(self.threads, |_| unsafe {
            match dtype {
                // A tile holds half as many of them as of bytes.
                DType::BF16 if self.isa == Isa::Amx => integer(self.isa) / 2.0,
                _ if dtype.block_format().is_some() => integer(self.isa),
                _ => float(self.isa),
            }
        })
    }
}

/// The best of a few runs of `work`, which gives how much it did, on all threads at once.
fn best_rate(threads: usize, work: impl Fn(usize) -> f64 + Sync) -> f64 {
    const RUNS: usize = 8;
    let (arrived, work) = (&AtomicUsize::new(0), &work);
    let time = move |thread| {
        // A thread that slept here might be woken on another's core.
        let all = (arrived.fetch_add(1, Relaxed) + 1).next_multiple_of(threads);
        while arrived.load(Relaxed) < all {
            thread::yield_now();
        }
        (Instant::now(), work(thread), Instant::now())
    };
    thread::scope(|scope| {
        let runs: Vec<_> = (0..threads).map(|thread| scope.spawn(move || [thread; RUNS].map(time))).collect();
        let runs: Vec<_> = runs.into_iter().map(|run| run.join().unwrap()).collect();
        // A thread that starts late has the hardware to itself, so a run lasts from the first start to the last end.
        let rate = |run: usize| {
            let all = runs.iter().map(|runs| runs[run]);
            let (start, done, end) = all.reduce(|a, b| (a.0.min(b.0), a.1 + b.1, a.2.max(b.2))).unwrap();
            done / (end - start).as_secs_f64()
        };
        (0..RUNS).map(rate).reduce(f64::max).unwrap()
    })
}

fn read(bytes: &[u8]) -> f64 {
    let mut sum = 0u8;
    for line in bytes.chunks_exact(64) {
        let ahead = line.as_ptr().wrapping_add(8 << 10);
        // SAFETY: a prefetch accesses nothing.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("prefetcht0 [{}]", in(reg) ahead, options(readonly, nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("prfm pldl2keep, [{}]", in(reg) ahead, options(readonly, nostack, preserves_flags));
        }
        sum ^= line[0];
    }
    black_box(sum);
    bytes.len() as f64
}

/// Runs the lines [`ROUNDS`] times for each `\i` of `$registers`, and gives the operations that this amounts to.
macro_rules! repeat {
    ($operations:literal for [$($register:literal),*], $($line:literal),*) => {{
        for _ in 0..ROUNDS / 100 {
            asm!(".rept 100", concat!(".irp i", $(",", $register),*), $($line,)* ".endr", ".endr", clobber_abi("C"));
        }
        (ROUNDS * [$($register),*].len() * $operations) as f64
    }};
}

/// # Safety
/// The processor has `isa`.
unsafe fn integer(isa: Isa) -> f64 {
    // SAFETY: the caller's promise. Only registers that a call may change are written.
    unsafe {
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Amx => {
                let mut config = [0u8; 64];
                config[0] = 1;
                (0..8).for_each(|tile| (config[16 + 2 * tile], config[48 + tile]) = (64, 16));
                asm!("ldtilecfg [{}]", in(reg) &config);
                repeat!(32768 for [0, 1, 2, 3], r"tdpbssd tmm\i, tmm4, tmm5")
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => {
                repeat!(128 for [16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27], r"vpdpbusd zmm\i, zmm0, zmm1")
            }
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni => {
                repeat!(64 for [2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13], r"{{vex}} vpdpbusd ymm\i, ymm0, ymm1")
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => {
                repeat!(64 for [3, 4, 5, 6, 7, 8, 9, 10], "vpmaddubsw ymm2, ymm0, ymm1", r"vpaddw ymm\i, ymm\i, ymm2")
            }
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => repeat!(
                32 for [16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31],
                ".arch_extension dotprod", r"sdot v\i\().4s, v0.16b, v1.16b"
            ),
            _ => f64::NAN,
        }
    }
}

/// # Safety
/// The processor has `isa`.
unsafe fn float(isa: Isa) -> f64 {
    // SAFETY: as in `integer`. Whatever the registers held may be denormal and slow, so they are cleared first.
    unsafe {
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Amx | Isa::Avx512 => {
                asm!("vzeroall", clobber_abi("C"));
                repeat!(32 for [2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13], r"vfmadd231ps zmm\i, zmm0, zmm1")
            }
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni | Isa::Avx2 => {
                asm!("vzeroall", clobber_abi("C"));
                repeat!(16 for [2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13], r"vfmadd231ps ymm\i, ymm0, ymm1")
            }
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => repeat!(
                8 for [16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31],
                r"fmla v\i\().4s, v0.4s, v1.4s"
            ),
            _ => f64::NAN,
        }
    }
}
