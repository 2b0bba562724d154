//! [`Vector`] in one AVX-512 register.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

use super::{LANES, Vector, intrinsic};
use crate::random::{COLUMN_STRIDE, MULTIPLIERS, SHIFTS};

/// `BF16` says whether the CPU converts to and multiplies bf16.
#[derive(Clone, Copy)]
pub(crate) struct Avx512<const BF16: bool>(__m512);

macro_rules! operator {
    ($trait:ident, $method:ident, $intrinsic:ident) => {
        impl<const BF16: bool> $trait for Avx512<BF16> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(intrinsic!($intrinsic(self.0, other.0)))
            }
        }
    };
}
operator!(Add, add, _mm512_add_ps);
operator!(Sub, sub, _mm512_sub_ps);
operator!(Mul, mul, _mm512_mul_ps);
operator!(Div, div, _mm512_div_ps);

#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    ((1u32 << count.min(LANES)) - 1) as __mmask16
}

#[inline(always)]
fn load_narrow(from: &[u16]) -> __m256i {
    // SAFETY: the lanes that are read lie within the slice.
    unsafe {
        if from.len() >= LANES {
            _mm256_loadu_si256(from.as_ptr().cast())
        } else {
            _mm256_maskz_loadu_epi16(first_lanes(from.len()), from.as_ptr().cast())
        }
    }
}

#[inline(always)]
fn store_narrow(narrow: __m256i, to: &mut [u16]) {
    // SAFETY: the lanes that are written lie within the slice.
    unsafe {
        if to.len() >= LANES {
            _mm256_storeu_si256(to.as_mut_ptr().cast(), narrow);
        } else {
            _mm256_mask_storeu_epi16(to.as_mut_ptr().cast(), first_lanes(to.len()), narrow);
        }
    }
}

impl<const BF16: bool> Avx512<BF16> {
    /// Rounds to the nearest bf16, ties to even.
    #[inline(always)]
    fn narrowed(self) -> __m256i {
        intrinsic!(if BF16 {
            transmute::<__m256bh, __m256i>(_mm512_cvtneps_pbh(self.0))
        } else {
            let bits = _mm512_castps_si512(self.0);
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
            let rounded = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
            let nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self.0, self.0);
            let rounded = _mm512_mask_mov_epi32(rounded, nan, _mm512_set1_epi32(0x7fc0_0000));
            _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(rounded))
        })
    }
}

