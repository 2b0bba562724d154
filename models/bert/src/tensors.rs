//! The model's tensors under Hugging Face's names: making, loading and saving them.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use burn::module::{Param, ParamId};
use burn::tensor::{Device, Tensor};
use kiln_hub::{Folder, NamedTensor, Result, Tokenizer, Weights, refuse, write_model};
use kiln_ops::{HostValues, LayerNorm, flat_values, parameter, random};
use serde_json::json;

use crate::model::{Decoder, Dense, Layer};
use crate::{Bert, Config, Family, Head};

/// A parameter as files have it: one tensor, or several of one shape that it stacks.
#[derive(Debug)]
pub(crate) struct Stored {
    names: Vec<String>,
    shape: Vec<usize>,
}

/// The model's parameters, in the order in which it visits them.
pub(crate) type Layout = Arc<[Stored]>;

/// Where a tensor may be missing from a file, because the file was made for another task.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Encoder,
    Head,
    /// A classifier's last layer, which is of use only for the labels that it was trained on.
    Outputs,
}

impl Bert {
    /// A model with random weights, which are the same for one `seed` on every device.
    pub fn new(config: &Config, head: Head, seed: u64, device: &Device) -> Result<Self> {
        Ok(Builder::build(config, head, None, seed, false, device)?.0)
    }

    /// The trained classifier in `folder`.
    pub fn load(folder: &Folder, device: &Device) -> Result<Self> {
        Self::load_as(&Config::of(folder)?, Head::classifier_of(folder)?, folder, device)
    }

    /// The weights in `folder`, which has all of `head`, under a `config` that may differ from its
    /// own, as in dropout.
    pub fn load_as(config: &Config, head: Head, folder: &Folder, device: &Device) -> Result<Self> {
        let (model, new) = Self::adapt(config, head, folder, true, 0, device)?;
        if let Some(name) = new.first() {
            refuse!(
                "{folder} has not been trained for this task: it has no fitting {name}. Train it first, with `kiln train RECIPE model={folder}`."
            );
        }
        Ok(model)
    }

    /// The encoder in `folder`, and what it has of `head`; a classifier's last layer only with
    /// `keeps_outputs`. The rest is drawn from `seed`, and its names are returned.
    pub fn adapt(
        config: &Config,
        head: Head,
        folder: &Folder,
        keeps_outputs: bool,
        seed: u64,
        device: &Device,
    ) -> Result<(Self, Vec<String>)> {
        let (weights, layers) = (Weights::of(folder)?, config.num_hidden_layers);
        let beyond = format!("{}.encoder.layer.{layers}.output.dense.weight", prefix(config));
        weights.check_depth(&spellings(&beyond), "num_hidden_layers", layers)?;
        Builder::build(config, head, Some(&weights), seed, keeps_outputs, device)
    }

    /// Writes a folder that transformers loads, with its tokenizer.
    pub fn save(&self, folder: &Path, tokenizer: &Tokenizer) -> Result<()> {
        let values = HostValues::of_parameters(self);
        let mut tensors = Vec::new();
        for (Stored { names, shape }, (_, values)) in self.layout.iter().zip(&values) {
            let parts = names.iter().cloned().zip(values.chunks(values.len() / names.len()));
            let copy = decoder_bias(&names[0]).filter(|_| !self.config.tie_word_embeddings);
            let parts = parts.chain(copy.map(|name| (name, &values[..])));
            tensors.extend(parts.map(|(name, values)| NamedTensor {
                name,
                shape: shape.clone(),
                values,
            }));
        }
        let class = match self.config.model_type {
            Family::Bert => "Bert",
            Family::Roberta => "Roberta",
            Family::XlmRoberta => "XLMRoberta",
        };
        let mut config = json!(self.config);
        self.head.describe(class, &mut config);
        tokenizer.save(folder)?;
        write_model(folder, &tensors, &config)
    }

    /// Each parameter's name in a file, in the order in which the model visits them. Queries, keys
    /// and values are one parameter, under the name of the queries.
    pub fn parameter_names(&self) -> Vec<String> {
        self.layout.iter().map(|stored| stored.names[0].clone()).collect()
    }
}

fn prefix(config: &Config) -> &'static str {
    if config.model_type == Family::Bert { "bert" } else { "roberta" }
}

/// `name`, and what older files and bare encoders call it.
fn spellings(name: &str) -> Vec<String> {
    let old = name
        .replace("LayerNorm.weight", "LayerNorm.gamma")
        .replace("LayerNorm.bias", "LayerNorm.beta");
    let bare =
        |name: &str| name.trim_start_matches("bert.").trim_start_matches("roberta.").to_owned();
    decoder_bias(name).into_iter().chain([name.into(), bare(name), bare(&old), old]).collect()
}

/// transformers has the bias of masked words twice. If they are not tied, this is the one that it uses.
fn decoder_bias(name: &str) -> Option<String> {
    ["cls.predictions.bias", "lm_head.bias"]
        .contains(&name)
        .then(|| name.replace(".bias", ".decoder.bias"))
}

/// The one place that knows every tensor's name, shape and starting values.
struct Builder<'a> {
    config: &'a Config,
    weights: Option<&'a Weights>,
    seed: u64,
    keeps_outputs: bool,
    device: &'a Device,
    part: Part,
    made: HashMap<ParamId, Stored>,
    drawn: Vec<String>,
}

