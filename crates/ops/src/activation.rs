//! Smooth activation functions.

use burn::tensor::activation::{gelu, sigmoid};
use burn::tensor::{DType, Tensor};

use crate::pass::cast;
use crate::profile::Work;
use crate::{Pass, cpu};

/// A function applied to each value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `x · Φ(x)`, with `Φ` the normal distribution function (Hendrycks and Gimpel 2016).
    Gelu,
    /// That paper's approximation of it by a hyperbolic tangent.
    GeluTanh,
    /// The hyperbolic tangent.
    Tanh,
}

/// [`Activation::GeluTanh`] is `x · sigmoid(x · (a + b · x²))`.
pub(crate) const GELU_TANH: [f32; 2] = [1.595_769, 0.071_354_814];
/// For `x ≥ 0` and `t = 1 / (1 + TAIL_SCALE · x)`, `1 − Φ(x)` is within 1e-7 of the normal density
/// times `t` times a polynomial in `t` (Abramowitz and Stegun, 26.2.17). Highest power first.
pub(crate) const TAIL_POLYNOMIAL: [f32; 5] =
    [1.330_274_4, -1.821_256, 1.781_477_9, -0.356_563_78, 0.319_381_53];
pub(crate) const TAIL_SCALE: f32 = 0.231_641_9;
/// The normal density at 0.
pub(crate) const PEAK_DENSITY: f32 = 0.398_942_3;

impl Activation {
    /// `[rows, width]` to the same.
    pub fn apply(self, x: Tensor<2>, pass: &Pass) -> Tensor<2> {
        let x = pass.cast(x);
        let pass = &*pass.doing("activation", || Work::passes(2.0, &x));
        #[cfg(feature = "gpu")]
        if pass.uses_gpu_kernels(&x.device()) {
            return crate::gpu::activation::activate(x, self, pass);
        }
        if pass.uses_cpu_kernels(&x.device()) {
            return cpu::in_precision!(pass, cpu::activation::activate, x, self);
        }
        let (x, [a, b]) = (cast(x, DType::F32), GELU_TANH);
        pass.cast(match self {
            Self::Gelu => gelu(x),
            Self::GeluTanh => sigmoid((x.clone().square() * b + a) * x.clone()) * x,
            Self::Tanh => x.tanh(),
        })
    }
}
