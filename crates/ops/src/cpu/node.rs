//! Joins a kernel to burn's autodiff as one node of its graph.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::backend::flex::FlexTensor;
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, AutodiffBackend, BackendTensor, DispatchAutodiffContext, DispatchTensor,
    DispatchTensorKind, Flex,
};
use burn::tensor::{DType, Shape, Tensor};
use half::bf16;

use super::buffer::Buffer;
use super::matrix::Matrix;
use super::rows::sum_of;
use super::simd::Element;
use crate::Pass;
use crate::weights::lock;

type Tracked = FloatTensor<Autodiff<Flex>>;

/// burn fixes a node's number of inputs by its type; ours have this many, the spare ones constant.
const INPUTS: usize = 5;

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

    /// The last dimension as columns, all others as rows.
    pub(super) fn matrix<T: Element>(&self) -> Matrix<'_, T> {
        let shape = self.0.layout().shape();
        Matrix::new(self.slice(), shape[shape.num_dims() - 1])
    }
}

/// An input of a node: where its gradient goes, and whether anything needs it.
#[derive(Clone, Copy)]
pub(super) struct Port {
    index: usize,
    pub(super) is_tracked: bool,
}

/// The gradients that a backward kernel hands back.
#[derive(Default)]
pub(super) struct Outgoing([Option<FlexTensor>; INPUTS]);

impl Outgoing {
    pub(super) fn set<T: Element>(&mut self, port: Port, gradient: Buffer<T>, shape: Shape) {
        self.0[port.index] = Some(gradient.into_tensor(shape));
    }
}

/// The activations that a kernel has given a gradient in the current backward pass.
#[derive(Default)]
pub(crate) struct Registered(Mutex<HashSet<NodeId>>);

pub(super) struct Node<'a> {
    pub(super) pass: &'a Pass,
    inputs: Vec<Option<Tracked>>,
    context: DispatchAutodiffContext,
}

impl<'a> Node<'a> {
    pub(super) fn new(pass: &'a Pass) -> Self {
        Self { pass, inputs: Vec::new(), context: DispatchAutodiffContext::Disabled }
    }

    pub(super) fn input<const D: usize>(&mut self, tensor: Tensor<D>) -> (Values, Port) {
        let DispatchTensor { mut kind, autodiff } = tensor.into_dispatch();
        self.context = self.context.merge(autodiff);
        if let DispatchTensorKind::Autodiff(inner) = kind {
            kind = *inner;
        }
        let (values, tracked) = match kind {
            DispatchTensorKind::Flex(BackendTensor::Float(values)) => (values, None),
            DispatchTensorKind::Flex(BackendTensor::Autodiff(tensor)) => {
                (tensor.primitive().clone(), Some(tensor).filter(Tracked::is_tracked))
            }
            _ => panic!("the inputs of an operation must be float tensors on one device"),
        };
        let port = Port { index: self.inputs.len(), is_tracked: tracked.is_some() };
        self.inputs.push(tracked);
        (Values::new(values), port)
    }

    /// Whether a backward pass may follow.
    pub(super) fn is_tracked(&self) -> bool {
        self.inputs.iter().any(Option::is_some)
    }

    /// Returns `output`. `backward` takes its gradient, and gives one to each tracked activation.
    pub(super) fn finish<const D: usize>(
        self,
        output: FlexTensor,
        backward: impl FnOnce(Values, &mut Outgoing) + Send + 'static,
    ) -> Tensor<D> {
        if self.context == DispatchAutodiffContext::Disabled {
            return Tensor::from_primitive::<Flex>(output);
        }
        assert!(self.inputs.len() <= INPUTS);
        let constant = Autodiff::<Flex>::from_inner(FlexTensor::zeros(Shape::new([0]), DType::F32));
        let guards = std::array::from_fn(|index| match self.inputs.get(index) {
            Some(Some(tracked)) => tracked.node(),
            _ => constant.node(),
        });
        let step = Step { backward: Box::new(backward), registered: self.pass.registered.clone() };
        // A node that is never recomputed is the same under every checkpointing strategy.
        let output = step.prepare::<NoCheckpointing>(guards).compute_bound().stateless(output);
        let kind = DispatchTensorKind::Flex(BackendTensor::Autodiff(output));
        let kind = DispatchTensorKind::Autodiff(Box::new(kind));
        Tensor::from_dispatch(DispatchTensor { kind, autodiff: self.context })
    }
}

type BackwardKernel = Box<dyn FnOnce(Values, &mut Outgoing) + Send>;

struct Step {
    backward: BackwardKernel,
    registered: Arc<Registered>,
}

impl std::fmt::Debug for Step {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("kiln CPU kernel")
    }
}

impl Backward<Flex, INPUTS> for Step {
    type State = ();

    fn backward(self, ops: Ops<(), INPUTS>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let mut outgoing = Outgoing::default();
        (self.backward)(Values::new(gradients.consume::<Flex>(&ops.node)), &mut outgoing);
        lock(&self.registered.0).remove(&ops.node.id);

        for (parent, gradient) in ops.parents.into_iter().zip(outgoing.0) {
            let (Some(parent), Some(mut gradient)) = (parent, gradient) else { continue };
            // Where two paths meet, as at every residual connection, burn would add their gradients
            // on one thread. A leaf's (order 0) cannot be taken back out, so it is left to burn.
            if parent.order > 0 && !lock(&self.registered.0).insert(parent.id) {
                let terms = [gradients.consume::<Flex>(&parent), gradient].map(Values::new);
                gradient = if terms[1].0.dtype() == DType::BF16 {
                    sum::<bf16>(terms)
                } else {
                    sum::<f32>(terms)
                };
            }
            gradients.register::<Flex>(parent.id, gradient);
        }
    }
}

fn sum<T: Element>(terms: [Values; 2]) -> FlexTensor {
    sum_of::<T, T>(&terms.each_ref().map(Values::slice)).into_tensor(terms[0].shape())
}

/// The values of a tensor outside autodiff, lent for changing in place.
pub(super) struct InPlace<'a> {
    home: &'a mut Tensor<1>,
    values: FlexTensor,
}

/// The values of a CPU tensor outside autodiff.
pub(crate) fn values_of<const D: usize>(tensor: Tensor<D>) -> Values {
    Values::new(tensor.try_into_primitive::<Flex>().expect("a CPU tensor outside autodiff"))
}

impl<'a> InPlace<'a> {
    pub(super) fn new(home: &'a mut Tensor<1>) -> Self {
        // Moved out, because Flex copies a tensor that is changed while a clone of it lives.
        let empty = Tensor::from_primitive::<Flex>(FlexTensor::zeros(Shape::new([0]), DType::F32));
        let values = values_of(std::mem::replace(home, empty)).0;
        Self { home, values }
    }

    pub(super) fn slice(&mut self) -> &mut [f32] {
        let (start, end) = self.values.layout().contiguous_offsets().expect("made contiguous");
        &mut self.values.storage_mut()[start..end]
    }
}

impl Drop for InPlace<'_> {
    fn drop(&mut self) {
        *self.home = Tensor::from_primitive::<Flex>(self.values.clone());
    }
}
