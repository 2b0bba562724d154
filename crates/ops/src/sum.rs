//! Sums of activations, and changes of their type.

use burn::backend::Flex;
use burn::tensor::{DType, Tensor};

use crate::Pass;
use crate::node::{Node, Target};
use crate::pass::cast;
use crate::profile::Work;

/// `left + right`, of one shape, in the precision of `pass`.
pub fn add(left: Tensor<2>, right: Tensor<2>, pass: &Pass) -> Tensor<2> {
    assert_eq!(left.dims(), right.dims());
    let (left, right) = (pass.cast(left), pass.cast(right));
    let pass = &*pass.doing("add", || Work::passes(3.0, &left));
    #[cfg(feature = "gpu")]
    if pass.uses_gpu_kernels(&left.device()) {
        return added::<burn_cubecl::CubeBackend>(left, right, pass);
    }
    if pass.uses_cpu_kernels(&left.device()) {
        added::<Flex>(left, right, pass)
    } else {
        left + right
    }
}

fn added<B: Target>(left: Tensor<2>, right: Tensor<2>, pass: &Pass) -> Tensor<2> {
    let mut node = Node::<B>::new(pass);
    let [(left, left_port), (right, right_port)] = [left, right].map(|term| node.input(term));
    node.finish(B::sum([left, right].map(B::tensor)), move |upstream, outgoing| {
        let upstream = B::tensor(upstream);
        outgoing.give(left_port, upstream.clone());
        outgoing.give(right_port, upstream);
    })
}

impl Pass {
    /// `tensor` as an activation of this pass.
    pub fn cast<const D: usize>(&self, tensor: Tensor<D>) -> Tensor<D> {
        let (from, to) = (tensor.dtype(), self.precision().dtype());
        let is_narrow = |dtype| matches!(dtype, DType::BF16 | DType::F16);
        if !(is_narrow(from) && to == DType::F32 || from == DType::F32 && is_narrow(to)) {
            return cast(tensor, to);
        }
        let pass = &*self.doing("cast", || Work::passes(1.5, &tensor));
        #[cfg(feature = "gpu")]
        if self.uses_gpu_kernels(&tensor.device()) {
            return converted::<burn_cubecl::CubeBackend, D>(tensor, pass);
        }
        if self.uses_cpu_kernels(&tensor.device()) {
            converted::<Flex, D>(tensor, pass)
        } else {
            cast(tensor, to)
        }
    }
}

fn converted<B: Target, const D: usize>(tensor: Tensor<D>, pass: &Pass) -> Tensor<D> {
    let (mut node, from) = (Node::<B>::new(pass), tensor.dtype());
    let (values, port) = node.input(tensor);
    node.finish(B::converted(values, pass.precision().dtype()), move |upstream, outgoing| {
        outgoing.give(port, B::converted(upstream, from));
    })
}
