//! The instruction sets, and which of them this processor has.

use std::fmt;
use std::str::FromStr;

use crate::backend::CpuError;
#[cfg(target_arch = "aarch64")]
use crate::simd::Neon;
use crate::simd::Portable;
#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx2, Avx512, AvxVnni};

/// An instruction set that the kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Isa {
    /// [`Avx512`](Self::Avx512), and AMX for long prompts and for BF16 weights: Sapphire Rapids and later, on Linux.
    /// Other weights give the same results.
    Amx,
    /// AVX-512 with VNNI: Ice Lake, Zen 4 and later.
    Avx512,
    /// [`Avx2`](Self::Avx2) with AVX-VNNI: Alder Lake and later.
    AvxVnni,
    /// AVX2 with FMA and F16C: Haswell, Zen and later.
    Avx2,
    /// NEON with dot products: Apple's M series, Graviton 2, Cortex-A55 and A75, and later.
    Neon,
    /// Plain Rust, for any processor.
    Portable,
}

impl Isa {
    /// Every instruction set, the fastest first.
    pub const ALL: [Self; 6] = [Self::Amx, Self::Avx512, Self::AvxVnni, Self::Avx2, Self::Neon, Self::Portable];

    /// Those that this processor has, the fastest first. The last is always [`Isa::Portable`].
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().filter(|isa| isa.detect().is_some()).collect()
    }

    /// Its name in `RADDLE_ISA`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amx => "amx",
            Self::Avx512 => "avx512",
            Self::AvxVnni => "avx-vnni",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
        }
    }

    pub(crate) fn detect(self) -> Option<Detected> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Amx => Avx512::detect()?.with_amx().map(Detected::Avx512),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Avx512::detect().map(Detected::Avx512),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni => AvxVnni::detect().map(Detected::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Avx2::detect().map(Detected::Avx2),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => Neon::detect().map(Detected::Neon),
            Self::Portable => Some(Detected::Portable(Portable)),
            _ => None,
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = CpuError;

    fn from_str(name: &str) -> Result<Self, CpuError> {
        Self::ALL.into_iter().find(|isa| isa.name() == name).ok_or_else(|| CpuError::UnknownIsa(name.to_owned()))
    }
}

/// An instruction set together with the proof that the processor has it.
#[derive(Clone, Copy)]
pub(crate) enum Detected {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(AvxVnni),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    Portable(Portable),
}

/// Evaluates `$body` with `$simd` bound to the [`Simd`](crate::simd::Simd) inside a [`Detected`].
macro_rules! with_simd {
    ($detected:expr, $simd:ident => $body:expr) => {
        match $detected {
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Detected::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Detected::AvxVnni($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Detected::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Detected::Neon($simd) => $body,
            $crate::isa::Detected::Portable($simd) => $body,
        }
    };
}
pub(crate) use with_simd;
