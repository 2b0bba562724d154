//! Small loops over rows of values that several kernels share.

use rayon::prelude::*;

use super::buffer::Buffer;
use super::simd::{Element, Vector, steps, vectorized};

/// Rows in one task of a pass that works row by row. Sums over rows are split the same way.
pub(super) const TASK_ROWS: usize = 32;
/// Values in one task of a pass that works value by value.
pub(super) const TASK_VALUES: usize = 1 << 15;

/// `to = from`, converted. A longer `to` is zeroed up to the end of the last vector.
#[inline(always)]
pub(super) fn copy<V: Vector, S: Element, T: Element>(from: &[S], to: &mut [T]) {
    for i in steps(from.len()) {
        V::load(&from[i..]).store(&mut to[i..]);
    }
}

/// `sum += term`.
#[inline(always)]
pub(super) fn add<V: Vector, T: Element>(term: &[T], sum: &mut [f32]) {
    for i in steps(term.len()) {
        V::load(&term[i..]).add_to(&mut sum[i..]);
    }
}

/// Adds each of `terms` to `sum`, in order.
pub(super) fn add_all<'a>(terms: impl IntoIterator<Item = &'a [f32]>, sum: &mut [f32]) {
    for term in terms {
        vectorized!(|V| add::<V, f32>(term, sum));
    }
}

/// The sum of equally long `terms`, taken in f32 on all threads.
pub(super) fn sum_of<S: Element, T: Element>(terms: &[&[S]]) -> Buffer<T> {
    let mut sum = Buffer::<T>::dirty(terms[0].len());
    sum.par_chunks_mut(TASK_VALUES).enumerate().for_each(|(task, sum)| {
        vectorized!(|V| for i in steps(sum.len()) {
            let mut total = V::zero();
            for term in terms {
                total = total + V::load(&term[task * TASK_VALUES + i..]);
            }
            total.store(&mut sum[i..]);
        })
    });
    sum
}
