//! Dropout, a residual connection and layer normalisation in one pass.

use burn::module::{Module, Param};
use burn::tensor::{DType, Tensor};

use crate::dropout::dropped;
use crate::pass::cast;
use crate::profile::Work;
use crate::{Dropout, Pass, cpu};

/// Layer normalisation with a biased variance and `epsilon` inside the root.
#[derive(Module, Debug)]
pub struct LayerNorm {
    /// `[width]`.
    pub gain: Param<Tensor<1>>,
    /// `[width]`.
    pub bias: Param<Tensor<1>>,
    /// Added to the variance.
    pub epsilon: f64,
}

impl LayerNorm {
    /// `norm(x)`, `[rows, width]`.
    pub fn apply(&self, x: Tensor<2>, pass: &Pass) -> Tensor<2> {
        let nothing = Tensor::zeros(x.dims(), (&x.device(), pass.precision().dtype()));
        self.add_and_norm(x, nothing, None, pass)
    }

    /// `norm(x + dropout(branch))`, all `[rows, width]`.
    pub fn add_and_norm(
        &self,
        x: Tensor<2>,
        branch: Tensor<2>,
        dropout: Option<Dropout>,
        pass: &Pass,
    ) -> Tensor<2> {
        assert_eq!(x.dims(), branch.dims());
        let (x, branch) = (pass.cast(x), pass.cast(branch));
        let pass = &*pass.doing("add and norm", || Work::passes(3.0, &x));
        #[cfg(feature = "gpu")]
        if pass.uses_gpu_kernels(&x.device()) {
            return crate::gpu::norm::add_and_norm(self, x, branch, dropout, pass);
        }
        if pass.uses_cpu_kernels(&x.device()) {
            return cpu::in_precision!(pass, cpu::norm::add_and_norm, self, x, branch, dropout);
        }
        let sum = cast(x, DType::F32) + dropped(cast(branch, DType::F32), &dropout);
        let centred = sum.clone() - sum.mean_dim(1);
        let deviation = centred.clone().square().mean_dim(1).add_scalar(self.epsilon).sqrt();
        pass.cast(centred / deviation * self.gain.val().unsqueeze() + self.bias.val().unsqueeze())
    }
}
