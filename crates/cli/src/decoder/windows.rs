//! A stream of tokens as GPT-2's batches.

use std::ops::Range;

use burn::tensor::Tensor;
use kiln_datasets::{Documents, Order};
use kiln_gpt2::{Config, Gpt2};
use kiln_ops::select_rows;
use kiln_train::{Batches, Footprint, Losses, Pass, Precision};

use super::Settings;

/// Windows of `len` tokens that start `stride` apart. Each predicts the token after each of its own,
/// but only those that no earlier window has. The last may be short.
#[derive(Clone, Copy)]
pub struct Cut {
    pub len: usize,
    pub stride: usize,
}

impl Cut {
    pub fn count(self, tokens: usize) -> usize {
        1 + (tokens - 1).saturating_sub(self.len).div_ceil(self.stride)
    }

    /// The tokens that window `number` reads, and how many of the first predict nothing new.
    fn window(self, number: usize, tokens: usize) -> (Range<usize>, usize) {
        let start = number * self.stride;
        (
            start..(start + self.len).min(tokens - 1),
            if number == 0 { 0 } else { self.len - self.stride },
        )
    }
}

pub struct Windows {
    documents: Documents,
    pub cut: Cut,
    /// The windows in use, if they are not all.
    chosen: Option<Vec<u32>>,
    order: Order,
    config: Config,
    /// The layers whose activations are alive at once.
    live_layers: usize,
}

impl Windows {
    pub fn new(
        documents: Documents,
        cut: Cut,
        chosen: Option<Vec<u32>>,
        settings: &Settings,
        is_training: bool,
    ) -> Self {
        let count = chosen.as_ref().map_or_else(|| cut.count(documents.ids().len()), Vec::len);
        let (order, live_layers) = (
            settings.order(count, is_training, settings.batch),
            settings.live_layers(settings.arch.n_layer, is_training),
        );
        Self { documents, cut, chosen, order, config: settings.arch.clone(), live_layers }
    }

    pub fn fingerprint(&self) -> String {
        format!("{} {:?}", self.documents.fingerprint, self.chosen.as_ref().map(Vec::len))
    }
}

impl Batches<Gpt2> for Windows {
    fn count(&self) -> usize {
        self.order.batches()
    }

    fn examples(&self, index: usize) -> usize {
        self.order.batch(index).len()
    }

    fn footprint(&self, precision: Precision, on_gpu: bool) -> Footprint {
        let config = &self.config;
        let len = self.cut.len.min(self.documents.ids().len());
        let [d, inner, heads, words, len] =
            [config.n_embd, config.inner(), config.n_head, config.vocab_size, len]
                .map(|size| size as f64);
        let (size, split) =
            (precision.dtype().size() as f64, Footprint::split_heads(len, d, heads, on_gpu));
        let layer = size * (len * (6.0 * d + 2.0 * inner) + split) + 4.0 * len * 2.0 * d;
        let inputs = 4.0 * len * d * config.n_layer as f64;
        Footprint {
            bytes: (self.live_layers as f64 * layer + inputs + size * len * words) as u64,
            largest_tensor_bytes: (4.0 * split.max(len * words.max(inner).max(3.0 * d))) as u64,
            carried_bytes: 0,
        }
    }

    fn losses(
        &self,
        model: &Gpt2,
        index: usize,
        examples: Range<usize>,
        _: Vec<Tensor<3>>,
        pass: &Pass,
    ) -> Losses {
        let ids = self.documents.ids();
        let (mut inputs, mut rows, mut targets, mut tokens) =
            (Vec::new(), Vec::new(), Vec::new(), 0);
        for &example in &self.order.batch(index)[examples.clone()] {
            let number = self.chosen.as_ref().map_or(example, |chosen| chosen[example] as usize);
            let (read, known) = self.cut.window(number, ids.len());
            rows.extend((tokens + known) as u32..(tokens + read.len()) as u32);
            targets.extend_from_slice(&ids[read.start + known + 1..=read.end]);
            tokens += read.len();
            inputs.push(&ids[read]);
        }
        let mut hidden = model.forward(&inputs, examples.start, pass);
        if rows.len() < tokens {
            hidden = select_rows(hidden, &rows, pass);
        }
        Losses {
            per_target: model.losses(hidden, &targets, pass),
            tokens,
            carried: Vec::new(),
            answers: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_token_but_the_first_is_predicted_once() {
        for (tokens, len, stride) in
            (2..40).flat_map(|tokens| (1..=8).map(move |stride| (tokens, 8, stride)))
        {
            let cut = Cut { len, stride };
            let predicted = (0..cut.count(tokens)).flat_map(|number| {
                let (read, known) = cut.window(number, tokens);
                assert!(known < read.len() && read.len() <= len);
                read.start + known + 1..=read.end
            });
            assert!(predicted.eq(1..tokens), "{tokens} tokens at a stride of {stride}");
        }
    }
}
