//! The model's tensors under Hugging Face's names: making, loading and saving them.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use burn::module::{Param, ParamId};
use burn::tensor::{Device, Tensor};
use kiln_hub::{Folder, NamedTensor, Result, Vocabulary, Weights, refuse, write_model};
use kiln_ops::{HostValues, LayerNorm, flat_values, parameter, random};

use crate::adaptive::{AdaptiveWords, Table};
use crate::model::{AttentionBiases, Layer};
use crate::positions::{Sinusoids, frequencies};
use crate::{Config, TransformerXl};

/// A parameter as files have it.
#[derive(Debug)]
pub(crate) struct Stored {
    /// Its own name, then those of its tied copies.
    names: Vec<String>,
    shape: Vec<usize>,
}

/// The model's parameters, in the order in which it visits them.
pub(crate) type Layout = Arc<[Stored]>;

/// The normal distribution of a new parameter.
#[derive(Clone, Copy)]
struct Start {
    mean: f32,
    deviation: f32,
}

const ZERO: Start = Start { mean: 0.0, deviation: 0.0 };

impl TransformerXl {
    /// A model with random weights, which are the same for one `seed` on every device.
    pub fn new(config: &Config, seed: u64, device: &Device) -> Result<Self> {
        Builder::build(config, device, &|stored, Start { mean, deviation }| {
            Ok(random::weights(
                seed,
                &stored.names[0],
                stored.shape.iter().product(),
                mean,
                deviation,
            ))
        })
    }

    /// The model in `folder`.
    pub fn load(folder: &Folder, device: &Device) -> Result<Self> {
        Self::load_as(&Config::of(folder)?, folder, device)
    }

    /// The weights in `folder`, under a `config` that may differ from its own, as in dropout.
    pub fn load_as(config: &Config, folder: &Folder, device: &Device) -> Result<Self> {
        let weights = Weights::of(folder)?;
        let path = weights.path().display();
        weights.check_depth(&[in_layer(config.n_layer, QKV)], "n_layer", config.n_layer)?;
        Builder::build(config, device, &|stored, _| {
            let (name, values) = weights.parameter(&stored.names, &stored.shape)?;
            let others = stored.names.iter().filter(|other| *other != name);
            for other in others.filter(|other| weights.shape(other).is_some()) {
                if weights.read(other)? != values {
                    refuse!(
                        "{path}: {name} and {other} differ, but the architecture makes them one tensor. Use the untie_r, tie_word_embeddings and tie_projs that it was saved with."
                    );
                }
            }
            Ok(values)
        })
    }

    /// Writes `config.json`, `model.safetensors` and `vocab.txt`. A tied tensor is stored once.
    pub fn save(&self, folder: &Path, vocabulary: &Vocabulary) -> Result<()> {
        let values = HostValues::of_parameters(self);
        let frequencies = frequencies(self.config.d_model);
        let mut tensors: Vec<_> = (self.layout.iter().zip(&values))
            .map(|(stored, (_, values))| NamedTensor {
                name: stored.names[0].clone(),
                shape: stored.shape.clone(),
                values,
            })
            .collect();
        let name = "transformer.pos_emb.inv_freq".into();
        tensors.push(NamedTensor { name, shape: vec![frequencies.len()], values: &frequencies });
        vocabulary.save(folder)?;
        write_model(folder, &tensors, &self.config.to_json())
    }

    /// Each parameter's name in a file, in the order in which the model visits them.
    pub fn parameter_names(&self) -> Vec<String> {
        self.layout.iter().map(|stored| stored.names[0].clone()).collect()
    }
}

/// A part that every layer has.
const QKV: &str = "dec_attn.qkv_net.weight";

fn in_layer(layer: usize, part: &str) -> String {
    format!("transformer.layers.{layer}.{part}")
}

type Source<'a> = &'a dyn Fn(&Stored, Start) -> Result<Vec<f32>>;

/// The one place that knows every tensor's names, shape and starting values.
struct Builder<'a> {
    config: &'a Config,
    device: &'a Device,
    source: Source<'a>,
    made: HashMap<ParamId, Stored>,
}

