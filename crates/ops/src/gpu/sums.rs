//! Sums of matrices, and of the partial sums that kernels leave for a vector's gradient.

use burn::tensor::DType;
use cubecl::prelude::*;

use super::device::{Gpu, UNITS, cube};
use super::matrix::Matrix;
use super::parameter::Span;

pub(super) fn add(left: &Matrix, right: &Matrix) -> Matrix {
    let (sum, gpu) = (left.empty_like(), &left.gpu);
    let count = sum.rows * sum.vectors();
    // SAFETY: the three have one size.
    unsafe {
        add_matrices::launch_unchecked(
            &gpu.client,
            gpu.units(count),
            cube(),
            sum.vector_size(),
            left.arg(),
            right.arg(),
            sum.arg(),
            count,
            sum.element(),
        );
    }
    sum
}

#[cube(launch_unchecked)]
fn add_matrices<E: Float, N: Size>(
    left: &[Vector<E, N>],
    right: &[Vector<E, N>],
    sum: &mut [Vector<E, N>],
    count: usize,
    #[define(E)] _element: ElemType,
) {
    if ABSOLUTE_POS < count {
        sum[ABSOLUTE_POS] = left[ABSOLUTE_POS] + right[ABSOLUTE_POS];
    }
}

/// The columns that one cube sums: a 32-byte sector of each row.
const COLUMNS: usize = 8;

/// Terms of the gradients of one or more vectors. Each vector has `rows` rows, one after the other.
pub(super) struct Terms {
    pub(super) matrix: Matrix,
    rows: usize,
}

impl Terms {
    pub(super) fn empty(gpu: &Gpu, vectors: usize, rows: usize, columns: usize) -> Self {
        Self { matrix: Matrix::empty(gpu, vectors * rows, columns, DType::F32), rows }
    }

    /// Adds each vector's rows to its gradient, where it has one.
    pub(super) fn add_to(&self, gradients: impl IntoIterator<Item = Option<Span>>) {
        let (Self { matrix, rows }, mut sums) = (self, SequenceArg::new());
        let (gpu, mut count) = (&matrix.gpu, 0);
        for (vector, gradient) in gradients.into_iter().enumerate() {
            if let Some(Span { buffer, start, .. }) = gradient {
                sums.push(SumLaunch::new(buffer.arg(), start, vector * rows));
                count += 1;
            }
        }
        if count == 0 {
            return;
        }
        // SAFETY: each gradient has `columns` values from its start.
        unsafe {
            add_column_sums::launch_unchecked(
                &gpu.client,
                gpu.cubes(count * matrix.columns.div_ceil(COLUMNS)),
                cube(),
                matrix.arg(),
                sums,
                *rows,
                matrix.columns,
                matrix.pitch(),
            );
        }
    }
}

#[derive(CubeLaunch, CubeType)]
struct Sum {
    gradient: Box<[f32]>,
    start: usize,
    first_row: usize,
}

#[cube(launch_unchecked)]
fn add_column_sums(
    terms: &[f32],
    sums: &mut Sequence<Sum>,
    rows: usize,
    columns: usize,
    pitch: usize,
) {
    let unit = UNIT_POS as usize;
    let groups = comptime!(UNITS / COLUMNS);
    let cubes = (columns + COLUMNS - 1) / COLUMNS;
    let column = CUBE_POS % cubes * COLUMNS + unit % COLUMNS;
    let mut board = Shared::<[f32]>::new_slice(UNITS);
    #[unroll]
    for vector in 0..sums.len() {
        if CUBE_POS / cubes == vector {
            let target = sums.index_mut(vector);
            let mut sum = 0.0f32;
            for first in range_stepped(unit / COLUMNS, rows, comptime!(8 * groups)) {
                #[unroll]
                for step in 0..8usize {
                    let row = first + step * groups;
                    let term = terms[(target.first_row + min(row, rows - 1)) * pitch + column];
                    sum += select(row < rows, term, 0.0f32);
                }
            }
            board[unit] = sum;
            sync_cube();
            if unit < COLUMNS && column < columns {
                #[unroll]
                for group in 1..groups {
                    sum += board[group * COLUMNS + unit];
                }
                target.gradient[target.start + column] += sum;
            }
        }
    }
}
