//! Rows picked by index.

use burn::tensor::Tensor;

use super::buffer::Buffer;
use super::matrix::Matrix;
use super::node::Node;
use super::parameter::Parameter;
use super::rows::{add, copy, sum_of};
use super::simd::{Element, vectorized};
use crate::{Pass, Weight};

pub(crate) fn embedding<T: Element>(table: Weight<2>, ids: &[u32], pass: &Pass) -> Tensor<2> {
    let mut node = Node::new(pass);
    let (table, ids) = (Parameter::new(&mut node, table), ids.to_vec());
    let shape = [ids.len(), table.matrix().columns];
    let output = gather::<f32, T>(table.matrix(), &ids).into_tensor(shape);
    node.finish(output, move |upstream, outgoing| {
        table.add_gradient(outgoing, |sum| scatter(upstream.matrix::<T>(), &ids, sum));
    })
}

pub(crate) fn select_rows<T: Element>(x: Tensor<2>, rows: &[u32], pass: &Pass) -> Tensor<2> {
    let mut node = Node::new(pass);
    let ((x, port), rows) = (node.input(x), rows.to_vec());
    let shape = x.shape();
    let output = gather::<T, T>(x.matrix(), &rows).into_tensor([rows.len(), shape[1]]);
    node.finish(output, move |upstream, outgoing| {
        let mut sum = Buffer::zeroed(shape.num_elements());
        scatter(upstream.matrix::<T>(), &rows, &mut sum);
        outgoing.set(port, sum_of::<f32, T>(&[&sum]), shape);
    })
}

fn gather<S: Element, T: Element>(from: Matrix<S>, indices: &[u32]) -> Buffer<T> {
    let mut out = Buffer::dirty(indices.len() * from.columns);
    vectorized!(|V| for (&index, out) in indices.iter().zip(out.chunks_exact_mut(from.columns)) {
        copy::<V, S, T>(from.row(index as usize), out);
    });
    out
}

/// On one thread, because indices repeat.
fn scatter<T: Element>(from: Matrix<T>, indices: &[u32], sum: &mut [f32]) {
    vectorized!(|V| for (row, &index) in indices.iter().enumerate() {
        add::<V, T>(from.row(row), &mut sum[index as usize * from.columns..][..from.columns]);
    });
}
