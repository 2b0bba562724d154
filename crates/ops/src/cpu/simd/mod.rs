//! Sixteen-lane vectors, with the instruction set chosen at run time.
//!
//! A kernel is written once against [`Vector`] and wrapped in [`vectorized!`], which compiles it for
//! each instruction set. Whatever it calls must be `#[inline(always)]` and it must hold no closure,
//! or that code is compiled for the baseline CPU instead.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

use std::ops::{Add, Div, Mul, Sub};
use std::sync::LazyLock;

use burn::tensor::DType;
use half::{bf16, f16};

#[cfg(target_arch = "x86_64")]
pub(crate) use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) use avx512::Avx512;
pub(crate) use portable::Portable;

pub(crate) const LANES: usize = 16;

/// The instructions that the CPU kernels use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum InstructionSet {
    /// What every CPU of the architecture has: SSE2 or NEON.
    Baseline,
    /// AVX2 with fused multiply-add.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// AVX-512 with bf16 dot products.
    Avx512Bf16,
}

impl InstructionSet {
    /// The best set on this CPU. The environment variable `KILN_CPU` (`baseline`, `avx2` or
    /// `avx512`) lowers it.
    pub fn current() -> Self {
        static CURRENT: LazyLock<InstructionSet> = LazyLock::new(|| {
            let ceiling = match std::env::var("KILN_CPU").as_deref() {
                Ok("baseline") => InstructionSet::Baseline,
                Ok("avx2") => InstructionSet::Avx2,
                Ok("avx512") => InstructionSet::Avx512,
                _ => InstructionSet::Avx512Bf16,
            };
            InstructionSet::detect().min(ceiling)
        });
        *CURRENT
    }

    fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
        {
            let avx512 = is_x86_feature_detected!("avx512f")
                && is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512dq")
                && is_x86_feature_detected!("avx512vl");
            return match (avx512, is_x86_feature_detected!("avx512bf16")) {
                (true, true) => Self::Avx512Bf16,
                (true, false) => Self::Avx512,
                (false, _) => Self::Avx2,
            };
        }
        Self::Baseline
    }

    /// Whether bf16 products outrun f32 ones. Intel's CPUs issue the bf16 dot product at a quarter
    /// of the rate of AMD's, which leaves it behind their f32.
    pub fn is_faster_in_bf16(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Avx512Bf16 {
            return std::arch::x86_64::__cpuid(0).ebx == u32::from_le_bytes(*b"Auth");
        }
        false
    }
}

impl std::fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Baseline if cfg!(target_arch = "aarch64") => "NEON",
            Self::Baseline => "baseline instructions",
            Self::Avx2 => "AVX2",
            Self::Avx512 => "AVX-512",
            Self::Avx512Bf16 => "AVX-512 BF16",
        })
    }
}

/// Sixteen f32 lanes. Loads read `min(16, len)` values and zero the rest; stores write as many.
pub(crate) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// Whether a product's word is a pair of bf16 when the operands are bf16.
    const HAS_PAIRS: bool;
    /// Vectors of sums that a product keeps in registers for each of its rows.
    const TILE_VECTORS: usize;

    fn splat(value: f32) -> Self;
    fn load_f32(from: &[f32]) -> Self;
    fn load_bf16(from: &[bf16]) -> Self;
    fn load_f16(from: &[f16]) -> Self;
    fn store_f32(self, to: &mut [f32]);
    fn store_bf16(self, to: &mut [bf16]);
    fn store_f16(self, to: &mut [f16]);
    /// `self * factor + term`.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// `self` where either is NaN, so a NaN in `self` survives.
    fn max(self, other: Self) -> Self;
    fn sqrt(self) -> Self;
    fn sum(self) -> f32;
    fn largest(self) -> f32;
    /// The first `count` lanes of `self`, then `fill`.
    fn first(self, count: usize, fill: f32) -> Self;
    /// `self` where `test > bound` or `test` is NaN, else zero.
    fn keep_above(self, test: Self, bound: f32) -> Self;
    /// `self` in each lane whose draw, `random::draw(key, column + lane)`, reaches `threshold`.
    fn keep_drawn(self, key: u32, column: u32, threshold: u32) -> Self;
    /// The low nine bits of each lane, moved to the sign and exponent.
    fn low_bits_as_exponent(self) -> Self;
    fn transpose(rows: [Self; LANES]) -> [Self; LANES];

    /// Lane `i` is the bf16 pair `(even[i], odd[i])`. Only with [`Self::HAS_PAIRS`].
    fn pairs_across(_even: Self, _odd: Self) -> Self {
        unreachable!("this instruction set has no bf16 products")
    }
    /// The 32 values of `low` and `high` as bf16 pairs in order. Only with [`Self::HAS_PAIRS`].
    fn pairs_along(_low: Self, _high: Self) -> Self {
        unreachable!("this instruction set has no bf16 products")
    }
    /// `self` plus each lane's dot product of bf16 pairs. Only with [`Self::HAS_PAIRS`].
    fn add_pair_products(self, _left: Self, _right: Self) -> Self {
        unreachable!("this instruction set has no bf16 products")
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    #[inline(always)]
    fn load<T: Element>(from: &[T]) -> Self {
        match T::DTYPE {
            DType::BF16 => Self::load_bf16(bytemuck::cast_slice(from)),
            DType::F16 => Self::load_f16(bytemuck::cast_slice(from)),
            _ => Self::load_f32(bytemuck::cast_slice(from)),
        }
    }

    #[inline(always)]
    fn store<T: Element>(self, to: &mut [T]) {
        match T::DTYPE {
            DType::BF16 => self.store_bf16(bytemuck::cast_slice_mut(to)),
            DType::F16 => self.store_f16(bytemuck::cast_slice_mut(to)),
            _ => self.store_f32(bytemuck::cast_slice_mut(to)),
        }
    }

    #[inline(always)]
    fn add_to(self, to: &mut [f32]) {
        (Self::load_f32(to) + self).store_f32(to);
    }

    /// `e^x` for `x <= 0`, within 3e-7 of the result. Below -60 it is zero: such a term is lost in
    /// any sum with `e^0`, and products of it would be subnormal, which some CPUs handle slowly.
    #[inline(always)]
    fn exp(self) -> Self {
        // Adding 1.5 * 2^23 rounds to an integer and leaves it, with the exponent's bias, in the low bits.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        const LN_2_HIGH: f32 = 0.693_359_4;
        const LN_2_LOW: f32 = -2.121_944_4e-4;
        let shifted = self.mul_add(Self::splat(std::f32::consts::LOG2_E), Self::splat(ROUNDER));
        let power = shifted - Self::splat(ROUNDER);
        let rest = power.mul_add(Self::splat(-LN_2_HIGH), self);
        let rest = power.mul_add(Self::splat(-LN_2_LOW), rest);
        let mut series = Self::splat(1.0 / 720.0);
        for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = series.mul_add(rest, Self::splat(coefficient));
        }
        (series * shifted.low_bits_as_exponent()).keep_above(self, -60.0)
    }
}

