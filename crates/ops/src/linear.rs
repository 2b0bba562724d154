//! A product with a weight, then bias, activation and dropout.

use burn::tensor::activation::relu;
use burn::tensor::{DType, Tensor};

use crate::dropout::dropped;
use crate::pass::cast;
use crate::profile::Work;
use crate::{Dropout, Pass, Weight, cpu};

/// `dropout(relu(x · weightᵀ + bias))`, of which only the product is required.
pub struct Linear<'a> {
    pub(crate) weight: Weight<'a, 2>,
    pub(crate) is_input_major: bool,
    pub(crate) bias: Option<Weight<'a, 1>>,
    pub(crate) relu: bool,
    pub(crate) dropout: Option<Dropout>,
}

impl<'a> Linear<'a> {
    /// `x · weightᵀ`, for a weight stored `[out, in]` as PyTorch does.
    pub fn new(weight: impl Into<Weight<'a, 2>>) -> Self {
        Self {
            weight: weight.into(),
            is_input_major: false,
            bias: None,
            relu: false,
            dropout: None,
        }
    }

    /// `x · weight`, for a weight stored `[in, out]`.
    pub fn input_major(weight: impl Into<Weight<'a, 2>>) -> Self {
        Self { is_input_major: true, ..Self::new(weight) }
    }

    /// Adds `bias`, `[out]`.
    pub fn bias(self, bias: impl Into<Weight<'a, 1>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Applies a ReLU after the bias.
    pub fn relu(self) -> Self {
        Self { relu: true, ..self }
    }

    /// Applies dropout last.
    pub fn dropout(self, dropout: Option<Dropout>) -> Self {
        Self { dropout, ..self }
    }

    /// `[rows, in]` to `[rows, out]`.
    pub fn apply(self, x: Tensor<2>, pass: &Pass) -> Tensor<2> {
        let x = pass.cast(x);
        let Weight { param, rows } = &self.weight;
        let work = || Work::product(x.dims()[0], rows.len(), param.lazy_shape()[1]);
        let pass = &*pass.doing("linear", work);
        #[cfg(feature = "gpu")]
        if pass.uses_gpu_kernels(&x.device()) {
            return crate::gpu::linear::linear(x, self, pass);
        }
        if pass.uses_cpu_kernels(&x.device()) {
            return cpu::in_precision!(pass, cpu::linear::linear, x, self);
        }
        let weight = self.weight.value(x.dtype());
        let mut y = x.matmul(if self.is_input_major { weight } else { weight.transpose() });
        if let Some(bias) = &self.bias {
            // In f32, so that the bias's gradient is summed in f32.
            y = cast(y, DType::F32) + bias.value(DType::F32).unsqueeze();
        }
        pass.cast(dropped(if self.relu { relu(y) } else { y }, &self.dropout))
    }
}
