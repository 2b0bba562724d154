//! Transformer-XL on a word-level corpus, as a task for the trainer.

pub mod corpus;
pub mod segments;

use std::collections::BTreeMap;
use std::path::Path;

use burn::tensor::Device;
use kiln_hub::{Folder, Result, Vocabulary, refuse};
use kiln_train::{Batches, Placement, Score, Task, Team};
use kiln_transformer_xl::{Config, TransformerXl};

use self::segments::Segments;
use crate::settings::{Layer, Settings};

pub const PERPLEXITY: Score =
    Score { name: "perplexity", higher_is_better: false, of: |totals| totals.mean_loss().exp() };
pub const SCORES: [Score; 2] = [Score::LOSS, PERPLEXITY];

pub struct LanguageModelling {
    pub vocabulary: Vocabulary,
    pub train: Segments,
    pub valid: Option<Segments>,
}

impl Task for LanguageModelling {
    type Model = TransformerXl;

    fn training(&self) -> &dyn Batches<TransformerXl> {
        &self.train
    }

    fn validation(&self) -> Option<&dyn Batches<TransformerXl>> {
        self.valid.as_ref().map(|segments| segments as _)
    }

    fn scores(&self) -> &[Score] {
        &SCORES
    }

    fn fingerprints(&self) -> BTreeMap<String, String> {
        let parts = [("training", Some(&self.train)), ("validation", self.valid.as_ref())];
        parts
            .into_iter()
            .filter_map(|(name, part)| Some((name.into(), part?.fingerprint.clone())))
            .collect()
    }

    fn parameter_names(&self, model: &TransformerXl) -> Vec<String> {
        model.parameter_names()
    }

    fn export(&self, model: &TransformerXl, folder: &Path) -> Result<()> {
        model.save(folder, &self.vocabulary)
    }
}

/// The architecture of `settings` for `vocabulary`, checked. `changes` are the command line's.
pub fn architecture(
    settings: &Settings,
    changes: &Layer,
    vocabulary: &Vocabulary,
) -> Result<Config> {
    let (words, rows) = (vocabulary.words().len(), settings.arch.vocab_size);
    if words != rows && changes.get("arch.vocab_size").is_some() {
        refuse!(
            "arch.vocab_size is {rows}, and the vocabulary has {words} words. Leave the key out, or pass a list of {rows} words as vocab=."
        );
    }
    if words != rows && settings.model.is_some() {
        refuse!(
            "the vocabulary has {words} words, and the model's vocab_size is {rows}. Pass the model's own word list as vocab=."
        );
    }
    let config = settings.arch.clone().with_vocabulary(words);
    config.check().map_err(|error| error.reworded(|cause| format!("arch: {cause}")))?;
    Ok(config)
}

/// The weights at `model`, or else new ones, in main memory.
pub fn model(config: &Config, model: Option<&Path>, seed: u64) -> Result<TransformerXl> {
    match model {
        Some(name) => TransformerXl::load_as(config, &Folder::find(name)?, &Device::flex()),
        None => TransformerXl::new(config, seed, &Device::flex()),
    }
}

/// Puts `model` on the devices.
pub fn team(model: TransformerXl, placement: &Placement) -> Result<Team<TransformerXl>> {
    for (name, (_, values)) in model.parameter_names().iter().zip(kiln_ops::flat_values(&model)) {
        placement.check_parameter(name, values.dims()[0])?;
    }
    Team::new(model, placement.clone())
}
