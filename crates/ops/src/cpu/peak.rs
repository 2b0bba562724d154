//! How fast this CPU multiplies when nothing has to be loaded.

use std::hint::black_box;
use std::time::Instant;

use super::simd::{LANES, Vector, vectorized};
use crate::Precision;

const ROUNDS: usize = 4_000_000;
const TRIES: usize = 7;

/// The floating-point operations a second of a loop in registers alone, on all threads of the
/// current pool: the best of several tries. No product in `precision` is faster.
pub fn cpu_peak(precision: Precision) -> f64 {
    let flops_of_thread = |_: rayon::BroadcastContext| {
        vectorized!(|V| match (V::HAS_PAIRS && precision == Precision::Bf16, V::TILE_VECTORS) {
            (true, _) => spin::<V, true, 24>(),
            (false, 1) => spin::<V, false, 6>(),
            (false, _) => spin::<V, false, 24>(),
        })
    };
    let rate = |_| {
        let started = Instant::now();
        let flops: usize = rayon::broadcast(flops_of_thread).into_iter().sum();
        flops as f64 / started.elapsed().as_secs_f64()
    };
    (0..TRIES).map(rate).fold(0.0, f64::max)
}

#[inline(always)]
fn spin<V: Vector, const PAIRS: bool, const SUMS: usize>() -> usize {
    // Unknown to the optimiser, or it would merge the sums.
    let (mut sums, factor) = (black_box([V::splat(1.0); SUMS]), V::splat(black_box(1e-3)));
    for _ in 0..ROUNDS {
        for sum in &mut sums {
            *sum = match PAIRS {
                true => sum.add_pair_products(factor, factor),
                false => factor.mul_add(factor, *sum),
            };
        }
    }
    black_box(sums);
    ROUNDS * SUMS * LANES * if PAIRS { 4 } else { 2 }
}
