//! Joins a kernel to burn's autodiff as one node of its graph.

use std::collections::HashSet;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, NodeGuard, Ops};
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, AutodiffBackend, Backend, BackendTensor, DispatchAutodiffContext, DispatchTensor,
    DispatchTensorKind,
};
use burn::tensor::{DType, Tensor};

use crate::Pass;
use crate::pass::Listener;
use crate::profile::{Probe, Stopwatch};
use crate::weights::lock;

/// burn fixes a node's number of inputs by its type; ours have this many, the spare ones constant.
const INPUTS: usize = 5;

/// A backend that kiln has kernels for.
pub(crate) trait Target: Backend {
    /// A tensor as kernels read it.
    type Values;

    fn values(tensor: FloatTensor<Self>) -> Self::Values;

    fn tensor(values: Self::Values) -> FloatTensor<Self>;

    /// From f32 to a 16-bit type, or back.
    fn converted(values: Self::Values, to: DType) -> FloatTensor<Self>;

    /// `None` for a tensor of another backend.
    fn from_kind(kind: DispatchTensorKind) -> Option<BackendTensor<Self>>;

    fn into_kind(tensor: BackendTensor<Self>) -> DispatchTensorKind;

    fn sum(terms: [FloatTensor<Self>; 2]) -> FloatTensor<Self>;
}

/// `tensor` outside autodiff.
pub(crate) fn constant<B: Target, const D: usize>(tensor: FloatTensor<B>) -> Tensor<D> {
    let kind = B::into_kind(BackendTensor::Float(tensor));
    Tensor::from_dispatch(DispatchTensor { kind, autodiff: DispatchAutodiffContext::Disabled })
}

/// A tensor's values, and its place in the graph if it needs a gradient.
pub(crate) fn open<B: Target>(mut kind: DispatchTensorKind) -> (FloatTensor<B>, Option<NodeGuard>) {
    if let DispatchTensorKind::Autodiff(inner) = kind {
        kind = *inner;
    }
    match B::from_kind(kind) {
        Some(BackendTensor::Float(values)) => (values, None),
        Some(BackendTensor::Autodiff(tensor)) => {
            let is_tracked = tensor.is_tracked();
            let (values, guard) = tensor.into_parts();
            (values, is_tracked.then_some(guard))
        }
        _ => panic!("the inputs of an operation must be float tensors on one device"),
    }
}

/// An input of a node: where its gradient goes, and whether anything needs it.
#[derive(Clone, Copy)]
pub(crate) struct Port {
    index: usize,
    pub(crate) is_tracked: bool,
}

/// The gradients that a backward kernel hands back.
pub(crate) struct Outgoing<B: Target> {
    given: [Option<FloatTensor<B>>; INPUTS],
    earlier: [Option<FloatTensor<B>>; INPUTS],
}

impl<B: Target> Outgoing<B> {
    pub(crate) fn give(&mut self, port: Port, gradient: FloatTensor<B>) {
        self.given[port.index] = Some(gradient);
    }

    /// Takes out what later operations have given to `port`, for a kernel that can add to it.
    #[cfg(feature = "gpu")]
    pub(crate) fn take_earlier(&mut self, port: Port) -> Option<FloatTensor<B>> {
        self.earlier[port.index].take()
    }
}

/// The activations that a kernel has given a gradient in the current backward pass.
#[derive(Default)]
pub(crate) struct Registered(Mutex<HashSet<NodeId>>);

pub(crate) struct Node<'a, B: Target> {
    pub(crate) pass: &'a Pass,
    inputs: Vec<Option<NodeGuard>>,
    backend: PhantomData<B>,
    context: DispatchAutodiffContext,
    _stopwatch: Option<Stopwatch>,
}

impl<'a, B: Target> Node<'a, B> {
    pub(crate) fn new(pass: &'a Pass) -> Self {
        Self {
            pass,
            inputs: Vec::new(),
            backend: PhantomData,
            context: DispatchAutodiffContext::Disabled,
            _stopwatch: pass.probe.as_ref().map(Probe::forward),
        }
    }

