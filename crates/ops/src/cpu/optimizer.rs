//! Optimizer steps that read and write each value once (LAMB: twice).

use burn::backend::Flex;
use burn::tensor::Tensor;
use rayon::prelude::*;

use super::buffer::Buffer;
use super::node::{InPlace, values_of};
use super::rows::{TASK_VALUES, add_all};
use super::simd::{Vector, steps, vectorized};
use crate::optimizer::{LAMB_NORM_LIMIT, Rule, Update};

/// A moment that gets no gradient decays into subnormal numbers, which some CPUs handle a hundred
/// times slower. One below this becomes zero; beside any usable epsilon it has no effect.
const NEGLIGIBLE: f32 = 1e-34;

pub(crate) fn update(
    update: &Update,
    weight: &mut Tensor<1>,
    gradient: &mut Tensor<1>,
    moments: &mut [Tensor<1>],
) {
    let (mut weight, mut gradient) = (InPlace::new(weight), InPlace::new(gradient));
    let (weight, gradient) = (weight.slice(), gradient.slice());
    let (rate, decay) = (update.rate as f32, update.weight_decay as f32);
    let [first, second] = moments else {
        return descend(weight, gradient, 1.0 - rate * decay, rate * update.gradient_scale as f32);
    };
    let (mut first, mut second) = (InPlace::new(first), InPlace::new(second));
    let all = [&mut *weight, &mut *gradient, first.slice(), second.slice()];
    let [w, g, m, v] = all.map(|values| values.par_chunks_mut(TASK_VALUES));
    (w, g, m, v).into_par_iter().for_each(|chunks| adam(update, chunks.into()));
    if update.rule == Rule::Lamb {
        let (size, length) =
            (squares(weight).sqrt().min(LAMB_NORM_LIMIT), squares(gradient).sqrt());
        let trust = if size == 0.0 || length == 0.0 {
            1.0
        } else {
            size / (length + update.epsilon as f32)
        };
        descend(weight, gradient, 1.0, rate * trust);
    }
}

/// For LAMB it leaves the direction in `gradient` instead of taking the step.
fn adam(update: &Update, [weight, gradient, first, second]: [&mut [f32]; 4]) {
    let [keep1, keep2] = update.betas.map(|beta| beta as f32);
    let [take1, take2] = update.betas.map(|beta| (1.0 - beta) as f32);
    let [correction1, correction2] = update.bias_corrections().map(|factor| factor as f32);
    let (scale, rate, epsilon) =
        (update.gradient_scale as f32, update.rate as f32, update.epsilon as f32);
    let decay = update.weight_decay as f32;
    let (decay_before, decay_after) =
        if update.rule == Rule::Adam { (decay, 0.0) } else { (0.0, decay) };
    let is_lamb = update.rule == Rule::Lamb;
    vectorized!(|V| for i in steps(weight.len()) {
        let w = V::load(&weight[i..]);
        let g = V::load(&gradient[i..]).mul_add(V::splat(scale), w * V::splat(decay_before));
        let m = V::load(&first[i..]).mul_add(V::splat(keep1), g * V::splat(take1));
        let v = V::load(&second[i..]).mul_add(V::splat(keep2), g * g * V::splat(take2));
        m.keep_above(m.max(V::zero() - m), NEGLIGIBLE).store(&mut first[i..]);
        v.keep_above(v, NEGLIGIBLE).store(&mut second[i..]);
        let direction =
            m * V::splat(correction1) / ((v * V::splat(correction2)).sqrt() + V::splat(epsilon));
        let direction = w.mul_add(V::splat(decay_after), direction);
        if is_lamb {
            direction.store(&mut gradient[i..]);
        } else {
            direction.mul_add(V::splat(-rate), w).store(&mut weight[i..]);
            V::zero().store(&mut gradient[i..]);
        }
    })
}

/// `weight = keep · weight − rate · direction`, and clears `direction`.
fn descend(weight: &mut [f32], direction: &mut [f32], keep: f32, rate: f32) {
    let chunks = weight.par_chunks_mut(TASK_VALUES).zip(direction.par_chunks_mut(TASK_VALUES));
    chunks.for_each(|(weight, direction)| {
        vectorized!(|V| for i in steps(weight.len()) {
            let kept = V::load(&weight[i..]) * V::splat(keep);
            V::load(&direction[i..]).mul_add(V::splat(-rate), kept).store(&mut weight[i..]);
            V::zero().store(&mut direction[i..]);
        })
    });
}

fn squares(values: &[f32]) -> f32 {
    let sums = values.par_chunks(TASK_VALUES).map(|values| {
        vectorized!(|V| {
            let mut sum = V::zero();
            for i in steps(values.len()) {
                let x = V::load(&values[i..]);
                sum = x.mul_add(x, sum);
            }
            f64::from(sum.sum())
        })
    });
    sums.collect::<Vec<_>>().iter().sum::<f64>() as f32
}

pub(crate) fn sum_of_squares(values: Tensor<1>) -> Tensor<1> {
    let mut sum = Buffer::dirty(1);
    sum[0] = squares(values_of(values).slice());
    Tensor::from_primitive::<Flex>(sum.into_tensor([1]))
}

pub(crate) fn add_into(sum: &mut Tensor<1>, term: Tensor<1>) {
    let (mut sum, term) = (InPlace::new(sum), values_of(term));
    let chunks =
        sum.slice().par_chunks_mut(TASK_VALUES).zip(term.slice::<f32>().par_chunks(TASK_VALUES));
    chunks.for_each(|(sum, term)| add_all([term], sum));
}
