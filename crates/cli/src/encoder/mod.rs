//! BERT and RoBERTa on labelled tables or plain text, as a task for the trainer.

pub mod classes;
mod evaluate;
pub mod labelled;
mod masked;
pub mod review;
mod source;

use std::collections::BTreeMap;
use std::path::Path;

use burn::tensor::Device;
use kiln_bert::{Bert, Config, Family, Head};
use kiln_datasets::{Labels, Split};
use kiln_hub::{Folder, Result, Tokenizer, note};
use kiln_train::scores::LANGUAGE;
use kiln_train::{
    Batches, Footprint, Outcome, Placement, Precision, Purpose, Run, Score, Task, Team, Totals,
};

use self::classes::{Classes, kind_named, labels_of};
use self::labelled::{Labelled, Rows};
use self::masked::Masked;
use self::review::Quotes;
use self::source::Source;
use crate::record;
use crate::report::Report;
use crate::settings::Layer;
use crate::workload::{self, Workload};

pub type Settings = crate::settings::Settings<Config>;

const EVALUATION_BATCH: usize = 64;

pub trait Data: Batches<Bert> {
    /// A hash of the ids and labels.
    fn fingerprint(&self) -> String;
}

/// Each set of a split, by [`source::Set::name`]. The first is the main one.
type Sets = Vec<(&'static str, Box<dyn Data>)>;

pub struct Encoding {
    tokenizer: Tokenizer,
    /// `None` for masked words.
    classes: Option<Classes>,
    scores: Vec<Score>,
    train: Box<dyn Data>,
    valid: Sets,
    /// Of the main validation set.
    quotes: Quotes,
}

fn unit(classes: Option<&Classes>) -> &'static str {
    if classes.is_some() { "examples" } else { "tokens" }
}

impl Task for Encoding {
    type Model = Bert;

    fn training(&self) -> &dyn Batches<Bert> {
        &*self.train
    }

    fn validation(&self) -> Option<&dyn Batches<Bert>> {
        self.valid.first().map(|(_, data)| &**data as _)
    }

    fn unit(&self) -> &'static str {
        unit(self.classes.as_ref())
    }

    fn scores(&self) -> &[Score] {
        &self.scores
    }

    fn fingerprints(&self) -> BTreeMap<String, String> {
        workload::fingerprints(
            self.train.fingerprint(),
            self.valid.first().map(|(_, data)| data.fingerprint()),
        )
    }

    fn parameter_names(&self, model: &Bert) -> Vec<String> {
        model.parameter_names()
    }

    fn export(&self, model: &Bert, folder: &Path) -> Result<()> {
        model.save(folder, &self.tokenizer)
    }

    fn review(&self, best: &Totals, run: &Path) -> Result<()> {
        let Some(classes) = &self.classes else { return Ok(()) };
        record::write(run, record::REVIEW, &self.quotes.review(classes, best))
    }
}

impl Workload for Encoding {
    type Arch = Config;

    fn prepare(
        settings: &mut Settings,
        changes: &Layer,
        placement: &Placement,
        resumed: Option<&Path>,
    ) -> Result<Self> {
        Source::new(settings)?;
        let tokenizer = tokenizer(settings, changes, resumed)?;
        let task = match settings.task == "mlm" {
            true => Self::of_text(settings, tokenizer)?,
            false => Self::of_table(settings, tokenizer, resumed.is_some())?,
        };
        for data in [&task.train].into_iter().chain(task.valid.iter().map(|(_, data)| data)) {
            placement.check_memory(
                settings.arch.parameters() as u64,
                Purpose::Training,
                &**data,
            )?;
        }
        Ok(task)
    }

    fn model(&self, settings: &Settings, are_moot: bool) -> Result<Bert> {
        let (head, cpu) = (head(self.classes.as_ref()), Device::flex());
        let Some(folder) = settings.start(are_moot)? else {
            return Bert::new(&settings.arch, head, settings.seed, &cpu);
        };
        let fits = match &self.classes {
            Some(own) => {
                Classes::new(own.labels.clone(), Some(&own.names()), Some(&labels_of(&folder)?.1))?
                    .fits_model
            }
            None => false,
        };
        let (model, new) = Bert::adapt(&settings.arch, head, &folder, fits, settings.seed, &cpu)?;
        if !new.is_empty() {
            note!(
                "model: {folder} has no head for this task, so these start from random values: {}",
                new.join(", ")
            );
        }
        Ok(model)
    }

