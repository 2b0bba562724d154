//! The model's tensors under Hugging Face's names: making, loading and saving them.

use std::path::Path;

use burn::module::Param;
use burn::tensor::{Device, Tensor};
use kiln_hub::{Folder, NamedTensor, Result, Tokenizer, Weights, write_model};
use kiln_ops::{HostValues, LayerNorm, parameter, random};
use serde_json::json;

use crate::model::{Dense, Layer};
use crate::{Config, Gpt2};

/// Some published files have their names without it.
const PREFIX: &str = "transformer.";
/// A layer's modules, in the order of the fields of [`Layer`].
const MODULES: [&str; 6] = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"];

impl Gpt2 {
    /// A model with random weights, which are the same for one `seed` on every device.
    pub fn new(config: &Config, seed: u64, device: &Device) -> Result<Self> {
        Builder { config, weights: None, seed, device }.build()
    }

    /// The model in `folder`.
    pub fn load(folder: &Folder, device: &Device) -> Result<Self> {
        Self::load_as(&Config::of(folder)?, folder, device)
    }

    /// The weights in `folder`, under a `config` that may differ from its own, as in dropout.
    pub fn load_as(config: &Config, folder: &Folder, device: &Device) -> Result<Self> {
        let weights = Weights::of(folder)?;
        weights.check_depth(
            &spellings(&format!("h.{}.ln_1.weight", config.n_layer)),
            "n_layer",
            config.n_layer,
        )?;
        Builder { config, weights: Some(&weights), seed: 0, device }.build()
    }

    /// Writes a folder that transformers loads, with its tokenizer. The head is the embeddings, and
    /// is not stored again.
    pub fn save(&self, folder: &Path, tokenizer: &Tokenizer) -> Result<()> {
        let parameters = HostValues::of_parameters(self);
        let named = self.parameter_names().into_iter().zip(&parameters);
        let tensors: Vec<_> = named
            .map(|(name, (shape, values))| NamedTensor { name, shape: shape.clone(), values })
            .collect();
        let mut config = json!(self.config);
        config["model_type"] = json!("gpt2");
        config["architectures"] = json!(["GPT2LMHeadModel"]);
        for key in ["bos_token_id", "eos_token_id"] {
            config[key] = json!(tokenizer.end_of_text()?);
        }
        tokenizer.save(folder)?;
        write_model(folder, &tensors, &config)
    }

    /// Each parameter's name in a file, in the order in which the model visits them.
    pub fn parameter_names(&self) -> Vec<String> {
        let modules = (0..self.config.n_layer)
            .flat_map(|layer| MODULES.map(|module| format!("h.{layer}.{module}")));
        let pairs = modules
            .chain(["ln_f".into()])
            .flat_map(|module| ["weight", "bias"].map(|field| format!("{module}.{field}")));
        let tables = ["wte.weight", "wpe.weight"].map(String::from);
        tables.into_iter().chain(pairs).map(|name| format!("{PREFIX}{name}")).collect()
    }
}

fn spellings(name: &str) -> Vec<String> {
    let tied = (name == "wte.weight").then(|| "lm_head.weight".into());
    [format!("{PREFIX}{name}"), name.into()].into_iter().chain(tied).collect()
}

struct Builder<'a> {
    config: &'a Config,
    weights: Option<&'a Weights>,
    seed: u64,
    device: &'a Device,
}

impl Builder<'_> {
    fn build(&self) -> Result<Gpt2> {
        let config = self.config;
        config.check()?;
        let table =
            |name, rows| self.param(name, [rows, config.n_embd], 0.0, config.initializer_range);
        Ok(Gpt2 {
            words: table("wte.weight", config.vocab_size)?,
            positions: table("wpe.weight", config.n_positions)?,
            layers: (0..config.n_layer).map(|layer| self.layer(layer)).collect::<Result<_>>()?,
            final_norm: self.norm("ln_f")?,
            config: config.clone(),
        })
    }

    fn param<const D: usize>(
        &self,
        name: &str,
        shape: [usize; D],
        mean: f32,
        deviation: f64,
    ) -> Result<Param<Tensor<D>>> {
        let values = match self.weights {
            Some(weights) => weights.parameter(&spellings(name), &shape)?.1,
            None => {
                random::weights(self.seed, name, shape.iter().product(), mean, deviation as f32)
            }
        };
        Ok(parameter(values, &shape, self.device))
    }

    fn norm(&self, module: &str) -> Result<LayerNorm> {
        let vector = |field, value| {
            self.param(&format!("{module}.{field}"), [self.config.n_embd], value, 0.0)
        };
        Ok(LayerNorm {
            gain: vector("weight", 1.0)?,
            bias: vector("bias", 0.0)?,
            epsilon: self.config.layer_norm_epsilon,
        })
    }

    fn layer(&self, layer: usize) -> Result<Layer> {
        let Config { n_embd: d, n_layer, initializer_range: deviation, .. } = *self.config;
        let [attention_norm, qkv, output, feed_forward_norm, expand, contract] =
            MODULES.map(|module| format!("h.{layer}.{module}"));
        let dense = |module: String, shape: [usize; 2], deviation| -> Result<Dense> {
            let weight = self.param(&format!("{module}.weight"), shape, 0.0, deviation)?;
            Ok(Dense { weight, bias: self.param(&format!("{module}.bias"), [shape[1]], 0.0, 0.0)? })
        };
        // What is added to the running sum starts smaller, so that the sum does not grow with depth.
        let (inner, added) = (self.config.inner(), deviation / (2.0 * n_layer as f64).sqrt());
        Ok(Layer {
            attention_norm: self.norm(&attention_norm)?,
            qkv: dense(qkv, [d, 3 * d], deviation)?,
            output: dense(output, [d, d], added)?,
            feed_forward_norm: self.norm(&feed_forward_norm)?,
            expand: dense(expand, [d, inner], deviation)?,
            contract: dense(contract, [inner, d], added)?,
        })
    }
}
