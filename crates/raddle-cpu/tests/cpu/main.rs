//! The CPU backend through its public interface, on every instruction set that this machine has.

mod identity;
mod interface;
mod runner;

use std::num::NonZeroUsize;

use raddle_backend::Backend;
use raddle_cpu::{Cpu, CpuOptions, Isa};

/// `None`, with a note, if the processor lacks `isa`.
fn open(isa: Isa, threads: usize) -> Option<Box<dyn Backend>> {
    if !Isa::available().contains(&isa) {
        eprintln!("skipped: this processor lacks {isa}");
        return None;
    }
    Some(Box::new(Cpu::new(CpuOptions { threads: NonZeroUsize::new(threads), isa: Some(isa) }).unwrap()))
}

mod amx {
    raddle_sim::conformance!(super::open(super::Isa::Amx, 3));
}

mod avx512 {
    raddle_sim::conformance!(super::open(super::Isa::Avx512, 3));
}

mod avx_vnni {
    raddle_sim::conformance!(super::open(super::Isa::AvxVnni, 3));
}

mod avx2 {
    raddle_sim::conformance!(super::open(super::Isa::Avx2, 3));
}

mod neon {
    raddle_sim::conformance!(super::open(super::Isa::Neon, 3));
}

mod portable {
    raddle_sim::conformance!(super::open(super::Isa::Portable, 3));
}
