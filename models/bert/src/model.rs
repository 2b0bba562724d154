//! The model, in the order of <https://arxiv.org/abs/1810.04805>.

use burn::module::{Module, Param};
use burn::tensor::{DType, Tensor};
use kiln_hub::{Encoded, Result, refuse};
use kiln_ops::{
    Activation, Attention, Classes, HostValues, LayerNorm, Linear, Pass, Precision, Rows, add,
    embedding, linear_cross_entropy, scale_and_drop, select_rows,
};

use crate::tensors::Layout;
use crate::{Config, Family, Head, HiddenAct, Sequences};

/// An encoder with a head. In shapes, `d` is `hidden_size`.
#[derive(Module, Debug)]
pub struct Bert {
    /// Of words, positions and token types.
    pub(crate) tables: [Param<Tensor<2>>; 3],
    pub(crate) embedding_norm: LayerNorm,
    pub(crate) layers: Vec<Layer>,
    /// The first layer of either head.
    pub(crate) transform: Dense,
    pub(crate) classifier: Option<Dense>,
    pub(crate) decoder: Option<Decoder>,
    #[module(skip)]
    pub(crate) config: Config,
    #[module(skip)]
    pub(crate) head: Head,
    #[module(skip)]
    pub(crate) layout: Layout,
}

#[derive(Module, Debug)]
pub(crate) struct Dense {
    /// `[out, in]`.
    pub(crate) weight: Param<Tensor<2>>,
    pub(crate) bias: Param<Tensor<1>>,
}

#[derive(Module, Debug)]
pub(crate) struct Layer {
    /// Queries, keys and values in one product.
    pub(crate) qkv: Dense,
    pub(crate) output: Dense,
    pub(crate) attention_norm: LayerNorm,
    pub(crate) expand: Dense,
    pub(crate) contract: Dense,
    pub(crate) feed_forward_norm: LayerNorm,
}

#[derive(Module, Debug)]
pub(crate) struct Decoder {
    pub(crate) norm: LayerNorm,
    /// `[vocab_size, d]`, if it is not the table of words.
    pub(crate) weight: Option<Param<Tensor<2>>>,
    pub(crate) bias: Param<Tensor<1>>,
}

/// The uses of dropout. Their numbers decide the masks, so stored runs depend on them.
#[derive(Clone, Copy)]
enum Site {
    Embedding = 0,
    AttentionWeights = 1,
    AttentionOutput = 2,
    Contracted = 3,
    BeforePooling = 4,
    Pooled = 5,
}

impl Site {
    fn number(self, layer: usize) -> usize {
        8 * layer + self as usize
    }
}

impl Dense {
    fn linear(&self) -> Linear<'_> {
        Linear::new(&self.weight).bias(&self.bias)
    }

    fn activated(&self, x: Tensor<2>, function: HiddenAct, pass: &Pass) -> Tensor<2> {
        match function {
            HiddenAct::Gelu => Activation::Gelu.apply(self.linear().apply(x, pass), pass),
            HiddenAct::GeluNew => Activation::GeluTanh.apply(self.linear().apply(x, pass), pass),
            HiddenAct::Relu => self.linear().relu().apply(x, pass),
        }
    }
}

/// As in transformers, the row `padding` is never trained, even if a text spells that token out.
fn look_up(table: &Param<Tensor<2>>, ids: &[u32], padding: Option<u32>, pass: &Pass) -> Tensor<2> {
    let found = embedding(table, ids, pass);
    if !padding.is_some_and(|padding| ids.contains(&padding)) {
        return found;
    }
    let rows = (0..)
        .zip(ids)
        .map(|(row, &id)| if Some(id) == padding { ids.len() as u32 + row } else { row });
    select_rows(
        Tensor::cat(vec![found.clone(), found.detach()], 0),
        &rows.collect::<Vec<_>>(),
        pass,
    )
}

impl Bert {
    /// The architecture.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// What the model predicts.
    pub fn head(&self) -> &Head {
        &self.head
    }

