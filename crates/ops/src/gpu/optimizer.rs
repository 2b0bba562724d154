//! The optimizer's passes over weights, gradients and moments.

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use super::device::{Buffer, Gpu, UNITS, cube};
use super::node::{constant, values_of};
use super::warp::{Exchange, WARP};
use crate::optimizer::{LAMB_NORM_LIMIT, Rule, Update};

/// The values that a unit updates. It loads them all before it stores any.
const BATCH: usize = 4;
/// The values whose squares a unit sums.
const SQUARES: usize = 32;

#[derive(CubeLaunch, CubeType)]
struct Numbers {
    gradient_scale: f32,
    rate: f32,
    weight_decay: f32,
    epsilon: f32,
    beta1: f32,
    rest1: f32,
    correction1: f32,
    beta2: f32,
    rest2: f32,
    correction2: f32,
}

#[derive(CubeLaunch, CubeType)]
struct Moments {
    first: Box<[f32]>,
    second: Box<[f32]>,
}

pub(crate) fn update(
    update: &Update,
    weight: &mut Tensor<1>,
    gradient: &mut Tensor<1>,
    moments: &mut [Tensor<1>],
) {
    let gpu = Gpu::of(&values_of(weight.clone()));
    let (weight, gradient) = (Buffer::in_place(weight), Buffer::in_place(gradient));
    let moments: Vec<_> = moments.iter_mut().map(Buffer::in_place).collect();
    assert!(moments.iter().chain([&gradient]).all(|other| other.len == weight.len));
    let moments =
        (!moments.is_empty()).then(|| MomentsLaunch::new(moments[0].arg(), moments[1].arg()));
    let ([beta1, beta2], [correction1, correction2]) = (update.betas, update.bias_corrections());
    let numbers = NumbersLaunch::new(
        update.gradient_scale as f32,
        update.rate as f32,
        update.weight_decay as f32,
        update.epsilon as f32,
        beta1 as f32,
        (1.0 - beta1) as f32,
        correction1 as f32,
        beta2 as f32,
        (1.0 - beta2) as f32,
        correction2 as f32,
    );
    // SAFETY: all buffers have `len` values.
    unsafe {
        update_weights::launch_unchecked(
            &gpu.client,
            gpu.units(weight.len.div_ceil(BATCH)),
            cube(),
            weight.arg(),
            gradient.arg(),
            moments.into(),
            numbers,
            weight.len,
            update.rule,
        );
    }
    if update.rule == Rule::Lamb {
        let [size, length] = [&weight, &gradient].map(|values| {
            let terms = constant::<1>(
                gpu.tensor(squares(&gpu, std::slice::from_ref(values)), [cubes_for(values)]),
            );
            Buffer::from(values_of(terms.sum()))
        });
        // SAFETY: as above.
        unsafe {
            take_trusted_step::launch_unchecked(
                &gpu.client,
                gpu.units(weight.len),
                cube(),
                weight.arg(),
                gradient.arg(),
                size.arg(),
                length.arg(),
                weight.len,
                update.rate as f32,
                update.epsilon as f32,
            );
        }
    }
}

