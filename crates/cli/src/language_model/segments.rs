//! A token stream as Transformer-XL's batches.

use std::ops::Range;

use burn::tensor::Tensor;
use kiln_datasets::{Lanes, Split, Tokens};
use kiln_hub::{Result, refuse};
use kiln_train::{Batches, Footprint, Losses, Pass, Precision};
use kiln_transformer_xl::{Config, Memory, TransformerXl};

use crate::settings::Protocol;

/// Batch `n` is segment `n` of every lane, and an example is a lane. Memory starts empty each time
/// the text does.
#[derive(Clone)]
pub struct Segments {
    lanes: Lanes,
    pub protocol: Protocol,
    pub fingerprint: String,
    split: Split,
    config: Config,
}

impl Segments {
    pub fn new(tokens: Tokens, split: Split, protocol: Protocol, config: &Config) -> Result<Self> {
        let Some(lanes) = Lanes::new(tokens.clone(), protocol.batch, protocol.seq_len) else {
            refuse!(
                "{} has {} tokens, fewer than two for each of {} lanes. Use more text, or a lower {}.",
                tokens.name(),
                tokens.count(),
                protocol.batch,
                if split == Split::Train { "batch" } else { "eval.batch" }
            );
        };
        Ok(Self {
            lanes,
            protocol,
            fingerprint: tokens.fingerprint(),
            split,
            config: config.clone(),
        })
    }

    pub fn without_memory(&self) -> Self {
        let mut segments = self.clone();
        segments.protocol.reach.mem_len = 0;
        segments.protocol.reach.same_length = false;
        segments
    }
}

impl Batches<TransformerXl> for Segments {
    fn count(&self) -> usize {
        self.lanes.segments()
    }

    fn examples(&self, _: usize) -> usize {
        self.lanes.lanes()
    }

    fn footprint(&self, precision: Precision, on_gpu: bool) -> Footprint {
        let (config, is_training) = (&self.config, self.split == Split::Train);
        let [layers, d, heads, width, inner] = [
            config.n_layer,
            config.d_model,
            config.n_head,
            config.n_head * config.d_head,
            config.d_inner,
        ]
        .map(|size| size as f64);
        let length = self.lanes.segment_len() as f64;
        let remembered = self.protocol.reach.mem_len.min(self.lanes.targets_per_lane()) as f64;
        // Tails hold rare words; a tenth of the targets in each is more than real text has.
        let tails = (config.vocab_size - config.cluster(0).len()) as f64;
        let logits = length * (config.cluster(0).len() as f64 + tails / 10.0);
        // A GPU keeps each head's queries twice, its keys and its values, padded to whole tiles.
        let tiles = (2.0 * length + remembered + 256.0) * config.d_head.next_multiple_of(16) as f64;
        let split = if on_gpu { 2.0 * heads * tiles } else { 0.0 };

        let size = precision.dtype().size() as f64;
        let layer = length * (4.0 * d + 4.0 * width + inner) + remembered * 2.0 * width;
        let live_layers = self.protocol.live_layers as f64;
        let live_logits = if is_training || on_gpu { logits } else { 0.0 };
        Footprint {
            bytes: (size * (live_layers * (layer + split) + live_logits)) as u64,
            largest_tensor_bytes: (4.0 * logits.max(split).max(layer)) as u64,
            carried_bytes: (size * layers * remembered * if is_training { d } else { 2.0 * width })
                as u64,
        }
    }

    fn losses(
        &self,
        model: &TransformerXl,
        index: usize,
        lanes: Range<usize>,
        carried: Vec<Tensor<3>>,
        pass: &Pass,
    ) -> Losses {
        let index = index % self.lanes.segments();
        let segment = self.lanes.segment(index, lanes.clone());
        let layers = if index == 0 { Vec::new() } else { carried };
        let memory = Memory { layers, is_projected: self.split != Split::Train };
        let (hidden, memory) =
            model.forward(&segment.inputs, lanes, memory, self.protocol.reach, pass);
        Losses {
            per_target: model.losses(hidden, &segment.targets, pass),
            tokens: segment.inputs.len(),
            carried: memory.layers,
            answers: None,
        }
    }
}
