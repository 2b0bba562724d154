//! The newest rows of each lane, copied once and on all threads.

use std::ops::Range;

use burn::backend::Flex;
use burn::tensor::Tensor;
use rayon::prelude::*;

use super::buffer::Buffer;
use super::node::values_of;
use super::rows::TASK_ROWS;
use super::simd::Element;
use crate::Pass;

pub(crate) fn newest_rows<T: Element>(
    old: Option<Tensor<3>>,
    new: Tensor<3>,
    columns: Range<usize>,
    keep: usize,
    _: &Pass,
) -> Tensor<3> {
    let ([lanes, new_rows, _], width) = (new.dims(), columns.len());
    let old_rows = old.as_ref().map_or(0, |old| old.dims()[1]);
    let kept = keep.min(old_rows + new_rows);
    let (old, new) = (old.map(values_of), values_of(new));
    let (old, new) = (old.as_ref().map(|old| old.matrix::<T>()), new.matrix::<T>());

    let mut out = Buffer::<T>::dirty(lanes * kept * width);
    out.par_chunks_mut(width).enumerate().with_min_len(TASK_ROWS).for_each(|(index, to)| {
        let (lane, row) = (index / kept, old_rows + new_rows - kept + index % kept);
        to.copy_from_slice(match old {
            Some(old) if row < old_rows => old.row(lane * old_rows + row),
            _ => &new.row(lane * new_rows + row - old_rows)[columns.clone()],
        });
    });
    Tensor::from_primitive::<Flex>(out.into_tensor([lanes, kept, width]))
}