    fn names(&self, settings: &Settings) -> [&'static str; 2] {
        let model = match settings.arch.model_type {
            Family::Bert => "BERT",
            Family::Roberta => "RoBERTa",
            Family::XlmRoberta => "XLM-RoBERTa",
        };
        [model, "examples"]
    }

    fn store(&self, folder: &Path) -> Result<()> {
        self.tokenizer.save(folder)
    }

    fn conclude(
        &self,
        settings: &Settings,
        placement: &Placement,
        run: &Run,
        outcome: &Outcome,
        report: &mut Report,
    ) -> Result<()> {
        // The trainer has scored the main set.
        if let Some((name, data)) = self.valid.get(1) {
            let mut team = trained(
                settings,
                self.classes.as_ref(),
                &Folder::find(run.model_folder())?,
                placement,
            )?;
            let name = name.trim_start_matches('_');
            let totals = workload::with_progress(&mut team, &**data, name);
            report.nest(name, evaluate::scores(name, &self.scores, self.unit(), &totals));
            run.log_scores(name, outcome.exported_step(), self, &totals)?;
        }
        if let Some(published) =
            settings.published.of_classifier().filter(|_| !self.valid.is_empty())
        {
            report.say(format!("published: {published}"));
        }
        Ok(())
    }

    fn evaluate(settings: Settings, changes: &Layer, model: &str) -> Result<Report> {
        evaluate::evaluate(settings, changes, &Folder::find(model)?)
    }
}

impl Encoding {
    fn of_text(settings: &Settings, tokenizer: Tokenizer) -> Result<Self> {
        let source = Source::new(settings)?;
        let (mut train, mut valid) =
            (masked::read(&source.training()?, &tokenizer, settings)?, None);
        if settings.evaluates() {
            valid = Some(match source.sets(Split::Valid)?.pop() {
                Some(set) => masked::read(&set.files, &tokenizer, settings)?,
                None => {
                    let held;
                    [train, held] = masked::hold_out(&train, settings)?;
                    held
                }
            });
        }
        let data = |ids, is_training| {
            Masked::new(ids, &tokenizer, settings, is_training)
                .map(|data| Box::new(data) as Box<dyn Data>)
        };
        let (train, valid) = (data(train, true)?, valid.map(|ids| data(ids, false)).transpose()?);
        Ok(Self {
            tokenizer,
            classes: None,
            scores: LANGUAGE.into(),
            train,
            valid: valid.map(|data| ("", data)).into_iter().collect(),
            quotes: Quotes::default(),
        })
    }

