//! Matrix products with f32 sums: cuBLAS on CUDA, and burn's kernels on WGPU.

#[cfg(feature = "cuda")]
mod cublas;

use burn::tensor::DType;
use burn_cubecl::kernel::matmul::{MatmulStrategy, matmul};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::device::cube;
use super::matrix::Matrix;
use super::parameter::Span;
use super::sums;

#[derive(Clone, Copy)]
pub(super) struct Operand<'a> {
    matrix: &'a Matrix,
    is_transposed: bool,
}

impl Matrix {
    pub(super) fn operand(&self) -> Operand<'_> {
        Operand { matrix: self, is_transposed: false }
    }

    pub(super) fn transposed(&self) -> Operand<'_> {
        self.operand().transposed_if(true)
    }
}

impl Operand<'_> {
    pub(super) fn transposed_if(self, is_transposed: bool) -> Self {
        Self { is_transposed, ..self }
    }

    fn shape(self) -> [usize; 2] {
        let Matrix { rows, columns, .. } = *self.matrix;
        if self.is_transposed { [columns, rows] } else { [rows, columns] }
    }

    fn tensor(self) -> CubeTensor {
        let mut tensor = self.matrix.clone().into_tensor();
        if self.is_transposed {
            tensor.meta.swap(0, 1);
        }
        tensor
    }
}

/// `left · right`, added to `sum` if there is one.
pub(super) fn product(left: Operand, right: Operand, sum: Option<Matrix>) -> Matrix {
    #[cfg(feature = "cuda")]
    if left.matrix.gpu.is_cuda() {
        let adds = sum.is_some();
        let out = sum.unwrap_or_else(|| room_for(left, right, left.matrix.dtype));
        cublas::multiply(left, right, cublas::Place::of(&out), adds);
        return out;
    }
    let out = by_burn(left, right, left.matrix.dtype);
    sum.map_or(out.clone(), |sum| sums::add(&sum, &out))
}

fn by_burn(left: Operand, right: Operand, dtype: DType) -> Matrix {
    let out = room_for(left, right, dtype);
    let target = Some(out.clone().into_tensor());
    if let Err(cause) = matmul(left.tensor(), right.tensor(), target, MatmulStrategy::Cube, dtype) {
        panic!("this GPU cannot multiply {:?} by {:?}: {cause}", left.shape(), right.shape());
    }
    out
}

fn room_for(left: Operand, right: Operand, dtype: DType) -> Matrix {
    let ([rows, inner], [right_inner, columns]) = (left.shape(), right.shape());
    assert_eq!(inner, right_inner, "input and weight differ in width");
    Matrix::empty(&left.matrix.gpu, rows, columns, dtype)
}

/// `gradient += left · right`. The gradient's padding stays zero.
pub(super) fn add_to_gradient(left: Operand, right: Operand, gradient: &Span) {
    #[cfg(feature = "cuda")]
    if left.matrix.gpu.is_cuda() {
        return cublas::multiply(left, right, cublas::Place::of_gradient(gradient), true);
    }
    let term = by_burn(left, right, DType::F32);
    let gpu = &term.gpu;
    // SAFETY: the gradient has the product's size and pitch from its start.
    unsafe {
        add_term::launch_unchecked(
            &gpu.client,
            gpu.units(term.buffer.len),
            cube(),
            term.arg(),
            gradient.buffer.arg(),
            gradient.start,
            term.buffer.len,
            term.columns,
            term.pitch(),
        );
    }
}

#[cube(launch_unchecked)]
fn add_term(term: &[f32], sum: &mut [f32], start: usize, len: usize, columns: usize, pitch: usize) {
    if ABSOLUTE_POS < len && ABSOLUTE_POS % pitch < columns {
        sum[start + ABSOLUTE_POS] += term[ABSOLUTE_POS];
    }
}
