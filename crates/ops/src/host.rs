//! Tensors as slices in main memory.

use std::ops::Deref;

use burn::backend::flex::FlexTensor;
use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{DType, Device, Tensor, TensorData};

use crate::cpu::node::{Values, values_of};
use crate::pass::{cast, is_cpu};

/// A tensor's values as a slice of f32. Those of a CPU tensor are shared, not copied.
#[derive(Clone)]
pub struct HostValues(Values);

impl HostValues {
    /// Reads `tensor`, waiting for its device.
    pub fn of<const D: usize>(tensor: Tensor<D>) -> Self {
        let flat = cast(tensor.without_autodiff(), DType::F32).reshape([-1]);
        Self(if is_cpu(&flat.device()) {
            values_of(flat)
        } else {
            Values(FlexTensor::from_data(flat.into_data()))
        })
    }

    /// The shape and values of each parameter of `model`, in the order in which it visits them.
    pub fn of_parameters(model: &impl Module) -> Vec<(Vec<usize>, Self)> {
        struct Read(Vec<(Vec<usize>, HostValues)>);
        impl ModuleVisitor for Read {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.0.push((param.val().dims().into(), HostValues::of(param.val())));
            }
        }
        let mut read = Read(Vec::new());
        model.visit(&mut read);
        read.0
    }

    /// The values as a flat tensor on `device`.
    pub fn to_tensor(&self, device: &Device) -> Tensor<1> {
        if is_cpu(device) {
            Tensor::from_primitive::<burn::backend::Flex>(self.0.0.clone())
        } else {
            Tensor::from_data(TensorData::new(self.to_vec(), [self.len()]), (device, DType::F32))
        }
    }

    /// The values, to change. They are copied first if anything else shares them.
    pub fn make_mut(&mut self) -> &mut [f32] {
        self.0.slice_mut()
    }
}

impl Deref for HostValues {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.0.slice()
    }
}

impl From<Vec<f32>> for HostValues {
    fn from(values: Vec<f32>) -> Self {
        let shape = [values.len()];
        Self(Values(FlexTensor::from_data(TensorData::new(values, shape))))
    }
}
