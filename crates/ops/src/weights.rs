//! Weights as operations see them, and what a trainer keeps beside each.
//!
//! burn's autodiff makes a fresh dense gradient for every use of a weight: 439 MB a time for
//! WikiText-103's table. A [`WeightStore`] instead holds one lasting gradient for each, which
//! kernels add into. Without a store a weight gets an ordinary gradient, so the same model code
//! runs in any burn training loop.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Gradients, Tensor};

use crate::cpu::parameter::PackedCopies;
use crate::optimizer::add_into;
use crate::pass::cast;

/// Some or all rows of a parameter. Kernels read and update just those, with no copy.
#[derive(Clone)]
pub struct Weight<'a, const D: usize> {
    pub(crate) param: &'a Param<Tensor<D>>,
    pub(crate) rows: Range<usize>,
}

impl<'a, const D: usize> Weight<'a, D> {
    /// `rows` of `param`.
    pub fn rows(param: &'a Param<Tensor<D>>, rows: Range<usize>) -> Self {
        let all = param.lazy_shape()[0];
        assert!(!rows.is_empty() && rows.end <= all, "rows {rows:?} of a weight that has {all}");
        Self { param, rows }
    }

    pub(crate) fn value(&self, dtype: DType) -> Tensor<D> {
        let all = self.param.val();
        let is_whole = self.rows.len() == all.dims()[0];
        cast(if is_whole { all } else { all.narrow(0, self.rows.start, self.rows.len()) }, dtype)
    }
}

impl<'a, const D: usize> From<&'a Param<Tensor<D>>> for Weight<'a, D> {
    fn from(param: &'a Param<Tensor<D>>) -> Self {
        Self::rows(param, 0..param.lazy_shape()[0])
    }
}

/// What is kept beside one parameter.
pub struct Slot {
    len: usize,
    rank: usize,
    device: Device,
    /// Made at first use, so that evaluation never pays for it.
    gradient: Mutex<Option<Tensor<1>>>,
    pub(crate) packed: PackedCopies,
    #[cfg(feature = "gpu")]
    pub(crate) padded: crate::gpu::parameter::PaddedCopies,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Slot {
    /// The parameter's number of dimensions.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Zeros in the parameter's size, flat, on its device.
    pub fn zeros(&self) -> Tensor<1> {
        Tensor::zeros([self.len], (&self.device, DType::F32))
    }

    /// Lends the gradient: flat, f32, and the sum of all passes since it was last cleared.
    pub fn with_gradient<R>(&self, borrower: impl FnOnce(&mut Tensor<1>) -> R) -> R {
        borrower(lock(&self.gradient).get_or_insert_with(|| self.zeros()))
    }

    /// Drops the packed copies. Call it whenever the parameter changes.
    pub fn invalidate(&self) {
        self.packed.clear();
        #[cfg(feature = "gpu")]
        self.padded.clear();
    }
}

/// A [`Slot`] for each parameter of one model on one device.
#[derive(Default)]
pub struct WeightStore {
    slots: Vec<Arc<Slot>>,
    index: HashMap<ParamId, usize>,
}

impl WeightStore {
    /// An empty slot for each parameter of `model`.
    pub fn new(model: &impl Module) -> Arc<Self> {
        struct Register(WeightStore);
        impl ModuleVisitor for Register {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                let earlier = self.0.index.insert(param.id, self.0.slots.len());
                assert!(earlier.is_none(), "a model stores a tied parameter once, not as clones");
                self.0.slots.push(Arc::new(Slot {
                    len: param.lazy_shape().num_elements(),
                    rank: D,
                    device: param.lazy_device().without_autodiff(),
                    gradient: Mutex::default(),
                    packed: PackedCopies::default(),
                    #[cfg(feature = "gpu")]
                    padded: Default::default(),
                }));
            }
        }
        let mut register = Register(Self::default());
        model.visit(&mut register);
        Arc::new(register.0)
    }

    /// The slots, in the order in which the model visits its parameters.
    pub fn slots(&self) -> &[Arc<Slot>] {
        &self.slots
    }

    pub(crate) fn slot(&self, id: ParamId) -> Option<&Arc<Slot>> {
        self.index.get(&id).map(|&index| &self.slots[index])
    }

    /// Adds the gradients that took burn's ordinary way: those of references and of plain burn
    /// operations. Call it after each backward pass.
    pub fn collect(&self, model: &impl Module, gradients: Gradients) {
        struct Collect<'a>(&'a WeightStore, Gradients);
        impl ModuleVisitor for Collect<'_> {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                if let Some(gradient) = param.val().grad_remove(&mut self.1) {
                    let slot = self.0.slot(param.id).expect("the store was made for this model");
                    slot.with_gradient(|sum| add_into(sum, gradient.reshape([slot.len])));
                }
            }
        }
        model.visit(&mut Collect(self, gradients));
    }
}

/// Each parameter of `model`, flat and outside autodiff, in the order of [`WeightStore::slots`].
pub fn flat_values(model: &impl Module) -> Vec<(ParamId, Tensor<1>)> {
    struct Flatten(Vec<(ParamId, Tensor<1>)>);
    impl ModuleVisitor for Flatten {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push((param.id, param.val().without_autodiff().reshape([-1])));
        }
    }
    let mut flatten = Flatten(Vec::new());
    model.visit(&mut flatten);
    flatten.0
}
