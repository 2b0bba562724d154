//! A product with a weight; bias, ReLU and dropout are applied to its sums while they are in cache.

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::buffer::Buffer;
use super::dropout::RowMask;
use super::matmul::{Right, Word, add_transposed_product, multiply_then};
use super::matrix::{Matrix, MatrixMut};
use super::node::{Node, Values};
use super::parameter::Parameter;
use super::rows::{TASK_ROWS, add_all};
use super::simd::{Element, Vector, steps, vectorized};
use crate::{Dropout, Linear, Pass};

pub(crate) fn linear<T: Element>(x: Tensor<2>, layer: Linear, pass: &Pass) -> Tensor<2> {
    let Linear { weight, is_input_major, bias, relu, dropout } = layer;
    let mut node = Node::new(pass);
    let (x, x_port) = node.input(x);
    let weight = Parameter::new(&mut node, weight);
    let bias = bias.map(|bias| Parameter::new(&mut node, bias));

    let packed = weight.packed(!is_input_major, Word::of::<T>());
    assert_eq!(
        x.shape()[1] * packed.lines,
        weight.slice().len(),
        "input and weight differ in width"
    );
    let epilogue = Epilogue { bias: bias.as_ref().map(Parameter::slice), relu, dropout: &dropout };
    let output =
        product::<T>(x.matrix(), &packed, epilogue).into_tensor([x.shape()[0], packed.lines]);
    let rectified = relu.then(|| Values(output.clone()));

    node.finish(output, move |mut upstream, outgoing| {
        if bias.is_some() || relu || dropout.is_some() {
            let rectified = rectified.as_ref().map(Values::matrix);
            let (gradient, bias_terms) =
                through_epilogue::<T>(upstream.matrix(), rectified, &dropout);
            upstream = Values(gradient.into_tensor(upstream.shape()));
            if let Some(bias) = &bias {
                bias.add_gradient(outgoing, |sum| add_all(bias_terms.chunks(sum.len()), sum));
            }
        }
        let upstream = upstream.matrix::<T>();
        weight.add_gradient(outgoing, |sum| {
            let (left, right) =
                if is_input_major { (x.matrix(), upstream) } else { (upstream, x.matrix()) };
            add_transposed_product(left, right, MatrixMut::new(sum, right.columns));
        });
        if x_port.is_tracked {
            let packed = weight.packed(is_input_major, Word::of::<T>());
            let plain = Epilogue { bias: None, relu: false, dropout: &None };
            outgoing.set(x_port, product(upstream, &packed, plain), x.shape());
        }
    })
}

struct Epilogue<'a> {
    bias: Option<&'a [f32]>,
    relu: bool,
    dropout: &'a Option<Dropout>,
}

fn product<T: Element>(x: Matrix<T>, weight: &Right, epilogue: Epilogue) -> Buffer<T> {
    let mut out = Buffer::dirty(x.rows * weight.lines);
    multiply_then(x, weight, MatrixMut::new(&mut out, weight.lines), |sums, tile| {
        let bias = epilogue.bias.map(|bias| &bias[tile.columns.clone()]);
        vectorized!(|V| for row in 0..sums.rows {
            let mask = RowMask::new(epilogue.dropout, tile.rows.start + row);
            let (sums, out) = (sums.row(row), tile.values.row(row));
            for i in steps(sums.len()) {
                let mut y = V::load(&sums[i..]);
                if let Some(bias) = bias {
                    y = y + V::load(&bias[i..]);
                }
                if epilogue.relu {
                    y = y.max(V::zero());
                }
                mask.apply(y, tile.columns.start + i).store(&mut out[i..]);
            }
        })
    });
    out
}

/// The gradient before ReLU and dropout, and its column sums for each task's rows.
fn through_epilogue<T: Element>(
    upstream: Matrix<T>,
    rectified: Option<Matrix<T>>,
    dropout: &Option<Dropout>,
) -> (Buffer<T>, Buffer<f32>) {
    let width = upstream.columns;
    let mut gradient = Buffer::<T>::dirty(upstream.rows * width);
    let mut sums = Buffer::zeroed(upstream.rows.div_ceil(TASK_ROWS) * width);
    let scale = dropout.as_ref().map_or(1.0, |dropout| dropout.scale);
    let tasks = gradient.par_chunks_mut(TASK_ROWS * width).zip(sums.par_chunks_mut(width));
    tasks.enumerate().for_each(|(task, (gradient, sums))| {
        vectorized!(
            |V| for (row, out) in (task * TASK_ROWS..).zip(gradient.chunks_exact_mut(width)) {
                let (upstream, mask) = (upstream.row(row), RowMask::new(dropout, row));
                for i in steps(width) {
                    let g = V::load(&upstream[i..]);
                    let g = match &rectified {
                        // A positive output passed both the ReLU and the dropout.
                        Some(output) => {
                            (g * V::splat(scale)).keep_above(V::load(&output.row(row)[i..]), 0.0)
                        }
                        None => mask.apply(g, i),
                    };
                    g.store(&mut out[i..]);
                    g.add_to(&mut sums[i..]);
                }
            }
        )
    });
    (gradient, sums)
}
