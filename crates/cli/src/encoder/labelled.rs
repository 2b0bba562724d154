//! Labelled texts as a classifier's batches.

use std::ops::Range;

use burn::tensor::activation::{log_sigmoid, log_softmax};
use burn::tensor::{DType, Int, Tensor, TensorData};
use indicatif::HumanCount;
use kiln_bert::{Bert, Config, Sequences};
use kiln_datasets::{Examples, Kind, Order, fingerprint};
use kiln_hub::{Encoded, Result, Tokenizer, note};
use kiln_train::{Batches, Footprint, Losses, Pass, Precision};

use super::classes::Classes;
use super::{Data, Settings};
use crate::progress::counting;

const TEXTS_AT_ONCE: usize = 8192;

/// Texts as token ids, with their labels.
pub struct Rows {
    sequences: Vec<Encoded>,
    /// [`kiln_datasets::Labels::values`].
    values: Vec<f32>,
}

impl Rows {
    /// Checks every label and token. Without `has_labels`, the losses mean nothing.
    pub fn new(
        examples: &Examples,
        has_labels: bool,
        classes: &Classes,
        tokenizer: &Tokenizer,
        settings: &Settings,
    ) -> Result<Self> {
        let texts = examples.texts();
        let values = if has_labels {
            classes.labels.values(examples)?
        } else {
            vec![0.0; texts.len() * classes.labels.width()]
        };
        let (bar, mut sequences) = (counting("tokenizing", texts.len()), Vec::new());
        for some in texts.chunks(TEXTS_AT_ONCE) {
            sequences.extend(tokenizer.encode(some, settings.seq_len)?);
            bar.inc(some.len() as u64);
        }
        drop(bar);
        for (row, sequence) in sequences.iter().enumerate() {
            let checked = settings.arch.check_sequence(sequence);
            checked.map_err(|error| {
                error.reworded(|cause| format!("{}: {cause}", examples.place(row)))
            })?;
        }
        let cut = match sequences.iter().filter(|sequence| sequence.is_truncated).count() {
            0 => String::new(),
            count => {
                format!("; {} are cut to seq_len={}", HumanCount(count as u64), settings.seq_len)
            }
        };
        note!(
            "data: {} examples in {}{cut}",
            HumanCount(texts.len() as u64),
            examples.path().display()
        );
        Ok(Self { sequences, values })
    }

    pub fn count(&self) -> usize {
        self.sequences.len()
    }

    pub fn part(&self, rows: &[u32]) -> Self {
        let (rows, width) =
            (rows.iter().map(|&row| row as usize), self.values.len() / self.count());
        Self {
            sequences: rows.clone().map(|row| self.sequences[row].clone()).collect(),
            values: rows.flat_map(|row| &self.values[row * width..][..width]).copied().collect(),
        }
    }
}

pub struct Labelled {
    rows: Rows,
    order: Order,
    classes: Classes,
    config: Config,
    longest: usize,
    live_layers: usize,
}

impl Labelled {
    pub fn new(rows: Rows, classes: &Classes, settings: &Settings, is_training: bool) -> Self {
        let longest = rows.sequences.iter().map(|sequence| sequence.ids.len()).max().unwrap_or(1);
        let order = settings.order(rows.count(), is_training, super::EVALUATION_BATCH);
        Self {
            rows,
            order,
            classes: classes.clone(),
            config: settings.arch.clone(),
            longest,
            live_layers: settings.live_layers(settings.arch.num_hidden_layers, is_training),
        }
    }
}

impl Data for Labelled {
    fn fingerprint(&self) -> String {
        let ids = self
            .rows
            .sequences
            .iter()
            .flat_map(|sequence| sequence.ids.iter().copied().chain([u32::MAX]));
        // In the model's order of labels, which is the only one that a run stores.
        let mut values = self.rows.values.clone();
        if let Some(outputs) = self.classes.outputs() {
            let width = self.classes.labels.width();
            for (row, own) in values.chunks_mut(width).zip(self.rows.values.chunks(width)) {
                match own {
                    [class] => row[0] = outputs[*class as usize] as f32,
                    flags => outputs
                        .iter()
                        .zip(flags)
                        .for_each(|(&output, &flag)| row[output as usize] = flag),
                }
            }
        }
        fingerprint(&ids.chain(values.into_iter().map(f32::to_bits)).collect::<Vec<_>>())
    }
}

impl Batches<Bert> for Labelled {
    fn count(&self) -> usize {
        self.order.batches()
    }

    fn examples(&self, index: usize) -> usize {
        self.order.batch(index).len()
    }

    fn footprint(&self, precision: Precision, on_gpu: bool) -> Footprint {
        super::footprint(&self.config, self.longest, 0.0, self.live_layers, precision, on_gpu)
    }

    fn losses(
        &self,
        model: &Bert,
        index: usize,
        examples: Range<usize>,
        _: Vec<Tensor<3>>,
        pass: &Pass,
    ) -> Losses {
        let (chosen, width) =
            (&self.order.batch(index)[examples.clone()], self.classes.labels.width());
        let sequences = Sequences::new(
            &self.config,
            examples.start,
            chosen.iter().map(|&row| &self.rows.sequences[row]),
        );
        let labels: Vec<f32> = chosen
            .iter()
            .flat_map(|&row| &self.rows.values[row * width..][..width])
            .copied()
            .collect();

        let mut logits = model.logits(&sequences, pass);
        let device = logits.device();
        let indices =
            |values: Vec<u32>| Tensor::<1, Int>::from_data(&values[..], (&device, DType::I32));
        if let Some(outputs) = self.classes.outputs() {
            logits = logits.select(1, indices(outputs));
        }
        let wanted = || {
            Tensor::<2>::from_data(
                TensorData::new(labels.clone(), [chosen.len(), width]),
                (&device, DType::F32),
            )
        };
        let x = logits.clone();
        let losses = match self.classes.labels.kind {
            Kind::Single => {
                let classes = indices(labels.iter().map(|&class| class as u32).collect());
                -log_softmax(x, 1).gather(1, classes.unsqueeze_dim(1))
            }
            Kind::Multi => (x.clone() - wanted() * x.clone() - log_sigmoid(x)).mean_dim(1),
            Kind::Regression => (x - wanted()).square(),
        };
        Losses {
            per_target: losses.reshape([-1]),
            tokens: sequences.tokens(),
            carried: Vec::new(),
            answers: Some((logits, labels)),
        }
    }
}
