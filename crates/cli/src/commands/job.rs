//! A run from its settings to its result.

use std::path::Path;
use std::sync::Arc;

use burn::module::Module;
use indicatif::HumanCount;
use kiln_hub::{Result, files, note, refuse};
use kiln_train::{Checkpoint, Cluster, Outcome, Placement, Plan, Run, Team};
use serde_json::json;

use super::profile;
use crate::progress::waiting;
use crate::record::{self, Record};
use crate::report::Report;
use crate::settings::{Layer, Settings, Shares};
use crate::workload::{self, Workload, announce, has_gpu};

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
        cluster: Cluster,
        resumed: Option<&Path>,
        checkpoint: Option<Checkpoint>,
    ) -> Result<Self> {
        let mut facts = settings.shared()?;
        facts.insert("the version of kiln".into(), env!("CARGO_PKG_VERSION").into());
        cluster.agree(&facts)?;
        let devices = settings.devices_in(cluster)?;
        let count = cluster.total(devices.len());
        if resumed.is_some() && changes.get("shares").is_none() {
            settings
                .shares
                .take_if(|shares| matches!(shares, Shares::Given(stored) if stored.len() != count));
        }
        let placement = settings.placement_on(devices, cluster)?;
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
        let mut team = workload::team(task.parameter_names(&model), model, &placement)?;
        if !cluster.is_alone() {
            let data = task.fingerprints().into_iter();
            let data = data.map(|(part, hash)| (format!("the hash of the {part} data"), hash));
            let weights = ("the hash of the first weights".into(), team.fingerprint());
            cluster.agree(&data.chain([weights]).collect())?;
        }
        announce(&placement);
        if let Some(Shares::Measured(_)) = settings.shares {
            let bar = waiting("measuring the devices");
            let shares = team.balance(task.training());
            drop(bar);
            note!("devices: by their speeds, shares={shares:?}");
            settings.shares = Some(Shares::Given(shares));
        } else if has_gpu(&placement) && plan.schedule.steps > 0 {
            let _bar = waiting("compiling GPU kernels");
            team.rehearse(task.training());
        }
        Ok(Self { settings, placement, plan, task, team, checkpoint })
    }

    /// Only the leader of a cluster has a `run`, and anything to report.
    pub(super) fn execute(self, run: Option<Run>, dashboard: bool) -> Result<Report> {
        let Self { settings, placement, plan, task, team, checkpoint } = self;
        let Some(run) = run else {
            kiln_train::train(Arc::new(task), team, plan, None, checkpoint, false)?;
            return Ok(Report::default());
        };
        let resolved = settings.resolved(&plan, placement.precision())?;
        files::write_text(&run.folder().join(Run::SETTINGS), &resolved)?;
        let done = checkpoint.as_ref().map_or(0, Checkpoint::step);
        record::begin(run.folder(), done, &placement)?;
        let (parameters, [model, examples]) =
            (team.model().num_params() as u64, task.names(&settings));
        note!("model: {model}, {} parameters", HumanCount(parameters));
        let most =
            team.micro_batches(task.training()).into_iter().max().unwrap_or(1).min(settings.batch);
        let (steps, folder) =
            (HumanCount(plan.schedule.steps as u64), run.folder().display().to_string());
        note!(
            "training: {steps} steps of {} × {} tokens, at most {most} {examples} a pass, in {folder}",
            settings.batch,
            settings.seq_len
        );

        let asks_for_profile = plan.profiles;
        let (task, run) = (Arc::new(task), Arc::new(run));
        let outcome =
            kiln_train::train(task.clone(), team, plan, Some(run.clone()), checkpoint, dashboard)?;
        let mut report = summary(&outcome);
        report.set("parameters", parameters);
        if let Some(profiled) = &outcome.profile {
            report.nest("profile", profile::table(profiled, &placement));
        } else if asks_for_profile {
            note!("profile: there is none, because it starts at the second step. Raise steps.");
        }
        if !outcome.is_interrupted {
            task.conclude(&settings, &placement.alone(), &run, &outcome, &mut report)?;
            record::write(run.folder(), record::RESULT, report.fields())?;
            let page = crate::page::of_run(&Record::read(run.folder())?)?;
            files::write_text(&run.folder().join(record::PAGE), &page)?;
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
    let loss =
        outcome.loss.map(|loss| format!(", the last with a loss of {loss:.4}")).unwrap_or_default();
    let speed = outcome
        .tokens_per_second
        .map(|speed| format!(", {} tokens a second", HumanCount(speed as u64)));
    report.say(format!(
        "trained {} steps{loss}{}",
        HumanCount(outcome.step as u64),
        speed.unwrap_or_default()
    ));
    if outcome.is_out_of_patience {
        report.say("ended early, since validation had stopped improving; resuming with a higher patience goes on");
        report.set("ended_early", true);
    }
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
