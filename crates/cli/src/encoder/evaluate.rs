//! `kiln eval` for BERT and RoBERTa, and GLUE's submissions.

use std::fmt::Write;
use std::path::Path;
use std::time::Instant;

use indicatif::HumanCount;
use kiln_datasets::{Glue, Kind, Labels, Split};
use kiln_hub::{Folder, Result, Tokenizer, files, refuse};
use kiln_train::scores::{LANGUAGE, highest};
use kiln_train::{Purpose, Score, Totals};

use super::classes::{Classes, kind_named, labels_of};
use super::labelled::{Labelled, Rows};
use super::masked::{self, Masked};
use super::source::{Set, Source};
use super::{Data, Settings, tokenizer, trained, unit};
use crate::report::Report;
use crate::settings::Layer;
use crate::workload::{announce, check_held_out, check_unchanged, hold_out, with_progress};

pub(super) fn scores(name: &str, scores: &[Score], unit: &str, totals: &Totals) -> Report {
    let mut report = Report::of_scores(scores, unit, totals);
    let values: Vec<_> =
        scores.iter().map(|score| format!("{} {:.4}", score.name, (score.of)(totals))).collect();
    report.say(format!(
        "{name}: {} ({} {unit})",
        values.join(", "),
        HumanCount(totals.targets as u64)
    ));
    report
}

/// What is scored.
struct Subject {
    split: Split,
    sets: Vec<Set>,
    /// Whether `sets` is the training data, of which a part was held out.
    is_held_out: bool,
}

impl Subject {
    fn new(source: &Source, settings: &Settings, changes: &Layer) -> Result<Self> {
        let is_given_a_file = source.is_one_file() && changes.get("data").is_some();
        let by_default =
            if settings.eval.predictions.is_some() { Split::Test } else { Split::Valid };
        let split = settings.eval_split().unwrap_or(by_default);
        let sets = if is_given_a_file { Vec::new() } else { source.sets(split)? };
        if !sets.is_empty() {
            return Ok(Self { split, sets, is_held_out: false });
        }
        if !is_given_a_file {
            check_held_out(
                changes,
                if settings.task == "mlm" { &["seed", "eval.seq_len"] } else { &["seed"] },
            )?;
        }
        if !is_given_a_file && (split == Split::Test || !settings.evaluates()) {
            return Err(source.lacks(split));
        }
        Ok(Self {
            split,
            sets: vec![Set { name: "", files: source.training()? }],
            is_held_out: !is_given_a_file,
        })
    }
}

pub(super) fn evaluate(mut settings: Settings, changes: &Layer, folder: &Folder) -> Result<Report> {
    settings.seq_len = settings.eval.seq_len().unwrap_or(settings.seq_len);
    let (placement, tokenizer) = (settings.placement()?, tokenizer(&mut settings, changes, None)?);
    let source = Source::new(&settings)?;
    let submission = match (&settings.eval.predictions, source.glue) {
        (Some(_), None) => refuse!(
            "eval.predictions writes GLUE's submission. For other tasks, use `kiln predict`."
        ),
        (folder, glue) => folder.as_ref().zip(glue),
    };
    let subject = Subject::new(&source, &settings, changes)?;
    let classes = (settings.task != "mlm")
        .then(|| classes(&source, &settings, changes, folder))
        .transpose()?;
    let mut sets = Vec::new();
    for set in &subject.sets {
        let (data, has_labels) =
            read(set, subject.is_held_out, &source, classes.as_ref(), &tokenizer, &settings)?;
        if subject.is_held_out && settings.eval.seq_len().is_none() {
            check_unchanged(settings.model.as_deref(), changes, &data.fingerprint())?;
        }
        if !has_labels && submission.is_none() {
            let fix = if source.glue.is_some() {
                "Add eval.predictions=FOLDER to write a submission"
            } else {
                "Name their column with label="
            };
            refuse!(
                "{} has no labels to score. {fix}, or use `kiln predict`.",
                set.files[0].display()
            );
        }
        placement.check_memory(settings.arch.parameters() as u64, Purpose::Evaluation, &*data)?;
        sets.push((set.name, data, has_labels));
    }
    let mut team = trained(&settings, classes.as_ref(), folder, &placement)?;
    announce(&placement);

    let all_scores =
        classes.as_ref().map_or(LANGUAGE.into(), |classes| classes.scores(&settings.task));
    let (mut report, mut written, started) = (Report::default(), Vec::new(), Instant::now());
    report.set("split", subject.split.to_string());
    for (index, (set, data, has_labels)) in sets.iter().enumerate() {
        let name = format!("{}{}", subject.split, set.replace('_', " "));
        let totals = with_progress(&mut team, &**data, &name);
        if *has_labels {
            let scores = scores(&name, &all_scores, unit(classes.as_ref()), &totals);
            if index == 0 {
                report.merge(scores)
            } else {
                report.nest(set.trim_start_matches('_'), scores)
            }
        }
        if let Some((folder, glue)) = submission {
            let ending = [("_matched", "-m"), ("_mismatched", "-mm")]
                .into_iter()
                .find(|(name, _)| name == set)
                .unwrap_or_default()
                .1;
            let file = subject.sets[index].files[0].to_string_lossy().to_lowercase();
            let is_diagnostic = file.ends_with("diagnostic.tsv")
                || file.ends_with("ax/test-00000-of-00001.parquet");
            let path = folder
                .join(format!("{}{ending}.tsv", if is_diagnostic { "AX" } else { glue.title }));
            submit(&path, glue, &totals)?;
            report.say(format!(
                "{} predictions: {}",
                HumanCount(totals.targets as u64),
                path.display()
            ));
            written.push(path.display().to_string());
        }
    }
    if submission.is_some() {
        report.set("predictions", written);
    }
    report.set("seconds", started.elapsed().as_secs_f64());
    Ok(report)
}

