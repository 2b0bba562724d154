//! Generation, one token at a time.

use burn::module::{Module, Param, ParamId};
use burn::tensor::Tensor;
use kiln_ops::sampling::Reader;
use kiln_ops::{HostValues, Linear, Pass, Precision, WeightStore};

use crate::Gpt2;
use crate::model::Cache;

struct WithCache {
    model: Gpt2,
    head: Param<Tensor<2>>,
    /// The tokens in the cache.
    context: Vec<u32>,
    cache: Cache,
    pass: Pass,
}

impl Gpt2 {
    /// The model at the start of a text, for a [`Sampler`](crate::Sampler). Of a longer prompt it reads
    /// the last `n_positions` tokens. When its context is full it starts again from the later half,
    /// since every position would otherwise change with every token.
    pub fn reader(&self, precision: Precision) -> impl Reader + use<> {
        let model = self.valid();
        let head = if precision == Precision::F32 {
            model.words.val()
        } else {
            centred(model.words.val())
        };
        let head = Param::initialized(ParamId::new(), head);
        let store = WeightStore::new(&(model.clone(), head.clone()));
        let pass = Pass::evaluation().with_precision(precision).with_store(&store);
        WithCache { model, head, context: Vec::new(), cache: Cache::new(), pass }
    }
}

/// `words` less their mean. That moves all logits alike, from about −100, where bf16 has steps of 0.5.
fn centred(words: Tensor<2>) -> Tensor<2> {
    let ([rows, width], device) = (words.dims(), words.device());
    let (mut values, mut sums) = (HostValues::of(words).to_vec(), vec![0.0; width]);
    for row in values.chunks(width) {
        sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    }
    for row in values.chunks_mut(width) {
        row.iter_mut().zip(&sums).for_each(|(value, sum)| *value -= sum / rows as f32);
    }
    HostValues::from(values).to_tensor(&device).reshape([rows, width])
}

impl Reader for WithCache {
    fn read(&mut self, ids: &[u32]) -> Vec<f32> {
        let (limit, mut unread) = (self.model.config.n_positions, ids.len());
        self.context.extend(ids);
        if self.context.len() > limit {
            unread = ids.len().clamp(limit.div_ceil(2), limit);
            self.context.drain(..self.context.len() - unread);
            self.cache.clear();
        }
        let hidden = self.model.extend(
            &self.context[self.context.len() - unread..],
            &mut self.cache,
            &self.pass,
        );
        HostValues::of(Linear::new(&self.head).apply(hidden, &self.pass)).to_vec()
    }
}