/// For LAMB, this leaves the weight as it is and the direction in `gradient`.
#[cube(launch_unchecked)]
fn update_weights(
    weight: &mut [f32],
    gradient: &mut [f32],
    moments: &mut ComptimeOption<Moments>,
    numbers: Numbers,
    len: usize,
    #[comptime] rule: Rule,
) {
    let start = CUBE_POS * comptime!(UNITS * BATCH) + UNIT_POS as usize;
    let mut weights = Array::<f32>::new(BATCH);
    let mut gradients = Array::<f32>::new(BATCH);
    let mut firsts = Array::<f32>::new(BATCH);
    let mut seconds = Array::<f32>::new(BATCH);
    #[unroll]
    for step in 0..BATCH {
        let at = min(start + step * UNITS, len - 1);
        weights[step] = weight[at];
        gradients[step] = gradient[at];
        #[comptime]
        if let ComptimeOption::Some(moments) = moments {
            firsts[step] = moments.first[at];
            seconds[step] = moments.second[at];
        }
    }
    #[unroll]
    for step in 0..BATCH {
        let at = start + step * UNITS;
        if at < len {
            let decay = weights[step] * numbers.weight_decay;
            let decays_gradient = comptime!(matches!(rule, Rule::Sgd | Rule::Adam));
            let mut direction = gradients[step] * numbers.gradient_scale;
            if decays_gradient {
                direction += decay;
            }
            #[comptime]
            if let ComptimeOption::Some(moments) = moments {
                let first = firsts[step] * numbers.beta1 + direction * numbers.rest1;
                let second = seconds[step] * numbers.beta2 + direction * direction * numbers.rest2;
                moments.first[at] = first;
                moments.second[at] = second;
                direction = first * numbers.correction1
                    / ((second * numbers.correction2).sqrt() + numbers.epsilon);
            }
            if comptime!(!decays_gradient) {
                direction += decay;
            }
            if comptime!(rule == Rule::Lamb) {
                gradient[at] = direction;
            } else {
                weight[at] = weights[step] - direction * numbers.rate;
                gradient[at] = 0.0f32;
            }
        }
    }
}

#[cube(launch_unchecked)]
fn take_trusted_step(
    weight: &mut [f32],
    direction: &mut [f32],
    squared_size: &[f32],
    squared_length: &[f32],
    len: usize,
    rate: f32,
    epsilon: f32,
) {
    if ABSOLUTE_POS < len {
        let (size, length) =
            (min(squared_size[0].sqrt(), LAMB_NORM_LIMIT), squared_length[0].sqrt());
        let trust = select(size == 0.0f32 || length == 0.0f32, 1.0f32, size / (length + epsilon));
        weight[ABSOLUTE_POS] -= direction[ABSOLUTE_POS] * trust * rate;
        direction[ABSOLUTE_POS] = 0.0f32;
    }
}

pub(crate) fn sums_of_squares(tensors: Vec<Tensor<1>>) -> Tensor<1> {
    let gpu = Gpu::of(&values_of(tensors[0].clone()));
    let buffers: Vec<Buffer> = tensors.into_iter().map(|tensor| values_of(tensor).into()).collect();
    let terms = squares(&gpu, &buffers);
    constant(gpu.tensor(terms.clone(), [terms.len]))
}

fn cubes_for(values: &Buffer) -> usize {
    values.len.div_ceil(UNITS * SQUARES)
}

/// One sum for each cube's part of each buffer.
fn squares(gpu: &Gpu, buffers: &[Buffer]) -> Buffer {
    let terms = gpu.empty(buffers.iter().map(cubes_for).sum(), DType::F32);
    let mut first = 0;
    for values in buffers {
        // SAFETY: `terms` has a place for each cube that has values.
        unsafe {
            sum_squares::launch_unchecked(
                &gpu.client,
                gpu.cubes(cubes_for(values)),
                cube(),
                values.arg(),
                terms.arg(),
                values.len,
                first,
                gpu.is_cuda(),
            );
        }
        first += cubes_for(values);
    }
    terms
}

#[cube(launch_unchecked)]
fn sum_squares(
    values: &[f32],
    terms: &mut [f32],
    len: usize,
    first: usize,
    #[comptime] is_cuda: bool,
) {
    let unit = UNIT_POS as usize;
    let start = CUBE_POS * comptime!(UNITS * SQUARES) + unit;
    let mut sum = 0.0f32;
    #[unroll]
    for step in 0..SQUARES {
        let at = start + step * UNITS;
        let value = select(at < len, values[min(at, len - 1)], 0.0f32);
        sum += value * value;
    }
    let mut exchange = Exchange::new(UNITS, is_cuda);
    let mut board = Shared::<[f32]>::new_slice(UNITS);
    board[unit] = exchange.warp_sum(sum);
    sync_cube();
    if unit == 0 && start < len {
        let mut all = 0.0f32;
        #[unroll]
        for warp in 0..comptime!(UNITS / WARP) {
            all += board[warp * WARP];
        }
        terms[first + CUBE_POS] = all;
    }
}
