//! The optimizer's passes over weights, gradients and moments. A launch takes several weights, each
//! with a run of cubes of its own.

use std::sync::Arc;

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use super::device::{Buffer, Gpu, UNITS, cube, element};
use super::matrix::Matrix;
use super::node::{constant, values_of};
use super::warp::{Exchange, WARP};
use crate::Slot;
use crate::optimizer::{LAMB_NORM_LIMIT, Rule, Update};
use crate::weights::lock;

/// The values that a unit updates. It loads them all before it stores any.
const BATCH: usize = 4;
/// The values whose squares a unit sums.
const SQUARES: usize = 32;

/// How many weights of `buffers` buffers each one launch takes. More would slow compiling.
fn group_len(gpu: &Gpu, buffers: usize) -> usize {
    let bindings = gpu.client.properties().hardware.max_bindings as usize;
    (bindings.saturating_sub(2).min(80) / buffers).clamp(1, 32)
}

struct Queued {
    weight: Buffer,
    gradient: Matrix,
    moments: Vec<Buffer>,
    copy: Option<Matrix>,
    weight_decay: f32,
}

/// Updates that wait for one launch.
#[derive(Default)]
pub(crate) struct Updates(Vec<Queued>);

impl Updates {
    /// `weight` and `moments` change in place, by the time of [`Self::flush`].
    pub(crate) fn push(
        &mut self,
        update: &Update,
        slot: &Slot,
        weight: &mut Tensor<1>,
        moments: &mut [Tensor<1>],
    ) {
        if update.rule == Rule::Lamb {
            slot.invalidate();
        }
        let queued = Queued {
            weight: Buffer::in_place(weight),
            gradient: slot.padded_gradient(),
            moments: moments.iter_mut().map(Buffer::in_place).collect(),
            copy: lock(&slot.resident.copy).clone(),
            weight_decay: update.weight_decay as f32,
        };
        let len = queued.gradient.rows * queued.gradient.columns;
        assert!(queued.moments.iter().chain([&queued.weight]).all(|values| values.len == len));
        let differs = |copy: &Matrix| self.copy_type().is_some_and(|dtype| dtype != copy.dtype);
        if self.0.len() == group_len(&queued.gradient.gpu, 5)
            || queued.copy.as_ref().is_some_and(differs)
        {
            self.flush(update);
        }
        self.0.push(queued);
    }

    fn copy_type(&self) -> Option<DType> {
        self.0.iter().find_map(|queued| Some(queued.copy.as_ref()?.dtype))
    }

    pub(crate) fn flush(&mut self, update: &Update) {
        let Some(gpu) = self.0.first().map(|queued| queued.gradient.gpu.clone()) else { return };
        let (mut members, mut cubes, unused) = (SequenceArg::new(), 0, gpu.empty(1, DType::F32));
        for Queued { weight, gradient, moments, copy, weight_decay } in &self.0 {
            let moment = |index| moments.get(index).unwrap_or(&unused).arg();
            members.push(MemberLaunch::new(
                weight.arg(),
                gradient.arg(),
                moment(0),
                moment(1),
                copy.as_ref().map_or(&unused, |copy| &copy.buffer).arg(),
                u32::from(copy.is_some()),
                weight.len,
                gradient.columns,
                gradient.pitch(),
                cubes,
                *weight_decay,
            ));
            cubes += weight.len.div_ceil(UNITS * BATCH);
        }
        let ([beta1, beta2], [correction1, correction2]) =
            (update.betas, update.bias_corrections());
        let numbers = NumbersLaunch::new(
            update.gradient_scale as f32,
            update.rate as f32,
            update.epsilon as f32,
            beta1 as f32,
            (1.0 - beta1) as f32,
            correction1 as f32,
            beta2 as f32,
            (1.0 - beta2) as f32,
            correction2 as f32,
        );
        let copy_type = element(self.copy_type().unwrap_or(DType::F32));
        // SAFETY: `push` has checked the sizes, and the kernel leaves `unused` alone.
        unsafe {
            update_weights::launch_unchecked(
                &gpu.client,
                gpu.cubes(cubes),
                cube(),
                members,
                numbers,
                update.rule,
                copy_type,
            );
        }
        for Queued { weight, gradient, .. } in
            self.0.drain(..).filter(|_| update.rule == Rule::Lamb)
        {
            let squares = [weight.clone(), gradient.buffer.clone()];
            let [size, length] = squares
                .map(|values| Buffer::from(values_of(sums_of_squares(&gpu, &[values]).sum())));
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
                    gradient.columns,
                    gradient.pitch(),
                    update.rate as f32,
                    update.epsilon as f32,
                );
            }
        }
    }
}

#[derive(CubeLaunch, CubeType)]
struct Numbers {
    gradient_scale: f32,
    rate: f32,
    epsilon: f32,
    beta1: f32,
    rest1: f32,
    correction1: f32,
    beta2: f32,
    rest2: f32,
    correction2: f32,
}

/// The gradient and the copy have rows of `pitch`; the others have no padding.
#[derive(CubeLaunch, CubeType)]
struct Member<E: Float> {
    weight: Box<[f32]>,
    gradient: Box<[f32]>,
    first: Box<[f32]>,
    second: Box<[f32]>,
    copy: Box<[E]>,
    has_copy: u32,
    len: usize,
    columns: usize,
    pitch: usize,
    first_cube: usize,
    weight_decay: f32,
}

#[cube(launch_unchecked)]
fn update_weights<E: Float>(
    members: &mut Sequence<Member<E>>,
    numbers: &Numbers,
    #[comptime] rule: Rule,
    #[define(E)] _element: ElemType,
) {
    #[unroll]
    for index in 0..members.len() {
        let member = members.index_mut(index);
        // An earlier cube wraps around to a huge number.
        let own = CUBE_POS - member.first_cube;
        if own <= (member.len - 1) / comptime!(UNITS * BATCH) {
            update_member(
                member,
                own * comptime!(UNITS * BATCH) + UNIT_POS as usize,
                numbers,
                rule,
            );
        }
    }
}

