//! Layers that keep only their input, and are computed again for the backward pass (Chen et al. 2016).

use std::sync::Mutex;

use burn::tensor::{Gradients, Tensor};

use crate::Pass;
use crate::weights::lock;

type Compute = Box<dyn Fn(Tensor<2>, &Pass) -> Tensor<2> + Send>;

struct Layer {
    input: Tensor<2>,
    compute: Compute,
    /// A leaf of autodiff, where the graph of what follows ends.
    output: Tensor<2>,
}

/// The layers of a pass that wait for their gradients, first to last.
#[derive(Default)]
pub(crate) struct Tape(Mutex<Vec<Layer>>);

impl Pass {
    /// `compute(x)`. In a pass [`with_recomputation`](Self::with_recomputation), its activations are
    /// dropped at once. Only `x` and parameters get gradients through it, and `x` has no other use
    /// that needs one.
    pub fn layer(
        &self,
        x: Tensor<2>,
        compute: impl Fn(Tensor<2>, &Pass) -> Tensor<2> + Send + 'static,
    ) -> Tensor<2> {
        let Some(tape) = &self.tape else { return compute(x, self) };
        let mut forgetful = self.clone();
        forgetful.is_forgetful = true;
        let output = compute(x.clone().without_autodiff(), &forgetful)
            .without_autodiff()
            .autodiff()
            .require_grad();
        lock(&tape.0).push(Layer { input: x, compute: Box::new(compute), output: output.clone() });
        output
    }

    /// The backward pass of the sum of `losses`. `take` gets the gradients: all at once, or with
    /// recomputation a layer's at a time.
    pub fn backward(&self, losses: Tensor<1>, mut take: impl FnMut(Gradients)) {
        let layers = self.tape.as_ref().map(|tape| std::mem::take(&mut *lock(&tape.0)));
        let mut gradients = losses.sum().backward();
        for Layer { input, compute, output } in layers.into_iter().flatten().rev() {
            let upstream = output
                .grad_remove(&mut gradients)
                .expect("each layer's output is used by what follows it");
            take(gradients);
            // burn starts from a gradient of ones, which this product turns into `upstream`.
            gradients = (compute(input, self) * upstream.autodiff()).backward();
        }
        take(gradients);
    }
}
