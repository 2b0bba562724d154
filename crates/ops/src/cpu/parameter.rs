//! A kernel's view of a weight: its values, its packed copies and its gradient.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use burn::tensor::DType;

use super::buffer::Buffer;
use super::matmul::{Right, Source, Word};
use super::matrix::Matrix;
use super::node::{InPlace, Node, Outgoing, Port, Values};
use crate::pass::cast;
use crate::weights::lock;
use crate::{Slot, Weight};

#[derive(PartialEq, Eq, Hash)]
struct Layout {
    span: Range<usize>,
    sums_rows: bool,
    word: Word,
}

/// A weight in each layout that products have asked for since it last changed.
#[derive(Default)]
pub(crate) struct PackedCopies(Mutex<HashMap<Layout, Arc<Right>>>);

impl PackedCopies {
    pub(crate) fn clear(&self) {
        lock(&self.0).clear();
    }
}

pub(super) struct Parameter {
    all: Values,
    /// Where the rows in use lie among all the values.
    span: Range<usize>,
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
        let row_len = all.slice::<f32>().len() / all.shape()[0];
        let slot = node.pass.store.as_ref().and_then(|store| store.slot(param.id)).cloned();
        Self { all, span: rows.start * row_len..rows.end * row_len, port, slot }
    }

    pub(super) fn slice(&self) -> &[f32] {
        &self.all.slice()[self.span.clone()]
    }

    pub(super) fn matrix(&self) -> Matrix<'_, f32> {
        Matrix::new(self.slice(), self.all.shape()[1])
    }

    /// The weight as the right operand of a product that sums along its rows or its columns.
    pub(super) fn packed(&self, sums_rows: bool, word: Word) -> Arc<Right> {
        let source =
            if sums_rows { Source::Rows(self.matrix()) } else { Source::Columns(self.matrix()) };
        let pack = || Arc::new(Right::new_parallel(source, word));
        let Some(slot) = &self.slot else { return pack() };
        let layout = Layout { span: self.span.clone(), sums_rows, word };
        // Not locked while packing: a waiting thread may pick up another product of this weight.
        let known = lock(&slot.packed.0).get(&layout).cloned();
        known.unwrap_or_else(|| {
            let packed = pack();
            lock(&slot.packed.0).insert(layout, packed.clone());
            packed
        })
    }

    pub(super) fn is_tracked(&self) -> bool {
        self.port.is_tracked
    }

    /// Lets `add` add to the gradient of the rows in use, unless the weight is frozen.
    pub(super) fn add_gradient(&self, outgoing: &mut Outgoing, add: impl FnOnce(&mut [f32])) {
        match &self.slot {
            _ if !self.is_tracked() => {}
            Some(slot) => {
                slot.with_gradient(|sum| add(&mut InPlace::new(sum).slice()[self.span.clone()]))
            }
            None => {
                let mut fresh = Buffer::zeroed(self.all.slice::<f32>().len());
                add(&mut fresh[self.span.clone()]);
                outgoing.set(self.port, fresh, self.all.shape());
            }
        }
    }
}
