//! burn's GPU tensors as kernels take and return them.

use std::any::{Any, TypeId};

use burn::backend::{BackendTensor, DispatchDevice, DispatchTensorKind};
use burn::tensor::{DType, Device, Tensor};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{Cube, CubeBackend};

use super::gather::copy_rows;
use super::matrix::Matrix;
use super::sums;
use crate::node::{self, Target};

pub(super) type Node<'a> = node::Node<'a, CubeBackend>;
pub(super) type Outgoing = node::Outgoing<CubeBackend>;

/// If a program turns burn's feature `fusion` on, `Cube` is a wrapper whose tensors have no buffers
/// yet, and the references run.
pub(crate) fn has_kernels(device: &Device) -> bool {
    TypeId::of::<Cube>() == TypeId::of::<CubeBackend>()
        && matches!(device.clone().without_autodiff().as_dispatch(), DispatchDevice::Cube(_))
}

/// `value`, if the two types are one.
fn same<From: 'static, To: 'static>(value: From) -> Option<To> {
    (&mut Some(value) as &mut dyn Any).downcast_mut::<Option<To>>()?.take()
}

impl Target for CubeBackend {
    type Values = CubeTensor;

    fn values(tensor: CubeTensor) -> CubeTensor {
        tensor
    }

    fn tensor(values: CubeTensor) -> CubeTensor {
        values
    }

    fn converted(values: CubeTensor, dtype: DType) -> CubeTensor {
        let (shape, from) = (values.meta.shape().clone(), Matrix::from(values));
        let to = Matrix::empty(&from.gpu, from.rows, from.columns, dtype);
        copy_rows(&from.buffer, from.dtype, 0, from.pitch(), None, &to);
        to.into_shape(shape)
    }

    fn from_kind(kind: DispatchTensorKind) -> Option<BackendTensor<Self>> {
        if let DispatchTensorKind::Cube(tensor) = kind { same(tensor) } else { None }
    }

    fn into_kind(tensor: BackendTensor<Self>) -> DispatchTensorKind {
        DispatchTensorKind::Cube(same(tensor).expect("kernels run only without fusion"))
    }

    fn sum(terms: [CubeTensor; 2]) -> CubeTensor {
        let shape = terms[0].meta.shape().clone();
        let [left, right] = terms.map(Matrix::from);
        sums::add(&left, &right).into_shape(shape)
    }
}

pub(super) fn values_of<const D: usize>(tensor: Tensor<D>) -> CubeTensor {
    node::open::<CubeBackend>(tensor.into_dispatch().kind).0
}

pub(super) fn constant<const D: usize>(tensor: CubeTensor) -> Tensor<D> {
    node::constant::<CubeBackend, D>(tensor)
}
