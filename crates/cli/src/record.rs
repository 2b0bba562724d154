//! What a run's folder says about the run, for reports.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind};
use std::path::Path;

use kiln_hub::{Error, Result, files, refuse};
use kiln_train::{Placement, Run};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::encoder::review::Review;
use crate::settings::Layer;
use crate::workload::describe;

/// Holds [`kiln_train::Task::fingerprints`].
pub const FINGERPRINTS: &str = "fingerprints.json";
/// The command's JSON result. Only a finished run has it.
pub const RESULT: &str = "result.json";
pub const REVIEW: &str = "mistakes.json";
pub const PAGE: &str = "report.html";
const VERSIONS: &str = "versions.json";

/// A training curve has at most so many points, each a mean over its steps.
const POINTS: u64 = 400;
/// The fields of a line of scores that are not scores.
const COUNTS: [&str; 3] = ["step", "tokens", "examples"];

/// The stored settings of the run in `folder`.
pub fn settings_of_run(folder: &Path) -> Result<Layer> {
    let path = folder.join(Run::SETTINGS);
    if !path.is_file() && folder.join("config.json").is_file() {
        refuse!(
            "{0} is a model, not a run. Score it with `kiln eval RECIPE model={0}`, or train on from it with `kiln train RECIPE model={0}`.",
            folder.display()
        );
    }
    if !path.is_file() {
        refuse!(
            "{} is not a run: it has no {}. Name a folder that `kiln train` made.",
            folder.display(),
            Run::SETTINGS
        );
    }
    Layer::file(&path)
}

pub fn write(folder: &Path, name: &str, value: &impl Serialize) -> Result<()> {
    let path = folder.join(name);
    let text = serde_json::to_string_pretty(value).map_err(|cause| Error::writing(&path, cause))?;
    files::write_text(&path, &(text + "\n"))
}

fn read<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<Option<T>> {
    let path = folder.join(name);
    let parse = || {
        serde_json::from_str(&files::read_text(&path)?).map_err(|cause| {
            Error::Input(format!("{} is damaged ({cause}). Restore or delete it.", path.display()))
        })
    };
    path.exists().then(parse).transpose()
}

/// What a run was started or resumed with.
#[derive(Serialize, Deserialize)]
pub struct Versions {
    pub after_step: usize,
    pub kiln: String,
    pub burn: String,
    pub devices: Vec<String>,
    pub processes: usize,
    pub precision: String,
}

/// Notes that training goes on `after_step`, so that the run is no longer finished.
pub fn begin(folder: &Path, after_step: usize, placement: &Placement) -> Result<()> {
    let mut all: Vec<Versions> = read(folder, VERSIONS)?.unwrap_or_default();
    all.retain(|earlier| earlier.after_step < after_step);
    let (kiln, burn) = (env!("CARGO_PKG_VERSION").into(), burn_version().into());
    let (devices, processes) = (describe(placement), placement.cluster().world.size);
    let precision = placement.precision().name().into();
    all.push(Versions { after_step, kiln, burn, devices, processes, precision });
    write(folder, VERSIONS, &all)?;
    match fs::remove_file(folder.join(RESULT)) {
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Error::writing(folder, cause)),
        _ => Ok(()),
    }
}

/// burn does not state its version, so it is taken from the workspace's exact pin.
fn burn_version() -> &'static str {
    let pin = include_str!("../../../Cargo.toml").split_once("\nburn = { version = \"=");
    pin.and_then(|(_, rest)| rest.split('"').next()).expect("the workspace pins burn")
}

pub type Scores = Vec<(String, f64)>;

pub struct Record {
    /// The folder, as it was named.
    pub name: String,
    pub settings: Layer,
    /// The steps that are done.
    pub step: u64,
    pub is_finished: bool,
    /// Each figure of a step, as steps and values.
    pub curves: BTreeMap<&'static str, Vec<(f64, f64)>>,
    pub validations: Vec<(u64, Scores)>,
    /// The scores of `model/` on other splits.
    pub others: BTreeMap<String, Scores>,
    pub versions: Vec<Versions>,
    pub fingerprints: BTreeMap<String, String>,
    pub review: Option<Review>,
}

impl Record {
    /// The figures of a step, in the order in which they are shown.
    pub const CURVES: [&str; 4] = ["loss", "learning rate", "gradient norm", "tokens a second"];

