//! The arithmetic of an optimizer step, on flat f32 tensors outside autodiff.

use burn::module::Module;
use burn::tensor::Tensor;

use crate::pass::is_cpu;
use crate::{WeightStore, cpu, map_flat};

/// An update rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    /// PyTorch's Adam: weight decay is added to the gradient.
    Adam,
    /// PyTorch's AdamW: weight decay shrinks the weight directly.
    AdamW,
    /// LAMB as NVIDIA trains Transformer-XL with it: Adam's direction without bias correction, plus
    /// weight decay, scaled for each tensor to the weight's norm, which counts as 10 at most.
    Lamb,
    /// Gradient descent with no momentum; weight decay is added to the gradient.
    Sgd,
}

impl Rule {
    /// How many running averages the rule keeps for each weight.
    pub fn moments(self) -> usize {
        if self == Self::Sgd { 0 } else { 2 }
    }
}

pub(crate) const LAMB_NORM_LIMIT: f32 = 10.0;

/// One step of a [`Rule`].
#[derive(Clone, Copy, Debug)]
pub struct Update {
    /// The rule.
    pub rule: Rule,
    /// Counted from 1.
    pub step: u64,
    /// The learning rate.
    pub rate: f64,
    /// The decay of the first and second moments.
    pub betas: [f64; 2],
    /// Added to the root of the second moment.
    pub epsilon: f64,
    /// See [`Rule`].
    pub weight_decay: f64,
    /// Multiplies the gradient first: averaging and clipping in one.
    pub gradient_scale: f64,
}

impl Update {
    /// What undoes each moment's bias toward its starting value of zero.
    pub(crate) fn bias_corrections(&self) -> [f64; 2] {
        match self.rule {
            Rule::Lamb => [1.0; 2],
            _ => self.betas.map(|beta| 1.0 / (1.0 - beta.powf(self.step as f64))),
        }
    }

    /// Updates `weight` and its `moments` in plain burn operations, and clears `gradient`.
    pub(crate) fn apply_reference(
        &self,
        weight: &mut Tensor<1>,
        gradient: &mut Tensor<1>,
        moments: &mut [Tensor<1>],
    ) {
        let cleared = gradient.zeros_like();
        let g = std::mem::replace(gradient, cleared) * self.gradient_scale;
        let decay = weight.clone() * self.weight_decay;
        let mut adam = |g: Tensor<1>| {
            let ([beta1, beta2], [first, second]) = (self.betas, self.bias_corrections());
            moments[0] = moments[0].clone() * beta1 + g.clone() * (1.0 - beta1);
            moments[1] = moments[1].clone() * beta2 + g.square() * (1.0 - beta2);
            moments[0].clone() * first / ((moments[1].clone() * second).sqrt() + self.epsilon)
        };
        let direction = match self.rule {
            Rule::Sgd => g + decay,
            Rule::Adam => adam(g + decay),
            Rule::AdamW => adam(g) + decay,
            Rule::Lamb => {
                let direction = adam(g) + decay;
                let size = weight.clone().square().sum().sqrt().clamp_max(LAMB_NORM_LIMIT);
                let length = direction.clone().square().sum().sqrt();
                let either_is_zero =
                    size.clone().equal_scalar(0).bool_or(length.clone().equal_scalar(0));
                direction * (size / (length + self.epsilon)).mask_fill(either_is_zero, 1.0)
            }
        };
        *weight = weight.clone() - direction * self.rate;
    }
}

impl WeightStore {
    /// Terms that add up to the square of the norm of all gradients, on their device.
    pub fn gradient_squares(&self) -> Tensor<1> {
        #[cfg(feature = "gpu")]
        if crate::gpu::has_kernels(&self.slots()[0].device) {
            return crate::gpu::optimizer::gradient_squares(self.slots());
        }
        let sum = |values: &mut Tensor<1>| match is_cpu(&values.device()) {
            true => cpu::optimizer::sum_of_squares(values.clone()),
            false => values.clone().square().sum(),
        };
        Tensor::cat(self.slots().iter().map(|slot| slot.with_gradient(sum)).collect(), 0)
    }

    /// Applies `update` to `model`, which is outside autodiff, and clears the gradients. `moments`
    /// has a list for each slot, empty before the first update. Vectors get no weight decay.
    pub fn update<M: Module>(
        &self,
        model: M,
        moments: &mut [Vec<Tensor<1>>],
        update: &Update,
    ) -> M {
        #[cfg(feature = "gpu")]
        let mut on_gpu = crate::gpu::optimizer::Updates::default();
        let model = map_flat(model, |index, weight| {
            let (slot, moments) = (&self.slots()[index], &mut moments[index]);
            moments.resize_with(update.rule.moments(), || slot.zeros());
            let weight_decay = if slot.is_vector() { 0.0 } else { update.weight_decay };
            let update = Update { weight_decay, ..*update };
            #[cfg(feature = "gpu")]
            if crate::gpu::has_kernels(&slot.device) {
                return on_gpu.push(&update, slot, weight, moments);
            }
            let apply =
                if is_cpu(&slot.device) { cpu::optimizer::update } else { Update::apply_reference };
            slot.with_gradient(|gradient| apply(&update, weight, gradient, moments));
            slot.invalidate();
        });
        #[cfg(feature = "gpu")]
        on_gpu.flush(update);
        model
    }
}

/// `sum += term`, both on one device.
pub fn add_into(sum: &mut Tensor<1>, term: Tensor<1>) {
    assert_eq!(sum.dims(), term.dims());
    if is_cpu(&sum.device()) {
        cpu::optimizer::add_into(sum, term);
    } else {
        *sum = sum.clone() + term;
    }
}
