//! The architecture, under the names and with the defaults of Hugging Face's `BertConfig`.

use kiln_hub::{Encoded, Folder, Result, limits, refuse};
use serde::{Deserialize, Serialize};
use serde_json::json;

/// The models differ in their tensors' names and in how they number positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Family {
    Bert,
    Roberta,
    XlmRoberta,
}

/// The function in the feed-forward layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum HiddenAct {
    Gelu,
    #[serde(alias = "gelu_pytorch_tanh", alias = "gelu_fast")]
    GeluNew,
    Relu,
}

/// The sizes and options of an encoder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    /// Which model it is.
    pub model_type: Family,
    /// The number of token ids.
    pub vocab_size: usize,
    /// The width of the hidden state.
    pub hidden_size: usize,
    /// The number of layers.
    pub num_hidden_layers: usize,
    /// The number of attention heads, which divides `hidden_size`.
    pub num_attention_heads: usize,
    /// The width of the feed-forward layers.
    pub intermediate_size: usize,
    /// Their activation function.
    pub hidden_act: HiddenAct,
    /// The rows of the table of positions. See [`Self::longest`].
    pub max_position_embeddings: usize,
    /// The number of token types.
    pub type_vocab_size: usize,
    /// RoBERTa counts positions on from this id.
    pub pad_token_id: u32,
    /// Whether the masked-word head's weights are the embeddings.
    pub tie_word_embeddings: bool,
    /// The dropout rate everywhere but on attention weights.
    pub hidden_dropout_prob: f64,
    /// The dropout rate on attention weights.
    pub attention_probs_dropout_prob: f64,
    /// The dropout rate in a classifier, if it is not `hidden_dropout_prob`.
    pub classifier_dropout: Option<f64>,
    /// Added to the variance in layer normalisation.
    pub layer_norm_eps: f64,
    /// The standard deviation of new weights.
    pub initializer_range: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            model_type: Family::Bert,
            vocab_size: 30_522,
            hidden_size: 768,
            num_hidden_layers: 12,
            num_attention_heads: 12,
            intermediate_size: 3072,
            hidden_act: HiddenAct::Gelu,
            max_position_embeddings: 512,
            type_vocab_size: 2,
            pad_token_id: 0,
            tie_word_embeddings: true,
            hidden_dropout_prob: 0.1,
            attention_probs_dropout_prob: 0.1,
            classifier_dropout: None,
            layer_norm_eps: 1e-12,
            initializer_range: 0.02,
        }
    }
}

impl Config {
    /// The folder's `config.json`, checked.
    pub fn of(folder: &Folder) -> Result<Self> {
        let fixed = [("position_embedding_type", json!("absolute")), ("is_decoder", json!(false))];
        let mend = |fields: &mut serde_json::Map<String, serde_json::Value>| {
            let kind = fields.get("model_type").cloned().unwrap_or(json!("bert"));
            let Ok(family) = Family::deserialize(&kind) else {
                refuse!("model_type is {kind}. Use a model of type bert, roberta or xlm-roberta.");
            };
            fields.entry("pad_token_id").or_insert(u32::from(family != Family::Bert).into());
            Ok(())
        };
        folder.architecture(&fixed, mend, Self::check)
    }

    /// Refuses an architecture that cannot be built.
    pub fn check(&self) -> Result<()> {
        limits::check_layers("num_hidden_layers", self.num_hidden_layers)?;
        limits::check_sizes(&[
            ("vocab_size", self.vocab_size),
            ("hidden_size", self.hidden_size),
            ("num_attention_heads", self.num_attention_heads),
            ("intermediate_size", self.intermediate_size),
        ])?;
        limits::check_count(
            "max_position_embeddings",
            self.max_position_embeddings,
            self.first_position() + 3,
            1 << 25,
        )?;
        limits::check_count("type_vocab_size", self.type_vocab_size, 1, 256)?;
        if !self.hidden_size.is_multiple_of(self.num_attention_heads) {
            refuse!(
                "num_attention_heads is {}. Make it divide hidden_size, {}.",
                self.num_attention_heads,
                self.hidden_size
            );
        }
        limits::check_rates(&[
            ("hidden_dropout_prob", self.hidden_dropout_prob),
            ("attention_probs_dropout_prob", self.attention_probs_dropout_prob),
            ("classifier_dropout", self.classifier_dropout.unwrap_or(0.0)),
            ("layer_norm_eps", self.layer_norm_eps),
        ])?;
        limits::check_parameters(self.parameters())
    }

    /// The parameters of the encoder, without a head.
    pub fn parameters(&self) -> u128 {
        let [d, inner] = [self.hidden_size, self.intermediate_size].map(|size| size as u128);
        let rows = (self.vocab_size + self.max_position_embeddings + self.type_vocab_size) as u128;
        (rows + 2) * d
            + self.num_hidden_layers as u128 * (4 * d * d + 2 * d * inner + 9 * d + inner)
    }

    pub(crate) fn first_position(&self) -> usize {
        if self.model_type == Family::Bert { 0 } else { self.pad_token_id as usize + 1 }
    }

    /// The most tokens in a sequence.
    pub fn longest(&self) -> usize {
        self.max_position_embeddings - self.first_position()
    }

    /// Refuses a sequence that the model has no embeddings for.
    pub fn check_sequence(&self, sequence: &Encoded) -> Result<()> {
        let (len, longest) = (sequence.ids.len(), self.longest());
        if !(1..=longest).contains(&len) {
            refuse!(
                "a text has {len} tokens, and the model takes 1 to {longest}. Set seq_len to {longest} or less."
            );
        }
        if let Some(id) = sequence.ids.iter().find(|&&id| id as usize >= self.vocab_size) {
            refuse!(
                "a token has id {id}, and the model's vocab_size is {}. Use the model's own tokenizer.",
                self.vocab_size
            );
        }
        let types = sequence.types.iter().filter(|_| self.model_type == Family::Bert);
        if let Some(kind) = types.max().filter(|&&kind| usize::from(kind) >= self.type_vocab_size) {
            refuse!(
                "a token has type {kind}, and the model's type_vocab_size is {}. Give it single texts, or use a model for pairs.",
                self.type_vocab_size
            );
        }
        Ok(())
    }
}
