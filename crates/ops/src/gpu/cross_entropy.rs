//! An output layer and its loss. Logits are stored once, without their bias, and their gradient
//! replaces them.

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use super::device::{Buffer, UNITS, cube};
use super::epilogue::{BATCH, load_batch};
use super::matrix::{Extent, Matrix};
use super::node::Node;
use super::parameter::{Parameter, Values};
use super::product::{add_to_gradient, product};
use super::sums::Terms;
use super::warp::{Exchange, WARP, exp};
use crate::{Classes, Pass};

/// Stands for minus infinity, which WGSL lacks.
pub(super) const LOWEST: f32 = -1e30;
/// The columns of a row that one warp sums.
const PIECE: usize = 2048;
/// The rows that one unit takes in the backward pass.
const STRIP: usize = 16 * BATCH;

/// One run of classes.
struct Run {
    weight: Parameter,
    bias: Parameter,
    padded: Matrix,
    logits: Matrix,
    first_class: usize,
}

pub(crate) fn cross_entropy(
    x: Tensor<2>,
    classes: &[Classes],
    targets: &[u32],
    pass: &Pass,
) -> Tensor<1> {
    let mut node = Node::new(pass);
    let (x, x_port) = node.input(x);
    let x = Matrix::from(x);
    let (gpu, rows) = (x.gpu.clone(), x.rows);
    let targets = gpu.upload(targets);
    let pieces_of = |run: &Classes| run.weight.rows.len().div_ceil(PIECE);
    let pieces = classes.iter().map(pieces_of).sum::<usize>();
    // The logarithm of each piece's sum, [pieces, rows]; then of each row's.
    let (partial, log_sums) = (gpu.empty(pieces * rows, DType::F32), gpu.empty(rows, DType::F32));
    let losses = gpu.empty(rows, DType::F32);

    let (mut runs, mut first_class, mut first_piece) = (Vec::new(), 0, 0);
    for run in classes {
        let weight = Parameter::new(&mut node, run.weight.clone());
        let bias = Parameter::new(&mut node, run.bias.clone());
        assert_eq!(weight.rows, bias.rows, "weight and bias differ in their classes");
        let padded = weight.padded(x.dtype);
        let logits = product(x.operand(), padded.transposed(), None);
        // SAFETY: the bias has a value for each column, and the other buffers one for each row.
        unsafe {
            log_sum_pieces::launch_unchecked(
                &gpu.client,
                gpu.units(rows.div_ceil(BATCH) * pieces_of(run) * WARP),
                cube(),
                x.vector_size(),
                logits.arg(),
                bias.arg(),
                targets.arg(),
                partial.arg(),
                losses.arg(),
                logits.extent(),
                first_class,
                first_piece,
                gpu.is_cuda(),
                x.element(),
            );
        }
        runs.push(Run { weight, bias, padded, logits, first_class });
        first_class += run.weight.rows.len();
        first_piece += pieces_of(run);
    }
    // SAFETY: as above.
    unsafe {
        join_pieces::launch_unchecked(
            &gpu.client,
            gpu.units(rows),
            cube(),
            partial.arg(),
            log_sums.arg(),
            losses.arg(),
            rows,
            pieces,
        );
    }

    node.finish(gpu.tensor(losses, [rows]), move |upstream, outgoing| {
        let upstream = Buffer::from(upstream);
        let mut x_gradient = outgoing.take_earlier(x_port).map(Matrix::own);
        for Run { weight, bias, padded, logits, first_class } in runs {
            let strips = rows.div_ceil(STRIP);
            let terms = Terms::empty(&gpu, 1, strips, logits.columns);
            // SAFETY: as above, and `terms` has the pitch of the logits.
            unsafe {
                logits_to_gradient::launch_unchecked(
                    &gpu.client,
                    gpu.units(strips * logits.vectors()),
                    cube(),
                    x.vector_size(),
                    logits.arg(),
                    bias.arg(),
                    targets.arg(),
                    log_sums.arg(),
                    upstream.arg(),
                    terms.matrix.arg(),
                    logits.extent(),
                    first_class,
                    gpu.is_cuda(),
                    x.element(),
                );
            }
            terms.add_to([bias.gradient(outgoing)]);
            if let Some(gradient) = weight.gradient(outgoing) {
                add_to_gradient(logits.transposed(), x.operand(), &gradient);
            }
            if x_port.is_tracked {
                x_gradient = Some(product(logits.operand(), padded.operand(), x_gradient));
            }
        }
        if let Some(gradient) = x_gradient {
            outgoing.give(x_port, gradient.into_tensor());
        }
    })
}

