//! The model: a transformer whose layers normalise their input and add to one running sum.

use std::sync::Arc;

use burn::module::{Module, Param, ParamId};
use burn::tensor::{DType, Tensor};
use kiln_ops::{
    Activation, Attention, Classes, LayerNorm, Linear, Pass, Precision, Rows, add, embedding,
    linear_cross_entropy, newest_rows, regroup, scale_and_drop, select_rows,
};

use crate::{ActivationFunction, Config};

/// GPT-2 with its head tied to its embeddings. In shapes, `d` is `n_embd`.
#[derive(Module, Debug)]
pub struct Gpt2 {
    /// `[vocab_size, d]`.
    pub(crate) words: Param<Tensor<2>>,
    pub(crate) positions: Param<Tensor<2>>,
    pub(crate) layers: Vec<Layer>,
    pub(crate) final_norm: LayerNorm,
    #[module(skip)]
    pub(crate) config: Config,
}

#[derive(Module, Debug)]
pub(crate) struct Dense {
    /// `[in, out]`.
    pub(crate) weight: Param<Tensor<2>>,
    pub(crate) bias: Param<Tensor<1>>,
}

#[derive(Module, Debug)]
pub(crate) struct Layer {
    pub(crate) attention_norm: LayerNorm,
    pub(crate) qkv: Dense,
    pub(crate) output: Dense,
    pub(crate) feed_forward_norm: LayerNorm,
    pub(crate) expand: Dense,
    pub(crate) contract: Dense,
}

/// The uses of dropout. Their numbers decide the masks, so stored runs depend on them.
#[derive(Clone, Copy)]
enum Site {
    Embedding = 0,
    AttentionWeights = 1,
    AttentionOutput = 2,
    Contracted = 3,
}

/// What all layers of one pass share.
struct Batch {
    config: Config,
    /// The first row of each sequence, then the number of rows.
    starts: Vec<u32>,
    rows: Rows,
}

/// Each layer's keys and values so far, `[1, tokens, 2 · d]`.
pub(crate) type Cache = Vec<Option<Tensor<3>>>;

impl Dense {
    fn linear(&self) -> Linear<'_> {
        Linear::input_major(&self.weight).bias(&self.bias)
    }
}

/// The running sum reaches thousands in a trained model, where bf16 would lose what a layer adds.
fn exact(pass: &Pass) -> Pass {
    pass.clone().with_precision(Precision::F32)
}

impl Gpt2 {
    /// The architecture.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The hidden states of `sequences`, one after another, `[tokens, d]`. `first` numbers the first of
    /// them within the whole batch, so that its dropout is the same whichever others it is computed with.
    pub fn forward(&self, sequences: &[&[u32]], first: usize, pass: &Pass) -> Tensor<2> {
        let (mut x, batch) = self.embed(sequences, first, 0, pass);
        let batch = Arc::new(batch);
        for (index, layer) in self.layers.iter().cloned().enumerate() {
            let batch = batch.clone();
            x = pass.layer(x, move |x, pass| layer.forward(x, index, &batch, None, pass));
        }
        self.final_norm.apply(x, &exact(pass))
    }

    /// The negative log-likelihood in nats of each row's target, `[rows]`.
    pub fn losses(&self, hidden: Tensor<2>, targets: &[u32], pass: &Pass) -> Tensor<1> {
        let zeros =
            Tensor::zeros([self.config.vocab_size], (&self.words.lazy_device(), DType::F32));
        let no_bias = Param::initialized(ParamId::new(), zeros);
        let words = Classes { weight: (&self.words).into(), bias: (&no_bias).into() };
        linear_cross_entropy(hidden, &[words], targets, pass)
    }

    /// `[rows, vocab_size]`.
    pub fn logits(&self, hidden: Tensor<2>, pass: &Pass) -> Tensor<2> {
        Linear::new(&self.words).apply(hidden, pass)
    }

    /// Reads `ids` after the tokens in `cache`, and returns the last one's hidden state, `[1, d]`.
    pub(crate) fn extend(&self, ids: &[u32], cache: &mut Cache, pass: &Pass) -> Tensor<2> {
        cache.resize(self.layers.len(), None);
        let before = cache[0].as_ref().map_or(0, |rows| rows.dims()[1]);
        let (mut x, batch) = self.embed(&[ids], 0, before, pass);
        for (index, (layer, cached)) in self.layers.iter().zip(cache).enumerate() {
            x = layer.forward(x, index, &batch, Some(cached), pass);
        }
        let pass = &exact(pass);
        self.final_norm.apply(select_rows(x, &[ids.len() as u32 - 1], pass), pass)
    }

    fn embed(
        &self,
        sequences: &[&[u32]],
        first: usize,
        before: usize,
        pass: &Pass,
    ) -> (Tensor<2>, Batch) {
        let (mut starts, mut places) = (vec![0], Vec::new());
        for (number, sequence) in (first as u64..).zip(sequences) {
            places.extend(
                (before..before + sequence.len()).map(|position| (number, position as u64)),
            );
            starts.push(places.len() as u32);
        }
        let positions: Vec<_> = places.iter().map(|place| place.1 as u32).collect();
        let (rows, pass) = (pass.rows(places), &exact(pass));
        let x = add(
            embedding(&self.words, &sequences.concat(), pass),
            embedding(&self.positions, &positions, pass),
            pass,
        );
        let x = scale_and_drop(
            x,
            1.0,
            rows.dropout(Site::Embedding as usize, self.config.embd_pdrop),
            pass,
        );
        (x, Batch { config: self.config.clone(), starts, rows })
    }
}

impl Layer {
    fn forward(
        &self,
        x: Tensor<2>,
        index: usize,
        batch: &Batch,
        cached: Option<&mut Option<Tensor<3>>>,
        pass: &Pass,
    ) -> Tensor<2> {
        let (Batch { config, starts, rows }, exact) = (batch, &exact(pass));
        let dropout = |site: Site, rate| rows.dropout(8 * index + site as usize, rate);

        let qkv = self.qkv.linear().apply(self.attention_norm.apply(x.clone(), exact), pass);
        let memory = cached.and_then(|cached| {
            let (d, new) =
                (config.n_embd, regroup(qkv.clone(), [1, qkv.dims()[0], qkv.dims()[1]], pass));
            std::mem::replace(
                cached,
                newest_rows(cached.clone(), new, d..3 * d, config.n_positions, pass),
            )
        });
        let attention = Attention {
            heads: config.n_head,
            starts,
            is_causal: true,
            memory,
            dropout: dropout(Site::AttentionWeights, config.attn_pdrop),
        };
        let output =
            self.output.linear().dropout(dropout(Site::AttentionOutput, config.resid_pdrop));
        let x = add(x, output.apply(attention.apply(qkv, pass), pass), exact);

        let function = match config.activation_function {
            ActivationFunction::Gelu => Activation::Gelu,
            ActivationFunction::GeluNew => Activation::GeluTanh,
        };
        let expanded =
            self.expand.linear().apply(self.feed_forward_norm.apply(x.clone(), exact), pass);
        let contract =
            self.contract.linear().dropout(dropout(Site::Contracted, config.resid_pdrop));
        add(x, contract.apply(function.apply(expanded, pass), pass), exact)
    }
}