/// For LAMB, this leaves the weight as it is and the direction in the gradient.
#[cube]
fn update_member<E: Float>(
    member: &mut Member<E>,
    start: usize,
    numbers: &Numbers,
    #[comptime] rule: Rule,
) {
    let has_moments = comptime!(rule.moments() > 0);
    let decays_gradient = comptime!(matches!(rule, Rule::Sgd | Rule::Adam));
    let mut places = Array::<usize>::new(BATCH);
    let mut weights = Array::<f32>::new(BATCH);
    let mut gradients = Array::<f32>::new(BATCH);
    let mut firsts = Array::<f32>::new(BATCH);
    let mut seconds = Array::<f32>::new(BATCH);
    #[unroll]
    for step in 0..BATCH {
        let at = min(start + step * UNITS, member.len - 1);
        places[step] = at + at / member.columns * (member.pitch - member.columns);
        weights[step] = member.weight[at];
        gradients[step] = member.gradient[places[step]];
        if has_moments {
            firsts[step] = member.first[at];
            seconds[step] = member.second[at];
        }
    }
    #[unroll]
    for step in 0..BATCH {
        let (at, place) = (start + step * UNITS, places[step]);
        if at < member.len {
            let decay = weights[step] * member.weight_decay;
            let mut direction = gradients[step] * numbers.gradient_scale;
            if decays_gradient {
                direction += decay;
            }
            if has_moments {
                let first = firsts[step] * numbers.beta1 + direction * numbers.rest1;
                let second = seconds[step] * numbers.beta2 + direction * direction * numbers.rest2;
                member.first[at] = first;
                member.second[at] = second;
                direction = first * numbers.correction1
                    / ((second * numbers.correction2).sqrt() + numbers.epsilon);
            }
            if comptime!(!decays_gradient) {
                direction += decay;
            }
            if comptime!(rule == Rule::Lamb) {
                member.gradient[place] = direction;
            } else {
                let weight = weights[step] - direction * numbers.rate;
                member.weight[at] = weight;
                member.gradient[place] = 0.0f32;
                if member.has_copy != 0 {
                    member.copy[place] = E::cast_from(weight);
                }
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
    columns: usize,
    pitch: usize,
    rate: f32,
    epsilon: f32,
) {
    if ABSOLUTE_POS < len {
        let (size, length) =
            (min(squared_size[0].sqrt(), LAMB_NORM_LIMIT), squared_length[0].sqrt());
        let trust = select(size == 0.0f32 || length == 0.0f32, 1.0f32, size / (length + epsilon));
        let place = ABSOLUTE_POS / columns * pitch + ABSOLUTE_POS % columns;
        weight[ABSOLUTE_POS] -= direction[place] * trust * rate;
        direction[place] = 0.0f32;
    }
}

pub(crate) fn gradient_squares(slots: &[Arc<Slot>]) -> Tensor<1> {
    let gradients: Vec<_> = slots.iter().map(|slot| slot.padded_gradient().buffer).collect();
    sums_of_squares(&Gpu::at(&slots[0].device), &gradients)
}

/// One sum for each cube's part of each buffer.
fn sums_of_squares(gpu: &Gpu, buffers: &[Buffer]) -> Tensor<1> {
    let cubes_for = |values: &Buffer| values.len.div_ceil(UNITS * SQUARES);
    let terms = gpu.empty(buffers.iter().map(cubes_for).sum(), DType::F32);
    let mut first_term = 0;
    for group in buffers.chunks(group_len(gpu, 1)) {
        let (mut members, mut cubes) = (SequenceArg::new(), 0);
        for values in group {
            members.push(SquaredLaunch::new(values.arg(), values.len, cubes));
            cubes += cubes_for(values);
        }
        // SAFETY: `terms` has a place for each of the cubes.
        unsafe {
            sum_squares::launch_unchecked(
                &gpu.client,
                gpu.cubes(cubes),
                cube(),
                members,
                terms.arg(),
                first_term,
                cubes,
                gpu.is_cuda(),
            );
        }
        first_term += cubes;
    }
    constant(gpu.tensor(terms, [first_term]))
}

#[derive(CubeLaunch, CubeType)]
struct Squared {
    values: Box<[f32]>,
    len: usize,
    first_cube: usize,
}

#[cube(launch_unchecked)]
fn sum_squares(
    members: &Sequence<Squared>,
    terms: &mut [f32],
    first_term: usize,
    cubes: usize,
    #[comptime] is_cuda: bool,
) {
    let unit = UNIT_POS as usize;
    let mut sum = 0.0f32;
    #[unroll]
    for index in 0..members.len() {
        let member = members.index(index);
        let own = CUBE_POS - member.first_cube;
        if own <= (member.len - 1) / comptime!(UNITS * SQUARES) {
            for step in 0..SQUARES {
                let at = (own * SQUARES + step) * UNITS + unit;
                let value = select(at < member.len, member.values[min(at, member.len - 1)], 0.0f32);
                sum += value * value;
            }
        }
    }
    let mut exchange = Exchange::new(UNITS, is_cuda);
    let mut board = Shared::<[f32]>::new_slice(UNITS);
    board[unit] = exchange.warp_sum(sum);
    sync_cube();
    if unit == 0 && CUBE_POS < cubes {
        let mut all = 0.0f32;
        #[unroll]
        for warp in 0..comptime!(UNITS / WARP) {
            all += board[warp * WARP];
        }
        terms[first_term + CUBE_POS] = all;
    }
}
