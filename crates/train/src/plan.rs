//! What a run does, whatever it runs on.

use std::f64::consts::PI;
use std::time::Duration;

use crate::{Rule, Score};

/// How the learning rate falls after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// It does not.
    Constant,
    /// In a line, from the end of the warm-up to zero.
    Linear,
    /// Along half a cosine that spans all steps, the warm-up's too, as in Transformer-XL's code.
    Cosine,
}

/// The learning rate over a run.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    /// The highest rate.
    pub peak: f64,
    /// Steps over which the rate rises from zero. There may be more of them than `steps`.
    pub warmup: usize,
    /// The length of the run.
    pub steps: usize,
    /// What follows the warm-up.
    pub shape: Shape,
}

impl Schedule {
    /// The rate of the step that follows `done` steps.
    pub fn rate(&self, done: usize) -> f64 {
        let [done, warmup, steps] = [done, self.warmup, self.steps].map(|count| count as f64);
        self.peak
            * match self.shape {
                _ if done < warmup => done / warmup,
                Shape::Constant => 1.0,
                Shape::Linear => (steps - done) / (steps - warmup),
                Shape::Cosine => (1.0 + (PI * done / steps).cos()) / 2.0,
            }
    }
}

/// How gradients become an update.
#[derive(Clone, Copy, Debug)]
pub struct Optimizer {
    /// The update rule.
    pub rule: Rule,
    /// The decay of the first and second moments.
    pub betas: [f64; 2],
    /// Added to the root of the second moment.
    pub epsilon: f64,
    /// For matrices; biases and the gains of norms are exempt.
    pub weight_decay: f64,
    /// The limit on the norm of all gradients together.
    pub clip: Option<f64>,
}

/// When checkpoints are written. An interrupted run always writes one.
#[derive(Clone, Copy, Debug)]
pub enum Saving {
    /// After this much time, and at the end.
    Timed(Duration),
    /// At each multiple of this many steps, and at the end.
    Every(usize),
    /// Not otherwise.
    Never,
}

/// Everything about a run but its task and its devices.
#[derive(Clone)]
pub struct Plan {
    /// Decides dropout.
    pub seed: u64,
    /// The number of steps, and the rate of each.
    pub schedule: Schedule,
    /// The optimizer.
    pub optimizer: Optimizer,
    /// Steps between validations. There is one at the end as well.
    pub eval_every: usize,
    /// The score that picks the weights in `model/`.
    pub best_by: Score,
    /// The run ends early after this many validations in a row that are not the best.
    pub patience: Option<usize>,
    /// Whether the kernels of each step after the first are timed.
    pub profiles: bool,
    /// When checkpoints are written.
    pub saving: Saving,
    /// How many checkpoints are kept.
    pub keep: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_follow_their_formulas() {
        let rate =
            |shape, warmup, done| Schedule { peak: 1e-3, warmup, steps: 100, shape }.rate(done);
        let cases = [
            (rate(Shape::Linear, 10, 0), 0.0),
            (rate(Shape::Linear, 10, 5), 5e-4),
            (rate(Shape::Linear, 10, 10), 1e-3),
            (rate(Shape::Linear, 10, 55), 5e-4),
            (rate(Shape::Linear, 1000, 99), 9.9e-5),
            (rate(Shape::Cosine, 0, 0), 1e-3),
            (rate(Shape::Cosine, 10, 50), 5e-4),
            (rate(Shape::Constant, 10, 99), 1e-3),
        ];
        for (actual, expected) in cases {
            assert!((actual - expected).abs() < 1e-12, "{actual} is not {expected}");
        }
    }
}
