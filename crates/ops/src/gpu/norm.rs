//! Dropout, a residual connection and layer normalisation. A warp holds a row in registers.

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use super::device::{UNITS, cube};
use super::dropout::{Mask, dropped, mask, row_key};
use super::matrix::Matrix;
use super::node::Node;
use super::parameter::{Parameter, Values};
use super::sums::Terms;
use super::warp::{Exchange, WARP};
use crate::{Dropout, LayerNorm, Pass};

const WARPS: usize = UNITS / WARP;
/// The rows that a warp takes in the backward pass. More leave fewer terms for gain and bias.
const ROWS_OF_WARP: usize = 4;

/// What a kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Row {
    columns: usize,
    vectors: usize,
    /// The vectors that each unit holds.
    slots: usize,
    is_cuda: bool,
}

pub(crate) fn add_and_norm(
    norm: &LayerNorm,
    x: Tensor<2>,
    branch: Tensor<2>,
    dropout: Option<Dropout>,
    pass: &Pass,
) -> Tensor<2> {
    let mut node = Node::new(pass);
    let ((x, x_port), (branch, branch_port)) = (node.input(x), node.input(branch));
    let [gain, bias] = [&norm.gain, &norm.bias].map(|vector| Parameter::new(&mut node, vector));
    // The kernel replaces the branch with the normalised sum, which the backward pass needs.
    let (x, normalised) = (Matrix::from(x), Matrix::own(branch));
    assert!(gain.rows == x.columns && bias.rows == x.columns, "input and norm differ in width");
    let (gpu, output) = (x.gpu.clone(), x.empty_like());
    let inverse_deviations = gpu.empty(x.rows, DType::F32);
    let (columns, vectors) = (x.columns, x.vectors());
    let row = Row { columns, vectors, slots: vectors.div_ceil(WARP), is_cuda: gpu.is_cuda() };
    // SAFETY: the matrices have one size, and the vectors their width.
    unsafe {
        norm_forward::launch_unchecked(
            &gpu.client,
            gpu.cubes(x.rows.div_ceil(WARPS)),
            cube(),
            x.vector_size(),
            x.arg(),
            normalised.arg(),
            gain.arg(),
            bias.arg(),
            mask(&dropout, &gpu),
            output.arg(),
            inverse_deviations.arg(),
            x.rows,
            norm.epsilon as f32,
            row,
            x.element(),
        );
    }

    node.finish(output.into_tensor(), move |upstream, outgoing| {
        // The kernel replaces it with the gradient of the sum.
        let gradient = Matrix::own(upstream);
        let cubes = gradient.rows.div_ceil(WARPS * ROWS_OF_WARP);
        let terms = Terms::empty(&gpu, 2, cubes, columns);
        // SAFETY: as above, and `terms` has two rows for each cube.
        unsafe {
            norm_backward::launch_unchecked(
                &gpu.client,
                gpu.cubes(cubes),
                cube(),
                gradient.vector_size(),
                gradient.arg(),
                normalised.arg(),
                inverse_deviations.arg(),
                gain.arg(),
                mask(&dropout, &gpu),
                terms.matrix.arg(),
                gradient.rows,
                cubes,
                row,
                gradient.element(),
            );
        }
        terms.add_to([gain.gradient(outgoing), bias.gradient(outgoing)]);
        outgoing.give(x_port, gradient.into_tensor());
        outgoing.give(branch_port, normalised.into_tensor());
    })
}

/// The vector in `slot` of this unit.
#[cube]
fn vector_in(#[comptime] slot: usize) -> usize {
    slot * WARP + UNIT_POS as usize % WARP
}

/// This unit's part of row `at` of `x`, with zeros beyond the last column.
#[cube]
fn load_row<E: Float, N: Size>(
    x: &[Vector<E, N>],
    at: usize,
    #[comptime] row: Row,
) -> Array<Vector<f32, N>> {
    let mut values = Array::new(row.slots);
    #[unroll]
    for slot in 0..row.slots {
        let vector = vector_in(slot);
        let mut value =
            Vector::<f32, N>::cast_from(x[at * row.vectors + min(vector, row.vectors - 1)]);
        if comptime!((slot + 1) * WARP) * N::value() > row.columns {
            #[unroll]
            for k in 0..N::value() {
                let is_inside = vector * N::value() + k < row.columns;
                value.insert(k, select(is_inside, value.extract(k), 0.0f32));
            }
        }
        values[slot] = value;
    }
    values
}

#[cube]
fn dropped_vector<N: Size>(
    mask: &Mask,
    x: Vector<f32, N>,
    key: u32,
    vector: usize,
) -> Vector<f32, N> {
    let mut y = x;
    #[unroll]
    for k in 0..N::value() {
        y.insert(k, dropped(mask, x.extract(k), key, vector * N::value() + k));
    }
    y
}

#[cube]
fn total<N: Size>(x: Vector<f32, N>) -> f32 {
    let mut sum = x.extract(0usize);
    #[unroll]
    for k in 1..N::value() {
        sum += x.extract(k);
    }
    sum
}