/// A warp takes one piece of `BATCH` rows. It also leaves each target's logit in `picked`.
#[cube(launch_unchecked)]
fn log_sum_pieces<E: Float, N: Size>(
    logits: &[Vector<E, N>],
    bias: &Values,
    targets: &[u32],
    partial: &mut [f32],
    picked: &mut [f32],
    extent: Extent,
    first_class: usize,
    first_piece: usize,
    #[comptime] is_cuda: bool,
    #[define(E)] _element: ElemType,
) {
    let mut exchange = Exchange::new(UNITS, is_cuda);
    let pieces = (extent.columns + PIECE - 1) / PIECE;
    let (warp, lane) = (ABSOLUTE_POS / WARP, ABSOLUTE_POS % WARP);
    let (top, piece) = (warp / pieces * BATCH, warp % pieces);
    let end = min((piece + 1) * PIECE, extent.columns);
    let mut most = Array::<f32>::new(BATCH);
    let mut sums = Array::<f32>::new(BATCH);
    #[unroll]
    for step in 0..BATCH {
        most[step] = LOWEST;
        sums[step] = 0.0f32;
    }
    for first in range_stepped(piece * PIECE + lane * N::value(), end, WARP * N::value()) {
        let batch = load_batch(logits, &extent, top, first / N::value());
        let offset = bias.vector::<N>(first, extent.columns);
        #[unroll]
        for step in 0..BATCH {
            let mut x = Vector::<f32, N>::cast_from(batch[step]) + offset;
            let mut new_most = most[step];
            #[unroll]
            for k in 0..N::value() {
                x.insert(k, select(first + k < end, x.extract(k), LOWEST));
                new_most = max(new_most, x.extract(k));
            }
            let mut sum = sums[step] * exp(most[step] - new_most, is_cuda);
            #[unroll]
            for k in 0..N::value() {
                sum += exp(x.extract(k) - new_most, is_cuda);
            }
            most[step] = new_most;
            sums[step] = sum;
        }
    }
    #[unroll]
    for step in 0..BATCH {
        let row = top + step;
        let highest = exchange.max(most[step], 5u32);
        let sum = exchange.warp_sum(sums[step] * exp(most[step] - highest, is_cuda));
        if lane == 0 && row < extent.rows {
            partial[(first_piece + piece) * extent.rows + row] = highest + sum.ln();
            let class = targets[row] as usize;
            if class >= first_class + piece * PIECE && class < first_class + end {
                let column = class - first_class;
                let around = logits[row * extent.vectors + column / N::value()];
                // An index known only at run time would move the vector out of registers.
                #[unroll]
                for k in 0..N::value() {
                    if column % N::value() == k {
                        picked[row] = f32::cast_from(around.extract(k)) + bias.at(column);
                    }
                }
            }
        }
    }
}

/// Replaces each target's logit in `losses` with its loss.
#[cube(launch_unchecked)]
fn join_pieces(
    partial: &[f32],
    log_sums: &mut [f32],
    losses: &mut [f32],
    rows: usize,
    pieces: usize,
) {
    if ABSOLUTE_POS < rows {
        let mut most = partial[ABSOLUTE_POS];
        for piece in 1..pieces {
            most = max(most, partial[piece * rows + ABSOLUTE_POS]);
        }
        let mut sum = 0.0f32;
        for piece in 0..pieces {
            sum += (partial[piece * rows + ABSOLUTE_POS] - most).exp();
        }
        let log_sum = most + sum.ln();
        log_sums[ABSOLUTE_POS] = log_sum;
        losses[ABSOLUTE_POS] = log_sum - losses[ABSOLUTE_POS];
    }
}

#[cube(launch_unchecked)]
fn logits_to_gradient<E: Float, N: Size>(
    logits: &mut [Vector<E, N>],
    bias: &Values,
    targets: &[u32],
    log_sums: &[f32],
    upstream: &[f32],
    terms: &mut [Vector<f32, N>],
    extent: Extent,
    first_class: usize,
    #[comptime] is_cuda: bool,
    #[define(E)] _element: ElemType,
) {
    let (top, vector) = (ABSOLUTE_POS / extent.vectors * STRIP, ABSOLUTE_POS % extent.vectors);
    if top >= extent.rows {
        terminate!();
    }
    let offset = bias.vector::<N>(vector * N::value(), extent.columns);
    let class = first_class + vector * N::value();
    let mut sum = Vector::<f32, N>::zeroed();
    for first in range_stepped(top, min(top + STRIP, extent.rows), BATCH) {
        let batch = load_batch(&*logits, &extent, first, vector);
        #[unroll]
        for step in 0..BATCH {
            let row = first + step;
            if row < extent.rows {
                let (log_sum, weight, target) =
                    (log_sums[row], upstream[row], targets[row] as usize);
                let mut g = Vector::<f32, N>::cast_from(batch[step]) + offset;
                #[unroll]
                for k in 0..N::value() {
                    let probability = exp(g.extract(k) - log_sum, is_cuda);
                    g.insert(
                        k,
                        weight * select(class + k == target, probability - 1.0f32, probability),
                    );
                }
                sum += g;
                logits[row * extent.vectors + vector] = Vector::cast_from(g);
            }
        }
    }
    terms[ABSOLUTE_POS] = sum;
}