impl<const BF16: bool> Vector for Avx512<BF16> {
    const HAS_PAIRS: bool = BF16;
    const TILE_VECTORS: usize = 4;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(intrinsic!(_mm512_set1_ps(value)))
    }

    #[inline(always)]
    fn load_f32(from: &[f32]) -> Self {
        // SAFETY: the lanes that are read lie within the slice.
        Self(unsafe {
            if from.len() >= LANES {
                _mm512_loadu_ps(from.as_ptr())
            } else {
                _mm512_maskz_loadu_ps(first_lanes(from.len()), from.as_ptr())
            }
        })
    }

    #[inline(always)]
    fn load_bf16(from: &[bf16]) -> Self {
        let narrow = load_narrow(bytemuck::cast_slice(from));
        Self(intrinsic!(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(
            narrow
        )))))
    }

    #[inline(always)]
    fn load_f16(from: &[f16]) -> Self {
        let narrow = load_narrow(bytemuck::cast_slice(from));
        Self(intrinsic!(_mm512_cvtph_ps(narrow)))
    }

    #[inline(always)]
    fn store_f32(self, to: &mut [f32]) {
        // SAFETY: the lanes that are written lie within the slice.
        unsafe {
            if to.len() >= LANES {
                _mm512_storeu_ps(to.as_mut_ptr(), self.0);
            } else {
                _mm512_mask_storeu_ps(to.as_mut_ptr(), first_lanes(to.len()), self.0);
            }
        }
    }

    #[inline(always)]
    fn store_bf16(self, to: &mut [bf16]) {
        store_narrow(self.narrowed(), bytemuck::cast_slice_mut(to));
    }

    #[inline(always)]
    fn store_f16(self, to: &mut [f16]) {
        let narrow = intrinsic!(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0));
        store_narrow(narrow, bytemuck::cast_slice_mut(to));
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(intrinsic!(_mm512_fmadd_ps(self.0, factor.0, term.0)))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(intrinsic!(_mm512_max_ps(other.0, self.0)))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(intrinsic!(_mm512_sqrt_ps(self.0)))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        intrinsic!(_mm512_reduce_add_ps(self.0))
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        // `_mm512_reduce_max_ps` orders NaNs, at several times the cost.
        intrinsic!({
            let x = _mm512_max_ps(self.0, _mm512_shuffle_f32x4::<0x4e>(self.0, self.0));
            let x = _mm512_max_ps(x, _mm512_shuffle_f32x4::<0xb1>(x, x));
            let x = _mm512_max_ps(x, _mm512_permute_ps::<0x4e>(x));
            _mm512_cvtss_f32(_mm512_max_ps(x, _mm512_permute_ps::<0xb1>(x)))
        })
    }

    #[inline(always)]
    fn first(self, count: usize, fill: f32) -> Self {
        if count >= LANES {
            return self;
        }
        Self(intrinsic!(_mm512_mask_mov_ps(_mm512_set1_ps(fill), first_lanes(count), self.0)))
    }

    #[inline(always)]
    fn keep_above(self, test: Self, bound: f32) -> Self {
        Self(intrinsic!(_mm512_maskz_mov_ps(
            _mm512_cmp_ps_mask::<_CMP_NLE_UQ>(test.0, _mm512_set1_ps(bound)),
            self.0
        )))
    }

    #[inline(always)]
    fn keep_drawn(self, key: u32, column: u32, threshold: u32) -> Self {
        Self(intrinsic!({
            let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            let x = _mm512_add_epi32(
                _mm512_mullo_epi32(lanes, _mm512_set1_epi32(COLUMN_STRIDE as i32)),
                _mm512_set1_epi32(column.wrapping_mul(COLUMN_STRIDE) as i32),
            );
            let x = _mm512_xor_si512(x, _mm512_set1_epi32(key as i32));
            let x = _mm512_xor_si512(x, _mm512_srli_epi32::<{ SHIFTS[0] }>(x));
            let x = _mm512_mullo_epi32(x, _mm512_set1_epi32(MULTIPLIERS[0] as i32));
            let x = _mm512_xor_si512(x, _mm512_srli_epi32::<{ SHIFTS[1] }>(x));
            let x = _mm512_mullo_epi32(x, _mm512_set1_epi32(MULTIPLIERS[1] as i32));
            let x = _mm512_xor_si512(x, _mm512_srli_epi32::<{ SHIFTS[2] }>(x));
            let kept = _mm512_cmpge_epu32_mask(x, _mm512_set1_epi32(threshold as i32));
            _mm512_maskz_mov_ps(kept, self.0)
        }))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self(intrinsic!(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0)))))
    }

    #[inline(always)]
    fn transpose(mut rows: [Self; LANES]) -> [Self; LANES] {
        // Interleaving row i with row i + 8 rotates the bits of (row, lane) by one; four swap them.
        intrinsic!({
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            for _ in 0..4 {
                let before = rows;
                for i in 0..8 {
                    rows[2 * i].0 = _mm512_permutex2var_ps(before[i].0, low, before[i + 8].0);
                    rows[2 * i + 1].0 = _mm512_permutex2var_ps(before[i].0, high, before[i + 8].0);
                }
            }
        });
        rows
    }

    #[inline(always)]
    fn pairs_across(even: Self, odd: Self) -> Self {
        const INTERLEAVED: [u16; 32] = [
            0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9, 25, 10, 26, 11, 27,
            12, 28, 13, 29, 14, 30, 15, 31,
        ];
        let in_order = Self::pairs_along(even, odd).0;
        Self(intrinsic!(_mm512_castsi512_ps(_mm512_permutexvar_epi16(
            transmute::<[u16; 32], __m512i>(INTERLEAVED),
            _mm512_castps_si512(in_order)
        ))))
    }

    #[inline(always)]
    fn pairs_along(low: Self, high: Self) -> Self {
        assert!(BF16);
        Self(intrinsic!(transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(high.0, low.0))))
    }

    #[inline(always)]
    fn add_pair_products(self, left: Self, right: Self) -> Self {
        assert!(BF16);
        Self(intrinsic!(_mm512_dpbf16_ps(
            self.0,
            transmute::<__m512, __m512bh>(left.0),
            transmute::<__m512, __m512bh>(right.0)
        )))
    }
}
