//! The newest rows of each lane.

use std::ops::Range;

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::device::cube;
use super::gather::load;
use super::matrix::{Extent, Matrix};
use super::node::{constant, values_of};

pub(crate) fn newest_rows(
    old: Option<Tensor<3>>,
    new: Tensor<3>,
    columns: Range<usize>,
    keep: usize,
) -> Tensor<3> {
    let [lanes, new_rows, width] = new.dims();
    let old_rows = old.as_ref().map_or(0, |old| old.dims()[1]);
    let kept = keep.min(old_rows + new_rows);
    if kept == new_rows && columns.len() == width {
        return new;
    }
    let (old, new) = (old.map(|old| Matrix::from(values_of(old))), Matrix::from(values_of(new)));
    let (gpu, out) = (&new.gpu, Matrix::empty(&new.gpu, lanes * kept, columns.len(), new.dtype));
    // SAFETY: `old` has the lanes of `new` and the width of `out`.
    unsafe {
        keep_newest::launch_unchecked(
            &gpu.client,
            gpu.units(out.rows * out.vectors()),
            cube(),
            out.vector_size(),
            old.map(|old| old.arg()).into(),
            new.arg(),
            out.arg(),
            out.extent(),
            old_rows,
            new_rows,
            kept,
            new.pitch(),
            columns.start,
            out.element(),
        );
    }
    constant(out.into_shape([lanes, kept, columns.len()]))
}

#[cube(launch_unchecked)]
fn keep_newest<E: Float, N: Size>(
    old: ComptimeOption<&[Vector<E, N>]>,
    new: &[E],
    out: &mut [Vector<E, N>],
    extent: Extent,
    old_rows: usize,
    new_rows: usize,
    kept: usize,
    new_pitch: usize,
    first_column: usize,
    #[define(E)] _element: ElemType,
) {
    let (index, vector) = (ABSOLUTE_POS / extent.vectors, ABSOLUTE_POS % extent.vectors);
    let (lane, row) = (index / kept, old_rows + new_rows - kept + index % kept);
    if index >= extent.rows {
        terminate!();
    }
    if row >= old_rows {
        let start = (lane * new_rows + row - old_rows) * new_pitch + first_column;
        out[ABSOLUTE_POS] = load::<E, E, N>(new, start, vector * N::value(), extent.columns);
    } else {
        #[comptime]
        if let ComptimeOption::Some(old) = old {
            out[ABSOLUTE_POS] = old[(lane * old_rows + row) * extent.vectors + vector];
        }
    }
}
