//! What the model keeps of earlier segments.

use burn::tensor::Tensor;

/// How far the model looks back. Evaluation often reaches further than training did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach {
    /// How many earlier tokens are remembered.
    pub mem_len: usize,
    /// Greater distances count as this one.
    pub clamp_len: Option<usize>,
    /// Whether every token sees at most `mem_len` tokens, itself included; `mem_len` is then positive.
    pub same_length: bool,
}

/// The newest rows that each layer has seen of each lane. It is a plain value, outside autodiff,
/// that the model takes and returns.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    /// One `[lanes, rows, width]` for each layer, oldest row first; none at the start of a text.
    pub layers: Vec<Tensor<3>>,
    /// Whether rows are keys and values, and not the layer's inputs. That saves projecting them
    /// again for each segment, and is right only while the weights stay the same.
    pub is_projected: bool,
}

impl Memory {
    /// No memory yet, for training.
    pub fn empty() -> Self {
        Self::default()
    }

    /// No memory yet, for weights that do not change.
    pub fn for_evaluation() -> Self {
        Self { layers: Vec::new(), is_projected: true }
    }

    /// How many tokens of each lane are remembered.
    pub fn rows(&self) -> usize {
        self.layers.first().map_or(0, |layer| layer.dims()[1])
    }
}
