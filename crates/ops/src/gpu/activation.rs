//! Smooth activation functions. The backward pass computes the slope from the input.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::device::cube;
use super::matrix::Matrix;
use super::node::Node;
use super::warp::exp;
use crate::activation::{GELU_TANH, PEAK_DENSITY, TAIL_POLYNOMIAL, TAIL_SCALE};
use crate::{Activation, Pass};

pub(crate) fn activate(x: Tensor<2>, function: Activation, pass: &Pass) -> Tensor<2> {
    let mut node = Node::new(pass);
    let (x, port) = node.input(x);
    let x = Matrix::from(x);
    let output = x.empty_like();
    let launch = move |out: Matrix, is_backward| {
        let (gpu, count) = (&x.gpu, x.rows * x.vectors());
        // SAFETY: the two have one size.
        unsafe {
            apply_function::launch_unchecked(
                &gpu.client,
                gpu.units(count),
                cube(),
                x.vector_size(),
                x.arg(),
                out.arg(),
                count,
                function,
                is_backward,
                gpu.is_cuda(),
                x.element(),
            );
        }
        out.into_tensor()
    };
    node.finish(launch(output, false), move |upstream, outgoing| {
        outgoing.give(port, launch(Matrix::own(upstream), true));
    })
}

/// A distribution function at `x`, from its `tail` beyond `|x|`.
#[cube]
fn from_tail(tail: f32, x: f32) -> f32 {
    select(x > 0.0f32, 1.0f32 - tail, tail)
}

#[cube]
fn sigmoid(x: f32, #[comptime] is_cuda: bool) -> f32 {
    let small = exp(-x.abs(), is_cuda);
    from_tail(small / (1.0f32 + small), x)
}

#[cube]
fn value_and_slope(
    x: f32,
    #[comptime] function: Activation,
    #[comptime] is_cuda: bool,
) -> (f32, f32) {
    if comptime!(function == Activation::Gelu) {
        let density = exp(x * x * -0.5f32, is_cuda) * PEAK_DENSITY;
        let t = 1.0f32 / (x.abs() * TAIL_SCALE + 1.0f32);
        let mut series = 0.0f32;
        #[unroll]
        for power in 0..5usize {
            series = series * t + comptime!(TAIL_POLYNOMIAL[power]);
        }
        let below = from_tail(density * series * t, x);
        (x * below, x * density + below)
    } else if comptime!(function == Activation::GeluTanh) {
        let b = x * x * comptime!(GELU_TANH[1]);
        let gate = sigmoid(x * (b + comptime!(GELU_TANH[0])), is_cuda);
        (x * gate, x * gate * (1.0f32 - gate) * (b * 3.0f32 + comptime!(GELU_TANH[0])) + gate)
    } else {
        let value = sigmoid(x + x, is_cuda) * 2.0f32 - 1.0f32;
        (value, 1.0f32 - value * value)
    }
}

/// In the backward pass, `out` arrives holding the upstream gradient.
#[cube(launch_unchecked)]
fn apply_function<E: Float, N: Size>(
    x: &[Vector<E, N>],
    out: &mut [Vector<E, N>],
    count: usize,
    #[comptime] function: Activation,
    #[comptime] is_backward: bool,
    #[comptime] is_cuda: bool,
    #[define(E)] _element: ElemType,
) {
    if ABSOLUTE_POS < count {
        let mut y = Vector::<f32, N>::cast_from(x[ABSOLUTE_POS]);
        #[unroll]
        for k in 0..N::value() {
            let (value, slope) = value_and_slope(y.extract(k), function, is_cuda);
            y.insert(k, if is_backward { slope } else { value });
        }
        if is_backward {
            y *= Vector::cast_from(out[ABSOLUTE_POS]);
        }
        out[ABSOLUTE_POS] = Vector::cast_from(y);
    }
}
