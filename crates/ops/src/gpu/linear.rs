//! A product with a weight, then its epilogue.

use burn::tensor::Tensor;

use super::epilogue::Epilogue;
use super::matrix::Matrix;
use super::node::Node;
use super::parameter::Parameter;
use super::product::{add_to_gradient, product};
use crate::{Linear, Pass};

pub(crate) fn linear(x: Tensor<2>, layer: Linear, pass: &Pass) -> Tensor<2> {
    let Linear { weight, is_input_major, bias, relu, dropout } = layer;
    let mut node = Node::new(pass);
    let (x, x_port) = node.input(x);
    let (x, weight) = (Matrix::from(x), Parameter::new(&mut node, weight));
    let bias = bias.map(|bias| Parameter::new(&mut node, bias));

    let padded = weight.padded(x.dtype);
    let sums = product(x.operand(), padded.operand().transposed_if(!is_input_major), None);
    assert!(bias.iter().all(|bias| bias.rows == sums.columns), "weight and bias differ in width");
    let epilogue = Epilogue { scale: 1.0, bias, relu, dropout };
    let output = epilogue.apply(sums);
    let rectified = relu.then(|| output.clone());

    node.finish(output.into_tensor(), move |upstream, outgoing| {
        let upstream = epilogue.backward(upstream, rectified, outgoing);
        if let Some(gradient) = weight.gradient(outgoing) {
            let (left, right) = if is_input_major { (&x, &upstream) } else { (&upstream, &x) };
            add_to_gradient(left.transposed(), right.operand(), &gradient);
        }
        if x_port.is_tracked {
            let earlier = outgoing.take_earlier(x_port).map(Matrix::own);
            let right = padded.operand().transposed_if(is_input_major);
            outgoing.give(x_port, product(upstream.operand(), right, earlier).into_tensor());
        }
    })
}