#[cube(launch_unchecked)]
fn norm_forward<E: Float, N: Size>(
    x: &[Vector<E, N>],
    branch: &mut [Vector<E, N>],
    gain: &Values,
    bias: &Values,
    mask: &Mask,
    output: &mut [Vector<E, N>],
    inverse_deviations: &mut [f32],
    rows: usize,
    epsilon: f32,
    #[comptime] row: Row,
    #[define(E)] _element: ElemType,
) {
    let mut exchange = Exchange::new(UNITS, row.is_cuda);
    let share = comptime!(1.0 / row.columns as f32);
    // Spare warps repeat the last row and store nothing, because all take part in the sums.
    let at = min(ABSOLUTE_POS / WARP, rows - 1);
    let (mut sums, terms) = (load_row(x, at, row), load_row(&*branch, at, row));
    let key = row_key(mask, at);
    let mut sum = 0.0f32;
    #[unroll]
    for slot in 0..row.slots {
        sums[slot] += dropped_vector(mask, terms[slot], key, vector_in(slot));
        sum += total(sums[slot]);
    }
    let mean = exchange.warp_sum(sum) * share;
    let mut squares = 0.0f32;
    #[unroll]
    for slot in 0..row.slots {
        let mut centred = sums[slot];
        #[unroll]
        for k in 0..N::value() {
            let is_inside = vector_in(slot) * N::value() + k < row.columns;
            centred.insert(k, select(is_inside, centred.extract(k) - mean, 0.0f32));
        }
        sums[slot] = centred;
        squares += total(centred * centred);
    }
    let inverse = 1.0f32 / (exchange.warp_sum(squares) * share + epsilon).sqrt();
    #[unroll]
    for slot in 0..row.slots {
        let vector = vector_in(slot);
        if ABSOLUTE_POS / WARP < rows && vector < row.vectors {
            let (first, len) = (vector * N::value(), row.columns.runtime());
            let normalised = sums[slot] * Vector::new(inverse);
            let y = normalised * gain.vector::<N>(first, len) + bias.vector::<N>(first, len);
            branch[at * row.vectors + vector] = Vector::cast_from(normalised);
            output[at * row.vectors + vector] = Vector::cast_from(y);
            if vector == 0 {
                inverse_deviations[at] = inverse;
            }
        }
    }
}

/// Replaces `gradient` with that of the residual, and `normalised` with that of the branch.
#[cube(launch_unchecked)]
fn norm_backward<E: Float, N: Size>(
    gradient: &mut [Vector<E, N>],
    normalised: &mut [Vector<E, N>],
    inverse_deviations: &[f32],
    gain: &Values,
    mask: &Mask,
    terms: &mut [Vector<f32, N>],
    rows: usize,
    cubes: usize,
    #[comptime] row: Row,
    #[define(E)] _element: ElemType,
) {
    let mut exchange = Exchange::new(UNITS, row.is_cuda);
    let share = comptime!(1.0 / row.columns as f32);
    let mut gains = Array::<Vector<f32, N>>::new(row.slots);
    // The gain's gradient, then the bias's.
    let mut sums = Array::<Vector<f32, N>>::new(comptime!(2 * row.slots));
    #[unroll]
    for slot in 0..row.slots {
        gains[slot] = gain.vector::<N>(vector_in(slot) * N::value(), row.columns.runtime());
        sums[slot] = Vector::zeroed();
        sums[comptime!(row.slots + slot)] = Vector::zeroed();
    }
    for step in 0..ROWS_OF_WARP {
        let wanted = ABSOLUTE_POS / WARP * ROWS_OF_WARP + step;
        let at = min(wanted, rows - 1);
        let (upstream, x) = (load_row(&*gradient, at, row), load_row(&*normalised, at, row));
        let (key, inverse) = (row_key(mask, at), Vector::new(inverse_deviations[at]));
        let mut sum = 0.0f32;
        let mut along = 0.0f32;
        #[unroll]
        for slot in 0..row.slots {
            let g = upstream[slot] * gains[slot];
            sum += total(g);
            along += total(g * x[slot]);
        }
        let mean = Vector::new(exchange.warp_sum(sum) * share);
        let slope = Vector::new(exchange.warp_sum(along) * share);
        #[unroll]
        for slot in 0..row.slots {
            let vector = vector_in(slot);
            if wanted < rows && vector < row.vectors {
                sums[slot] += upstream[slot] * x[slot];
                sums[comptime!(row.slots + slot)] += upstream[slot];
                let g = (upstream[slot] * gains[slot] - mean - x[slot] * slope) * inverse;
                gradient[at * row.vectors + vector] = Vector::cast_from(g);
                normalised[at * row.vectors + vector] =
                    Vector::cast_from(dropped_vector(mask, g, key, vector));
            }
        }
    }

    let unit = UNIT_POS as usize;
    let mut board = Shared::<[Vector<f32, N>]>::new_slice(UNITS);
    #[unroll]
    for index in 0..comptime!(2 * row.slots) {
        board[unit] = sums[index];
        sync_cube();
        let vector = vector_in(comptime!(index % row.slots));
        if unit < WARP && vector < row.vectors && CUBE_POS < cubes {
            let mut sum = board[unit];
            #[unroll]
            for warp in 1..WARPS {
                sum += board[warp * WARP + unit];
            }
            terms[(comptime!(index / row.slots) * cubes + CUBE_POS) * row.vectors + vector] = sum;
        }
        sync_cube();
    }
}
