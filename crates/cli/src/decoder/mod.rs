//! GPT-2 on documents, as a task for the trainer.

mod source;
mod windows;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use burn::tensor::Device;
use indicatif::HumanCount;
use kiln_datasets::{Documents, Split};
use kiln_gpt2::{Config, Gpt2};
use kiln_hub::{Folder, Result, Tokenizer, refuse};
use kiln_train::scores::{LANGUAGE, PERPLEXITY};
use kiln_train::{Batches, Outcome, Placement, Purpose, Run, Score, Task, Team, Totals};
use serde_json::json;

use self::source::{documents, lacks};
use self::windows::{Cut, Windows};
use crate::report::Report;
use crate::settings::Layer;
use crate::workload::{self, Workload, announce, with_progress};

type Settings = crate::settings::Settings<Config>;

pub struct Decoding {
    tokenizer: Tokenizer,
    train: Windows,
    valid: Option<Windows>,
    test: Option<Windows>,
}

impl Task for Decoding {
    type Model = Gpt2;

    fn training(&self) -> &dyn Batches<Gpt2> {
        &self.train
    }

    fn validation(&self) -> Option<&dyn Batches<Gpt2>> {
        self.valid.as_ref().map(|windows| windows as _)
    }

    fn unit(&self) -> &'static str {
        "tokens"
    }

    fn scores(&self) -> &[Score] {
        &LANGUAGE
    }

    fn fingerprints(&self) -> BTreeMap<String, String> {
        workload::fingerprints(
            self.train.fingerprint(),
            self.valid.as_ref().map(Windows::fingerprint),
        )
    }

    fn parameter_names(&self, model: &Gpt2) -> Vec<String> {
        model.parameter_names()
    }

    fn export(&self, model: &Gpt2, folder: &Path) -> Result<()> {
        model.save(folder, &self.tokenizer)
    }
}

impl Workload for Decoding {
    type Arch = Config;

    fn prepare(
        settings: &mut Settings,
        changes: &Layer,
        placement: &Placement,
        resumed: Option<&Path>,
    ) -> Result<Self> {
        let tokenizer = tokenizer(settings, changes, resumed)?;
        let text = documents(settings, Split::Train, &tokenizer)?
            .ok_or_else(|| lacks(settings, Split::Train))?;
        let (mut chosen, mut valid, mut test) = (None, None, None);
        if settings.evaluates() {
            let read = |split| {
                documents(settings, split, &tokenizer)?
                    .map(|text| scored(text, settings))
                    .transpose()
            };
            (valid, test) = (read(Split::Valid)?, read(Split::Test)?);
            if valid.is_none() {
                if test.is_none() && settings.eval.seq_len().or(settings.eval.stride).is_some() {
                    refuse!(
                        "eval.seq_len and eval.stride do not apply to held-out blocks. Leave them out, or add valid=FILE."
                    );
                }
                let (rest, held) = hold_out(&text, settings)?;
                (chosen, valid) = (Some(rest), Some(held));
            }
        }
        let train = Windows::new(text, blocks(settings), chosen, settings, true);
        for windows in [&train].into_iter().chain(&valid).chain(&test) {
            placement.check_memory(
                settings.arch.parameters() as u64,
                Purpose::Training,
                windows,
            )?;
        }
        Ok(Self { tokenizer, train, valid, test })
    }

    fn model(&self, settings: &Settings, are_moot: bool) -> Result<Gpt2> {
        match settings.start(are_moot)? {
            Some(folder) => Gpt2::load_as(&settings.arch, &folder, &Device::flex()),
            None => Gpt2::new(&settings.arch, settings.seed, &Device::flex()),
        }
    }

    fn names(&self, _: &Settings) -> [&'static str; 2] {
        ["GPT-2", "blocks"]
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
        let Some(test) = &self.test else { return Ok(()) };
        let (scores, totals) =
            score(&mut trained(settings, &run.model_folder(), placement)?, test, Split::Test);
        report.nest("test", scores);
        run.log_scores("test", outcome.exported_step(), self, &totals)
    }

