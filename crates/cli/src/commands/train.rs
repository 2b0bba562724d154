//! `kiln train` and `kiln resume`.

use std::path::{Path, PathBuf};

use kiln_hub::{Result, note, refuse};
use kiln_train::{Checkpoint, Cluster, Run};

use super::job::Job;
use crate::record::{self, FINGERPRINTS, settings_of_run};
use crate::report::Report;
use crate::settings::{Family, Layer, Settings};
use crate::workload::{Workload, for_family};

/// Where a command that trains runs, and how it shows that.
#[derive(Clone, Copy)]
pub struct Stage {
    pub cluster: Cluster,
    pub dashboard: bool,
}

/// What may change when a run resumes. Anything else would make it another run.
const RESUMABLE: [&str; 14] = [
    "patience",
    "profile",
    "recompute",
    "devices",
    "shares",
    "micro_batch",
    "precision",
    "steps",
    "epochs",
    "eval_every",
    "save_every",
    "keep",
    "data",
    "valid",
];

pub fn train(recipe: &str, changes: &[String], stage: Stage) -> Result<Report> {
    let (layer, changes) = (Layer::recipe(recipe)?, Layer::changes(changes)?);
    for_family!(Family::of(&[&layer, &changes]), start(recipe, layer, changes, stage))
}

fn start<W: Workload>(recipe: &str, layer: Layer, changes: Layer, stage: Stage) -> Result<Report> {
    let settings = Settings::with_model(layer, changes.clone())?;
    let is_leader = stage.cluster.is_leader();
    settings.out.as_deref().filter(|_| is_leader).map_or(Ok(()), Run::check_free)?;
    let job = Job::<W>::prepare(settings, &changes, stage.cluster, None, None)?;
    let create = || {
        let run = Run::create(&job.settings.out.clone().unwrap_or_else(|| new_folder(recipe, "")))?;
        job.task.store(run.folder())?;
        record::write(run.folder(), FINGERPRINTS, &job.task.fingerprints()).map(|()| run)
    };
    let run = is_leader.then(create).transpose()?;
    job.execute(run, stage.dashboard)
}

pub fn resume(folder: &Path, changes: &[String], stage: Stage) -> Result<Report> {
    let changes = Layer::changes(changes)?;
    // Shares belong to the device list that they were given with, and patience to validation.
    let stored = settings_of_run(folder)?.without(|key| {
        (key == "shares" && changes.get("devices").is_some())
            || (key == "patience" && changes.number("eval_every") == Some(0.0))
    });
    let is_fixed = |key: &&str| {
        !RESUMABLE.contains(key)
            && !key.starts_with("eval.test.")
            && changes.get(key) != stored.get(key)
    };
    if let Some(key) = changes.keys().find(is_fixed) {
        refuse!(
            "{key} cannot change when a run resumes; these can: {} and eval.test.*. To go on from its weights, start a new run with model={}.",
            RESUMABLE.join(", "),
            folder.display()
        );
    }
    for_family!(Family::of(&[&stored]), go_on(folder, stored, changes, stage))
}

fn go_on<W: Workload>(
    folder: &Path,
    stored: Layer,
    changes: Layer,
    stage: Stage,
) -> Result<Report> {
    let settings = Settings::layered([stored, changes.clone()])?;
    let run = stage.cluster.is_leader().then(|| Run::open(folder)).transpose()?;
    let latest = run.as_ref().map_or(Ok(None), Run::latest_checkpoint)?;
    let checkpoint = Checkpoint::of_leader(stage.cluster, latest)?;
    let step = checkpoint.as_ref().map(Checkpoint::step);
    let job = Job::<W>::prepare(settings, &changes, stage.cluster, Some(folder), checkpoint)?;
    match step {
        Some(step) => note!("resuming after step {step}"),
        None => note!("there is no complete checkpoint, so the run starts again from step 0"),
    }
    job.execute(run, stage.dashboard)
}

/// `runs/RECIPE-TIME`, numbered if several runs start in one second.
pub(super) fn new_folder(recipe: &str, suffix: &str) -> PathBuf {
    let recipe = Path::new(recipe).file_stem().unwrap_or_default().to_string_lossy();
    let name = format!("runs/{recipe}{suffix}-{}", chrono::Local::now().format("%Y%m%d-%H%M%S"));
    let numbered = (2..).map(|number| format!("{name}-{number}"));
    let is_claimed = |name: &String| match std::fs::create_dir_all("runs")
        .and_then(|()| std::fs::create_dir(name))
    {
        Err(cause) => {
            cause.kind() != std::io::ErrorKind::AlreadyExists || !Path::new(name).exists()
        }
        Ok(()) => true,
    };
    // Another failure than a taken name is reported by `Run::create`.
    [name.clone()].into_iter().chain(numbered).find(is_claimed).unwrap_or_default().into()
}
