//! An output layer and its loss as one operation.

use burn::tensor::activation::log_softmax;
use burn::tensor::{DType, Tensor};

use crate::gather::{check_indices, indices};
use crate::pass::cast;
use crate::profile::Work;
use crate::{Pass, Weight, cpu};

/// A run of classes of an output layer.
#[derive(Clone)]
pub struct Classes<'a> {
    /// `[classes, width]`.
    pub weight: Weight<'a, 2>,
    /// `[classes]`.
    pub bias: Weight<'a, 1>,
}

/// The negative log-likelihood of each row's target, `[rows]` in f32, under one softmax over the
/// logits `x · weightᵀ + bias` of one or two runs of `classes`, numbered on from each other.
///
/// A filler row takes any target, and is given weight zero by the caller.
pub fn linear_cross_entropy(
    x: Tensor<2>,
    classes: &[Classes],
    targets: &[u32],
    pass: &Pass,
) -> Tensor<1> {
    assert!(matches!(classes.len(), 1 | 2) && x.dims()[0] == targets.len());
    let count = classes.iter().map(|run| run.weight.rows.len()).sum();
    check_indices(targets, count);
    let (device, x) = (x.device(), pass.cast(x));
    let pass = &*pass.doing("cross-entropy", || Work::product(targets.len(), x.dims()[1], count));
    #[cfg(feature = "gpu")]
    if pass.uses_gpu_kernels(&device) {
        return crate::gpu::cross_entropy::cross_entropy(x, classes, targets, pass);
    }
    if pass.uses_cpu_kernels(&device) {
        return cpu::in_precision!(pass, cpu::cross_entropy::cross_entropy, x, classes, targets);
    }
    let logits = classes.iter().map(|run| {
        let products = x.clone().matmul(run.weight.value(x.dtype()).transpose());
        cast(products, DType::F32) + run.bias.value(DType::F32).unsqueeze()
    });
    let log_probabilities = log_softmax(Tensor::cat(logits.collect(), 1), 1);
    let targets = indices(targets, &device).unsqueeze_dim(1);
    log_probabilities.gather(1, targets).neg().reshape([-1])
}