    fn of_table(settings: &mut Settings, tokenizer: Tokenizer, is_resumed: bool) -> Result<Self> {
        let source = Source::new(settings)?;
        let examples = source.examples(&source.training()?, &source.columns())?;
        let kind = settings.problem.as_deref().and_then(kind_named);
        let labels = match (source.glue, &settings.labels) {
            (Some(glue), _) => glue.labels()?,
            (None, Some(names)) => {
                Labels::new(kind.map_or_else(|| Labels::kind_of(&examples), Ok)?, names.clone())?
            }
            (None, None) => Labels::of(&examples, kind)?,
        };
        let stored = settings
            .model
            .as_ref()
            .filter(|_| !is_resumed)
            .map(|name| labels_of(&Folder::find(name)?))
            .transpose()?;
        let classes = Classes::new(
            labels,
            settings.labels.as_deref(),
            stored.as_ref().map(|stored| &stored.1[..]),
        )?;
        let columns =
            if source.glue.is_some() { source.columns() } else { examples.columns.clone() };
        if source.glue.is_none() {
            let (texts, names) =
                (Vec::from_iter(columns.text.iter().chain(&columns.text_pair)), classes.names());
            let shown = &names[..names.len().min(20)];
            note!(
                "data: text from {texts:?}, labels from {:?}; problem={} with {} labels: {shown:?}",
                columns.label,
                classes.problem().0,
                names.len()
            );
        }

        let rows = |examples: &_| Rows::new(examples, true, &classes, &tokenizer, settings);
        let (mut train, mut valid, mut quotes) = (rows(&examples)?, Vec::new(), Quotes::default());
        if settings.evaluates() {
            for set in source.sets(Split::Valid)? {
                let examples = source.examples(&set.files, &columns)?;
                let own = rows(&examples)?;
                if valid.is_empty() {
                    quotes = Quotes::of(&examples, 0..own.count());
                }
                valid.push((set.name, own));
            }
            if valid.is_empty() {
                let [rest, held] = workload::hold_out(train.count(), "example", settings.seed)?;
                quotes = Quotes::of(&examples, held.iter().map(|&row| row as usize));
                (train, valid) = (train.part(&rest), vec![("", train.part(&held))]);
            }
        }
        let data = |rows, is_training| {
            Box::new(Labelled::new(rows, &classes, settings, is_training)) as Box<dyn Data>
        };
        let (train, valid) = (
            data(train, true),
            valid.into_iter().map(|(name, rows)| (name, data(rows, false))).collect(),
        );

        // An order that neither the data nor the task gives came from the model, which may be gone later.
        if classes.outputs().is_some() {
            settings.labels = Some(classes.names());
        }
        settings.problem = Some(classes.problem().0.into());
        (settings.text, settings.text_pair) = (columns.text, columns.text_pair);
        settings.label = Some(columns.label).filter(|names| !names.is_empty());
        Ok(Self {
            tokenizer,
            scores: classes.scores(&settings.task),
            classes: Some(classes),
            train,
            valid,
            quotes,
        })
    }
}

fn head(classes: Option<&Classes>) -> Head {
    classes.map_or(Head::MaskedWords, Classes::head)
}

/// The model in `folder`, which has its whole head, on the devices.
pub fn trained(
    settings: &Settings,
    classes: Option<&Classes>,
    folder: &Folder,
    placement: &Placement,
) -> Result<Team<Bert>> {
    let model = Bert::load_as(&settings.arch, head(classes), folder, &Device::flex())?;
    workload::team(model.parameter_names(), model, placement)
}

/// It completes the architecture of a new model, and `seq_len` is held to what the model takes.
pub fn tokenizer(
    settings: &mut Settings,
    changes: &Layer,
    resumed: Option<&Path>,
) -> Result<Tokenizer> {
    let tokenizer = settings.tokenizer(resumed)?;
    if settings.model.is_none() && resumed.is_none() {
        let wanted = changes.get("arch.vocab_size").map(|_| settings.arch.vocab_size);
        settings.arch.vocab_size = wanted.unwrap_or_else(|| tokenizer.size());
        settings.arch.pad_token_id = tokenizer.padding().unwrap_or(settings.arch.pad_token_id);
    }
    settings.arch.check().map_err(|error| error.reworded(|cause| format!("arch: {cause}")))?;
    settings.hold_seq_len(settings.arch.longest(), changes)?;
    Ok(tokenizer)
}

/// Of a sequence of `len` tokens, of which the share `predicted` gets logits over the vocabulary.
fn footprint(
    config: &Config,
    len: usize,
    predicted: f64,
    live_layers: usize,
    precision: Precision,
    on_gpu: bool,
) -> Footprint {
    let [d, inner, heads, live_layers, words, len] = [
        config.hidden_size,
        config.intermediate_size,
        config.num_attention_heads,
        live_layers,
        config.vocab_size,
        len,
    ]
    .map(|size| size as f64);
    let split = Footprint::split_heads(len, d, heads, on_gpu);
    let (layer, logits) = (len * (8.0 * d + 2.0 * inner), len * predicted * words);
    Footprint {
        bytes: (precision.dtype().size() as f64 * (live_layers * (layer + split) + logits)) as u64,
        largest_tensor_bytes: (4.0 * logits.max(split).max(len * inner.max(3.0 * d))) as u64,
        carried_bytes: 0,
    }
}