    fn evaluate(mut settings: Settings, changes: &Layer, model: &str) -> Result<Report> {
        let (placement, tokenizer) =
            (settings.placement()?, tokenizer(&mut settings, changes, None)?);
        let (wanted, read) =
            (settings.eval_split(), |split| documents(&settings, split, &tokenizer));
        let missing = || lacks(&settings, wanted.unwrap_or(Split::Test));
        let training = || read(Split::Train)?.ok_or_else(missing);
        let splits = wanted.map_or(vec![Split::Test, Split::Valid], |split| vec![split]);
        let is_given = changes.get("data").is_some();
        let is_one_file = is_given && settings.data.as_ref().is_some_and(|path| !path.is_dir());
        let found = splits
            .into_iter()
            .filter(|_| !is_one_file || changes.get("valid").is_some())
            .find_map(|split| Some((split, read(split).transpose()?)));
        let (split, windows) = match found {
            Some((split, text)) => (split, scored(text?, &settings)?),
            // Data that the command names, and that has no splits, is scored whole.
            None if is_one_file || (is_given && wanted.is_none()) => {
                (wanted.unwrap_or(Split::Test), scored(training()?, &settings)?)
            }
            None if wanted == Some(Split::Test) || !settings.evaluates() => return Err(missing()),
            None => {
                workload::check_held_out(changes, &["seed", "eval.seq_len", "eval.stride"])?;
                let held = hold_out(&training()?, &settings)?.1;
                workload::check_unchanged(Some(model), changes, &held.fingerprint())?;
                (Split::Valid, held)
            }
        };
        placement.check_memory(settings.arch.parameters() as u64, Purpose::Evaluation, &windows)?;
        let mut team = trained(&settings, model.as_ref(), &placement)?;
        announce(&placement);
        Ok(score(&mut team, &windows, split).0)
    }
}

/// It completes the architecture of a new model, and `seq_len` is held to what the model takes.
fn tokenizer(
    settings: &mut Settings,
    changes: &Layer,
    resumed: Option<&Path>,
) -> Result<Tokenizer> {
    settings.check_paths()?;
    let tokenizer = settings.tokenizer(resumed)?;
    if settings.model.is_none() && resumed.is_none() && changes.get("arch.vocab_size").is_none() {
        settings.arch.vocab_size = tokenizer.size();
    }
    settings.arch.check().map_err(|error| error.reworded(|cause| format!("arch: {cause}")))?;
    check_vocabulary(&tokenizer, &settings.arch)?;
    settings.hold_seq_len(settings.arch.n_positions, changes)?;
    Ok(tokenizer)
}

pub fn check_vocabulary(tokenizer: &Tokenizer, config: &Config) -> Result<()> {
    let (tokens, rows) = (tokenizer.size(), config.vocab_size);
    if tokens > rows {
        refuse!(
            "the tokenizer has {tokens} tokens, and the model's vocab_size is {rows}. Use the model's own tokenizer, or grow its table first with transformers' resize_token_embeddings."
        );
    }
    Ok(())
}

/// How text is cut for training.
fn blocks(settings: &Settings) -> Cut {
    Cut { len: settings.seq_len, stride: settings.seq_len }
}

fn scored(text: Documents, settings: &Settings) -> Result<Windows> {
    let len = settings.eval.seq_len().unwrap_or(settings.seq_len);
    let stride = settings.eval.stride.unwrap_or(len);
    if stride > len {
        refuse!(
            "eval.stride is {stride}, which would skip tokens. Set it to the window's length, {len}, or less."
        );
    }
    Ok(Windows::new(text, Cut { len, stride }, None, settings, false))
}

/// The blocks of `text` that are trained on, and a seeded twentieth as validation.
fn hold_out(text: &Documents, settings: &Settings) -> Result<(Vec<u32>, Windows)> {
    let [rest, held] =
        workload::hold_out(blocks(settings).count(text.ids().len()), "block", settings.seed)?;
    Ok((rest, Windows::new(text.clone(), blocks(settings), Some(held), settings, false)))
}

fn trained(settings: &Settings, name: &Path, placement: &Placement) -> Result<Team<Gpt2>> {
    let model = Gpt2::load_as(&settings.arch, &Folder::find(name)?, &Device::flex())?;
    workload::team(model.parameter_names(), model, placement)
}

/// Scores `windows`, and reports the figures with their protocol.
fn score(team: &mut Team<Gpt2>, windows: &Windows, split: Split) -> (Report, Totals) {
    let (started, Cut { len, stride }) = (Instant::now(), windows.cut);
    let totals = with_progress(team, windows, &split.to_string());
    let mut report = Report::of_scores(&LANGUAGE, "tokens", &totals);
    report.set("split", split.to_string());
    report.set("seconds", started.elapsed().as_secs_f64());
    report.set("protocol", json!({ "seq_len": len, "stride": stride }));
    let (perplexity, loss, tokens) =
        ((PERPLEXITY.of)(&totals), totals.mean_loss(), HumanCount(totals.targets as u64));
    report.say(format!("{split} perplexity: {perplexity:.2} (loss {loss:.4} over {tokens} subword tokens; window {len}, stride {stride})"));
    (report, totals)
}
