//! The architecture, under the names and with the defaults of Hugging Face's `TransfoXLConfig`.

use std::ops::Range;

use kiln_hub::{Folder, Result, limits, refuse};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Reach;

const MODEL_TYPE: &str = "transfo-xl";

/// The sizes and options of a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    /// The number of words.
    pub vocab_size: usize,
    /// The first id of each tail cluster of the adaptive input and softmax, rising.
    pub cutoffs: Vec<usize>,
    /// Each cluster's embeddings are this many times narrower than those of the one before.
    pub div_val: usize,
    /// The number of layers.
    pub n_layer: usize,
    /// The width of the hidden state; even.
    pub d_model: usize,
    /// The width of the first cluster's embeddings.
    pub d_embed: usize,
    /// The number of attention heads.
    pub n_head: usize,
    /// The width of each head.
    pub d_head: usize,
    /// The width of the feed-forward layers.
    pub d_inner: usize,
    /// Whether each layer has attention biases of its own.
    pub untie_r: bool,
    /// Whether the softmax's weights are the embeddings.
    pub tie_word_embeddings: bool,
    /// Whether the tails' output projections are their input projections, where `tie_projs` is silent.
    pub proj_share_all_but_first: bool,
    /// For each cluster, whether its output projection is its input projection.
    pub tie_projs: Vec<bool>,
    /// See [`Reach::mem_len`].
    pub mem_len: usize,
    /// See [`Reach::clamp_len`]; none if not positive.
    pub clamp_len: i64,
    /// See [`Reach::same_length`].
    pub same_length: bool,
    /// The dropout rate everywhere but on attention weights.
    pub dropout: f64,
    /// The dropout rate on attention weights.
    pub dropatt: f64,
    /// Added to the variance in layer normalisation.
    pub layer_norm_epsilon: f64,
    /// The standard deviation of new weights.
    pub init_std: f64,
    /// The standard deviation of new projections of the adaptive input and softmax.
    pub proj_init_std: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            vocab_size: 267_735,
            cutoffs: vec![20_000, 40_000, 200_000],
            div_val: 4,
            n_layer: 18,
            d_model: 1024,
            d_embed: 1024,
            n_head: 16,
            d_head: 64,
            d_inner: 4096,
            untie_r: true,
            tie_word_embeddings: true,
            proj_share_all_but_first: true,
            tie_projs: Vec::new(),
            mem_len: 1600,
            clamp_len: 1000,
            same_length: true,
            dropout: 0.1,
            dropatt: 0.0,
            layer_norm_epsilon: 1e-5,
            init_std: 0.02,
            proj_init_std: 0.01,
        }
    }
}

impl Config {
    /// The folder's `config.json`, checked.
    pub fn of(folder: &Folder) -> Result<Self> {
        let fixed = [
            ("model_type", json!(MODEL_TYPE)),
            ("attn_type", json!(0)),
            ("pre_lnorm", json!(false)),
        ];
        let mend = |fields: &mut serde_json::Map<String, Value>| {
            if fields
                .get("sample_softmax")
                .and_then(Value::as_i64)
                .is_some_and(|samples| samples > 0)
            {
                refuse!("sample_softmax is not supported. Use a model with an adaptive softmax.");
            }
            if let Some(tied) = fields.remove("tie_weight") {
                fields.entry("tie_word_embeddings").or_insert(tied);
            }
            Ok(())
        };
        folder.architecture(&fixed, mend, Self::check)
    }

    /// The contents of a `config.json` that transformers reads.
    pub(crate) fn to_json(&self) -> Value {
        let mut fields = json!(self);
        fields["model_type"] = json!(MODEL_TYPE);
        fields["architectures"] = json!(["TransfoXLLMHeadModel"]);
        fields["tie_projs"] =
            (0..=self.cutoffs.len()).map(|cluster| self.ties_projection(cluster)).collect();
        fields
    }

    /// This architecture for `words` words, without the cutoffs that so few do not pass.
    pub fn with_vocabulary(mut self, words: usize) -> Self {
        self.vocab_size = words;
        self.cutoffs.retain(|&cutoff| cutoff < words);
        self
    }

    /// Refuses an architecture that cannot be built.
    pub fn check(&self) -> Result<()> {
        limits::check_layers("n_layer", self.n_layer)?;
        limits::check_sizes(&[
            ("vocab_size", self.vocab_size),
            ("div_val", self.div_val),
            ("d_model", self.d_model),
            ("d_embed", self.d_embed),
            ("n_head", self.n_head),
            ("d_head", self.d_head),
            ("d_inner", self.d_inner),
        ])?;
        if !self.d_model.is_multiple_of(2) {
            refuse!(
                "d_model is {}, and positions are sines and cosines in halves. Make it even.",
                self.d_model
            );
        }
        if (0..=self.cutoffs.len()).any(|cluster| self.cluster(cluster).is_empty()) {
            refuse!(
                "cutoffs are {:?}. Make them rise from above 0 to below vocab_size, {}.",
                self.cutoffs,
                self.vocab_size
            );
        }
        if self.embedding_width(self.cutoffs.len()) == 0 {
            refuse!(
                "div_val {} leaves the last cluster none of d_embed {}. Lower div_val, or use fewer cutoffs.",
                self.div_val,
                self.d_embed
            );
        }
        limits::check_rates(&[
            ("dropout", self.dropout),
            ("dropatt", self.dropatt),
            ("layer_norm_epsilon", self.layer_norm_epsilon),
        ])?;
        limits::check_parameters(self.parameters())
    }

    /// The number of parameters, tied ones counted once.
    pub fn parameters(&self) -> u128 {
        let [layers, d, e, heads, h, inner] =
            [self.n_layer, self.d_model, self.d_embed, self.n_head, self.d_head, self.d_inner]
                .map(|size| size as u128);
        let layer = 5 * heads * h * d + 2 * d * inner + inner + 5 * d;
        let mut total = layers * layer + 2 * heads * h * if self.untie_r { layers } else { 1 };
        total += self.cutoffs.len() as u128 * (e + 1);
        for cluster in 0..=self.cutoffs.len() {
            let (words, width) =
                (self.cluster(cluster).len() as u128, self.embedding_width(cluster) as u128);
            total += words * (width * if self.tie_word_embeddings { 1 } else { 2 } + 1);
            if self.is_projected() {
                let has_input = self.div_val > 1 || cluster == 0;
                total += d
                    * width
                    * (u128::from(has_input) + u128::from(!self.ties_projection(cluster)));
            }
        }
        total
    }

    /// How far the model looks back by default.
    pub fn reach(&self) -> Reach {
        let clamp_len = usize::try_from(self.clamp_len).ok().filter(|&len| len > 0);
        Reach { mem_len: self.mem_len, clamp_len, same_length: self.same_length }
    }

    /// The ids of a cluster. Cluster 0 is the head; the others are tails.
    pub fn cluster(&self, cluster: usize) -> Range<usize> {
        let start = cluster.checked_sub(1).map_or(0, |before| self.cutoffs[before]);
        start..self.cutoffs.get(cluster).copied().unwrap_or(self.vocab_size)
    }

    pub(crate) fn embedding_width(&self, cluster: usize) -> usize {
        self.d_embed / self.div_val.saturating_pow(cluster as u32)
    }

    pub(crate) fn is_projected(&self) -> bool {
        self.div_val > 1 || self.d_embed != self.d_model
    }

    pub(crate) fn ties_projection(&self, cluster: usize) -> bool {
        self.tie_projs.get(cluster).copied().unwrap_or(self.proj_share_all_but_first && cluster > 0)
    }
}
