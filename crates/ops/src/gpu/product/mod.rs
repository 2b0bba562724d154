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
    product_in(left.matrix.dtype, left, right, sum)
}

fn product_in(dtype: DType, left: Operand, right: Operand, sum: Option<Matrix>) -> Matrix {
    let ([rows, inner], [right_inner, columns]) = (left.shape(), right.shape());
    assert_eq!(inner, right_inner, "input and weight differ in width");
    let gpu = &left.matrix.gpu;
    let fresh = || Matrix::empty(gpu, rows, columns, dtype);
    #[cfg(feature = "cuda")]
    if gpu.is_cuda() {
        let adds = sum.is_some();
        let out = sum.unwrap_or_else(fresh);
        cublas::multiply(left, right, cublas::Place::of(&out), adds);
        return out;
    }
    let out = fresh();
    let target = Some(out.clone().into_tensor());
    if let Err(cause) = matmul(left.tensor(), right.tensor(), target, MatmulStrategy::Cube, dtype) {
        panic!("this GPU cannot multiply {rows} × {inner} by {inner} × {columns}: {cause}");
    }
    sum.map_or(out.clone(), |sum| sums::add(&sum, &out))
}

/// `gradient += left · right`.
pub(super) fn add_to_gradient(left: Operand, right: Operand, gradient: &Span) {
    let term = product_in(DType::F32, left, right, None);
    let (gpu, count) = (&term.gpu, term.rows * term.columns);
    // SAFETY: the gradient has the product's size from its start.
    unsafe {
        add_unpadded::launch_unchecked(
            &gpu.client,
            gpu.units(count),
            cube(),
            term.arg(),
            gradient.buffer.arg(),
            gradient.start,
            count,
            term.columns,
            term.pitch(),
        );
    }
}

#[cube(launch_unchecked)]
fn add_unpadded(
    term: &[f32],
    sum: &mut [f32],
    start: usize,
    count: usize,
    columns: usize,
    pitch: usize,
) {
    if ABSOLUTE_POS < count {
        sum[start + ABSOLUTE_POS] += term[ABSOLUTE_POS / columns * pitch + ABSOLUTE_POS % columns];
    }
}