impl Builder<'_> {
    fn build(config: &Config, device: &Device, source: Source) -> Result<TransformerXl> {
        config.check()?;
        let mut builder = Builder { config, device, source, made: HashMap::new() };
        let bias_pairs = if config.untie_r { config.n_layer } else { 1 };
        let mut model = TransformerXl {
            words: builder.words()?,
            layers: (0..config.n_layer).map(|layer| builder.layer(layer)).collect::<Result<_>>()?,
            attention_biases: (0..bias_pairs)
                .map(|layer| builder.attention_biases(layer))
                .collect::<Result<_>>()?,
            config: config.clone(),
            sinusoids: Sinusoids::default(),
            layout: Layout::default(),
        };
        model.layout =
            flat_values(&model).iter().filter_map(|(id, _)| builder.made.remove(id)).collect();
        Ok(model)
    }

    /// A parameter of rank 1 is flat, whatever its `shape` in files.
    fn tied<const D: usize>(
        &mut self,
        names: Vec<String>,
        shape: &[usize],
        start: Start,
    ) -> Result<Param<Tensor<D>>> {
        let stored = Stored { names, shape: shape.to_vec() };
        let values = (self.source)(&stored, start)?;
        let shape = if D == 1 { vec![values.len()] } else { shape.to_vec() };
        let param = parameter(values, &shape, self.device);
        self.made.insert(param.id, stored);
        Ok(param)
    }

    fn param<const D: usize>(
        &mut self,
        name: String,
        shape: [usize; D],
        start: Start,
    ) -> Result<Param<Tensor<D>>> {
        self.tied(vec![name], &shape, start)
    }

    fn weights(&self) -> Start {
        Start { mean: 0.0, deviation: self.config.init_std as f32 }
    }

    fn projections(&self) -> Start {
        Start { mean: 0.0, deviation: self.config.proj_init_std as f32 }
    }

    fn words(&mut self) -> Result<AdaptiveWords> {
        let (config, tails) = (self.config, self.config.cutoffs.len());
        let tables = if config.div_val == 1 { 1 } else { tails + 1 };
        let tables = (0..tables).map(|table| self.table(table)).collect::<Result<_>>()?;
        let output_projections = (0..=tails)
            .map(|k| {
                let shape = [config.d_model, config.embedding_width(k)];
                let is_own = config.is_projected() && !config.ties_projection(k);
                is_own
                    .then(|| self.param(format!("crit.out_projs.{k}"), shape, self.projections()))
                    .transpose()
            })
            .collect::<Result<_>>()?;
        let tail_columns = match tails {
            0 => None,
            _ => Some((
                self.param("crit.cluster_weight".into(), [tails, config.d_embed], self.weights())?,
                self.param("crit.cluster_bias".into(), [tails], ZERO)?,
            )),
        };
        Ok(AdaptiveWords { tables, output_projections, tail_columns })
    }

    fn table(&mut self, k: usize) -> Result<Table> {
        let config = self.config;
        let (words, clusters) = match config.div_val {
            1 => (config.vocab_size, 0..=config.cutoffs.len()),
            _ => (config.cluster(k).len(), k..=k),
        };
        let (width, output) = (config.embedding_width(k), format!("crit.out_layers.{k}.weight"));
        let mut embeddings = vec![format!("transformer.word_emb.emb_layers.{k}.weight")];
        embeddings.extend(config.tie_word_embeddings.then(|| output.clone()));
        let mut projection = vec![format!("transformer.word_emb.emb_projs.{k}")];
        projection.extend(
            clusters.filter(|&k| config.ties_projection(k)).map(|k| format!("crit.out_projs.{k}")),
        );
        Ok(Table {
            embeddings: self.tied(embeddings, &[words, width], self.weights())?,
            projection: (config.is_projected())
                .then(|| self.tied(projection, &[config.d_model, width], self.projections()))
                .transpose()?,
            output: (!config.tie_word_embeddings)
                .then(|| self.param(output, [words, width], self.weights()))
                .transpose()?,
            output_bias: self.param(format!("crit.out_layers.{k}.bias"), [words], ZERO)?,
        })
    }

    fn attention_biases(&mut self, layer: usize) -> Result<AttentionBiases> {
        let config = self.config;
        let mut bias = |name: &str| {
            let of_layer = |layer| in_layer(layer, &format!("dec_attn.{name}"));
            let names = if config.untie_r {
                vec![of_layer(layer)]
            } else {
                [format!("transformer.{name}")]
                    .into_iter()
                    .chain((0..config.n_layer).map(of_layer))
                    .collect()
            };
            self.tied(names, &[config.n_head, config.d_head], self.weights())
        };
        Ok(AttentionBiases { content: bias("r_w_bias")?, position: bias("r_r_bias")? })
    }

    fn layer(&mut self, layer: usize) -> Result<Layer> {
        let Config { d_model: d, d_inner: inner, n_head, d_head, .. } = *self.config;
        let (width, weights) = (n_head * d_head, self.weights());
        let name = |part: &str| in_layer(layer, part);
        Ok(Layer {
            qkv: self.param(name(QKV), [3 * width, d], weights)?,
            position: self.param(name("dec_attn.r_net.weight"), [width, d], weights)?,
            output: self.param(name("dec_attn.o_net.weight"), [d, width], weights)?,
            attention_norm: self.norm(&name("dec_attn.layer_norm"))?,
            expand: self.param(name("pos_ff.CoreNet.0.weight"), [inner, d], weights)?,
            expand_bias: self.param(name("pos_ff.CoreNet.0.bias"), [inner], ZERO)?,
            contract: self.param(name("pos_ff.CoreNet.3.weight"), [d, inner], weights)?,
            contract_bias: self.param(name("pos_ff.CoreNet.3.bias"), [d], ZERO)?,
            feed_forward_norm: self.norm(&name("pos_ff.layer_norm"))?,
        })
    }

    fn norm(&mut self, name: &str) -> Result<LayerNorm> {
        let shape = [self.config.d_model];
        Ok(LayerNorm {
            gain: self.param(
                format!("{name}.weight"),
                shape,
                Start { mean: 1.0, ..self.weights() },
            )?,
            bias: self.param(format!("{name}.bias"), shape, ZERO)?,
            epsilon: self.config.layer_norm_epsilon,
        })
    }
}
