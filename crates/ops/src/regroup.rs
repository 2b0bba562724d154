//! Other leading dimensions for the same rows.

use burn::tensor::Tensor;

use crate::Pass;

/// `x.reshape(shape)` for a shape with the same last dimension. GPU kernels pad their rows, and
/// `reshape` would copy them.
pub fn regroup<const FROM: usize, const TO: usize>(
    x: Tensor<FROM>,
    shape: [usize; TO],
    pass: &Pass,
) -> Tensor<TO> {
    let dims = x.dims();
    assert!(
        dims.last() == shape.last() && x.shape().num_elements() == shape.iter().product::<usize>()
    );
    let x = pass.cast(x);
    #[cfg(feature = "gpu")]
    if pass.uses_gpu_kernels(&x.device()) {
        let pass = pass.doing("regroup", Default::default);
        return crate::gpu::matrix::regroup(x, shape, &pass);
    }
    x.reshape(shape)
}
