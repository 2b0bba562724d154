//! One device's copy of the model and of the optimizer's state.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use kiln_ops::optimizer::Update;
use kiln_ops::{HostValues, WeightStore, map_flat};

use crate::exchange::Outbox;
use crate::{Batches, Pass, Totals};

/// What each micro-batch carries to the next batch, by its first example.
pub(crate) type Carried = BTreeMap<usize, Vec<Tensor<3>>>;

/// The losses of a replica's micro-batches, which its device may still be computing.
#[derive(Default)]
pub(crate) struct Pending {
    losses: Vec<Tensor<1>>,
    outputs: Vec<Tensor<1>>,
    labels: Vec<f32>,
    tokens: usize,
    /// Whether a gradient was added to after it had been sent.
    pub(crate) is_spoilt: bool,
}

/// What a training pass does with its gradients.
pub(crate) struct Learning {
    /// Multiplies the losses first.
    pub(crate) scale: f64,
    /// `None` for a replica that is alone.
    pub(crate) outbox: Option<Outbox>,
    /// Whether gradients may be sent before the backward pass has ended.
    pub(crate) may_overlap: bool,
}

impl Pending {
    pub(crate) fn finish(self) -> Totals {
        self.read(None).0
    }

    /// The totals, and the root of the sum of `squares`. One read, because a GPU idles at each.
    fn read(self, squares: Option<Tensor<1>>) -> (Totals, f64) {
        let Self { losses, outputs, labels, tokens, .. } = self;
        let [targets, answered] =
            [&losses, &outputs].map(|parts| parts.iter().map(|part| part.dims()[0]).sum());
        let all: Vec<_> = losses.into_iter().chain(outputs).chain(squares).collect();
        if all.is_empty() {
            return Default::default();
        }
        let values = HostValues::of(Tensor::cat(all, 0));
        let (losses, rest) = values.split_at(targets);
        let (outputs, squares) = rest.split_at(answered);
        let sum = |values: &[f32]| values.iter().map(|&value| f64::from(value)).sum::<f64>();
        (
            Totals { loss: sum(losses), targets, tokens, outputs: outputs.into(), labels },
            sum(squares).sqrt(),
        )
    }
}

pub(crate) struct Replica<M> {
    pub(crate) device: Device,
    /// Outside autodiff between steps, and nowhere else, so that updates happen in place. It is
    /// `None` only while it is being changed.
    model: Option<M>,
    pub(crate) store: Arc<WeightStore>,
    /// Each parameter's moments; none before the first update.
    pub(crate) moments: Vec<Vec<Tensor<1>>>,
    pub(crate) carried: Carried,
    /// What an evaluation in progress carries.
    pub(crate) carried_in_evaluation: Carried,
    /// Whether a plain burn operation has given a weight a gradient. Those come when the backward
    /// pass ends, and nothing shows before then which weights will get one.
    has_late_gradients: bool,
}

impl<M: Module> Replica<M> {
    pub(crate) fn new(model: &M, device: &Device) -> Self {
        let model = map_flat(model.valid(), |_, weight| {
            let values = HostValues::of(weight.clone());
            *weight =
                device.memory_persistent_allocations(values, |values| values.to_tensor(device))
        });
        let store = WeightStore::new(&model);
        Self {
            device: device.clone(),
            moments: vec![Vec::new(); store.slots().len()],
            model: Some(model),
            store,
            carried: Carried::new(),
            carried_in_evaluation: Carried::new(),
            has_late_gradients: false,
        }
    }

    pub(crate) fn model(&self) -> &M {
        self.model.as_ref().expect("a replica has its model between updates")
    }

    /// Runs `parts` of a batch. With `learning`, their gradients are added to the store's.
    pub(crate) fn run(
        &mut self,
        batches: &dyn Batches<M>,
        index: usize,
        parts: &[Range<usize>],
        pass: Pass,
        learning: Option<Learning>,
    ) -> Pending {
        let (model, carried) = match learning {
            Some(_) => (self.model().clone().train(), &mut self.carried),
            None => (self.model().clone(), &mut self.carried_in_evaluation),
        };
        let (mut pass, mut pending) = (pass.with_store(&self.store), Pending::default());
        for examples in parts {
            let may_send = Some(examples) == parts.last() && !self.has_late_gradients;
            let early = (learning.as_ref().filter(|learning| may_send && learning.may_overlap))
                .and_then(|learning| learning.outbox.as_ref());
            if let Some(outbox) = early {
                pass = pass.with_listener(outbox.listener());
            }
            let before = carried.remove(&examples.start).unwrap_or_default();
            let losses = batches.losses(&model, index, examples.clone(), before, &pass);
            if let Some(Learning { scale, .. }) = learning {
                let plain = losses.per_target.clone();
                pass.backward(if scale == 1.0 { plain } else { plain * scale }, |gradients| {
                    self.has_late_gradients |= self.store.collect(&model, gradients)
                });
                pending.is_spoilt = early.is_some() && self.has_late_gradients;
            }
            carried.insert(examples.start, losses.carried);
            pending.tokens += losses.tokens;
            pending.losses.push(losses.per_target.without_autodiff());
            if let Some((outputs, labels)) = losses.answers.filter(|_| learning.is_none()) {
                pending.outputs.push(outputs.reshape([-1]));
                pending.labels.extend(labels);
            }
        }
        pending
    }

    /// Waits for `pending`, and with it for the norm of the store's gradients.
    pub(crate) fn finish_with_norm(&self, pending: Pending) -> (Totals, f64) {
        pending.read(Some(self.store.gradient_squares()))
    }

    /// Applies `update` and clears the gradients.
    pub(crate) fn update(&mut self, update: Update) {
        self.model =
            self.model.take().map(|model| self.store.update(model, &mut self.moments, &update));
    }

    /// Drops the step's gradients, and what it carried, which may be as broken as they are.
    pub(crate) fn discard_step(&mut self) {
        self.store.slots().iter().for_each(|slot| slot.set_gradient(slot.zeros()));
        self.carried.clear();
    }

    pub(crate) fn change_weights(&mut self, change: impl FnMut(usize, &mut Tensor<1>)) {
        self.model = self.model.take().map(|model| map_flat(model, change));
        self.store.slots().iter().for_each(|slot| slot.invalidate());
    }
}
