//! What a GPU keeps beside a weight, in padded rows so that products can use it directly.

use std::sync::Mutex;

use burn::tensor::{DType, Tensor};

use super::device::{Buffer, Gpu};
use super::gather::copy_rows;
use super::matrix::Matrix;
use super::node::{constant, values_of};
use crate::Slot;
use crate::weights::lock;

#[derive(Default)]
pub(crate) struct Resident {
    /// The weight in the precision of the last pass. The optimizer keeps it current.
    pub(super) copy: Mutex<Option<Matrix>>,
    /// The slot's gradient, while it is not lent out flat. Its padding is zero.
    gradient: Mutex<Option<Matrix>>,
}

impl Resident {
    pub(crate) fn drop_copy(&self) {
        *lock(&self.copy) = None;
    }

    pub(crate) fn drop_gradient(&self) {
        *lock(&self.gradient) = None;
    }

    /// The gradient with no padding, if it is here.
    pub(crate) fn take_gradient(&self) -> Option<Tensor<1>> {
        let gradient = lock(&self.gradient).take()?;
        Some(constant::<2>(gradient.into_tensor()).reshape([-1]))
    }
}

/// A weight as a matrix. A vector is one row.
pub(super) fn rows_and_columns(shape: &[usize]) -> [usize; 2] {
    let rows = if shape.len() > 1 { shape[0] } else { 1 };
    [rows, shape.iter().product::<usize>() / rows]
}

/// The f32 `values` of a weight of this `shape`, in padded rows of `dtype`.
fn pad(gpu: &Gpu, values: &Buffer, shape: &[usize], dtype: DType) -> Matrix {
    let [rows, columns] = rows_and_columns(shape);
    let padded = Matrix::empty(gpu, rows, columns, dtype);
    copy_rows(values, DType::F32, 0, columns, None, &padded);
    padded
}

impl Slot {
    pub(super) fn padded_copy(&self, gpu: &Gpu, values: &Buffer, dtype: DType) -> Matrix {
        let mut copy = lock(&self.resident.copy);
        copy.take_if(|copy| copy.dtype != dtype);
        copy.get_or_insert_with(|| self.lasting(|| pad(gpu, values, &self.shape, dtype))).clone()
    }

    pub(super) fn padded_gradient(&self) -> Matrix {
        let mut flat = lock(&self.gradient);
        let make = || {
            let (gpu, [rows, columns]) = (Gpu::at(&self.device), rows_and_columns(&self.shape));
            let flat = flat.take().map(|flat| Buffer::from(values_of(flat)));
            self.lasting(|| match &flat {
                Some(flat) => pad(&gpu, flat, &self.shape, DType::F32),
                None => Matrix::zeros(&gpu, rows, columns, DType::F32),
            })
        };
        lock(&self.resident.gradient).get_or_insert_with(make).clone()
    }
}
