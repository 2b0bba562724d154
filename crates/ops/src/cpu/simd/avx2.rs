//! [`Vector`] in two AVX2 registers.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

use super::portable::{Portable, read, write};
use super::{LANES, Vector, intrinsic};

const HALF: usize = LANES / 2;

#[derive(Clone, Copy)]
pub(crate) struct Avx2([__m256; 2]);

/// A vector with `$value` in half `$half`.
macro_rules! by_halves {
    (|$half:ident| $value:expr) => {
        Avx2(intrinsic!([
            {
                let $half = 0;
                $value
            },
            {
                let $half = 1;
                $value
            },
        ]))
    };
}

macro_rules! operator {
    ($trait:ident, $method:ident, $intrinsic:ident) => {
        impl $trait for Avx2 {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                by_halves!(|i| $intrinsic(self.0[i], other.0[i]))
            }
        }
    };
}
operator!(Add, add, _mm256_add_ps);
operator!(Sub, sub, _mm256_sub_ps);
operator!(Mul, mul, _mm256_mul_ps);
operator!(Div, div, _mm256_div_ps);

/// All ones in those lanes of `half` that are among the vector's first `count`.
#[inline(always)]
fn first_lanes(count: usize, half: usize) -> __m256i {
    let count = count.min(LANES) as i32 - (HALF * half) as i32;
    intrinsic!(_mm256_cmpgt_epi32(
        _mm256_set1_epi32(count),
        _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)
    ))
}

#[inline(always)]
fn transpose_eight(mut rows: [__m256; HALF]) -> [__m256; HALF] {
    intrinsic!({
        // Interleaving rows i and i + 2 twice transposes each block of four by four.
        for _ in 0..2 {
            let before = rows;
            for (from, to) in [(0, 0), (1, 2), (4, 4), (5, 6)] {
                rows[to] = _mm256_unpacklo_ps(before[from], before[from + 2]);
                rows[to + 1] = _mm256_unpackhi_ps(before[from], before[from + 2]);
            }
        }
        let before = rows;
        for i in 0..4 {
            rows[i] = _mm256_permute2f128_ps::<0x20>(before[i], before[i + 4]);
            rows[i + 4] = _mm256_permute2f128_ps::<0x31>(before[i], before[i + 4]);
        }
    });
    rows
}

impl Avx2 {
    /// For the operations that the compiler vectorises as well as intrinsics would.
    #[inline(always)]
    fn portable(self) -> Portable<true> {
        // SAFETY: both are sixteen f32 values.
        unsafe { transmute(self) }
    }

    #[inline(always)]
    fn of(lanes: Portable<true>) -> Self {
        // SAFETY: as above.
        unsafe { transmute(lanes) }
    }
}

impl Vector for Avx2 {
    const HAS_PAIRS: bool = false;
    const TILE_VECTORS: usize = 1;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([intrinsic!(_mm256_set1_ps(value)); 2])
    }

    #[inline(always)]
    fn load_f32(from: &[f32]) -> Self {
        // Only lanes within the slice are read.
        if from.len() >= LANES {
            by_halves!(|i| _mm256_loadu_ps(from.as_ptr().add(HALF * i)))
        } else {
            by_halves!(|i| _mm256_maskload_ps(
                from.as_ptr().wrapping_add(HALF * i),
                first_lanes(from.len(), i)
            ))
        }
    }

    #[inline(always)]
    fn load_bf16(from: &[bf16]) -> Self {
        Self::of(Portable::load_bf16(from))
    }

    #[inline(always)]
    fn load_f16(from: &[f16]) -> Self {
        let narrow: [__m128i; 2] = bytemuck::cast(read(from));
        by_halves!(|i| _mm256_cvtph_ps(narrow[i]))
    }

    #[inline(always)]
    fn store_f32(self, to: &mut [f32]) {
        let (at, len) = (to.as_mut_ptr(), to.len());
        // SAFETY: the lanes that are written lie within the slice. A masked store is slow on AMD's
        // CPUs, so there is one at most.
        unsafe {
            if len >= LANES {
                _mm256_storeu_ps(at, self.0[0]);
                _mm256_storeu_ps(at.add(HALF), self.0[1]);
            } else if len >= HALF {
                _mm256_storeu_ps(at, self.0[0]);
                _mm256_maskstore_ps(at.add(HALF), first_lanes(len, 1), self.0[1]);
            } else {
                _mm256_maskstore_ps(at, first_lanes(len, 0), self.0[0]);
            }
        }
    }

    #[inline(always)]
    fn store_bf16(self, to: &mut [bf16]) {
        self.portable().store_bf16(to);
    }

    #[inline(always)]
    fn store_f16(self, to: &mut [f16]) {
        let narrow = intrinsic!([
            _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0[0]),
            _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0[1]),
        ]);
        write(bytemuck::cast(narrow), to);
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        by_halves!(|i| _mm256_fmadd_ps(self.0[i], factor.0[i], term.0[i]))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        by_halves!(|i| _mm256_max_ps(other.0[i], self.0[i]))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        by_halves!(|i| _mm256_sqrt_ps(self.0[i]))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self.portable().sum()
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        intrinsic!({
            let x = _mm256_max_ps(self.0[0], self.0[1]);
            let x = _mm256_max_ps(x, _mm256_permute2f128_ps::<1>(x, x));
            let x = _mm256_max_ps(x, _mm256_permute_ps::<0x4e>(x));
            _mm256_cvtss_f32(_mm256_max_ps(x, _mm256_permute_ps::<0xb1>(x)))
        })
    }

    #[inline(always)]
    fn first(self, count: usize, fill: f32) -> Self {
        if count >= LANES {
            return self;
        }
        by_halves!(|i| _mm256_blendv_ps(
            _mm256_set1_ps(fill),
            self.0[i],
            _mm256_castsi256_ps(first_lanes(count, i))
        ))
    }

    #[inline(always)]
    fn keep_above(self, test: Self, bound: f32) -> Self {
        by_halves!(|i| _mm256_and_ps(
            self.0[i],
            _mm256_cmp_ps::<_CMP_NLE_UQ>(test.0[i], _mm256_set1_ps(bound))
        ))
    }

    #[inline(always)]
    fn keep_drawn(self, key: u32, column: u32, threshold: u32) -> Self {
        Self::of(self.portable().keep_drawn(key, column, threshold))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        by_halves!(|i| _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0[i]))))
    }

    #[inline(always)]
    fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
        let mut columns = rows;
        // Spelled out, so that every index is a constant.
        macro_rules! quarter {
            ($down:literal, $across:literal) => {
                let mut square = [rows[0].0[0]; HALF];
                for (row, from) in square.iter_mut().zip(&rows[HALF * $down..]) {
                    *row = from.0[$across];
                }
                for (to, column) in
                    columns[HALF * $across..].iter_mut().zip(&transpose_eight(square))
                {
                    to.0[$down] = *column;
                }
            };
        }
        quarter!(0, 0);
        quarter!(1, 0);
        quarter!(0, 1);
        quarter!(1, 1);
        columns
    }
}
