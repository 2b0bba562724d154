//! The training loop.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use kiln_ops::profile::{Entry, Profile};
use serde_json::json;

use crate::checkpoint::{Progress, Snapshot};
use crate::display::{self, Display};
use crate::saver::Saver;
use crate::{
    Batches, Best, Checkpoint, Cluster, Error, Plan, Precision, Result, Run, Saving, Task, Team,
};

/// Steps in a row without a finite update, after which a run stops.
const MOST_SKIPPED: usize = 10;

/// How a call of [`train`] ended.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The steps that are done.
    pub step: usize,
    /// Whether it was stopped before the end. A checkpoint was then written.
    pub is_interrupted: bool,
    /// The last step's loss.
    pub loss: Option<f64>,
    /// The best validation.
    pub best: Option<Best>,
    /// Over the steps of this call, without the time of validation and saving.
    pub tokens_per_second: Option<f64>,
    /// Whether it ended because validation had stopped improving.
    pub is_out_of_patience: bool,
    /// If the plan asked for one, and there was more than one step.
    pub profile: Option<Profiled>,
}

/// Where the time of some steps went, on the first device.
#[derive(Clone, Debug)]
pub struct Profiled {
    /// How many steps.
    pub steps: usize,
    /// Their whole wall time.
    pub seconds: f64,
    /// By operation.
    pub entries: BTreeMap<String, Entry>,
}

impl Outcome {
    /// The step of the weights in `model/`.
    pub fn exported_step(&self) -> usize {
        self.best.as_ref().map_or(self.step, |best| best.step)
    }
}

/// Trains `team` from `checkpoint`, or from the start, to the end of `plan`. SIGINT, SIGTERM and
/// SIGHUP stop it after a checkpoint. `dashboard` asks for burn's dashboard, if the output is a
/// terminal. In a [`Cluster`], only the leader has a `run`.
pub fn train<T: Task>(
    task: Arc<T>,
    mut team: Team<T::Model>,
    plan: Plan,
    run: Option<Arc<Run>>,
    checkpoint: Option<Checkpoint>,
    dashboard: bool,
) -> Result<Outcome> {
    let is_new = checkpoint.is_none();
    let progress = match checkpoint {
        Some(saved) => saved.restore(&*task, &mut team)?,
        None => Progress::default(),
    };
    if let Some(run) = &run {
        if is_new {
            run.set_results_aside()?;
        }
        run.rewind_metrics(progress.step, progress.metrics_bytes)?;
    }
    let layout = display::Layout {
        done: progress.step,
        steps: plan.schedule.steps,
        interval: if task.validation().is_some() {
            plan.eval_every
        } else {
            plan.schedule.steps.max(1)
        },
        scores: task.scores().to_vec(),
        device: team.placement.devices()[0].clone(),
        dashboard,
    };
    let last_save = (progress.step, Instant::now());
    let mut trainer = Trainer {
        task,
        cluster: team.placement.cluster(),
        team,
        plan,
        run,
        progress,
        last_save,
        saver: Saver::default(),
        skipped: 0,
        tokens: 0,
        seconds: 0.0,
        profile: None,
    };
    display::within_learner(layout, move |display| {
        let outcome = trainer.train(display);
        // Even after an error, since the checkpoint in flight is the one to resume from.
        trainer.saver.finish().and(outcome)
    })?
}

struct Trainer<T: Task> {
    task: Arc<T>,
    team: Team<T::Model>,
    plan: Plan,
    cluster: Cluster,
    run: Option<Arc<Run>>,
    progress: Progress,
    last_save: (usize, Instant),
    saver: Saver,
    /// Steps since the last finite update.
    skipped: usize,
    tokens: usize,
    seconds: f64,
    /// With the step and the seconds at which it began.
    profile: Option<(Arc<Profile>, usize, f64)>,
}

impl<T: Task> Trainer<T> {
    fn train(&mut self, display: &mut Display) -> Result<Outcome> {
        let task = self.task.clone();
        let is_interrupted = loop {
            let step = self.progress.step;
            let is_last = step >= self.plan.schedule.steps;
            if self.skipped >= MOST_SKIPPED {
                return self.diverged();
            }
            // Here, and not after the step, so that a run stopped while validating resumes with that.
            let is_due = self.progress.validated < step
                && (is_last || step.is_multiple_of(self.plan.eval_every));
            let was_cut_short = match task.validation().filter(|_| is_due) {
                Some(batches) => self.validate(batches, display)?.is_break(),
                None => false,
            };
            let is_last = is_last || self.is_out_of_patience();
            let is_stopping =
                was_cut_short || (!is_last && self.cluster.any(display.should_stop()));
            if is_stopping || self.is_save_due(is_last) {
                self.save()?;
            }
            if is_stopping || is_last {
                break is_stopping;
            }
            self.step(display)?;
            self.saver.check()?;
            if self.plan.profiles && self.profile.is_none() {
                self.profile = Some((self.team.start_profile(), self.progress.step, self.seconds));
            }
        };
        if !is_interrupted && self.progress.best.is_none() {
            self.export()?;
        }
        if !is_interrupted && self.skipped > 0 {
            return self.diverged();
        }
        let Progress { step, last_loss: loss, best, .. } = self.progress.clone();
        let tokens_per_second = (self.tokens > 0).then(|| self.tokens as f64 / self.seconds);
        let profile = self.profile.take().filter(|&(_, first, _)| first < step);
        let profile = profile.map(|(profile, first, before)| Profiled {
            steps: step - first,
            seconds: self.seconds - before,
            entries: profile.take(),
        });
        let is_out_of_patience = self.is_out_of_patience() && step < self.plan.schedule.steps;
        Ok(Outcome {
            step,
            is_interrupted,
            loss,
            best,
            tokens_per_second,
            is_out_of_patience,
            profile,
        })
    }