/// A type in which activations are stored.
pub(crate) trait Element: bytemuck::Pod + burn::tensor::Element {
    const DTYPE: DType;
    fn narrow(value: f32) -> Self;
}

macro_rules! element {
    ($type:ty, $dtype:ident, $narrow:path) => {
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
            fn narrow(value: f32) -> Self {
                $narrow(value)
            }
        }
    };
}
element!(f32, F32, std::convert::identity);
element!(bf16, BF16, bf16::from_f32);
element!(f16, F16, f16::from_f32);

/// The start of each vector in a row of `len` values.
#[inline(always)]
pub(crate) fn steps(len: usize) -> impl Iterator<Item = usize> {
    Steps { next: 0, len }
}

// `step_by` hides `next < len` from the optimiser, which then keeps every bounds check.
struct Steps {
    next: usize,
    len: usize,
}

impl Iterator for Steps {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let start = self.next;
        self.next += LANES;
        if start < self.len { Some(start) } else { None }
    }
}

/// Makes a closure `FnOnce` alone. One that is also `Fn` is called through a shim, which does not
/// inherit `#[inline(always)]` and so is compiled without the entry point's features.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(crate) fn called_once<R, F: FnOnce() -> R>(kernel: F) -> F {
    kernel
}

/// Calls intrinsics that touch no memory, or none beyond the bounds that the caller has checked.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsic {
    ($call:expr) => {
        // SAFETY: only `vectorized!` names the x86 vectors, after it has detected their instructions.
        unsafe { $call }
    };
}
#[cfg(target_arch = "x86_64")]
use intrinsic;

macro_rules! compiled_for {
    ($name:ident, $features:literal) => {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = $features)]
        pub(crate) fn $name<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
    };
}
compiled_for!(with_avx2, "avx2,fma,f16c");
compiled_for!(with_avx512, "avx512f,avx512bw,avx512dq,avx512vl");
compiled_for!(with_avx512_bf16, "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16");

/// `vectorized!(|V| body)` runs `body` with `V` naming this CPU's [`Vector`] type.
///
/// The AVX types are named here and nowhere else, which is what makes their methods sound.
macro_rules! vectorized {
    (@arm $entry:ident, $vector:ident = $type:ty, $body:expr) => {{
        type $vector = $type;
        let kernel = $crate::cpu::simd::called_once(
            #[inline(always)]
            || $body,
        );
        // SAFETY: `InstructionSet::current` found the features that this entry point enables.
        unsafe { $crate::cpu::simd::$entry(kernel) }
    }};
    (|$vector:ident| $body:expr) => {{
        use $crate::cpu::simd;
        match simd::InstructionSet::current() {
            #[cfg(target_arch = "x86_64")]
            simd::InstructionSet::Avx512Bf16 => {
                simd::vectorized!(@arm with_avx512_bf16, $vector = simd::Avx512<true>, $body)
            }
            #[cfg(target_arch = "x86_64")]
            simd::InstructionSet::Avx512 => {
                simd::vectorized!(@arm with_avx512, $vector = simd::Avx512<false>, $body)
            }
            #[cfg(target_arch = "x86_64")]
            simd::InstructionSet::Avx2 => {
                simd::vectorized!(@arm with_avx2, $vector = simd::Avx2, $body)
            }
            _ => {
                type $vector = simd::Portable<{ cfg!(target_arch = "aarch64") }>;
                $body
            }
        }
    }};
}
pub(crate) use vectorized;

#[cfg(test)]
mod tests {
    use super::*;

    fn exp(x: f32) -> f32 {
        let mut out = [0.0];
        vectorized!(|V| V::splat(x).exp().store_f32(&mut out));
        out[0]
    }

    #[test]
    fn exp_is_accurate_and_keeps_nan() {
        for x in (0..5900).map(|i| i as f32 * -0.01013) {
            let exact = f64::from(x).exp();
            assert!((f64::from(exp(x)) / exact - 1.0).abs() < 3e-7, "at {x}");
        }
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert!(exp(f32::NAN).is_nan());
    }
}
