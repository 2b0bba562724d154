//! `kiln train` and `kiln resume`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use burn::module::Module;
use indicatif::HumanCount;
use kiln_hub::{Result, files, note, refuse};
use kiln_train::{Checkpoint, Outcome, Placement, Plan, Run, Team};
use serde_json::json;

use super::settings_of_run;
use crate::report::Report;
use crate::settings::{Family, Layer, Settings};
use crate::workload::{self, Workload, announce, for_family};

/// What may change when a run resumes. Anything else would make it another run.
const RESUMABLE: [&str; 12] = [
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

pub fn train(recipe: &str, changes: &[String], dashboard: bool) -> Result<Report> {
    let (layer, changes) = (Layer::recipe(recipe)?, Layer::changes(changes)?);
    for_family!(Family::of(&[&layer, &changes]), start(recipe, layer, changes, dashboard))
}

fn start<W: Workload>(
    recipe: &str,
    layer: Layer,
    changes: Layer,
    dashboard: bool,
) -> Result<Report> {
    let settings = Settings::with_model(layer, changes.clone())?;
    if let Some(folder) = &settings.out {
        Run::check_free(folder)?;
    }
    let job = Job::<W>::prepare(settings, &changes, None, None)?;
    let run = Run::create(&job.settings.out.clone().unwrap_or_else(|| new_folder(recipe, "")))?;
    job.task.store(run.folder())?;
    let fingerprints = format!("{:#}\n", json!(job.task.fingerprints()));
    files::write_text(&run.folder().join(workload::FINGERPRINTS), &fingerprints)?;
    job.execute(run, dashboard)
}

pub fn resume(folder: &Path, changes: &[String], dashboard: bool) -> Result<Report> {
    let changes = Layer::changes(changes)?;
    // Shares belong to the device list that they were given with.
    let stored =
        settings_of_run(folder)?.without(|key| key == "shares" && changes.get("devices").is_some());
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
    for_family!(Family::of(&[&stored]), go_on(folder, stored, changes, dashboard))
}

fn go_on<W: Workload>(
    folder: &Path,
    stored: Layer,
    changes: Layer,
    dashboard: bool,
) -> Result<Report> {
    let settings = Settings::layered([stored, changes.clone()])?;
    let run = Run::open(folder)?;
    let job = Job::<W>::prepare(settings, &changes, Some(folder), run.latest_checkpoint()?)?;
    match &job.checkpoint {
        Some(checkpoint) => note!("resuming after step {}", checkpoint.step()),
        None => note!("there is no complete checkpoint, so the run starts again from step 0"),
    }
    job.execute(run, dashboard)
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

/// A run that has passed every check, and has written nothing yet.
pub(super) struct Job<W: Workload> {
    pub(super) settings: Settings<W::Arch>,
    pub(super) placement: Placement,
    pub(super) plan: Plan,
    pub(super) task: W,
    pub(super) team: Team<W::Model>,
    checkpoint: Option<Checkpoint>,
}

impl<W: Workload> Job<W> {
    pub(super) fn prepare(
        mut settings: Settings<W::Arch>,
        changes: &Layer,
        resumed: Option<&Path>,
        checkpoint: Option<Checkpoint>,
    ) -> Result<Self> {
        let placement = settings.placement()?;
        let task = W::prepare(&mut settings, changes, &placement, resumed)?;
        let plan = settings.plan(task.training().count(), task.scores())?;
        let model = task.model(&settings, checkpoint.is_some())?;
        if let Some(checkpoint) = &checkpoint {
            checkpoint.check(&task, &model).map_err(|error| match changes.get("eval_every") {
                Some(_) => error.reworded(|cause| {
                    format!("{cause} If part of the data is held out for validation, eval_every cannot change to or from 0.")
                }),
                None => error,
            })?;
            if checkpoint.step() > plan.schedule.steps {
                refuse!(
                    "steps is {}, and the run has done {}. Set it to that or more.",
                    plan.schedule.steps,
                    checkpoint.step()
                );
            }
        }
        let team = workload::team(task.parameter_names(&model), model, &placement)?;
        Ok(Self { settings, placement, plan, task, team, checkpoint })
    }

    fn execute(self, run: Run, dashboard: bool) -> Result<Report> {
        let Self { settings, placement, plan, task, team, checkpoint } = self;
        files::write_text(
            &run.folder().join(Run::SETTINGS),
            &settings.resolved(&plan, placement.precision())?,
        )?;
        let (parameters, [model, examples]) =
            (team.model().num_params() as u64, task.names(&settings));
        note!("model: {model}, {} parameters", HumanCount(parameters));
        announce(&placement);
        let most =
            team.micro_batches(task.training()).into_iter().max().unwrap_or(1).min(settings.batch);
        let (steps, folder) =
            (HumanCount(plan.schedule.steps as u64), run.folder().display().to_string());
        note!(
            "training: {steps} steps of {} × {} tokens, at most {most} {examples} a pass, in {folder}",
            settings.batch,
            settings.seq_len
        );

        let (task, run) = (Arc::new(task), Arc::new(run));
        let outcome =
            kiln_train::train(task.clone(), team, plan, run.clone(), checkpoint, dashboard)?;
        let mut report = summary(&outcome);
        report.set("parameters", parameters);
        if !outcome.is_interrupted {
            task.conclude(&settings, &placement, &run, &outcome, &mut report)?;
        }
        report.set("run", folder.as_str());
        report.say(match outcome.is_interrupted {
            true => format!("stopped and saved. Go on with: kiln resume {folder}"),
            false => format!("run: {folder}"),
        });
        Ok(report)
    }
}

fn summary(outcome: &Outcome) -> Report {
    let mut report = Report::default();
    report.is_interrupted = outcome.is_interrupted;
    report.set("steps", outcome.step);
    report.set("interrupted", outcome.is_interrupted);
    report.set("loss", outcome.loss);
    report.set("tokens_per_second", outcome.tokens_per_second);
    let loss = outcome.loss.map(|loss| format!(", last loss {loss:.4}")).unwrap_or_default();
    let speed = outcome
        .tokens_per_second
        .map(|speed| format!(", {} tokens a second", HumanCount(speed as u64)));
    report.say(format!(
        "trained {} steps{loss}{}",
        HumanCount(outcome.step as u64),
        speed.unwrap_or_default()
    ));
    if let Some(best) = &outcome.best {
        let scores: Vec<_> =
            best.scores.iter().map(|(name, value)| format!("{name} {value:.4}")).collect();
        report.say(format!("best valid, at step {}: {}", best.step, scores.join(", ")));
        let mut valid = json!(best.scores);
        valid["step"] = json!(best.step);
        report.set("valid", valid);
    }
    report
}
