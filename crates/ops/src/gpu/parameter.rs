//! A kernel's view of a weight: its values, its padded copies and its gradient.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use burn::tensor::{DType, Shape};
use cubecl::prelude::*;

use super::device::{Buffer, Gpu};
use super::gather::copy_rows;
use super::matrix::Matrix;
use super::node::{Node, Outgoing};
use crate::node::Port;
use crate::pass::cast;
use crate::weights::lock;
use crate::{Slot, Weight};

/// Each run of a weight's rows that products have asked for since it last changed.
#[derive(Default)]
pub(crate) struct PaddedCopies(Mutex<HashMap<(Range<usize>, DType), Matrix>>);

impl PaddedCopies {
    pub(crate) fn clear(&self) {
        lock(&self.0).clear();
    }
}

/// The f32 values of `buffer` from `start` on, in rows with no padding.
#[derive(Clone)]
pub(super) struct Span {
    pub(super) buffer: Buffer,
    pub(super) start: usize,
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
        let span = Span { buffer: all.into(), start: rows.start * columns };
        Self { gpu, span, rows: rows.len(), columns, shape, port, slot }
    }

    pub(super) fn arg(&self) -> ValuesLaunch {
        ValuesLaunch::new(self.span.buffer.arg(), self.span.start)
    }

    /// The rows in use, as an operand of products.
    pub(super) fn padded(&self, dtype: DType) -> Matrix {
        let Span { buffer, start } = &self.span;
        let pad = || {
            let copy = Matrix::empty(&self.gpu, self.rows, self.columns, dtype);
            copy_rows(buffer, DType::F32, *start, self.columns, None, &copy);
            copy
        };
        let Some(slot) = &self.slot else { return pad() };
        let span = *start..start + self.rows * self.columns;
        lock(&slot.padded.0).entry((span, dtype)).or_insert_with(pad).clone()
    }

    /// The gradient of the rows in use, for kernels to add to; `None` if the weight is frozen.
    pub(super) fn gradient(&self, outgoing: &mut Outgoing) -> Option<Span> {
        let buffer = match &self.slot {
            _ if !self.port.is_tracked => return None,
            Some(slot) => slot.with_gradient(Buffer::in_place),
            None => {
                let fresh = self.gpu.zeros(self.span.buffer.len, DType::F32);
                outgoing.give(self.port, self.gpu.tensor(fresh.clone(), self.shape.clone()));
                fresh
            }
        };
        Some(Span { buffer, start: self.span.start })
    }
}
