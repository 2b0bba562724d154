//! A kernel's view of a weight: its values, its padded copies and its gradient.

use std::sync::Arc;

use burn::tensor::{DType, Shape};
use cubecl::prelude::*;

use super::device::{Buffer, Gpu};
use super::gather::copy_rows;
use super::matrix::Matrix;
use super::node::{Node, Outgoing};
use super::resident::rows_and_columns;
use crate::node::Port;
use crate::pass::cast;
use crate::{Slot, Weight};

/// The values of `buffer` from `start` on, in rows that lie `pitch` apart.
#[derive(Clone)]
pub(super) struct Span {
    pub(super) buffer: Buffer,
    pub(super) start: usize,
    pub(super) pitch: usize,
}

/// A [`Span`] that a kernel reads.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Values {
    all: Box<[f32]>,
    start: usize,
}

#[cube]
impl Values {
    pub(super) fn at(&self, index: usize) -> f32 {
        self.all[self.start + index]
    }

    /// `N` values from `first` on. Those from `len` on are zero.
    pub(super) fn vector<N: Size>(&self, first: usize, len: usize) -> Vector<f32, N> {
        let mut vector = Vector::<f32, N>::empty();
        #[unroll]
        for k in 0..N::value() {
            vector.insert(k, select(first + k < len, self.at(min(first + k, len - 1)), 0.0f32));
        }
        vector
    }
}

pub(super) struct Parameter {
    pub(super) gpu: Gpu,
    pub(super) span: Span,
    first_row: usize,
    pub(super) rows: usize,
    pub(super) columns: usize,
    shape: Shape,
    port: Port,
    slot: Option<Arc<Slot>>,
}

impl Parameter {
    pub(super) fn new<'a, const D: usize>(
        node: &mut Node,
        weight: impl Into<Weight<'a, D>>,
    ) -> Self {
        let Weight { param, rows } = weight.into();
        let (all, port) = node.input(cast(param.val(), DType::F32));
        let (gpu, shape) = (Gpu::of(&all), all.meta.shape().clone());
        let columns = shape.num_elements() / shape[0];
        let slot = node.pass.store.as_ref().and_then(|store| store.slot(param.id)).cloned();
        let span = Span { buffer: all.into(), start: rows.start * columns, pitch: columns };
        Self { gpu, span, first_row: rows.start, rows: rows.len(), columns, shape, port, slot }
    }

    pub(super) fn arg(&self) -> ValuesLaunch {
        ValuesLaunch::new(self.span.buffer.arg(), self.span.start)
    }

    /// The rows in use, as an operand of products.
    pub(super) fn padded(&self, dtype: DType) -> Matrix {
        let Self { gpu, span, first_row, rows, columns, .. } = self;
        let whole = self.slot.as_ref().map(|slot| slot.padded_copy(gpu, &span.buffer, dtype));
        whole.and_then(|whole| whole.view(*first_row, *rows)).unwrap_or_else(|| {
            let copy = Matrix::empty(gpu, *rows, *columns, dtype);
            copy_rows(&span.buffer, DType::F32, span.start, span.pitch, None, &copy);
            copy
        })
    }

    /// The gradient of the rows in use, for kernels to add to; `None` if the weight is frozen.
    pub(super) fn gradient(&self, outgoing: &mut Outgoing) -> Option<Span> {
        let whole = match &self.slot {
            _ if !self.port.is_tracked => return None,
            Some(slot) => slot.padded_gradient(),
            None => {
                let [rows, columns] = rows_and_columns(&self.shape);
                let fresh = Matrix::zeros(&self.gpu, rows, columns, DType::F32);
                outgoing.give(self.port, fresh.clone().into_shape(self.shape.clone()));
                fresh
            }
        };
        let pitch = if self.shape.num_dims() > 1 { whole.pitch() } else { 1 };
        Some(Span { buffer: whole.buffer, start: self.first_row * pitch, pitch })
    }
}
