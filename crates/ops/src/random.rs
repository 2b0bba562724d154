//! Counter-based random numbers.
//!
//! A number is a hash of where it is used, so it needs no state, no order and no storage, and is the
//! same on every device. Only 32-bit integer operations are used, which is all that WGSL promises.

use std::f32::consts::TAU;

use burn::tensor::{Int, Tensor};
use rayon::prelude::*;

// A two-round xorshift-multiply permutation, with constants from Chris Wellons's Hash Prospector.
pub(crate) const SHIFTS: [u32; 3] = [16, 15, 15];
pub(crate) const MULTIPLIERS: [u32; 2] = [0x21f0_aaad, 0x735a_2d97];
/// Odd, and near 2³² times 0.382 (the golden section), so that neighbours differ in many bits.
pub(crate) const COLUMN_STRIDE: u32 = 0x61c8_8647;

#[inline(always)]
pub(crate) fn mix(mut x: u32) -> u32 {
    x = (x ^ (x >> SHIFTS[0])).wrapping_mul(MULTIPLIERS[0]);
    x = (x ^ (x >> SHIFTS[1])).wrapping_mul(MULTIPLIERS[1]);
    x ^ (x >> SHIFTS[2])
}

/// [`mix`] on a device, for `u32` tensors.
pub(crate) fn mix_tensor<const D: usize>(x: Tensor<D, Int>) -> Tensor<D, Int> {
    let fold =
        |x: Tensor<D, Int>, shift: u32| x.clone().bitwise_xor(x.bitwise_right_shift_scalar(shift));
    let x = fold(x, SHIFTS[0]).mul_scalar(MULTIPLIERS[0]);
    let x = fold(x, SHIFTS[1]).mul_scalar(MULTIPLIERS[1]);
    fold(x, SHIFTS[2])
}

/// The uniformly distributed number in `column` of the row that `key` stands for.
#[inline(always)]
pub fn draw(key: u32, column: u32) -> u32 {
    mix(key ^ column.wrapping_mul(COLUMN_STRIDE))
}

/// A key that stands for a list of numbers, such as a seed and a step.
pub fn key(parts: &[u64]) -> u32 {
    let halves = parts.iter().flat_map(|&part| [part as u32, (part >> 32) as u32]);
    halves.fold(COLUMN_STRIDE, |key, half| mix(key.wrapping_add(COLUMN_STRIDE) ^ half))
}

/// `len` normally distributed values, the same for one `stream` whatever the thread count.
pub fn normal(stream: &[u64], len: usize, mean: f32, deviation: f32) -> Vec<f32> {
    const BLOCK: usize = 1 << 14;
    let unit = |bits: u32| ((bits >> 8) + 1) as f32 / (1 << 24) as f32;
    let mut values = vec![0.0; len];
    values.par_chunks_mut(BLOCK).enumerate().for_each(|(index, block)| {
        let [radius_key, angle_key] =
            [0, 1].map(|role| key(&[stream, &[index as u64, role]].concat()));
        // Box and Muller's transform makes two values from two draws.
        for (column, pair) in (0..).zip(block.chunks_mut(2)) {
            let radius = deviation * (-2.0 * unit(draw(radius_key, column)).ln()).sqrt();
            let sides: [f32; 2] = (TAU * unit(draw(angle_key, column))).sin_cos().into();
            for (value, side) in pair.iter_mut().zip(sides) {
                *value = mean + radius * side;
            }
        }
    });
    values
}

/// The starting values of the parameter `name`.
pub fn weights(seed: u64, name: &str, len: usize, mean: f32, deviation: f32) -> Vec<f32> {
    let stream: Vec<u64> = [seed].into_iter().chain(name.bytes().map(u64::from)).collect();
    normal(&stream, len, mean, deviation)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stored runs resume with these numbers, so they may never change.
    #[test]
    fn the_generator_is_pinned() {
        assert_eq!([mix(0), mix(1), mix(u32::MAX)], [0x0000_0000, 0x86d2_fa73, 0x99b5_e683]);
        assert_eq!(
            [key(&[]), key(&[0, 0]), key(&[1111, 1 << 40])],
            [0x61c8_8647, 0x102d_8e87, 0xad02_5b70]
        );
        assert_eq!(
            [draw(7, 0), draw(7, 1), draw(u32::MAX, 70_000)],
            [0xeb71_71ff, 0x804b_1723, 0x3e9a_0359]
        );
    }

    #[test]
    fn normal_values_have_the_moments_asked_for() {
        let values = normal(&[1, 2], 200_001, 1.0, 0.02);
        let moment = |power| {
            let standard = values.iter().map(|&value| (f64::from(value) - 1.0) / 0.02);
            standard.map(|z| z.powi(power)).sum::<f64>() / values.len() as f64
        };
        assert!(moment(1).abs() < 0.01);
        assert!((moment(2) - 1.0).abs() < 0.01);
        assert!((moment(4) - 3.0).abs() < 0.1);
    }
}
