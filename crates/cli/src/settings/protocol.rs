//! The keys under `eval`, and how Transformer-XL reads each split.

use std::path::PathBuf;

use kiln_datasets::Split;
use kiln_hub::{Result, refuse};
use kiln_transformer_xl::Config;
use serde::{Deserialize, Serialize};

use super::Settings;

const EVALUATION_LANES: usize = 10;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Evaluation {
    split: Option<String>,
    pub predictions: Option<PathBuf>,
    pub stride: Option<usize>,
    pub without_memory: bool,
    #[serde(flatten)]
    both: PartialProtocol,
    valid: PartialProtocol,
    test: PartialProtocol,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct PartialProtocol {
    batch: Option<usize>,
    seq_len: Option<usize>,
    mem_len: Option<usize>,
    clamp_len: Option<i64>,
    same_length: Option<bool>,
}

/// How a text is cut and read.
#[derive(Clone, Copy)]
pub struct Protocol {
    pub batch: usize,
    pub seq_len: usize,
    /// The layers whose activations are alive at once.
    pub live_layers: usize,
    pub reach: kiln_transformer_xl::Reach,
}

impl Evaluation {
    pub fn batch(&self) -> Option<usize> {
        self.both.batch
    }

    pub fn seq_len(&self) -> Option<usize> {
        self.both.seq_len
    }
}

impl<A> Settings<A> {
    /// The split that `kiln eval` was asked for, if any.
    pub fn eval_split(&self) -> Option<Split> {
        self.eval
            .split
            .as_ref()
            .map(|name| if name == "valid" { Split::Valid } else { Split::Test })
    }
}

impl Settings<Config> {
    pub fn protocol(&self, split: Split) -> Result<Protocol> {
        let (arch, both) = (&self.arch, self.eval.both);
        let live_layers = self.live_layers(arch.n_layer, split == Split::Train);
        let (protocol, prefix) = if split == Split::Train {
            (
                Protocol {
                    batch: self.batch,
                    seq_len: self.seq_len,
                    live_layers,
                    reach: arch.reach(),
                },
                ["", "arch."],
            )
        } else {
            let own = if split == Split::Valid { self.eval.valid } else { self.eval.test };
            let seq_len = both.seq_len.or(own.seq_len).unwrap_or(self.seq_len);
            let as_long_as_training = (arch.mem_len + self.seq_len).saturating_sub(seq_len);
            let arch = Config {
                mem_len: both.mem_len.or(own.mem_len).unwrap_or(if arch.mem_len == 0 {
                    0
                } else {
                    as_long_as_training
                }),
                clamp_len: both.clamp_len.or(own.clamp_len).unwrap_or(arch.clamp_len),
                same_length: both.same_length.or(own.same_length).unwrap_or(arch.same_length),
                ..arch.clone()
            };
            let batch = both.batch.or(own.batch).unwrap_or(EVALUATION_LANES);
            (Protocol { batch, seq_len, live_layers, reach: arch.reach() }, ["eval."; 2])
        };
        if protocol.reach.same_length && protocol.reach.mem_len == 0 {
            let [memory, flag] = prefix;
            refuse!(
                "{memory}mem_len is 0 with same_length, so no token would see anything. Add {flag}same_length=false, or raise {memory}mem_len."
            );
        }
        Ok(protocol)
    }
}
