//! Which instruction sets this CPU has, and dispatch to them.

use std::{fmt, str::FromStr};

#[cfg(target_arch = "aarch64")]
use crate::simd::Neon;
use crate::simd::Portable;
#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx2, Avx512};

/// An instruction set that the kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    /// Plain Rust, for any CPU.
    Portable,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX2 with 8-bit dot products.
    AvxVnni,
    /// AVX-512 with 8-bit dot products.
    Avx512,
    /// AVX-512 with 8-bit and bf16 dot products.
    Avx512Bf16,
    /// The vectors that every ARM64 CPU has.
    Neon,
    /// NEON with 8-bit dot products.
    NeonDot,
}

impl Isa {
    /// Every instruction set, with those of an architecture slowest first.
    pub const ALL: [Self; 7] = [
        Self::Portable,
        Self::Avx2,
        Self::AvxVnni,
        Self::Avx512,
        Self::Avx512Bf16,
        Self::Neon,
        Self::NeonDot,
    ];

    /// The name that [`FromStr`] reads.
    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avx-vnni",
            Self::Avx512 => "avx512",
            Self::Avx512Bf16 => "avx512-bf16",
            Self::Neon => "neon",
            Self::NeonDot => "neon-dot",
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = IsaError;

    fn from_str(name: &str) -> Result<Self, IsaError> {
        let known = Self::ALL.into_iter().find(|isa| isa.name().eq_ignore_ascii_case(name));
        known.ok_or_else(|| IsaError(name.to_owned()))
    }
}

/// The named instruction set is unknown, or this CPU lacks it.
#[derive(Debug, thiserror::Error)]
#[error("this CPU has no instruction set `{0}`; it has {names}", names = available_names())]
pub struct IsaError(String);

fn available_names() -> String {
    Kernels::available().map(|kernels| kernels.isa().name()).collect::<Vec<_>>().join(", ")
}

/// The kernels of one instruction set. A value exists only if the CPU can run them.
#[derive(Clone, Copy, Debug)]
pub struct Kernels {
    pub(crate) backend: Backend,
}

/// The second field of a pair is the extension that speeds up some products.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Backend {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<false>, Option<Avx2<true>>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false>, Option<Avx512<true>>),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon<false>, Option<Neon<true>>),
}

impl Kernels {
    /// The kernels of `isa`, if this CPU has it.
    pub fn new(isa: Isa) -> Result<Self, IsaError> {
        Self::detect(isa).ok_or_else(|| IsaError(isa.name().to_owned()))
    }

    /// The fastest kernels that this CPU can run.
    pub fn best() -> Self {
        Self::available().last().expect("the portable kernels run anywhere")
    }

    /// Every set of kernels that this CPU can run, slowest first.
    pub fn available() -> impl Iterator<Item = Self> + Clone {
        Isa::ALL.into_iter().filter_map(Self::detect)
    }

    /// The instruction set in use.
    #[inline]
    pub fn isa(self) -> Isa {
        match self.backend {
            Backend::Portable(_) => Isa::Portable,
            #[cfg(target_arch = "x86_64")]
            Backend::Avx2(_, vnni) => vnni.map_or(Isa::Avx2, |_| Isa::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            Backend::Avx512(_, bf16) => bf16.map_or(Isa::Avx512, |_| Isa::Avx512Bf16),
            #[cfg(target_arch = "aarch64")]
            Backend::Neon(_, dot) => dot.map_or(Isa::Neon, |_| Isa::NeonDot),
        }
    }

    fn detect(isa: Isa) -> Option<Self> {
        let backend = match isa {
            Isa::Portable => Backend::Portable(Portable),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => Backend::Avx2(Avx2::detect()?, None),
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni => Backend::Avx2(Avx2::detect()?, Some(Avx2::detect()?)),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => Backend::Avx512(Avx512::detect()?, None),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 => Backend::Avx512(Avx512::detect()?, Some(Avx512::detect()?)),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => Backend::Neon(Neon::detect()?, None),
            #[cfg(target_arch = "aarch64")]
            Isa::NeonDot => Backend::Neon(Neon::detect()?, Some(Neon::detect()?)),
            _ => return None,
        };
        Some(Self { backend })
    }
}

/// Compiles `$body` with the instruction set of the vector `$s` enabled.
macro_rules! vectorize {
    ($s:expr, $body:expr) => {
        $crate::simd::Simd::enter(
            $s,
            #[inline(always)]
            move || $body,
        )
    };
}

/// Evaluates `$body` with `$s` as the base instruction set of `$kernels`.
macro_rules! with_base {
    ($kernels:expr, |$s:ident| $body:expr) => {
        match $kernels.backend {
            $crate::isa::Backend::Portable($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Backend::Avx2($s, _) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Backend::Avx512($s, _) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Backend::Neon($s, _) => $body,
        }
    };
}

/// The same, with the extension for products of bytes if there is one.
macro_rules! with_byte_dots {
    ($kernels:expr, |$s:ident| $body:expr) => {
        match $kernels.backend {
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Backend::Avx2(_, Some($s)) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Backend::Neon(_, Some($s)) => $body,
            _ => with_base!($kernels, |$s| $body),
        }
    };
}

/// Compiles `$body` once per base instruction set, and runs the one that `$kernels` holds.
macro_rules! dispatch {
    ($kernels:expr, |$s:ident| $body:expr) => {
        with_base!($kernels, |$s| vectorize!($s, $body))
    };
}

/// Repeats `$body` with `$index` as each constant below `$count`, which is at most 8.
///
/// Left to itself the compiler keeps the larger loops rolled, and the fields then cost divisions.
macro_rules! unrolled {
    ($index:ident < $count:expr, $body:block) => {
        unrolled!($index, $count, $body, 0 1 2 3 4 5 6 7)
    };
    ($index:ident, $count:expr, $body:block, $($value:literal)*) => {$(
        if const { $value < $count } {
            let $index: usize = $value;
            $body
        }
    )*};
}
