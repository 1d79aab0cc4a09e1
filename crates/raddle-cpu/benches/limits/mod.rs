//! What the hardware can do at best, measured with loops that do nothing else.

use std::arch::asm;
use std::hint::black_box;
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use memmap2::MmapMut;
use raddle_cpu::Isa;

/// Rates per second, for all threads together.
pub struct Limits {
    /// Bytes read from memory.
    pub reads: f64,
    /// Additions and multiplications of bytes, or NaN where there is no loop for the instruction set.
    pub integer: f64,
    /// The same of `f32`.
    pub float: f64,
}

const ROUNDS: usize = 100_000;

impl Limits {
    /// `isa` must be available. `bytes` is more than the caches hold.
    pub fn measure(isa: Isa, threads: usize, bytes: usize) -> Self {
        assert!(Isa::available().contains(&isa));
        let mut memory = MmapMut::map_anon(bytes).unwrap();
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        memory.fill(1);
        let share = bytes / threads;
        Self {
            reads: best_rate(threads, |thread| read(&memory[thread * share..][..share])),
            // SAFETY: the processor has the instruction set.
            integer: best_rate(threads, |_| unsafe { integer(isa) }),
            // SAFETY: as above.
            float: best_rate(threads, |_| unsafe { float(isa) }),
        }
    }
}

/// The best of a few runs of `work`, which gives how much it did, on all threads at once.
fn best_rate(threads: usize, work: impl Fn(usize) -> f64 + Sync) -> f64 {
    let (barrier, work) = (&Barrier::new(threads), &work);
    let time = move |thread| {
        barrier.wait();
        let start = Instant::now();
        work(thread) / start.elapsed().as_secs_f64()
    };
    thread::scope(|scope| {
        let runs: Vec<_> = (0..threads).map(|thread| scope.spawn(move || [thread; 8].map(time))).collect();
        let runs: Vec<_> = runs.into_iter().map(|run| run.join().unwrap()).collect();
        // A thread that starts late has the hardware to itself, so a round counts at the pace of its slowest.
        let slowest = |round: usize| runs.iter().map(|run| run[round]).reduce(f64::min).unwrap();
        (0..8).map(slowest).reduce(f64::max).unwrap() * threads as f64
    })
}

fn read(bytes: &[u8]) -> f64 {
    let mut sum = 0u8;
    for line in bytes.chunks_exact(64) {
        let ahead = line.as_ptr().wrapping_add(8 << 10);
        // SAFETY: a prefetch accesses nothing.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("prefetcht1 [{}]", in(reg) ahead, options(readonly, nostack, preserves_flags));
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
            Isa::Avx2 => {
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