impl<'a> Builder<'a> {
    fn build(
        config: &'a Config,
        head: Head,
        weights: Option<&'a Weights>,
        seed: u64,
        keeps_outputs: bool,
        device: &'a Device,
    ) -> Result<(Bert, Vec<String>)> {
        config.check()?;
        let mut builder = Self {
            config,
            weights,
            seed,
            keeps_outputs,
            device,
            part: Part::Encoder,
            made: HashMap::new(),
            drawn: Vec::new(),
        };
        let (d, embeddings) = (config.hidden_size, format!("{}.embeddings", prefix(config)));
        let mut table =
            |name, rows| builder.matrix(&[format!("{embeddings}.{name}_embeddings")], [rows, d]);
        let tables = [
            table("word", config.vocab_size)?,
            table("position", config.max_position_embeddings)?,
            table("token_type", config.type_vocab_size)?,
        ];
        let embedding_norm = builder.norm(&format!("{embeddings}.LayerNorm"))?;
        let layers = (0..config.num_hidden_layers)
            .map(|layer| builder.layer(layer))
            .collect::<Result<_>>()?;

        builder.part = Part::Head;
        let name = |bert: &str, roberta: &str| {
            if config.model_type == Family::Bert { bert } else { roberta }.to_owned()
        };
        let (transform, classifier, decoder) = match &head {
            Head::Classifier { labels, .. } => {
                let transform =
                    builder.dense(&[name("bert.pooler.dense", "classifier.dense")], [d, d])?;
                builder.part = Part::Outputs;
                let outputs = builder
                    .dense(&[name("classifier", "classifier.out_proj")], [labels.len(), d])?;
                (transform, Some(outputs), None)
            }
            Head::MaskedWords => {
                let (words, own) =
                    (config.vocab_size, [name("cls.predictions.decoder", "lm_head.decoder")]);
                let decoder = Decoder {
                    norm: builder
                        .norm(&name("cls.predictions.transform.LayerNorm", "lm_head.layer_norm"))?,
                    weight: (!config.tie_word_embeddings)
                        .then(|| builder.matrix(&own, [words, d]))
                        .transpose()?,
                    bias: builder.param(
                        &[name("cls.predictions", "lm_head")],
                        "bias",
                        [words],
                        0.0,
                        0.0,
                    )?,
                };
                let transform = builder
                    .dense(&[name("cls.predictions.transform.dense", "lm_head.dense")], [d, d])?;
                (transform, None, Some(decoder))
            }
        };
        let mut model = Bert {
            tables,
            embedding_norm,
            layers,
            transform,
            classifier,
            decoder,
            config: config.clone(),
            head,
            layout: Layout::default(),
        };
        model.layout =
            flat_values(&model).iter().filter_map(|(id, _)| builder.made.remove(id)).collect();
        Ok((model, builder.drawn))
    }

    /// The tensor `field` of each of `modules`, stacked.
    fn param<const D: usize>(
        &mut self,
        modules: &[String],
        field: &str,
        shape: [usize; D],
        mean: f32,
        deviation: f32,
    ) -> Result<Param<Tensor<D>>> {
        let names: Vec<_> = modules.iter().map(|module| format!("{module}.{field}")).collect();
        let mut values = Vec::new();
        for name in &names {
            let spellings = spellings(name);
            let is_stored = |weights: &&Weights| {
                let found = spellings.iter().find_map(|name| weights.shape(name));
                match self.part {
                    Part::Encoder => true,
                    Part::Head => found.is_some(),
                    Part::Outputs => self.keeps_outputs && found == Some(&shape),
                }
            };
            let part = match self.weights.filter(is_stored) {
                Some(weights) => weights.parameter(&spellings, &shape)?.1,
                None => {
                    self.drawn.push(name.clone());
                    random::weights(self.seed, name, shape.iter().product(), mean, deviation)
                }
            };
            if values.is_empty() { values = part } else { values.extend(part) }
        }
        let mut stacked = shape;
        stacked[0] *= names.len();
        let param = parameter(values, &stacked, self.device);
        self.made.insert(param.id, Stored { names, shape: shape.into() });
        Ok(param)
    }

    fn matrix(&mut self, modules: &[String], shape: [usize; 2]) -> Result<Param<Tensor<2>>> {
        self.param(modules, "weight", shape, 0.0, self.config.initializer_range as f32)
    }

    fn dense(&mut self, modules: &[String], shape: [usize; 2]) -> Result<Dense> {
        Ok(Dense {
            weight: self.matrix(modules, shape)?,
            bias: self.param(modules, "bias", [shape[0]], 0.0, 0.0)?,
        })
    }

    fn norm(&mut self, module: &str) -> Result<LayerNorm> {
        let (modules, shape) = ([module.to_owned()], [self.config.hidden_size]);
        Ok(LayerNorm {
            gain: self.param(&modules, "weight", shape, 1.0, 0.0)?,
            bias: self.param(&modules, "bias", shape, 0.0, 0.0)?,
            epsilon: self.config.layer_norm_eps,
        })
    }

    fn layer(&mut self, layer: usize) -> Result<Layer> {
        let (d, inner, prefix) =
            (self.config.hidden_size, self.config.intermediate_size, prefix(self.config));
        let name = |part: &str| format!("{prefix}.encoder.layer.{layer}.{part}");
        let qkv = ["query", "key", "value"].map(|part| name(&format!("attention.self.{part}")));
        Ok(Layer {
            qkv: self.dense(&qkv, [d, d])?,
            output: self.dense(&[name("attention.output.dense")], [d, d])?,
            attention_norm: self.norm(&name("attention.output.LayerNorm"))?,
            expand: self.dense(&[name("intermediate.dense")], [inner, d])?,
            contract: self.dense(&[name("output.dense")], [d, inner])?,
            feed_forward_norm: self.norm(&name("output.LayerNorm"))?,
        })
    }
}
