//! `dropout(relu(scale · x + bias))`, and its gradient.
//!
//! A unit takes one vector of columns down a strip of rows, so that it loads the bias once and sums
//! the bias's gradient in registers.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::device::cube;
use super::dropout::{Mask, dropped, mask, row_key};
use super::matrix::{Extent, Matrix};
use super::node::{Node, Outgoing};
use super::parameter::{Parameter, Values};
use super::sums::Terms;
use crate::{Dropout, Pass};

/// The rows that a unit loads before it stores any, to keep memory busy.
pub(super) const BATCH: usize = 4;
const STRIP: usize = 4 * BATCH;

pub(crate) fn scale_and_drop(
    x: Tensor<2>,
    scale: f32,
    dropout: Option<Dropout>,
    pass: &Pass,
) -> Tensor<2> {
    let mut node = Node::new(pass);
    let (x, port) = node.input(x);
    let epilogue = Epilogue { scale, bias: None, relu: false, dropout };
    let apply = move |x| epilogue.apply(Matrix::own(x)).into_tensor();
    node.finish(apply(x), move |upstream, outgoing| outgoing.give(port, apply(upstream)))
}

pub(super) struct Epilogue {
    pub(super) scale: f32,
    pub(super) bias: Option<Parameter>,
    pub(super) relu: bool,
    pub(super) dropout: Option<Dropout>,
}

impl Epilogue {
    /// Changes `x` in place.
    pub(super) fn apply(&self, x: Matrix) -> Matrix {
        if self.scale == 1.0 && self.bias.is_none() && !self.relu && self.dropout.is_none() {
            return x;
        }
        let gpu = &x.gpu;
        // SAFETY: the bias has a value for each column, and the dropout a key for each row.
        unsafe {
            epilogue::launch_unchecked(
                &gpu.client,
                gpu.units(x.rows.div_ceil(BATCH) * x.vectors()),
                cube(),
                x.vector_size(),
                x.arg(),
                self.bias.as_ref().map(Parameter::arg).into(),
                mask(&self.dropout, gpu),
                x.extent(),
                self.scale,
                self.relu,
                x.element(),
            );
        }
        x
    }

    /// The gradient before an epilogue of scale 1. `output` is needed if it has a ReLU.
    pub(super) fn backward(
        &self,
        upstream: burn_cubecl::tensor::CubeTensor,
        output: Option<Matrix>,
        outgoing: &mut Outgoing,
    ) -> Matrix {
        let changes = self.relu || self.dropout.is_some();
        let x = if changes { Matrix::own(upstream) } else { upstream.into() };
        let bias = self.bias.as_ref().and_then(|bias| bias.gradient(outgoing));
        if !changes && bias.is_none() {
            return x;
        }
        let (gpu, strips) = (&x.gpu, x.rows.div_ceil(STRIP));
        let terms = Terms::empty(gpu, 1, strips, x.columns);
        // A positive output passed both the ReLU and the dropout, so no mask is drawn again.
        let kept_scale = self.dropout.as_ref().map_or(1.0, |dropout| dropout.scale);
        let dropout = self.dropout.clone().filter(|_| !self.relu);
        // SAFETY: `output` has the size of `x`, and `terms` its pitch.
        unsafe {
            epilogue_backward::launch_unchecked(
                &gpu.client,
                gpu.units(strips * x.vectors()),
                cube(),
                x.vector_size(),
                x.arg(),
                output.map(|output| output.arg()).into(),
                mask(&dropout, gpu),
                terms.matrix.arg(),
                x.extent(),
                kept_scale,
                changes,
                x.element(),
            );
        }
        terms.add_to([bias]);
        x
    }
}

/// One vector of rows `first..first + BATCH`. The last row stands in for those beyond it.
#[cube]
pub(super) fn load_batch<E: Float, N: Size>(
    x: &[Vector<E, N>],
    extent: &Extent,
    first: usize,
    vector: usize,
) -> Array<Vector<E, N>> {
    let mut batch = Array::new(BATCH);
    #[unroll]
    for step in 0..BATCH {
        batch[step] = x[min(first + step, extent.rows - 1) * extent.vectors + vector];
    }
    batch
}

#[cube(launch_unchecked)]
fn epilogue<E: Float, N: Size>(
    x: &mut [Vector<E, N>],
    bias: ComptimeOption<Values>,
    mask: &Mask,
    extent: Extent,
    scale: f32,
    #[comptime] relu: bool,
    #[define(E)] _element: ElemType,
) {
    let (first, vector) = (ABSOLUTE_POS / extent.vectors * BATCH, ABSOLUTE_POS % extent.vectors);
    let column = vector * N::value();
    let batch = load_batch(&*x, &extent, first, vector);
    let mut offset = Vector::<f32, N>::zeroed();
    #[comptime]
    if let ComptimeOption::Some(bias) = bias {
        offset = bias.vector::<N>(column, extent.columns);
    }
    #[unroll]
    for step in 0..BATCH {
        let row = first + step;
        if row < extent.rows {
            let key = row_key(mask, row);
            let mut y = Vector::<f32, N>::cast_from(batch[step]);
            #[unroll]
            for k in 0..N::value() {
                let mut value = y.extract(k) * scale + offset.extract(k);
                if relu {
                    // Not `max`, which would hide a NaN from the trainer.
                    value = select(value < 0.0f32, 0.0f32, value);
                }
                y.insert(k, dropped(mask, value, key, column + k));
            }
            x[row * extent.vectors + vector] = Vector::cast_from(y);
        }
    }
}

#[cube(launch_unchecked)]
fn epilogue_backward<E: Float, N: Size>(
    x: &mut [Vector<E, N>],
    rectified: ComptimeOption<&[Vector<E, N>]>,
    mask: &Mask,
    terms: &mut [Vector<f32, N>],
    extent: Extent,
    kept_scale: f32,
    #[comptime] changes: bool,
    #[define(E)] _element: ElemType,
) {
    let (top, vector) = (ABSOLUTE_POS / extent.vectors * STRIP, ABSOLUTE_POS % extent.vectors);
    if top >= extent.rows {
        terminate!();
    }
    let mut sum = Vector::<f32, N>::zeroed();
    for first in range_stepped(top, top + STRIP, BATCH) {
        let batch = load_batch(&*x, &extent, first, vector);
        let mut outputs = Array::<Vector<E, N>>::new(BATCH);
        #[comptime]
        if let ComptimeOption::Some(rectified) = rectified {
            outputs = load_batch(rectified, &extent, first, vector);
        }
        #[unroll]
        for step in 0..BATCH {
            let row = first + step;
            if row < extent.rows {
                let key = row_key(mask, row);
                let mut g = Vector::<f32, N>::cast_from(batch[step]);
                #[unroll]
                for k in 0..N::value() {
                    let mut value = dropped(mask, g.extract(k), key, vector * N::value() + k);
                    if comptime!(rectified.is_some()) {
                        let passed = f32::cast_from(outputs[step].extract(k)) > 0.0f32;
                        value = select(passed, value * kept_scale, 0.0f32);
                    }
                    g.insert(k, value);
                }
                sum += g;
                if changes {
                    x[row * extent.vectors + vector] = Vector::cast_from(g);
                }
            }
        }
    }
    terms[ABSOLUTE_POS] = sum;
}
