//! The scores of runs, side by side. Runs that differ only in their seed and hardware are one group.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::Serialize;

use crate::record::Record;

/// What runs of one group may differ in. Data is compared by its fingerprints, and not by its path.
const INCIDENTAL: [&str; 11] = [
    "seed",
    "devices",
    "shares",
    "micro_batch",
    "recompute",
    "save_every",
    "keep",
    "description",
    "data",
    "valid",
    "vocab",
];

#[derive(Serialize)]
pub struct Group<'a> {
    /// The task, and the settings that tell this group from others of that task.
    pub name: String,
    pub runs: Vec<&'a str>,
    pub scores: Vec<Row<'a>>,
    /// Of the published figures.
    pub source: Option<&'a str>,
}

#[derive(Serialize)]
pub struct Row<'a> {
    pub split: &'a str,
    pub score: &'a str,
    pub mean: f64,
    /// The sample standard deviation; `None` for a single run.
    pub deviation: Option<f64>,
    pub published: Option<f64>,
}

impl Row<'_> {
    pub const HEADINGS: [&'static str; 5] = ["split", "score", "mean", "deviation", "published"];

    pub fn cells(&self) -> [String; 5] {
        let [mean, deviation, published] = [Some(self.mean), self.deviation, self.published]
            .map(|figure| figure.map(|figure| format!("{figure:.4}")).unwrap_or_default());
        [self.split.into(), self.score.into(), mean, deviation, published]
    }
}

type Settings = BTreeMap<String, String>;

pub fn groups(records: &[Record]) -> Vec<Group<'_>> {
    let mut members: Vec<(Settings, Vec<&Record>)> = Vec::new();
    for record in records {
        let seed = |record: &Record| record.settings.get("seed").cloned();
        let mut settings = defining(record, records);
        // A second run of one seed is no new sample, so it goes to the next group of its kind.
        for repeat in 2.. {
            match members.iter_mut().find(|(theirs, _)| *theirs == settings) {
                Some((_, runs)) if runs.iter().any(|run| seed(run) == seed(record)) => {
                    settings.insert("repeat".into(), repeat.to_string());
                    continue;
                }
                Some((_, runs)) => runs.push(record),
                None => members.push((settings, vec![record])),
            }
            break;
        }
    }
    let group = |(own, runs): &(Settings, Vec<_>)| {
        let rivals = members.iter().map(|(theirs, _)| theirs);
        group(name(own, rivals.filter(|theirs| theirs.get("task") == own.get("task"))), runs)
    };
    members.iter().map(group).collect()
}

/// Another seed holds out another part of a file, which changes both of its fingerprints.
fn has_same_data(one: &Record, other: &Record) -> bool {
    let paths =
        |record: &Record| ["data", "valid"].map(|key| record.settings.text(key).map(PathBuf::from));
    let is_reshuffled = one.settings.get("seed") != other.settings.get("seed")
        && one.settings.get("task") == other.settings.get("task")
        && one.settings.get("valid").is_none()
        && one.fingerprints.len() == 2
        && one.fingerprints.iter().all(|(part, hash)| other.fingerprints.get(part) != Some(hash));
    one.fingerprints == other.fingerprints || (is_reshuffled && paths(one) == paths(other))
}

/// What the runs of one group have in common.
fn defining(record: &Record, all: &[Record]) -> Settings {
    let mut settings = record.settings.clone().without(|key| INCIDENTAL.contains(&key)).to_texts();
    let first = all.iter().find(|other| has_same_data(record, other)).unwrap_or(record);
    settings.insert("data".into(), format!("that of {}", first.name));
    let mut precisions: Vec<_> = record.versions.iter().map(|one| &one.precision[..]).collect();
    precisions.dedup();
    if precisions.len() > 1 {
        settings.insert("precision".into(), precisions.join(" then "));
    }
    if !record.is_finished {
        settings.insert("unfinished at step".into(), record.step.to_string());
    }
    settings
}

fn name<'a>(own: &'a Settings, rivals: impl Iterator<Item = &'a Settings>) -> String {
    let differing =
        |theirs: &'a Settings| own.iter().filter(|&(key, value)| theirs.get(key) != Some(value));
    let unfinished = own.get_key_value("unfinished at step");
    let telling: BTreeSet<_> = rivals.flat_map(differing).chain(unfinished).collect();
    let settings = telling.into_iter().map(|(key, value)| format!(" {key}={value}"));
    own.get("task").cloned().into_iter().chain(settings).collect()
}

fn group<'a>(name: String, runs: &[&'a Record]) -> Group<'a> {
    let row = |split: &'a str, score: &'a str| {
        let all = runs.iter().flat_map(|run| run.scores()).filter(|(heading, _)| *heading == split);
        let all = all.flat_map(|(_, scores)| scores).filter(|(name, _)| name == score);
        let values: Vec<f64> = all.map(|(_, value)| *value).collect();
        let (count, published) = (values.len() as f64, runs[0].published(split, score));
        let mean = values.iter().sum::<f64>() / count;
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        let deviation = (count > 1.0).then(|| (squares / (count - 1.0)).sqrt());
        Row { split, score, mean, deviation, published }
    };
    let scores = runs[0].scores().into_iter();
    Group {
        name,
        runs: runs.iter().map(|run| &run.name[..]).collect(),
        scores: scores
            .flat_map(|(split, all)| all.iter().map(move |(score, _)| row(split, score)))
            .collect(),
        source: runs[0].settings.text("published.source"),
    }
}
