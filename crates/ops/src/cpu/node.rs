//! burn's Flex tensors as CPU kernels take and return them.

use burn::backend::flex::FlexTensor;
use burn::backend::{BackendTensor, DispatchTensorKind, Flex};
use burn::tensor::{DType, Shape, Tensor};

use super::buffer::Buffer;
use super::matrix::Matrix;
use super::rows::sum_of;
use super::simd::Element;
use super::with_element;
pub(super) use crate::node::Port;
use crate::node::{self, Target};

pub(super) type Node<'a> = node::Node<'a, Flex>;
pub(super) type Outgoing = node::Outgoing<Flex>;

/// A tensor's values, in row-major order.
#[derive(Clone)]
pub(crate) struct Values(pub(crate) FlexTensor);

impl Values {
    pub(super) fn new(tensor: FlexTensor) -> Self {
        Self(if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() })
    }

    pub(super) fn shape(&self) -> Shape {
        self.0.layout().shape().clone()
    }

    pub(crate) fn slice<T: Element>(&self) -> &[T] {
        self.0.as_slice().expect("the tensor is contiguous and has the pass's type")
    }

    pub(crate) fn slice_mut(&mut self) -> &mut [f32] {
        let (start, end) = self.0.layout().contiguous_offsets().expect("made contiguous");
        &mut self.0.storage_mut()[start..end]
    }

    /// The last dimension as columns, all others as rows.
    pub(super) fn matrix<T: Element>(&self) -> Matrix<'_, T> {
        let shape = self.0.layout().shape();
        Matrix::new(self.slice(), shape[shape.num_dims() - 1])
    }
}

impl Outgoing {
    pub(super) fn set<T: Element>(&mut self, port: Port, gradient: Buffer<T>, shape: Shape) {
        self.give(port, gradient.into_tensor(shape));
    }
}

impl Target for Flex {
    type Values = Values;

    fn values(tensor: FlexTensor) -> Values {
        Values::new(tensor)
    }

    fn tensor(values: Values) -> FlexTensor {
        values.0
    }

    fn converted(values: Values, to: DType) -> FlexTensor {
        let shape = values.shape();
        match to {
            DType::F32 => with_element!(values.0.dtype(), |T| {
                sum_of::<T, f32>(&[values.slice()]).into_tensor(shape)
            }),
            _ => with_element!(to, |T| sum_of::<f32, T>(&[values.slice()]).into_tensor(shape)),
        }
    }

    fn from_kind(kind: DispatchTensorKind) -> Option<BackendTensor<Self>> {
        if let DispatchTensorKind::Flex(tensor) = kind { Some(tensor) } else { None }
    }

    fn into_kind(tensor: BackendTensor<Self>) -> DispatchTensorKind {
        DispatchTensorKind::Flex(tensor)
    }

    fn sum(terms: [FlexTensor; 2]) -> FlexTensor {
        let terms = terms.map(Values::new);
        with_element!(terms[0].0.dtype(), |T| {
            sum_of::<T, T>(&terms.each_ref().map(Values::slice)).into_tensor(terms[0].shape())
        })
    }
}

/// The values of a tensor outside autodiff, lent for changing in place.
pub(super) struct InPlace<'a> {
    home: &'a mut Tensor<1>,
    values: Values,
}

/// The values of a CPU tensor outside autodiff.
pub(crate) fn values_of<const D: usize>(tensor: Tensor<D>) -> Values {
    Values::new(tensor.try_into_primitive::<Flex>().expect("a CPU tensor outside autodiff"))
}

impl<'a> InPlace<'a> {
    pub(super) fn new(home: &'a mut Tensor<1>) -> Self {
        // Moved out, because Flex copies a tensor that is changed while a clone of it lives.
        let empty = Tensor::from_primitive::<Flex>(FlexTensor::zeros(Shape::new([0]), DType::F32));
        let values = values_of(std::mem::replace(home, empty));
        Self { home, values }
    }

    pub(super) fn slice(&mut self) -> &mut [f32] {
        self.values.slice_mut()
    }
}

impl Drop for InPlace<'_> {
    fn drop(&mut self) {
        *self.home = Tensor::from_primitive::<Flex>(self.values.0.clone());
    }
}
