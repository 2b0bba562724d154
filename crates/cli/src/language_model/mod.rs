//! Transformer-XL on a word-level corpus, as a task for the trainer.

mod corpus;
mod evaluate;
mod segments;

use std::collections::BTreeMap;
use std::path::Path;

use burn::tensor::Device;
use indicatif::HumanCount;
use kiln_datasets::Split;
use kiln_hub::{Folder, Result, Vocabulary, note, refuse};
use kiln_train::scores::LANGUAGE;
use kiln_train::{Batches, Outcome, Placement, Purpose, Run, Score, Task, Team};
use kiln_transformer_xl::{Config, TransformerXl};

use self::corpus::Corpus;
use self::segments::Segments;
use crate::report::Report;
use crate::settings::Layer;
use crate::workload::{self, Workload};

type Settings = crate::settings::Settings<Config>;

pub struct LanguageModelling {
    vocabulary: Vocabulary,
    train: Segments,
    valid: Option<Segments>,
    test: Option<Segments>,
}

impl Task for LanguageModelling {
    type Model = TransformerXl;

    fn training(&self) -> &dyn Batches<TransformerXl> {
        &self.train
    }

    fn validation(&self) -> Option<&dyn Batches<TransformerXl>> {
        self.valid.as_ref().map(|segments| segments as _)
    }

    fn unit(&self) -> &'static str {
        "tokens"
    }

    fn scores(&self) -> &[Score] {
        &LANGUAGE
    }

    fn fingerprints(&self) -> BTreeMap<String, String> {
        workload::fingerprints(
            self.train.fingerprint.clone(),
            self.valid.as_ref().map(|valid| valid.fingerprint.clone()),
        )
    }

    fn parameter_names(&self, model: &TransformerXl) -> Vec<String> {
        model.parameter_names()
    }

    fn export(&self, model: &TransformerXl, folder: &Path) -> Result<()> {
        model.save(folder, &self.vocabulary)
    }
}

impl Workload for LanguageModelling {
    type Arch = Config;

    fn prepare(
        settings: &mut Settings,
        changes: &Layer,
        placement: &Placement,
        resumed: Option<&Path>,
    ) -> Result<Self> {
        let vocabulary =
            resumed.map(|run| Vocabulary::read(&run.join(Vocabulary::FILE))).transpose()?;
        let corpus = Corpus::new(settings)?;
        let splits = corpus.splits(if vocabulary.is_some() {
            vocabulary
        } else {
            corpus.given_vocabulary()?
        })?;
        let config = architecture(settings, changes, &splits.vocabulary)?;
        if corpus.is_synthetic() {
            note!(
                "data: a seeded synthetic song, not real text: each line of random words is sung four times"
            );
        }
        let (tokens, words) =
            (HumanCount(splits.train.count() as u64), HumanCount(config.vocab_size as u64));
        note!("data: {tokens} training tokens, {words} words, from {}", splits.train.name());

        let segments = |tokens, split| {
            let segments = Segments::new(tokens, split, settings.protocol(split)?, &config)?;
            let purpose =
                if split == Split::Test { Purpose::Evaluation } else { Purpose::Training };
            placement
                .check_memory(config.parameters() as u64, purpose, &segments)
                .map(|()| segments)
        };
        let task = Self {
            vocabulary: splits.vocabulary,
            train: segments(splits.train, Split::Train)?,
            valid: splits.valid.map(|tokens| segments(tokens, Split::Valid)).transpose()?,
            test: splits.test.map(|tokens| segments(tokens, Split::Test)).transpose()?,
        };
        settings.arch = config;
        Ok(task)
    }

    fn model(&self, settings: &Settings, are_moot: bool) -> Result<TransformerXl> {
        match settings.start(are_moot)? {
            Some(folder) => TransformerXl::load_as(&settings.arch, &folder, &Device::flex()),
            None => TransformerXl::new(&settings.arch, settings.seed, &Device::flex()),
        }
    }

    fn names(&self, _: &Settings) -> [&'static str; 2] {
        ["Transformer-XL", "lanes"]
    }

    fn store(&self, folder: &Path) -> Result<()> {
        self.vocabulary.save(folder)
    }

    fn conclude(
        &self,
        settings: &Settings,
        placement: &Placement,
        run: &Run,
        outcome: &Outcome,
        report: &mut Report,
    ) -> Result<()> {
        // Without a test split, the validation split serves to compare memory with none.
        let valid = self
            .valid
            .as_ref()
            .filter(|_| settings.eval.without_memory)
            .map(|valid| (Split::Valid, valid));
        let Some((split, segments)) = self.test.as_ref().map(|test| (Split::Test, test)).or(valid)
        else {
            return Ok(());
        };
        let mut best = trained(&settings.arch, &run.model_folder(), placement)?;
        let (scores, totals) = evaluate::score(&mut best, segments, split, settings);
        if split == Split::Test {
            run.log_scores("test", outcome.exported_step(), self, &totals)?;
        }
        report.nest(&split.to_string(), scores);
        Ok(())
    }

    fn evaluate(settings: Settings, changes: &Layer, model: &str) -> Result<Report> {
        evaluate::evaluate(settings, changes, model)
    }
}

/// The architecture of `settings` for `vocabulary`, checked. `changes` are the command line's.
fn architecture(settings: &Settings, changes: &Layer, vocabulary: &Vocabulary) -> Result<Config> {
    let (words, rows) = (vocabulary.words().len(), settings.arch.vocab_size);
    if words != rows && changes.get("arch.vocab_size").is_some() {
        refuse!(
            "arch.vocab_size is {rows}, and the vocabulary has {words} words. Leave the key out, or pass a list of {rows} words as vocab=."
        );
    }
    if settings.model.is_some() {
        check_words(vocabulary, &settings.arch)?;
    }
    let config = settings.arch.clone().with_vocabulary(words);
    config.check().map_err(|error| error.reworded(|cause| format!("arch: {cause}")))?;
    Ok(config)
}

/// The model at `name`, on the devices.
fn trained(config: &Config, name: &Path, placement: &Placement) -> Result<Team<TransformerXl>> {
    let model = TransformerXl::load_as(config, &Folder::find(name)?, &Device::flex())?;
    workload::team(model.parameter_names(), model, placement)
}

pub fn check_words(vocabulary: &Vocabulary, config: &Config) -> Result<()> {
    let (words, rows) = (vocabulary.words().len(), config.vocab_size);
    if words != rows {
        refuse!(
            "the vocabulary has {words} words, and the model's vocab_size is {rows}. Pass the model's own word list as vocab=."
        );
    }
    Ok(())
}