fn classes(
    source: &Source,
    settings: &Settings,
    changes: &Layer,
    folder: &Folder,
) -> Result<Classes> {
    let (kind, stored) = labels_of(folder)?;
    // A run's own labels are those of its model, and not of one that model= names in its place.
    let given = settings.labels.as_deref().filter(|_| changes.get("labels").is_some());
    let labels = match source.glue {
        Some(glue) => glue.labels()?,
        None => {
            let kind = settings.problem.as_deref().and_then(kind_named).unwrap_or(kind);
            let labels = Labels::new(kind, given.unwrap_or(&stored).into())?;
            let found_its_order = settings.labels.is_none()
                && settings.problem.is_some()
                && changes.get("problem").is_none();
            if found_its_order { labels.by_name_only() } else { labels }
        }
    };
    // Names that the model knows say where its outputs are. `labels` says so only if it has others.
    let classes = Classes::new(labels.clone(), None, Some(&stored))?;
    let is_named = stored.iter().all(|name| labels.index(name).is_some());
    let classes = if is_named { classes } else { Classes::new(labels, given, Some(&stored))? };
    let names = &classes.labels.names;
    if !classes.fits_model && given.is_none() && stored.len() == names.len() {
        refuse!(
            "{folder} predicts {stored:?}, and the task has {names:?}. If they mean the same, list the task's in the model's order as labels=."
        );
    }
    Ok(classes)
}

/// A set's batches, and whether it has labels.
fn read(
    set: &Set,
    is_held_out: bool,
    source: &Source,
    classes: Option<&Classes>,
    tokenizer: &Tokenizer,
    settings: &Settings,
) -> Result<(Box<dyn Data>, bool)> {
    let Some(classes) = classes else {
        let mut ids = masked::read(&set.files, tokenizer, settings)?;
        if is_held_out {
            [_, ids] = masked::hold_out(&ids, settings)?;
        }
        return Ok((Box::new(Masked::new(ids, tokenizer, settings, false)?), true));
    };
    let examples = source.examples(&set.files, &source.columns())?;
    let has_labels = examples.is_labelled(&classes.labels);
    let mut rows = Rows::new(&examples, has_labels, classes, tokenizer, settings)?;
    if is_held_out {
        rows = rows.part(&hold_out(rows.count(), "example", settings.seed)?[1]);
    }
    Ok((Box::new(Labelled::new(rows, classes, settings, false)), has_labels))
}

fn submit(path: &Path, glue: Glue, totals: &Totals) -> Result<()> {
    let (mut text, kind) = (String::from("index\tprediction\n"), glue.labels()?.kind);
    for (index, outputs) in totals.outputs.chunks(totals.outputs.len() / totals.targets).enumerate()
    {
        let prediction = match kind {
            Kind::Regression => format!("{:.3}", outputs[0].clamp(0.0, 5.0)),
            _ => glue.submitted(highest(outputs)),
        };
        let _ = writeln!(text, "{index}\t{prediction}");
    }
    files::write_text(path, &text)
}
