//! Trains a model that kiln does not know: it guesses each letter of a text from the one before.
//!
//!     cargo run --release -p kiln-train --example letters -- runs/letters cpu,cpu

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use burn::module::{Module, Param};
use burn::tensor::{Device, Tensor};
use kiln_hub::{NamedTensor, write_safetensors};
use kiln_ops::{
    Classes, HostValues, embedding, linear_cross_entropy, parameter, random, scale_and_drop,
};
use kiln_train::scores::LANGUAGE;
use kiln_train::{
    Batches, Footprint, Hardware, Losses, Optimizer, Outcome, Pass, Placement, Plan, Precision,
    Result, Rule, Run, Saving, Schedule, Score, Shape, Task, Team,
};

const TEXT: &[u8] = b"the quick brown fox jumps over the lazy dog and runs back to its den again";
const NAMES: [&str; 3] = ["table", "output", "bias"];
const WIDTH: usize = 16;
const BATCH: usize = 24;

#[derive(Module, Debug)]
struct Guesser {
    table: Param<Tensor<2>>,
    output: Param<Tensor<2>>,
    bias: Param<Tensor<1>>,
}

impl Guesser {
    /// Drawn on the host, so that every device and process starts from the same weights.
    fn new(seed: u64) -> Self {
        let cpu = Device::flex();
        let matrix = |name| {
            parameter(random::weights(seed, name, 256 * WIDTH, 0.0, 0.1), &[256, WIDTH], &cpu)
        };
        Self {
            table: matrix("table"),
            output: matrix("output"),
            bias: parameter(vec![0.0; 256], &[256], &cpu),
        }
    }
}

struct Letters;

impl Batches<Guesser> for Letters {
    fn count(&self) -> usize {
        (TEXT.len() - 1) / BATCH
    }

    fn examples(&self, _index: usize) -> usize {
        BATCH
    }

    fn footprint(&self, _: Precision, _on_gpu: bool) -> Footprint {
        Footprint { bytes: 4096, largest_tensor_bytes: 1024, carried_bytes: 0 }
    }

    fn losses(
        &self,
        model: &Guesser,
        index: usize,
        examples: Range<usize>,
        _: Vec<Tensor<3>>,
        pass: &Pass,
    ) -> Losses {
        let first = index % self.count() * BATCH;
        let letters =
            |ahead| Vec::from_iter(examples.clone().map(|at| u32::from(TEXT[first + at + ahead])));
        // A row's dropout follows from its place in the whole batch, on whichever device it is.
        let rows = pass.rows(examples.clone().map(|example| (example as u64, 0)));
        let x = scale_and_drop(
            embedding(&model.table, &letters(0), pass),
            1.0,
            rows.dropout(0, 0.1),
            pass,
        );
        let classes = Classes { weight: (&model.output).into(), bias: (&model.bias).into() };
        let per_target = linear_cross_entropy(x, &[classes], &letters(1), pass);
        Losses { per_target, tokens: examples.len(), carried: Vec::new(), answers: None }
    }
}

impl Task for Letters {
    type Model = Guesser;

    fn training(&self) -> &dyn Batches<Guesser> {
        self
    }

    fn validation(&self) -> Option<&dyn Batches<Guesser>> {
        Some(self)
    }

    fn unit(&self) -> &'static str {
        "tokens"
    }

    fn scores(&self) -> &[Score] {
        &LANGUAGE
    }

    fn fingerprints(&self) -> BTreeMap<String, String> {
        [("training".into(), String::from_utf8_lossy(TEXT).into())].into()
    }

    fn parameter_names(&self, _: &Guesser) -> Vec<String> {
        NAMES.map(String::from).into()
    }

    fn export(&self, model: &Guesser, folder: &Path) -> Result<()> {
        let weights = HostValues::of_parameters(model);
        let tensors = NAMES.iter().zip(&weights).map(|(&name, (shape, values))| NamedTensor {
            name: name.into(),
            shape: shape.clone(),
            values,
        });
        write_safetensors(
            &folder.join("model.safetensors"),
            &Vec::from_iter(tensors),
            HashMap::new(),
        )
    }
}

/// Starts the run in `folder`, or goes on with it.
fn train(folder: &Path, devices: &str) -> Result<Outcome> {
    let placement = Placement::new(Hardware::select(devices)?, None, None, Precision::F32)?;
    let plan = Plan {
        seed: 1,
        schedule: Schedule { peak: 0.03, warmup: 5, steps: 90, shape: Shape::Linear },
        optimizer: Optimizer {
            rule: Rule::AdamW,
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            weight_decay: 0.0,
            clip: Some(1.0),
        },
        eval_every: 30,
        best_by: Score::LOSS,
        patience: None,
        profiles: false,
        saving: Saving::Every(30),
        keep: 2,
    };
    let run =
        if folder.join(Run::METRICS).exists() { Run::open(folder)? } else { Run::create(folder)? };
    let (checkpoint, team) =
        (run.latest_checkpoint()?, Team::new(Guesser::new(plan.seed), placement)?);
    kiln_train::train(Arc::new(Letters), team, plan, Some(Arc::new(run)), checkpoint, !cfg!(test))
}

fn main() -> Result<()> {
    let argument = |number, unset: &str| std::env::args().nth(number).unwrap_or(unset.into());
    let outcome = train(argument(1, "runs/letters").as_ref(), &argument(2, "auto"))?;
    println!("after {} steps: {:?}", outcome.step, outcome.best);
    Ok(())
}

#[test]
fn it_learns_the_same_on_one_device_and_on_three() {
    let [one, three] = ["cpu", "cpu,cpu,cpu"].map(|devices| {
        train(tempfile::tempdir().unwrap().path(), devices).unwrap().best.unwrap().scores["loss"]
    });
    assert!(one < 1.5 && (one - three).abs() < 1e-4, "{one} and {three}");
}
