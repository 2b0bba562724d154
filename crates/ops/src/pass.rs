//! How one forward and backward pass is computed.

use std::sync::Arc;

use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device, Tensor};

use crate::node::Registered;
use crate::profile::Probe;
use crate::recompute::Tape;
use crate::{Rows, WeightStore, random};

/// The type of activations and of the operands of products. Weights and sums stay f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Precision {
    /// 32-bit floats.
    #[default]
    F32,
    /// Brain floats: f32's range in 16 bits.
    Bf16,
    /// Half floats, which end at 65,504. Training in them needs a scaled loss.
    F16,
}

impl Precision {
    /// Every precision.
    pub const ALL: [Self; 3] = [Self::Bf16, Self::F16, Self::F32];

    /// `f32`, `bf16` or `f16`.
    pub fn name(self) -> &'static str {
        self.dtype().name()
    }

    /// The precision of that [`name`](Self::name).
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|precision| precision.name() == name)
    }

    /// The matching tensor type.
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
        }
    }
}

/// Precision, randomness and the place of gradients, for one pass of a model over one batch.
#[derive(Clone)]
pub struct Pass {
    precision: Precision,
    pub(crate) references_only: bool,
    step_key: Option<u32>,
    pub(crate) store: Option<Arc<WeightStore>>,
    pub(crate) registered: Arc<Registered>,
    pub(crate) tape: Option<Arc<Tape>>,
    /// Whether kernels leave no trace for a backward pass.
    pub(crate) is_forgetful: bool,
    pub(crate) probe: Option<Probe>,
    pub(crate) listener: Option<Listener>,
}

pub(crate) type Listener = Arc<dyn Fn() + Send + Sync>;

impl Pass {
    /// A pass in f32 with no dropout.
    pub fn evaluation() -> Self {
        Self {
            precision: Precision::F32,
            references_only: false,
            step_key: None,
            store: None,
            registered: Arc::default(),
            tape: None,
            is_forgetful: false,
            probe: None,
            listener: None,
        }
    }

    /// A pass in f32 with the dropout of `step`.
    pub fn training(seed: u64, step: u64) -> Self {
        Self { step_key: Some(random::key(&[seed, step])), ..Self::evaluation() }
    }

    /// Computes in `precision`.
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Runs each operation's reference, even where it has a kernel.
    pub fn with_references(self) -> Self {
        Self { references_only: true, ..self }
    }

    /// Keeps only the input of each [`layer`](Self::layer), for a third more work. The backward pass
    /// is then [`Self::backward`].
    pub fn with_recomputation(self) -> Self {
        Self { tape: Some(Arc::default()), ..self }
    }

    /// Keeps packed weights in `store`, and lets kernels add gradients straight into it.
    pub fn with_store(self, store: &Arc<WeightStore>) -> Self {
        Self { store: Some(store.clone()), ..self }
    }

    /// Calls `listener` after each kernel of the backward pass, when some of the store's gradients
    /// may have become [complete](WeightStore::is_settled).
    pub fn with_listener(self, listener: impl Fn() + Send + Sync + 'static) -> Self {
        Self { listener: Some(Arc::new(listener)), ..self }
    }

    /// The type of this pass's activations.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// Names each row of a batch by `(example, position)`, which decides its dropout.
    pub fn rows(&self, places: impl IntoIterator<Item = (u64, u64)>) -> Rows {
        Rows::new(self.step_key, places)
    }

    pub(crate) fn uses_cpu_kernels(&self, device: &Device) -> bool {
        !self.references_only && is_cpu(device)
    }

    #[cfg(feature = "gpu")]
    pub(crate) fn uses_gpu_kernels(&self, device: &Device) -> bool {
        !self.references_only && crate::gpu::has_kernels(device)
    }
}

pub(crate) fn cast<const D: usize>(tensor: Tensor<D>, dtype: DType) -> Tensor<D> {
    if tensor.dtype() == dtype { tensor } else { tensor.cast(dtype) }
}

pub(crate) fn is_cpu(device: &Device) -> bool {
    matches!(device.clone().without_autodiff().as_dispatch(), DispatchDevice::Flex(_))
}
