//! Smooth activation functions. The backward pass computes the slope from the input.

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::buffer::Buffer;
use super::node::Node;
use super::rows::TASK_VALUES;
use super::simd::{Element, Vector, steps, vectorized};
use crate::activation::{GELU_TANH, PEAK_DENSITY, TAIL_POLYNOMIAL, TAIL_SCALE};
use crate::{Activation, Pass};

pub(crate) fn activate<T: Element>(x: Tensor<2>, function: Activation, pass: &Pass) -> Tensor<2> {
    let mut node = Node::new(pass);
    let (x, port) = node.input(x);
    let output = each::<T>(x.slice(), None, function).into_tensor(x.shape());
    node.finish(output, move |upstream, outgoing| {
        outgoing.set(port, each::<T>(x.slice(), Some(upstream.slice()), function), x.shape());
    })
}

/// The function of each value, or with `upstream` the gradient.
fn each<T: Element>(x: &[T], upstream: Option<&[T]>, function: Activation) -> Buffer<T> {
    let mut out = Buffer::<T>::dirty(x.len());
    out.par_chunks_mut(TASK_VALUES).enumerate().for_each(|(task, out)| {
        let first = task * TASK_VALUES;
        vectorized!(|V| for i in steps(out.len()) {
            let [value, slope] = value_and_slope(V::load(&x[first + i..]), function);
            match upstream {
                Some(upstream) => (slope * V::load(&upstream[first + i..])).store(&mut out[i..]),
                None => value.store(&mut out[i..]),
            }
        })
    });
    out
}

/// A distribution function at `x`, from its `tail` beyond `|x|`.
#[inline(always)]
fn from_tail<V: Vector>(tail: V, x: V) -> V {
    tail + (V::splat(1.0) - tail - tail).keep_above(x, 0.0)
}

#[inline(always)]
fn sigmoid<V: Vector>(x: V) -> V {
    let small = (V::zero() - x.max(V::zero() - x)).exp();
    from_tail(small / (V::splat(1.0) + small), x)
}

#[inline(always)]
fn value_and_slope<V: Vector>(x: V, function: Activation) -> [V; 2] {
    let one = V::splat(1.0);
    match function {
        Activation::Gelu => {
            let density = (x * x * V::splat(-0.5)).exp() * V::splat(PEAK_DENSITY);
            let t = one / x.max(V::zero() - x).mul_add(V::splat(TAIL_SCALE), one);
            let mut series = V::zero();
            for coefficient in TAIL_POLYNOMIAL {
                series = series.mul_add(t, V::splat(coefficient));
            }
            let below = from_tail(density * series * t, x);
            [x * below, x.mul_add(density, below)]
        }
        Activation::GeluTanh => {
            let (a, b) = (V::splat(GELU_TANH[0]), V::splat(GELU_TANH[1]) * x * x);
            let gate = sigmoid(x * (a + b));
            [x * gate, (x * gate * (one - gate)).mul_add(b.mul_add(V::splat(3.0), a), gate)]
        }
        Activation::Tanh => {
            let value = sigmoid(x + x).mul_add(V::splat(2.0), V::splat(-1.0));
            [value, one - value * value]
        }
    }
}