    /// The hidden states of the rows `wanted`, `[wanted, d]`. After the last attention, no other
    /// row is computed.
    pub fn encode(&self, sequences: &Sequences, wanted: &[u32], pass: &Pass) -> Tensor<2> {
        let Config { hidden_dropout_prob: rate, hidden_act, num_attention_heads: heads, .. } =
            self.config;
        let rows = pass.rows(sequences.places.iter().copied());
        let padding = self.config.pad_token_id;
        let words = look_up(&self.tables[0], &sequences.ids, Some(padding), pass);
        let padding = (self.config.model_type != Family::Bert).then_some(padding);
        let positions = look_up(&self.tables[1], &sequences.positions, padding, pass);
        let types = embedding(&self.tables[2], &sequences.types, pass);
        let x = self.embedding_norm.add_and_norm(words, add(positions, types, pass), None, pass);
        let mut x = scale_and_drop(x, 1.0, rows.dropout(Site::Embedding.number(0), rate), pass);

        for (index, layer) in self.layers.iter().cloned().enumerate() {
            let wanted = (index + 1 == self.layers.len()).then(|| wanted.to_vec());
            let kept =
                wanted.as_ref().map_or(rows.clone(), |wanted| Self::rows(sequences, wanted, pass));
            let dropout = rows.dropout(
                Site::AttentionWeights.number(index),
                self.config.attention_probs_dropout_prob,
            );
            let starts = sequences.starts.clone();
            x = pass.layer(x, move |mut x, pass| {
                let attention = Attention {
                    heads,
                    starts: &starts,
                    is_causal: false,
                    memory: None,
                    dropout: dropout.clone(),
                };
                let mut attended = attention.apply(layer.qkv.linear().apply(x.clone(), pass), pass);
                if let Some(wanted) = &wanted {
                    (x, attended) =
                        (select_rows(x, wanted, pass), select_rows(attended, wanted, pass));
                }
                let dropout = |site: Site| kept.dropout(site.number(index), rate);
                let attended = layer.output.linear().apply(attended, pass);
                let x = layer.attention_norm.add_and_norm(
                    x,
                    attended,
                    dropout(Site::AttentionOutput),
                    pass,
                );
                let expanded = layer.expand.activated(x.clone(), hidden_act, pass);
                let contracted = layer.contract.linear().apply(expanded, pass);
                layer.feed_forward_norm.add_and_norm(x, contracted, dropout(Site::Contracted), pass)
            });
        }
        x
    }

    fn rows(sequences: &Sequences, wanted: &[u32], pass: &Pass) -> Rows {
        pass.rows(wanted.iter().map(|&row| sequences.places[row as usize]))
    }

    /// A classifier's outputs in f32, `[sequences, labels]`.
    pub fn logits(&self, sequences: &Sequences, pass: &Pass) -> Tensor<2> {
        let classifier = self.classifier.as_ref().expect("the head is a classifier");
        let rate = self.config.classifier_dropout.unwrap_or(self.config.hidden_dropout_prob);
        let rows = Self::rows(sequences, sequences.first_rows(), pass);
        let mut x = self.encode(sequences, sequences.first_rows(), pass).cast(DType::F32);
        // The head costs little, and bf16 would round a regression's output to two digits.
        let pass = &pass.clone().with_precision(Precision::F32);
        if self.config.model_type != Family::Bert {
            x = scale_and_drop(x, 1.0, rows.dropout(Site::BeforePooling.number(0), rate), pass);
        }
        let pooled = Activation::Tanh.apply(self.transform.linear().apply(x, pass), pass);
        let pooled = scale_and_drop(pooled, 1.0, rows.dropout(Site::Pooled.number(0), rate), pass);
        classifier.linear().apply(pooled, pass)
    }

    /// The negative log-likelihood in nats of the word `targets[i]` at row `rows[i]`.
    pub fn word_losses(
        &self,
        sequences: &Sequences,
        rows: &[u32],
        targets: &[u32],
        pass: &Pass,
    ) -> Tensor<1> {
        let decoder = self.decoder.as_ref().expect("the head predicts masked words");
        let is_bert = self.config.model_type == Family::Bert;
        let function = if is_bert { self.config.hidden_act } else { HiddenAct::Gelu };
        let x = self.transform.activated(self.encode(sequences, rows, pass), function, pass);
        let weight = decoder.weight.as_ref().unwrap_or(&self.tables[0]);
        let words = Classes { weight: weight.into(), bias: (&decoder.bias).into() };
        linear_cross_entropy(decoder.norm.apply(x, pass), &[words], targets, pass)
    }

    /// Each text's probability for each label, by name; for a regression, its value.
    pub fn predict(&self, texts: &[Encoded]) -> Result<Vec<Vec<(&str, f32)>>> {
        let Head::Classifier { problem, labels } = &self.head else {
            refuse!("this model predicts masked words. Train a classifier from it first.");
        };
        texts.iter().try_for_each(|text| self.config.check_sequence(text))?;
        let (model, mut all) = (self.valid(), Vec::new());
        let pass = Pass::evaluation().with_store(&kiln_ops::WeightStore::new(&model));
        for batch in texts.chunks(32) {
            let logits =
                HostValues::of(model.logits(&Sequences::new(&self.config, 0, batch), &pass));
            let named = |outputs| {
                labels.iter().map(String::as_str).zip(problem.probabilities(outputs)).collect()
            };
            all.extend(logits.chunks(labels.len()).map(named));
        }
        Ok(all)
    }
}
