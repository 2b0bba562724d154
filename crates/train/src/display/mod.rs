//! Shows a run's progress, on burn's dashboard or in plain lines, and hears requests to stop.

mod gauge;
mod learner;
mod signals;
mod silent;

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use burn::data::dataloader::Progress;
use burn::train::{EventProcessorTraining, Interrupter, LearnerEvent, TrainingItem};
use indicatif::HumanDuration;
use kiln_hub::note;

use self::gauge::Readings;
use self::learner::Events;
pub(crate) use self::learner::within_learner;
use self::signals::Signals;
use crate::{Hardware, Score, StepReport, Totals};

const LINE_PERIOD: Duration = Duration::from_secs(5);
const TRAINING_GAUGES: [&str; 5] =
    ["loss", "learning rate", "gradient norm", "tokens a second", "memory in GB"];

/// The shape of a run. burn counts in epochs; here one is the steps between two validations.
pub(crate) struct Layout {
    pub(crate) done: usize,
    pub(crate) steps: usize,
    pub(crate) interval: usize,
    pub(crate) scores: Vec<Score>,
    /// The one whose memory is shown.
    pub(crate) device: Hardware,
    pub(crate) dashboard: bool,
}

impl Layout {
    fn has_dashboard(&self) -> bool {
        self.dashboard && std::io::stdout().is_terminal() && std::io::stderr().is_terminal()
    }

    fn epoch_of(&self, step: usize) -> usize {
        step.div_ceil(self.interval).max(1)
    }
}

/// The steps since the last plain line.
#[derive(Default)]
struct Window {
    totals: Totals,
    seconds: f64,
    steps: usize,
}

pub(crate) struct Display {
    layout: Layout,
    events: Events,
    interrupter: Interrupter,
    signals: Signals,
    /// Lines that wait for the dashboard to close; `None` if there is none.
    held_lines: Option<Vec<String>>,
    is_training_open: bool,
    window: Window,
    last_line: Option<Instant>,
    /// In GB, and when it was read.
    memory: Option<(f64, Instant)>,
}

impl Display {
    pub(crate) fn should_stop(&self) -> bool {
        if self.held_lines.is_some() {
            signals::let_control_c_through();
        }
        self.signals.were_raised() || self.interrupter.should_stop()
    }

    fn say(&mut self, line: String) {
        self.last_line = Some(Instant::now());
        match &mut self.held_lines {
            Some(held) => held.push(line),
            None => note!("{line}"),
        }
    }

    fn is_line_due(&self) -> bool {
        self.last_line.is_none_or(|last| last.elapsed() >= LINE_PERIOD)
    }

    /// Read seldom, because a GPU's thread must finish its queue to answer.
    fn memory(&mut self) -> f64 {
        self.memory.take_if(|(_, read)| read.elapsed() >= LINE_PERIOD);
        let read =
            || self.layout.device.memory_in_use().map_or(f64::NAN, |bytes| bytes as f64 / 1e9);
        self.memory.get_or_insert_with(|| (read(), Instant::now())).0
    }

    // A fault of the display must never stop training, so these two drop its errors.
    fn send_training(&mut self, event: LearnerEvent<Readings>) {
        let _ = self.events.process_train(event);
    }

    fn send_validation(&mut self, event: LearnerEvent<Readings>) {
        let _ = self.events.process_valid(event);
    }

    fn item(&self, readings: Readings, done: usize, total: usize) -> LearnerEvent<Readings> {
        LearnerEvent::ProcessedItem(TrainingItem::new(
            readings,
            Progress::new(done, total, None),
            Some(self.layout.done),
            None,
        ))
    }

    pub(crate) fn step(&mut self, step: usize, report: &StepReport, rate: f64, seconds: f64) {
        self.layout.done = step;
        let (epoch, steps) = (self.layout.epoch_of(step), self.layout.steps);
        let before = (epoch - 1) * self.layout.interval;
        let total_items = self.layout.interval.min(steps - before);
        if !std::mem::replace(&mut self.is_training_open, true) {
            self.send_training(LearnerEvent::StartSplit { epoch_number: epoch, total_items });
        }
        let memory = self.memory();
        let values = [
            report.totals.mean_loss(),
            rate,
            report.gradient_norm,
            report.totals.tokens as f64 / seconds,
            memory,
        ];
        let readings = Readings(TRAINING_GAUGES.into_iter().zip(values).collect());
        self.send_training(self.item(readings, step - before, total_items));

        if !report.is_applied {
            return self.say(format!(
                "step {step}: skipped, because the loss or its gradient is not finite"
            ));
        }
        self.window.totals += report.totals.clone();
        self.window.seconds += seconds;
        self.window.steps += 1;
        if self.held_lines.is_none() && (self.is_line_due() || step - before == total_items) {
            let Window { totals, seconds, steps: taken } = std::mem::take(&mut self.window);
            let left = Duration::try_from_secs_f64(seconds / taken as f64 * (steps - step) as f64)
                .unwrap_or_default();
            self.say(format!(
                "step {step}/{steps}  loss {:.4}  lr {rate:.2e}  grad norm {:.3}  {:.0} tokens/s  {memory:.2} GB  {} left",
                totals.mean_loss(),
                report.gradient_norm,
                totals.tokens as f64 / seconds,
                HumanDuration(left)
            ));
        }
    }

    pub(crate) fn start_validation(&mut self, batches: usize) {
        let epoch_number = self.layout.epoch_of(self.layout.done);
        if std::mem::take(&mut self.is_training_open) {
            self.send_training(LearnerEvent::EndSplit(epoch_number));
        }
        self.send_validation(LearnerEvent::StartSplit { epoch_number, total_items: batches });
    }

    pub(crate) fn validating(&mut self, done: usize, batches: usize) {
        self.send_validation(self.item(Readings::default(), done, batches));
        if self.held_lines.is_none() && self.is_line_due() {
            self.say(format!("validating: batch {done}/{batches}"));
        }
    }

    pub(crate) fn validated(
        &mut self,
        step: usize,
        batches: usize,
        totals: &Totals,
        is_best: bool,
    ) {
        let readings = Readings(
            self.layout.scores.iter().map(|score| (score.name, (score.of)(totals))).collect(),
        );
        let scores: String =
            readings.0.iter().map(|(name, value)| format!("  {name} {value:.4}")).collect();
        self.say(format!(
            "valid at step {step}{scores}{}",
            if is_best { "  (best so far)" } else { "" }
        ));
        let epoch = self.layout.epoch_of(step);
        self.send_validation(self.item(readings, batches, batches));
        self.send_validation(LearnerEvent::EndSplit(epoch));
        self.send_training(LearnerEvent::EndEpoch(epoch));
    }
}
