//! What the trainer asks of a model and its data.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Range};
use std::path::Path;

use burn::module::Module;
use burn::tensor::Tensor;

use crate::{Cluster, Pass, Precision, Result};

/// The result of a forward pass over some examples of a batch.
pub struct Losses {
    /// One loss for each target. The trainer sums them, and divides once by the whole batch's count.
    pub per_target: Tensor<1>,
    /// The real tokens that were read.
    pub tokens: usize,
    /// State for the same examples of the next batch, such as Transformer-XL's memory. Each tensor
    /// is `[examples, _, _]`, outside autodiff.
    pub carried: Vec<Tensor<3>>,
    /// For scores that are not sums: the model's outputs, `[examples, _]`, and the examples' labels.
    pub answers: Option<(Tensor<2>, Vec<f32>)>,
}

/// An estimate of the memory that one example takes in a pass.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// All tensors that are alive at once.
    pub bytes: u64,
    /// The largest of them.
    pub largest_tensor_bytes: u64,
    /// What is carried to the next batch.
    pub carried_bytes: u64,
}

impl Footprint {
    /// The values that a GPU's packed attention keeps of a sequence of `len` tokens: each head's
    /// queries, keys and values, padded to whole tiles.
    pub fn split_heads(len: f64, width: f64, heads: f64, on_gpu: bool) -> f64 {
        if on_gpu { 3.0 * (len + 64.0) * (width + 15.0 * heads) } else { 0.0 }
    }
}

/// A sequence of batches, each a pure function of its index.
pub trait Batches<M>: Send + Sync {
    /// The batches in one pass over the data. Training asks for indices beyond it in later epochs.
    fn count(&self) -> usize;

    /// The examples in batch `index`. Batches that carry state all have as many.
    fn examples(&self, index: usize) -> usize;

    /// The footprint of the largest example. A GPU's kernels keep more than the CPU's.
    fn footprint(&self, precision: Precision, on_gpu: bool) -> Footprint;

    /// Runs `model` on `examples` of batch `index`. `carried` is what these examples left in the
    /// batch before; it is empty at the start.
    fn losses(
        &self,
        model: &M,
        index: usize,
        examples: Range<usize>,
        carried: Vec<Tensor<3>>,
        pass: &Pass,
    ) -> Losses;
}

/// Sums over some or all of the data.
#[derive(Clone, Debug, Default)]
pub struct Totals {
    /// The sum of the losses.
    pub loss: f64,
    /// How many losses that is.
    pub targets: usize,
    /// The real tokens that were read.
    pub tokens: usize,
    /// The outputs of [`Losses::answers`], row after row in the order of the examples.
    pub outputs: Vec<f32>,
    /// Their labels.
    pub labels: Vec<f32>,
}

impl Totals {
    /// The loss for each target.
    pub fn mean_loss(&self) -> f64 {
        self.loss / self.targets as f64
    }

    /// The sum over all processes, in the order of their ranks.
    pub(crate) fn over(self, cluster: Cluster) -> Self {
        if cluster.is_alone() {
            return self;
        }
        let counts = [self.targets, self.tokens, self.outputs.len()].map(|count| count as f64);
        let answers = self.outputs.iter().chain(&self.labels).map(|&value| f64::from(value));
        let own: Vec<_> = [self.loss].into_iter().chain(counts).chain(answers).collect();
        let mut sum = Self::default();
        for values in cluster.gather(&own) {
            let ([loss, targets, tokens, outputs], answers) =
                values.split_first_chunk().expect("every rank sends its counts");
            let (outputs, labels) = answers.split_at(*outputs as usize);
            let [outputs, labels] =
                [outputs, labels].map(|values| values.iter().map(|&value| value as f32).collect());
            let (targets, tokens) = (*targets as usize, *tokens as usize);
            sum += Self { loss: *loss, targets, tokens, outputs, labels };
        }
        sum
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.loss += other.loss;
        self.targets += other.targets;
        self.tokens += other.tokens;
        self.outputs.extend(other.outputs);
        self.labels.extend(other.labels);
    }
}

/// A figure that evaluation reports.
#[derive(Clone, Copy)]
pub struct Score {
    /// Its key in `metrics.jsonl`.
    pub name: &'static str,
    /// Whether the best model has the highest value, or the lowest.
    pub higher_is_better: bool,
    /// Its value.
    pub of: fn(&Totals) -> f64,
}

impl Score {
    /// The mean loss.
    pub const LOSS: Self = Self { name: "loss", higher_is_better: false, of: Totals::mean_loss };
}

/// A model's training and validation data, and how the model is scored and stored.
pub trait Task: Send + Sync + 'static {
    /// The model.
    type Model: Module + 'static;

    /// What is trained on.
    fn training(&self) -> &dyn Batches<Self::Model>;

    /// What is scored during training, if anything is.
    fn validation(&self) -> Option<&dyn Batches<Self::Model>>;

    /// What a target is, in the plural: `tokens` or `examples`.
    fn unit(&self) -> &'static str;

    /// What evaluation reports.
    fn scores(&self) -> &[Score];

    /// A hash of each part of the data, by name. A run resumes only on the same data.
    fn fingerprints(&self) -> BTreeMap<String, String>;

    /// A lasting name for each parameter, in the order in which the model visits them.
    fn parameter_names(&self, model: &Self::Model) -> Vec<String>;

    /// Writes the model as a Hugging Face folder.
    fn export(&self, model: &Self::Model, folder: &Path) -> Result<()>;

    /// May write more about the best validation so far into the run's folder.
    fn review(&self, _best: &Totals, _run: &Path) -> Result<()> {
        Ok(())
    }
}
