//! Dropout, a residual connection and layer normalisation.

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::buffer::Buffer;
use super::dropout::RowMask;
use super::matrix::Matrix;
use super::node::Node;
use super::parameter::Parameter;
use super::rows::{TASK_ROWS, add_all};
use super::simd::{Element, LANES, Vector, steps, vectorized};
use crate::{Dropout, LayerNorm, Pass};

pub(crate) fn add_and_norm<T: Element>(
    norm: &LayerNorm,
    x: Tensor<2>,
    branch: Tensor<2>,
    dropout: Option<Dropout>,
    pass: &Pass,
) -> Tensor<2> {
    let mut node = Node::new(pass);
    let ((x, x_port), (branch, branch_port)) = (node.input(x), node.input(branch));
    let (gain, bias) =
        (Parameter::new(&mut node, &norm.gain), Parameter::new(&mut node, &norm.bias));
    let (shape, width) = (x.shape(), gain.slice().len());
    assert_eq!(shape[1], width);

    let affine = [gain.slice(), bias.slice()];
    let (output, saved) =
        forward::<T>(x.matrix(), branch.matrix(), &dropout, affine, norm.epsilon as f32);
    node.finish(output.into_tensor(shape.clone()), move |upstream, outgoing| {
        let ([for_x, for_branch], terms) =
            backward(upstream.matrix(), &saved, gain.slice(), &dropout);
        gain.add_gradient(outgoing, |sum| add_all(terms.chunks(width).step_by(2), sum));
        bias.add_gradient(outgoing, |sum| add_all(terms.chunks(width).skip(1).step_by(2), sum));
        outgoing.set(x_port, for_x, shape.clone());
        outgoing.set(branch_port, for_branch, shape);
    })
}

struct Saved<T> {
    /// Each row with mean 0 and variance 1.
    standard: Buffer<T>,
    inverse_deviations: Buffer<f32>,
}

fn forward<T: Element>(
    x: Matrix<T>,
    branch: Matrix<T>,
    dropout: &Option<Dropout>,
    [gain, bias]: [&[f32]; 2],
    epsilon: f32,
) -> (Buffer<T>, Saved<T>) {
    let (rows, width) = (x.rows, x.columns);
    let mut output = Buffer::<T>::dirty(rows * width);
    let mut saved = Saved::<T> {
        standard: Buffer::dirty(rows * width),
        inverse_deviations: Buffer::dirty(rows),
    };
    (
        output.par_chunks_mut(width),
        saved.standard.par_chunks_mut(width),
        &mut *saved.inverse_deviations,
    )
        .into_par_iter()
        .enumerate()
        .with_min_len(TASK_ROWS)
        .for_each_init(
            || Buffer::<f32>::dirty(width.next_multiple_of(LANES)),
            |sum, (row, (output, standard, inverse_deviation))| {
                let (x, branch, mask) = (x.row(row), branch.row(row), RowMask::new(dropout, row));
                let sum = &mut **sum;
                vectorized!(|V| {
                    let mut total = V::zero();
                    for i in steps(width) {
                        let z = V::load(&x[i..]) + mask.apply(V::load(&branch[i..]), i);
                        z.store(&mut sum[i..]);
                        total = total + z;
                    }
                    let mean = V::splat(total.sum() / width as f32);
                    let mut squares = V::zero();
                    for i in steps(width) {
                        let centred = (V::load(&sum[i..]) - mean).first(width - i, 0.0);
                        squares = centred.mul_add(centred, squares);
                    }
                    *inverse_deviation = (squares.sum() / width as f32 + epsilon).sqrt().recip();
                    for i in steps(width) {
                        let z = (V::load(&sum[i..]) - mean) * V::splat(*inverse_deviation);
                        z.store(&mut standard[i..]);
                        z.mul_add(V::load(&gain[i..]), V::load(&bias[i..])).store(&mut output[i..]);
                    }
                })
            },
        );
    (output, saved)
}

/// The gradients of `x` and `branch`, and for each task's rows those of the gain, then the bias.
fn backward<T: Element>(
    upstream: Matrix<T>,
    saved: &Saved<T>,
    gain: &[f32],
    dropout: &Option<Dropout>,
) -> ([Buffer<T>; 2], Buffer<f32>) {
    let (rows, width) = (upstream.rows, upstream.columns);
    let [mut for_x, mut for_branch] = [(); 2].map(|()| Buffer::<T>::dirty(rows * width));
    let mut terms = Buffer::zeroed(rows.div_ceil(TASK_ROWS) * 2 * width);
    let task_len = TASK_ROWS * width;
    (
        for_x.par_chunks_mut(task_len),
        for_branch.par_chunks_mut(task_len),
        terms.par_chunks_mut(2 * width),
    )
        .into_par_iter()
        .enumerate()
        .for_each(|(task, (for_x, for_branch, terms))| {
            let (for_gain, for_bias) = terms.split_at_mut(width);
            let outputs = for_x.chunks_exact_mut(width).zip(for_branch.chunks_exact_mut(width));
            for (row, (for_x, for_branch)) in (task * TASK_ROWS..).zip(outputs) {
                let (upstream, standard) =
                    (upstream.row(row), &saved.standard[row * width..][..width]);
                let (mask, inverse_deviation) =
                    (RowMask::new(dropout, row), saved.inverse_deviations[row]);
                vectorized!(|V| {
                    let (mut total, mut aligned) = (V::zero(), V::zero());
                    for i in steps(width) {
                        let (g, z) = (V::load(&upstream[i..]), V::load(&standard[i..]));
                        (g * z).add_to(&mut for_gain[i..]);
                        g.add_to(&mut for_bias[i..]);
                        let g = g * V::load(&gain[i..]);
                        total = total + g;
                        aligned = g.mul_add(z, aligned);
                    }
                    let mean = V::splat(total.sum() / width as f32);
                    let slope = V::splat(aligned.sum() / width as f32);
                    for i in steps(width) {
                        let g = V::load(&upstream[i..]) * V::load(&gain[i..]);
                        let g = (g - V::load(&standard[i..]).mul_add(slope, mean))
                            * V::splat(inverse_deviation);
                        g.store(&mut for_x[i..]);
                        mask.apply(g, i).store(&mut for_branch[i..]);
                    }
                })
            }
        });
    ([for_x, for_branch], terms)
}
