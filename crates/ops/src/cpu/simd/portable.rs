//! [`Vector`] as an array, which the compiler maps to NEON or SSE2 registers.

use std::ops::{Add, Div, Mul, Sub};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{LANES, Vector};
use crate::random::draw;

/// `FUSED` says whether the CPU has a fused multiply-add; without one it would be a library call.
#[derive(Clone, Copy)]
pub(crate) struct Portable<const FUSED: bool>([f32; LANES]);

/// An array with `$value` in lane `$lane`. `array::from_fn` is not reliably inlined.
macro_rules! lanewise {
    (|$lane:ident| $value:expr) => {{
        let mut lanes = [Default::default(); LANES];
        for ($lane, slot) in lanes.iter_mut().enumerate() {
            *slot = $value;
        }
        lanes
    }};
}

macro_rules! operator {
    ($trait:ident, $method:ident) => {
        impl<const FUSED: bool> $trait for Portable<FUSED> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(lanewise!(|i| self.0[i].$method(other.0[i])))
            }
        }
    };
}
operator!(Add, add);
operator!(Sub, sub);
operator!(Mul, mul);
operator!(Div, div);

#[inline(always)]
pub(super) fn read<T: Copy + Default>(from: &[T]) -> [T; LANES] {
    match from.first_chunk() {
        Some(whole) => *whole,
        None => read_tail(from),
    }
}

#[cold]
fn read_tail<T: Copy + Default>(from: &[T]) -> [T; LANES] {
    let mut lanes = [T::default(); LANES];
    lanes[..from.len()].copy_from_slice(from);
    lanes
}

#[inline(always)]
pub(super) fn write<T: Copy>(lanes: [T; LANES], to: &mut [T]) {
    match to.first_chunk_mut() {
        Some(whole) => *whole = lanes,
        None => write_tail(lanes, to),
    }
}

#[cold]
fn write_tail<T: Copy>(lanes: [T; LANES], to: &mut [T]) {
    to.copy_from_slice(&lanes[..to.len()]);
}

impl<const FUSED: bool> Vector for Portable<FUSED> {
    const HAS_PAIRS: bool = false;
    const TILE_VECTORS: usize = 1;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    fn load_f32(from: &[f32]) -> Self {
        Self(read(from))
    }

    #[inline(always)]
    fn load_bf16(from: &[bf16]) -> Self {
        let narrow = read(from);
        Self(lanewise!(|i| f32::from_bits(u32::from(narrow[i].to_bits()) << 16)))
    }

    #[inline(always)]
    fn load_f16(from: &[f16]) -> Self {
        let mut lanes = [0.0; LANES];
        read(from).convert_to_f32_slice(&mut lanes);
        Self(lanes)
    }

    #[inline(always)]
    fn store_f16(self, to: &mut [f16]) {
        let mut narrow = [f16::ZERO; LANES];
        narrow.convert_from_f32_slice(&self.0);
        write(narrow, to);
    }

    #[inline(always)]
    fn store_f32(self, to: &mut [f32]) {
        write(self.0, to);
    }

    #[inline(always)]
    fn store_bf16(self, to: &mut [bf16]) {
        // `bf16::from_f32` branches, which stops the loop from being vectorised.
        let narrow = lanewise!(|i| {
            let bits = self.0[i].to_bits();
            let rounded = bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16;
            bf16::from_bits(if self.0[i].is_nan() { 0x7fc0 } else { rounded as u16 })
        });
        write(narrow, to);
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        if FUSED {
            Self(lanewise!(|i| self.0[i].mul_add(factor.0[i], term.0[i])))
        } else {
            self * factor + term
        }
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(lanewise!(|i| if other.0[i] > self.0[i] { other.0[i] } else { self.0[i] }))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(lanewise!(|i| self.0[i].sqrt()))
    }

    #[inline(always)]
    fn sum(mut self) -> f32 {
        for half in [8, 4, 2, 1] {
            for i in 0..half {
                self.0[i] += self.0[i + half];
            }
        }
        self.0[0]
    }

    #[inline(always)]
    fn largest(mut self) -> f32 {
        for half in [8, 4, 2, 1] {
            for i in 0..half {
                self.0[i] = self.0[i].max(self.0[i + half]);
            }
        }
        self.0[0]
    }

    #[inline(always)]
    fn first(self, count: usize, fill: f32) -> Self {
        let count = count.min(LANES) as i32;
        Self(lanewise!(|i| if (i as i32) < count { self.0[i] } else { fill }))
    }

    #[inline(always)]
    fn keep_above(self, test: Self, bound: f32) -> Self {
        Self(lanewise!(|i| if test.0[i] <= bound { 0.0 } else { self.0[i] }))
    }

    #[inline(always)]
    fn keep_drawn(self, key: u32, column: u32, threshold: u32) -> Self {
        Self(lanewise!(|i| {
            let kept = draw(key, column.wrapping_add(i as u32)) >= threshold;
            if kept { self.0[i] } else { 0.0 }
        }))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self(lanewise!(|i| f32::from_bits(self.0[i].to_bits() << 23)))
    }

    #[inline(always)]
    fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
        let mut columns = rows;
        for (j, column) in columns.iter_mut().enumerate() {
            column.0 = lanewise!(|i| rows[i].0[j]);
        }
        columns
    }
}