    pub fn read(folder: &Path) -> Result<Self> {
        let mut record = Self {
            name: folder.display().to_string(),
            settings: settings_of_run(folder)?,
            step: 0,
            is_finished: folder.join(RESULT).exists(),
            curves: BTreeMap::new(),
            validations: Vec::new(),
            others: BTreeMap::new(),
            versions: read(folder, VERSIONS)?.unwrap_or_default(),
            fingerprints: read(folder, FINGERPRINTS)?.unwrap_or_default(),
            review: read(folder, REVIEW)?,
        };
        let steps = record.settings.number("steps").unwrap_or(0.0) as u64;
        record.read_metrics(&folder.join(Run::METRICS), steps.div_ceil(POINTS).max(1))?;
        record.is_finished |= record.versions.is_empty() && record.step >= steps;
        // A run that stopped validating keeps its last weights, which the review is not about.
        record.review.take_if(|_| record.settings.number("eval_every") == Some(0.0));
        Ok(record)
    }

    fn read_metrics(&mut self, path: &Path, stride: u64) -> Result<()> {
        let file = File::open(path).map_err(|cause| Error::reading(path, cause))?;
        let mut lines = (1..).zip(BufReader::new(file).split(b'\n')).peekable();
        // The count of steps, and the sums of their numbers and values, by figure and stretch.
        let mut sums = BTreeMap::<(&str, u64), [f64; 3]>::new();
        while let Some((number, bytes)) = lines.next() {
            let bytes = bytes.map_err(|cause| Error::reading(path, cause))?;
            let line: Value = match serde_json::from_slice(&bytes) {
                Ok(line) => line,
                // The last line may still be being written.
                Err(_) if lines.peek().is_none() || bytes.trim_ascii().is_empty() => continue,
                Err(_) => {
                    refuse!("{}, line {number} is not JSON. Delete that line.", path.display())
                }
            };
            let (step, figure) = (line["step"].as_u64().unwrap_or(0), |name| line[name].as_f64());
            let scores = || {
                let fields = line.as_object().into_iter().flatten();
                let fields = fields.filter(|(name, _)| !COUNTS.contains(&name.as_str()));
                fields.filter_map(|(name, value)| Some((name.clone(), value.as_f64()?))).collect()
            };
            match line["split"].as_str().unwrap_or_default() {
                "train" => {
                    self.step = step;
                    let speed = figure("tokens").zip(figure("seconds")).map(|(a, b)| a / b);
                    let values = [figure("loss"), figure("lr"), figure("grad_norm"), speed];
                    for (name, value) in Self::CURVES.into_iter().zip(values) {
                        let Some(value) = value.filter(|value| value.is_finite()) else { continue };
                        let sum = sums.entry((name, step / stride)).or_default();
                        *sum = [sum[0] + 1.0, sum[1] + step as f64, sum[2] + value];
                    }
                }
                "valid" => self.validations.push((step, scores())),
                split => _ = self.others.insert(split.into(), scores()),
            }
        }
        for ((name, _), [count, steps, values]) in sums {
            self.curves.entry(name).or_default().push((steps / count, values / count));
        }
        Ok(())
    }

    /// Each set of scores under a heading: the best and the last validation, then the other splits.
    pub fn scores(&self) -> Vec<(&str, &Scores)> {
        let by = self.settings.text("best_by").unwrap_or("loss");
        let sign = if ["loss", "perplexity"].contains(&by) { 1.0 } else { -1.0 };
        let ranked = self.validations.iter().filter_map(|(_, scores)| {
            Some((sign * scores.iter().find(|(name, _)| name == by)?.1, scores))
        });
        let best = ranked.min_by(|a, b| a.0.total_cmp(&b.0)).map(|best| ("best valid", best.1));
        let last = self.validations.last().map(|last| ("last valid", &last.1));
        let others = self.others.iter().map(|(split, scores)| (&split[..], scores));
        best.into_iter().chain(last).chain(others).collect()
    }

    /// The published figure for one of [`Self::scores`]. Perplexities are published for the test
    /// split, and GLUE's scores for the validation after the last epoch.
    pub fn published(&self, heading: &str, score: &str) -> Option<f64> {
        let own = if score == "perplexity" { "test" } else { "last valid" };
        self.settings.number(&format!("published.{score}")).filter(|_| heading == own)
    }
}
