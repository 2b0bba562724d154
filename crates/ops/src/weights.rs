//! Weights as operations see them, and what a trainer keeps beside each.
//!
//! burn's autodiff makes a fresh dense gradient for every use of a weight: 439 MB a time for
//! WikiText-103's table. A [`WeightStore`] instead holds one lasting gradient for each, which
//! kernels add into. Without a store a weight gets an ordinary gradient, so the same model code
//! runs in any burn training loop.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Gradients, Shape, Tensor, TensorData};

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
    pub(crate) shape: Shape,
    pub(crate) device: Device,
    /// Made at first use, so that evaluation never pays for it.
    pub(crate) gradient: Mutex<Option<Tensor<1>>>,
    pub(crate) packed: PackedCopies,
    #[cfg(feature = "gpu")]
    pub(crate) resident: crate::gpu::resident::Resident,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Slot {
    /// Runs `allocate` for memory that lasts through a run. A GPU then keeps it out of the pool that
    /// it searches for every activation.
    pub(crate) fn lasting<R: Send>(&self, allocate: impl Fn() -> R + Send) -> R {
        self.device.memory_persistent_allocations((), move |()| allocate())
    }

    /// Zeros in the parameter's size, flat, on its device.
    pub fn zeros(&self) -> Tensor<1> {
        self.lasting(|| Tensor::zeros([self.values()], (&self.device, DType::F32)))
    }

    /// How many values the parameter has.
    pub fn values(&self) -> usize {
        self.shape.num_elements()
    }

    /// Whether it is a bias or a gain, and not a matrix.
    pub fn is_vector(&self) -> bool {
        self.shape.num_dims() == 1
    }

    /// Lends the gradient: flat, f32, and the sum of all passes since it was last cleared.
    pub fn with_gradient<R>(&self, borrower: impl FnOnce(&mut Tensor<1>) -> R) -> R {
        let mut gradient = lock(&self.gradient);
        let flat = self.flat_gradient(gradient.take());
        borrower(gradient.insert(flat))
    }

    /// Takes the gradient out, which clears it.
    pub fn take_gradient(&self) -> Tensor<1> {
        self.flat_gradient(lock(&self.gradient).take())
    }

    /// Replaces the gradient.
    pub fn set_gradient(&self, gradient: Tensor<1>) {
        let mut own = lock(&self.gradient);
        #[cfg(feature = "gpu")]
        self.resident.drop_gradient();
        *own = Some(gradient);
    }

    fn flat_gradient(&self, own: Option<Tensor<1>>) -> Tensor<1> {
        #[cfg(feature = "gpu")]
        let own = own.or_else(|| self.resident.take_gradient());
        own.unwrap_or_else(|| self.zeros())
    }

    /// Drops the packed copies. Call it whenever the parameter changes, except through [`WeightStore::update`].
    pub fn invalidate(&self) {
        self.packed.clear();
        #[cfg(feature = "gpu")]
        self.resident.drop_copy();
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
                    shape: param.lazy_shape(),
                    device: param.lazy_device().without_autodiff(),
                    gradient: Mutex::default(),
                    packed: PackedCopies::default(),
                    #[cfg(feature = "gpu")]
                    resident: Default::default(),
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

    /// Whether no kernel that has run forward has yet to add to the gradient of slot `index`.
    pub fn is_settled(&self, index: usize) -> bool {
        // Each kernel holds the slots of its weights until its backward pass has run.
        Arc::strong_count(&self.slots[index]) == 1
    }

    /// Adds the gradients that took burn's ordinary way: those of references and of plain burn
    /// operations. Call it after each backward pass. Returns whether there were any.
    pub fn collect(&self, model: &impl Module, gradients: Gradients) -> bool {
        struct Collect<'a>(&'a WeightStore, Gradients, bool);
        impl ModuleVisitor for Collect<'_> {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                if let Some(gradient) = param.val().grad_remove(&mut self.1) {
                    let slot = self.0.slot(param.id).expect("the store was made for this model");
                    slot.with_gradient(|sum| add_into(sum, gradient.reshape([-1])));
                    self.2 = true;
                }
            }
        }
        let mut collect = Collect(self, gradients, false);
        model.visit(&mut collect);
        collect.2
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

/// Lends each parameter of `model` to `change`, flat, with its index in the order of visits.
pub fn map_flat<M: Module>(model: M, change: impl FnMut(usize, &mut Tensor<1>)) -> M {
    struct Flat<F>(usize, F);
    impl<F: FnMut(usize, &mut Tensor<1>)> ModuleMapper for Flat<F> {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|tensor| {
                let (shape, mut flat) = (tensor.dims(), tensor.reshape([-1]));
                (self.1)(self.0, &mut flat);
                self.0 += 1;
                flat.reshape(shape)
            })
        }
    }
    model.map(&mut Flat(0, change))
}

/// A trainable f32 parameter with these `values`.
pub fn parameter<const D: usize>(
    values: Vec<f32>,
    shape: &[usize],
    device: &Device,
) -> Param<Tensor<D>> {
    Param::from_tensor(Tensor::from_data(
        TensorData::new(values, shape.to_vec()),
        (device, DType::F32),
    ))
}
