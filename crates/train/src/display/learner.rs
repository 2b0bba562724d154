//! Runs kiln's loop as a custom strategy of burn-train's learner.
//!
//! burn's own strategies cannot serve: they sum gradients unweighted, have no place for recurrent
//! memory, and save by epoch. So replicas, optimizer and data stay in the loop, and the learner's
//! model, optimizer and loaders are placeholders that are never stepped.

use std::sync::{Arc, Mutex, PoisonError, mpsc};

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::module::{Module, Param};
use burn::optim::SgdConfig;
use burn::tensor::{Device, Tensor};
use burn::train::{
    InferenceStep, Learner, SupervisedLearningStrategy, SupervisedTraining,
    SupervisedTrainingEventProcessor, TrainLoader, TrainOutput, TrainStep, TrainingComponents,
    TrainingStrategy, ValidLoader,
};
use kiln_hub::note;

use super::gauge::{Gauge, Readings};
use super::signals::Signals;
use super::silent::Silent;
use super::{Display, Layout, TRAINING_GAUGES, Window};
use crate::Result;

pub(super) type Events = SupervisedTrainingEventProcessor<Placeholder>;

#[derive(Module, Debug)]
pub(super) struct Placeholder {
    /// The learner asks its model for a device.
    anchor: Param<Tensor<1>>,
}

/// The placeholder's batches: there are none.
#[derive(Clone, Debug)]
pub(super) enum NoBatch {}

impl TrainStep for Placeholder {
    type Input = NoBatch;
    type Output = Readings;

    fn step(&self, batch: NoBatch) -> TrainOutput<Readings> {
        match batch {}
    }
}

impl InferenceStep for Placeholder {
    type Input = NoBatch;
    type Output = Readings;

    fn step(&self, batch: NoBatch) -> Readings {
        match batch {}
    }
}

impl Batcher<NoBatch, NoBatch> for Silent {
    fn batch(&self, items: Vec<NoBatch>, _: &Device) -> NoBatch {
        items[0].clone()
    }
}

type Loop = Box<dyn FnOnce(TrainingComponents<Placeholder>) -> Events + Send>;

struct Strategy(Mutex<Option<Loop>>);

impl SupervisedLearningStrategy<Placeholder> for Strategy {
    fn fit(
        &self,
        components: TrainingComponents<Placeholder>,
        learner: Learner<Placeholder>,
        _: TrainLoader<Placeholder>,
        _: ValidLoader<Placeholder>,
        _: usize,
    ) -> (Placeholder, Events) {
        let run = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        (learner.model(), run.expect("the learner fits once")(components))
    }
}

/// Calls `body` inside the learner, with a display that feeds burn's metrics and renderer.
pub(crate) fn within_learner<R: Send + 'static>(
    layout: Layout,
    body: impl FnOnce(&mut Display) -> R + Send + 'static,
) -> Result<R> {
    let (device, signals, has_dashboard) =
        (Device::flex(), Signals::listen()?, layout.has_dashboard());
    let loader = || {
        DataLoaderBuilder::new(Silent)
            .set_device(device.clone())
            .build(InMemDataset::new(Vec::new()))
    };
    // With these two loggers the learner writes no file, and needs no folder.
    let mut training = SupervisedTraining::new("", loader(), loader())
        .with_application_logger(None)
        .with_metric_logger(Silent)
        .num_epochs(layout.epoch_of(layout.steps))
        .checkpoint(layout.done / layout.interval);
    for name in TRAINING_GAUGES {
        training = training.metric_train_numeric(Gauge::new(name, false));
    }
    for score in &layout.scores {
        training = training.metric_valid_numeric(Gauge::new(score.name, score.higher_is_better));
    }
    if !has_dashboard {
        training = training.renderer(Box::new(Silent));
    }

    // The result leaves by a channel, because the dashboard clears the learner's own as it closes.
    let (sender, receiver) = mpsc::channel();
    let run: Loop = Box::new(move |components| {
        let mut display = Display {
            layout,
            events: components.event_processor,
            interrupter: components.interrupter,
            signals,
            held_lines: has_dashboard.then(Vec::new),
            is_training_open: false,
            window: Window::default(),
            last_line: None,
            memory: None,
        };
        let result = body(&mut display);
        sender.send((result, display.held_lines)).expect("the receiver outlives the learner");
        display.events
    });
    let strategy = TrainingStrategy::Custom(Arc::new(Strategy(Mutex::new(Some(run)))));
    let model = Placeholder { anchor: Param::from_tensor(Tensor::zeros([1], &device)) };
    drop(training.with_training_strategy(strategy).launch(Learner::new(
        model,
        SgdConfig::new().init(),
        0.0,
    )));

    let (result, held_lines) = receiver.recv().expect("the learner ran the loop");
    held_lines.iter().flatten().for_each(|line| note!("{line}"));
    Ok(result)
}
