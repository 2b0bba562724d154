//! Activations on a GPU: rows that start at aligned addresses, whatever their width.

use burn::tensor::{DType, Shape, Tensor};
use burn_cubecl::tensor::CubeTensor;
use burn_std::Metadata;
use cubecl::prelude::*;

use super::device::{Buffer, Gpu, element};
use super::gather::copy_rows;
use super::node::Node;
use crate::Pass;

/// The values from one row to the next. The padding holds anything, NaN included.
pub(super) fn pitch_of(columns: usize) -> usize {
    columns.next_multiple_of(16)
}

/// The last dimension of a tensor as columns, all others as rows. A clone is the same memory.
#[derive(Clone)]
pub(super) struct Matrix {
    pub(super) gpu: Gpu,
    pub(super) buffer: Buffer,
    pub(super) dtype: DType,
    pub(super) rows: usize,
    pub(super) columns: usize,
}

/// The size of a [`Matrix`], for a kernel.
#[derive(CubeLaunch, CubeType, Clone, Copy)]
pub(super) struct Extent {
    pub(super) rows: usize,
    pub(super) columns: usize,
    /// The vectors from one row to the next.
    pub(super) vectors: usize,
}

impl Matrix {
    pub(super) fn empty(gpu: &Gpu, rows: usize, columns: usize, dtype: DType) -> Self {
        let buffer = gpu.empty(rows * pitch_of(columns), dtype);
        Self { gpu: gpu.clone(), buffer, dtype, rows, columns }
    }

    pub(super) fn zeros(gpu: &Gpu, rows: usize, columns: usize, dtype: DType) -> Self {
        let buffer = gpu.zeros(rows * pitch_of(columns), dtype);
        Self { gpu: gpu.clone(), buffer, dtype, rows, columns }
    }

    /// `tensor` for a kernel to change, copied first if another tensor shares its memory.
    pub(super) fn own(tensor: CubeTensor) -> Self {
        let matrix = Self::from(tensor);
        if matrix.buffer.handle.can_mut() {
            return matrix;
        }
        let copy = matrix.empty_like();
        copy_rows(&matrix.buffer, matrix.dtype, 0, matrix.pitch(), None, &copy);
        copy
    }

    /// `rows` rows from `first` on, unless the device cannot bind memory at that offset.
    pub(super) fn view(self, first: usize, rows: usize) -> Option<Self> {
        let offset = (first * self.pitch() * self.dtype.size()) as u64;
        let can_bind = self.gpu.is_cuda()
            || offset.is_multiple_of(self.gpu.client.properties().memory.alignment);
        let len = rows * self.pitch();
        let buffer = Buffer { handle: self.buffer.handle.offset_start(offset), len };
        can_bind.then_some(Self { buffer, rows, ..self })
    }

    pub(super) fn empty_like(&self) -> Self {
        Self::empty(&self.gpu, self.rows, self.columns, self.dtype)
    }

    /// The values from one row to the next.
    pub(super) fn pitch(&self) -> usize {
        pitch_of(self.columns)
    }

    /// The values that a unit loads at once: 16 bytes, or WGSL's longest vector.
    pub(super) fn vector_size(&self) -> usize {
        if self.gpu.is_cuda() { 16 / self.dtype.size() } else { 4 }
    }

    /// The vectors from one row to the next.
    pub(super) fn vectors(&self) -> usize {
        self.pitch() / self.vector_size()
    }

    pub(super) fn element(&self) -> ElemType {
        element(self.dtype)
    }

    pub(super) fn extent(&self) -> ExtentLaunch {
        ExtentLaunch::new(self.rows, self.columns, self.vectors())
    }

    pub(super) fn arg(&self) -> BufferArg {
        self.buffer.arg()
    }

    pub(super) fn into_tensor(self) -> CubeTensor {
        let shape = [self.rows, self.columns];
        self.into_shape(shape)
    }

    pub(super) fn into_shape(self, shape: impl Into<Shape>) -> CubeTensor {
        let shape = shape.into();
        let layout = Metadata::new(shape.clone(), padded_strides(&shape));
        CubeTensor::new(self.gpu.client, self.buffer.handle, layout, self.gpu.device, self.dtype)
    }
}

fn padded_strides(shape: &[usize]) -> Vec<usize> {
    let mut strides = vec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        let is_last = axis + 1 == shape.len();
        strides[axis - 1] =
            strides[axis] * if is_last { pitch_of(shape[axis]) } else { shape[axis] };
    }
    strides
}

impl From<CubeTensor> for Matrix {
    /// Copies only a tensor that is laid out in another way.
    fn from(tensor: CubeTensor) -> Self {
        let (gpu, dtype, shape) = (Gpu::of(&tensor), tensor.dtype, tensor.meta.shape());
        let columns = shape[shape.num_dims() - 1];
        let rows = shape.num_elements() / columns;
        let len = rows * pitch_of(columns);
        let mut axes = shape.iter().zip(tensor.meta.strides().iter()).zip(padded_strides(shape));
        if axes.all(|((&size, &stride), padded)| size == 1 || stride == padded)
            && tensor.handle.size_in_used() as usize >= len * dtype.size()
            && tensor.handle.offset_start.unwrap_or(0).is_multiple_of(16)
        {
            return Self {
                gpu,
                buffer: Buffer { handle: tensor.handle, len },
                dtype,
                rows,
                columns,
            };
        }
        let padded = Self::empty(&gpu, rows, columns, dtype);
        copy_rows(&tensor.into(), dtype, 0, columns, None, &padded);
        padded
    }
}

pub(crate) fn regroup<const FROM: usize, const TO: usize>(
    x: Tensor<FROM>,
    shape: [usize; TO],
    pass: &Pass,
) -> Tensor<TO> {
    let (mut node, before) = (Node::new(pass), x.dims());
    let (x, port) = node.input(x);
    node.finish(Matrix::from(x).into_shape(shape), move |upstream, outgoing| {
        outgoing.give(port, Matrix::from(upstream).into_shape(before));
    })
}
