//! Dropout, alone and as a part of other kernels.

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::buffer::Buffer;
use super::matrix::Matrix;
use super::node::Node;
use super::rows::TASK_ROWS;
use super::simd::{Element, Vector, steps, vectorized};
use crate::{Dropout, Pass};

/// The dropout of one row, or none.
#[derive(Clone, Copy)]
pub(super) struct RowMask {
    key: u32,
    threshold: u32,
    scale: f32,
}

impl RowMask {
    #[inline(always)]
    pub(super) fn new(dropout: &Option<Dropout>, row: usize) -> Self {
        match dropout {
            Some(dropout) => Self {
                key: dropout.row_key(row),
                threshold: dropout.threshold,
                scale: dropout.scale,
            },
            None => Self { key: 0, threshold: 0, scale: 1.0 },
        }
    }

    /// Applies dropout to `values`, which start at `column`.
    #[inline(always)]
    pub(super) fn apply<V: Vector>(self, values: V, column: usize) -> V {
        if self.threshold == 0 {
            return values;
        }
        (values * V::splat(self.scale)).keep_drawn(self.key, column as u32, self.threshold)
    }
}

pub(crate) fn scale_and_drop<T: Element>(
    x: Tensor<2>,
    scale: f32,
    dropout: Option<Dropout>,
    pass: &Pass,
) -> Tensor<2> {
    let mut node = Node::new(pass);
    let (x, port) = node.input(x);
    let output = masked::<T>(x.matrix(), scale, &dropout).into_tensor(x.shape());
    node.finish(output, move |upstream, outgoing| {
        outgoing.set(port, masked::<T>(upstream.matrix(), scale, &dropout), upstream.shape());
    })
}

fn masked<T: Element>(x: Matrix<T>, scale: f32, dropout: &Option<Dropout>) -> Buffer<T> {
    let mut out = Buffer::<T>::dirty(x.rows * x.columns);
    out.par_chunks_mut(x.columns).enumerate().with_min_len(TASK_ROWS).for_each(|(row, out)| {
        let (x, mask) = (x.row(row), RowMask::new(dropout, row));
        vectorized!(|V| for i in steps(x.len()) {
            mask.apply(V::load(&x[i..]) * V::splat(scale), i).store(&mut out[i..]);
        })
    });
    out
}
