//! Rows copied, or picked by index.

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use super::device::{Buffer, cube, element};
use super::matrix::{Extent, Matrix};
use super::node::Node;
use super::parameter::{Parameter, Span};
use crate::{Pass, Weight};

pub(crate) fn embedding(table: Weight<2>, ids: &[u32], pass: &Pass) -> Tensor<2> {
    let mut node = Node::new(pass);
    let (table, ids) = (Parameter::new(&mut node, table), ids.to_vec());
    let output = Matrix::empty(&table.gpu, ids.len(), table.columns, pass.precision().dtype());
    let Span { buffer, start, .. } = &table.span;
    copy_rows(buffer, DType::F32, *start, table.columns, Some(&ids), &output);
    node.finish(output.into_tensor(), move |upstream, outgoing| {
        if let Some(gradient) = table.gradient(outgoing) {
            add_rows(&upstream.into(), &ids, &gradient, DType::F32);
        }
    })
}

pub(crate) fn select_rows(x: Tensor<2>, rows: &[u32], pass: &Pass) -> Tensor<2> {
    let mut node = Node::new(pass);
    let ((x, port), rows) = (node.input(x), rows.to_vec());
    let x = Matrix::from(x);
    let (output, count) = (Matrix::empty(&x.gpu, rows.len(), x.columns, x.dtype), x.rows);
    copy_rows(&x.buffer, x.dtype, 0, x.pitch(), Some(&rows), &output);
    node.finish(output.into_tensor(), move |upstream, outgoing| {
        let upstream = Matrix::from(upstream);
        let earlier = outgoing.take_earlier(port);
        let sum = Matrix::own(earlier.unwrap_or_else(|| {
            Matrix::zeros(&upstream.gpu, count, upstream.columns, upstream.dtype).into_tensor()
        }));
        let all = Span { buffer: sum.buffer.clone(), start: 0, pitch: sum.pitch() };
        add_rows(&upstream, &rows, &all, sum.dtype);
        outgoing.give(port, sum.into_tensor());
    })
}

/// Fills `to` with rows of `from`, which begin at `start` and lie `pitch` apart: all, or `picked`.
pub(super) fn copy_rows(
    from: &Buffer,
    dtype: DType,
    start: usize,
    pitch: usize,
    picked: Option<&[u32]>,
    to: &Matrix,
) {
    let gpu = &to.gpu;
    // SAFETY: the operations have checked their indices.
    unsafe {
        gather_rows::launch_unchecked(
            &gpu.client,
            gpu.units(to.rows * to.vectors()),
            cube(),
            to.vector_size(),
            from.arg(),
            picked.map(|rows| gpu.upload(rows).arg()).into(),
            to.arg(),
            to.extent(),
            start,
            pitch,
            [element(dtype), to.element()],
        );
    }
}

#[cube(launch_unchecked)]
fn gather_rows<S: Float, E: Float, N: Size>(
    from: &[S],
    picked: ComptimeOption<&[u32]>,
    to: &mut [Vector<E, N>],
    extent: Extent,
    start: usize,
    pitch: usize,
    #[define(S, E)] _elements: [ElemType; 2],
) {
    let mut row = ABSOLUTE_POS / extent.vectors;
    if row < extent.rows {
        #[comptime]
        if let ComptimeOption::Some(picked) = picked {
            row = picked[row] as usize;
        }
        let first = ABSOLUTE_POS % extent.vectors * N::value();
        to[ABSOLUTE_POS] = load::<S, E, N>(from, start + row * pitch, first, extent.columns);
    }
}

/// Columns `first..first + N` of the unaligned row at `start`. Those from `columns` on are zero.
#[cube]
pub(super) fn load<S: Float, E: Float, N: Size>(
    from: &[S],
    start: usize,
    first: usize,
    columns: usize,
) -> Vector<E, N> {
    let mut vector = Vector::<E, N>::zeroed();
    #[unroll]
    for k in 0..N::value() {
        let value = E::cast_from(from[start + min(first + k, columns - 1)]);
        vector.insert(k, select(first + k < columns, value, E::from_int(0)));
    }
    vector
}

/// Adds row `i` of `from` to row `targets[i]` of `to`. The host groups the rows by target, so that
/// one unit makes each sum.
fn add_rows(from: &Matrix, targets: &[u32], to: &Span, dtype: DType) {
    let mut pairs: Vec<(u32, u32)> = targets.iter().copied().zip(0..).collect();
    pairs.sort_unstable();
    // Each group's target, first place and end; then the rows in that order.
    let (mut table, mut end) = (Vec::new(), 0);
    for group in pairs.chunk_by(|a, b| a.0 == b.0) {
        table.extend([group[0].0, end, end + group.len() as u32]);
        end += group.len() as u32;
    }
    let (gpu, groups) = (&from.gpu, table.len() / 3);
    table.extend(pairs.iter().map(|pair| pair.1));
    // SAFETY: the operations have checked their indices.
    unsafe {
        scatter_rows::launch_unchecked(
            &gpu.client,
            gpu.units(groups * from.columns),
            cube(),
            from.arg(),
            gpu.upload(&table).arg(),
            to.buffer.arg(),
            groups,
            from.columns,
            from.pitch(),
            to.start,
            to.pitch,
            [from.element(), element(dtype)],
        );
    }
}

#[cube(launch_unchecked)]
fn scatter_rows<S: Float, E: Float>(
    from: &[S],
    table: &[u32],
    to: &mut [E],
    groups: usize,
    columns: usize,
    from_pitch: usize,
    start: usize,
    pitch: usize,
    #[define(S, E)] _elements: [ElemType; 2],
) {
    let group = ABSOLUTE_POS / columns;
    if group < groups {
        let column = ABSOLUTE_POS % columns;
        let at = start + table[3 * group] as usize * pitch + column;
        let end = table[3 * group + 2] as usize;
        let mut sum = f32::cast_from(to[at]);
        // Eight loads at a time, because the commonest word has hundreds of rows.
        for first in range_stepped(table[3 * group + 1] as usize, end, 8usize) {
            #[unroll]
            for step in 0..8usize {
                let row = table[3 * groups + min(first + step, end - 1)] as usize;
                let term = f32::cast_from(from[row * from_pitch + column]);
                sum += select(first + step < end, term, 0.0f32);
            }
        }
        to[at] = E::cast_from(sum);
    }
}