    pub(crate) fn input<const D: usize>(&mut self, tensor: Tensor<D>) -> (B::Values, Port) {
        let DispatchTensor { kind, autodiff } = tensor.into_dispatch();
        self.context = self.context.merge(autodiff);
        let (values, tracked) = open::<B>(kind);
        let tracked = tracked.filter(|_| !self.pass.is_forgetful);
        let port = Port { index: self.inputs.len(), is_tracked: tracked.is_some() };
        self.inputs.push(tracked);
        (B::values(values), port)
    }

    /// Whether a backward pass may follow.
    pub(crate) fn is_tracked(&self) -> bool {
        self.inputs.iter().any(Option::is_some)
    }

    /// Returns `output`. `backward` takes its gradient, and gives one to each tracked activation.
    pub(crate) fn finish<const D: usize>(
        self,
        output: FloatTensor<B>,
        backward: impl FnOnce(B::Values, &mut Outgoing<B>) + Send + 'static,
    ) -> Tensor<D> {
        if self.context == DispatchAutodiffContext::Disabled || self.pass.is_forgetful {
            return constant::<B, D>(output);
        }
        assert!(self.inputs.len() <= INPUTS);
        let spare = Autodiff::<B>::from_inner(output.clone());
        let mut inputs = self.inputs.into_iter();
        let guards =
            std::array::from_fn(|_| inputs.next().flatten().unwrap_or_else(|| spare.node()));
        let step = Step {
            backward: Box::new(backward),
            registered: self.pass.registered.clone(),
            probe: self.pass.probe.clone(),
            listener: self.pass.listener.clone(),
        };
        // A node that is never recomputed is the same under every checkpointing strategy.
        let output = step.prepare::<NoCheckpointing>(guards).compute_bound().stateless(output);
        let kind = B::into_kind(BackendTensor::Autodiff(output));
        let kind = DispatchTensorKind::Autodiff(Box::new(kind));
        Tensor::from_dispatch(DispatchTensor { kind, autodiff: self.context })
    }
}

type BackwardKernel<B> = Box<dyn FnOnce(<B as Target>::Values, &mut Outgoing<B>) + Send>;

struct Step<B: Target> {
    backward: BackwardKernel<B>,
    registered: Arc<Registered>,
    probe: Option<Probe>,
    listener: Option<Listener>,
}

impl<B: Target> std::fmt::Debug for Step<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("kiln kernel")
    }
}

impl<B: Target> Backward<B, INPUTS> for Step<B> {
    type State = ();

    fn backward(self, ops: Ops<(), INPUTS>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let _stopwatch = self.probe.map(|probe| probe.backward(ops.parents[0].is_some()));
        let registered = || lock(&self.registered.0);
        // Where two paths meet, as at every residual connection, burn's own sum would be slow, so
        // the earlier gradient is taken back out.
        let earlier = ops.parents.each_ref().map(|parent| {
            let parent = parent.as_ref().filter(|parent| registered().remove(&parent.id))?;
            Some(gradients.consume::<B>(parent))
        });
        let mut outgoing = Outgoing { given: Default::default(), earlier };
        (self.backward)(B::values(gradients.consume::<B>(&ops.node)), &mut outgoing);
        registered().remove(&ops.node.id);
        self.listener.inspect(|listener| listener());

        let Outgoing { given, earlier } = outgoing;
        for ((parent, given), earlier) in ops.parents.into_iter().zip(given).zip(earlier) {
            let Some(parent) = parent else { continue };
            let sum = earlier.into_iter().chain(given).reduce(|a, b| B::sum([a, b]));
            let Some(sum) = sum else { continue };
            // A leaf's gradient (order 0) cannot be taken back out.
            if parent.order > 0 {
                registered().insert(parent.id);
            }
            gradients.register::<B>(parent.id, sum);
        }
    }
}