    fn is_out_of_patience(&self) -> bool {
        let patience = self.plan.patience.filter(|_| self.task.validation().is_some());
        patience.is_some_and(|patience| self.progress.since_best >= patience)
    }

    /// Does nothing in a process that is not the leader.
    fn in_folder(&self, write: impl FnOnce(&Run) -> Result<()>) -> Result<()> {
        self.run.as_deref().map_or(Ok(()), write)
    }

    fn export(&self) -> Result<()> {
        self.in_folder(|run| self.task.export(self.team.model(), &run.model_folder()))
    }

    fn step(&mut self, display: &mut Display) -> Result<()> {
        let (started, done) = (Instant::now(), self.progress.step);
        let rate = self.plan.schedule.rate(done);
        let report =
            self.team.step(self.task.training(), done, self.plan.seed, &self.plan.optimizer, rate);
        let (loss, seconds) = (report.totals.mean_loss(), started.elapsed().as_secs_f64());

        self.progress.step += 1;
        if self.task.validation().is_none() {
            // A run that no longer validates ends with its last weights, not an earlier best.
            self.progress.best = None;
        }
        self.progress.last_loss = Some(loss);
        self.skipped = if report.is_applied { 0 } else { self.skipped + 1 };
        self.tokens += report.totals.tokens;
        self.seconds += seconds;
        let mut line = json!({
            "split": "train",
            "step": self.progress.step,
            "loss": loss,
            "lr": rate,
            "grad_norm": report.gradient_norm,
            "tokens": report.totals.tokens,
            "seconds": seconds,
        });
        if let Some(scale) = report.loss_scale {
            line["loss_scale"] = json!(scale);
        }
        if !report.is_applied {
            line["skipped"] = json!(true);
        }
        display.step(self.progress.step, &report, rate, seconds);
        self.in_folder(|run| run.log(&line))
    }

    fn validate(
        &mut self,
        batches: &dyn Batches<T::Model>,
        display: &mut Display,
    ) -> Result<ControlFlow<()>> {
        let step = self.progress.step;
        display.start_validation(batches.count());
        let totals = self.team.evaluate(batches, |done| {
            display.validating(done, batches.count());
            if self.cluster.any(display.should_stop()) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        let Some(totals) = totals else { return Ok(ControlFlow::Break(())) };
        self.in_folder(|run| run.log_scores("valid", step, &*self.task, &totals))?;

        let (by, value) = (self.plan.best_by, (self.plan.best_by.of)(&totals));
        let to_beat = self.progress.best.as_ref().and_then(|best| best.scores.get(by.name));
        let beats = |&best: &f64| if by.higher_is_better { value > best } else { value < best };
        // Outputs that are NaN still have an accuracy.
        let is_best = totals.loss.is_finite() && value.is_finite() && to_beat.is_none_or(beats);
        self.progress.since_best = if is_best { 0 } else { self.progress.since_best + 1 };
        if is_best {
            self.export()?;
            self.in_folder(|run| self.task.review(&totals, run.folder()))?;
            let scores =
                self.task.scores().iter().map(|score| (score.name.into(), (score.of)(&totals)));
            // JSON has no infinity, which a perplexity can reach.
            self.progress.best = Some(Best {
                step,
                scores: scores.filter(|(_, value)| value.is_finite()).collect(),
            });
        }
        self.progress.validated = step;
        display.validated(step, batches.count(), &totals, is_best);
        Ok(ControlFlow::Continue(()))
    }

    fn is_save_due(&self, is_last: bool) -> bool {
        // After a skipped step the weights are suspect, and must not displace a good checkpoint.
        let has_news = self.progress.step > self.last_save.0 && self.skipped == 0;
        has_news
            && match self.plan.saving {
                Saving::Timed(period) => {
                    is_last || self.cluster.any(self.last_save.1.elapsed() >= period)
                }
                Saving::Every(steps) => is_last || self.progress.step.is_multiple_of(steps),
                Saving::Never => false,
            }
    }

    fn save(&mut self) -> Result<()> {
        let step = self.progress.step;
        self.last_save = (step, Instant::now());
        let carried = Snapshot::carried(&self.team);
        let Some(run) = &self.run else { return Ok(()) };
        self.progress.metrics_bytes = run.sync_metrics()?;
        self.saver.save(run, step, self.plan.keep, || {
            Snapshot::of(&*self.task, &self.team, &self.progress, carried)
        })
    }

    fn diverged(&mut self) -> Result<Outcome> {
        // A rank's error ends the job, so all wait until the leader has written what it must.
        self.saver.finish()?;
        self.cluster.any(false);
        let folder = self.run.as_ref().map_or("the run".as_ref(), |run| run.folder());
        let is_f16 = self.team.placement.precision() == Precision::F16;
        Err(Error::Failure(format!(
            "the loss or its gradient has not been finite since step {}. Those updates were not applied, and what was saved in {} is kept. Train again with a lower lr, a longer warmup or a clip{}.",
            self.progress.step + 1 - self.skipped,
            folder.display(),
            if is_f16 { ", or with precision=f32, which has a wider range" } else { "" }
        )))
    }
}
