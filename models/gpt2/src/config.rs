//! The architecture, under the names and with the defaults of Hugging Face's `GPT2Config`.

use kiln_hub::{Folder, Result, limits, refuse};
use serde::{Deserialize, Serialize};
use serde_json::json;

/// The function in the feed-forward layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum ActivationFunction {
    Gelu,
    #[serde(alias = "gelu_pytorch_tanh", alias = "gelu_fast")]
    GeluNew,
}

/// The sizes and options of a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    /// The number of token ids.
    pub vocab_size: usize,
    /// The most tokens in a context.
    pub n_positions: usize,
    /// The width of the hidden state.
    pub n_embd: usize,
    /// The number of layers.
    pub n_layer: usize,
    /// The number of attention heads, which divides `n_embd`.
    pub n_head: usize,
    /// The width of the feed-forward layers, if it is not `4 · n_embd`.
    pub n_inner: Option<usize>,
    /// Their activation function.
    pub activation_function: ActivationFunction,
    /// The dropout rate on the embeddings.
    pub embd_pdrop: f64,
    /// The dropout rate on attention weights.
    pub attn_pdrop: f64,
    /// The dropout rate on what each layer adds.
    pub resid_pdrop: f64,
    /// Added to the variance in layer normalisation.
    pub layer_norm_epsilon: f64,
    /// The standard deviation of new weights.
    pub initializer_range: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            vocab_size: 50_257,
            n_positions: 1024,
            n_embd: 768,
            n_layer: 12,
            n_head: 12,
            n_inner: None,
            activation_function: ActivationFunction::GeluNew,
            embd_pdrop: 0.1,
            attn_pdrop: 0.1,
            resid_pdrop: 0.1,
            layer_norm_epsilon: 1e-5,
            initializer_range: 0.02,
        }
    }
}

impl Config {
    /// The folder's `config.json`, checked.
    pub fn of(folder: &Folder) -> Result<Self> {
        let fixed = [
            ("model_type", json!("gpt2")),
            ("tie_word_embeddings", json!(true)),
            ("scale_attn_weights", json!(true)),
            ("scale_attn_by_inverse_layer_idx", json!(false)),
            ("add_cross_attention", json!(false)),
        ];
        folder.architecture(&fixed, |_| Ok(()), Self::check)
    }

    /// Refuses an architecture that cannot be built.
    pub fn check(&self) -> Result<()> {
        limits::check_layers("n_layer", self.n_layer)?;
        limits::check_sizes(&[
            ("vocab_size", self.vocab_size),
            ("n_positions", self.n_positions),
            ("n_embd", self.n_embd),
            ("n_head", self.n_head),
            ("n_inner", self.inner()),
        ])?;
        if !self.n_embd.is_multiple_of(self.n_head) {
            refuse!("n_head is {}. Make it divide n_embd, {}.", self.n_head, self.n_embd);
        }
        limits::check_rates(&[
            ("embd_pdrop", self.embd_pdrop),
            ("attn_pdrop", self.attn_pdrop),
            ("resid_pdrop", self.resid_pdrop),
            ("layer_norm_epsilon", self.layer_norm_epsilon),
        ])?;
        limits::check_parameters(self.parameters())
    }

    /// The width of the feed-forward layers.
    pub fn inner(&self) -> usize {
        self.n_inner.unwrap_or(self.n_embd.saturating_mul(4))
    }

    /// The number of parameters.
    pub fn parameters(&self) -> u128 {
        let [d, inner, rows] = [self.n_embd, self.inner(), self.vocab_size + self.n_positions]
            .map(|size| size as u128);
        (rows + 2) * d + self.n_layer as u128 * (4 * d * d + 2 * d * inner + 9 * d + inner)
    }
}
