//! The step's arithmetic, on a model so small that the right answers can be worked out by hand.

use std::ops::{ControlFlow, Range};

use burn::module::{Module, Param};
use burn::tensor::{Device, Tensor};
use kiln_ops::{HostValues, Linear, embedding, parameter};
use kiln_train::scores::ACCURACY;
use kiln_train::{
    Batches, Footprint, Hardware, Losses, Optimizer, Pass, Placement, Precision, Purpose, Rule,
    Team,
};

/// A target `[x, y]` has the loss `a·x + b·y`. Both weights start at 1.
#[derive(Module, Debug)]
struct Line {
    a: Param<Tensor<1>>,
    b: Param<Tensor<1>>,
}

/// One batch: each example's targets. Its class is 1 if its first `y` is above its `x`, and its label is 1.
struct Examples(Vec<Vec<[f32; 2]>>);

impl Batches<Line> for Examples {
    fn count(&self) -> usize {
        1
    }

    fn examples(&self, _: usize) -> usize {
        self.0.len()
    }

    fn footprint(&self, _: Precision, _: bool) -> Footprint {
        Footprint { bytes: 1 << 50, largest_tensor_bytes: 1, carried_bytes: 0 }
    }

    fn losses(
        &self,
        model: &Line,
        _: usize,
        examples: Range<usize>,
        _: Vec<Tensor<3>>,
        _: &Pass,
    ) -> Losses {
        let own = &self.0[examples];
        assert!(own.iter().all(|targets| !targets.is_empty()), "an example has no target");
        let column = |at: usize| {
            let values: Vec<_> = own.iter().flatten().map(|target| target[at]).collect();
            Tensor::<1>::from_floats(&values[..], &model.a.val().device())
        };
        let outputs: Vec<_> = own.iter().flat_map(|targets| targets[0]).collect();
        let outputs = HostValues::from(outputs).to_tensor(&Device::flex()).reshape([own.len(), 2]);
        Losses {
            per_target: model.a.val() * column(0) + model.b.val() * column(1),
            tokens: own.len(),
            carried: Vec::new(),
            answers: Some((outputs, vec![1.0; own.len()])),
        }
    }
}

fn placement(devices: usize, micro_batch: usize) -> Placement {
    let devices = Hardware::select(&vec!["cpu"; devices].join(",")).unwrap();
    Placement::new(devices, None, Some(micro_batch), Precision::F32).unwrap()
}

fn team(devices: usize) -> Team<Line> {
    let [a, b] = [(); 2].map(|()| parameter(vec![1.0], &[1], &Device::flex()));
    Team::new(Line { a, b }, placement(devices, 1)).unwrap()
}

fn sgd(clip: Option<f64>) -> Optimizer {
    Optimizer { rule: Rule::Sgd, betas: [0.0; 2], epsilon: 1e-8, weight_decay: 0.0, clip }
}

/// The mean loss, and how far SGD at a rate of 1 moves each weight.
fn step(devices: usize, examples: &Examples, clip: Option<f64>) -> [f64; 3] {
    let mut team = team(devices);
    let loss = team.step(examples, 0, 1, &sgd(clip), 1.0).totals.mean_loss();
    let moved = |weight: &Param<Tensor<1>>| 1.0 - f64::from(HostValues::of(weight.val())[0]);
    [loss, moved(&team.model().a), moved(&team.model().b)]
}

#[track_caller]
fn assert_near(actual: [f64; 3], expected: [f64; 3]) {
    assert!(
        actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5),
        "{actual:?} is not {expected:?}"
    );
}

#[test]
fn the_loss_is_a_mean_over_all_targets_even_with_idle_devices() {
    let examples = Examples(vec![vec![[2.0, 0.0]; 10], vec![[4.0, 0.0]; 100]]);
    for devices in [1, 2, 5] {
        assert_near(step(devices, &examples, None), [420.0 / 110.0, 420.0 / 110.0, 0.0]);
    }
}

#[test]
fn one_norm_over_all_weights_and_devices_is_clipped() {
    let examples = Examples(vec![vec![[6.0, 0.0]], vec![[0.0, 8.0]]]);
    for devices in [1, 2] {
        assert_near(step(devices, &examples, Some(1.0)), [7.0, 0.6, 0.8]);
    }
}

#[test]
fn ten_examples_on_three_devices_are_each_scored_once_in_order() {
    let targets: Vec<_> = (0..10u8).map(|example| [1.5, f32::from(example)]).collect();
    let examples = Examples(targets.iter().map(|&target| vec![target]).collect());
    let totals = team(3).evaluate(&examples, |_| ControlFlow::Continue(())).unwrap();
    assert_eq!(((ACCURACY.of)(&totals), &totals.outputs), (0.8, &targets.concat()));
}

#[test]
#[should_panic(expected = "an example has no target")]
fn a_panic_on_one_device_ends_the_step_with_its_cause() {
    step(3, &Examples(vec![vec![[1.0, 1.0]], vec![], vec![[1.0, 1.0]]]), None);
}

#[test]
fn a_batch_that_cannot_fit_is_refused_with_the_device_and_the_setting() {
    let examples = Examples(vec![vec![[1.0, 1.0]]; 2]);
    for (micro_batch, fix) in [(2, "a lower micro_batch"), (1, "recompute=true")] {
        let checked = placement(1, micro_batch).check_memory(2, Purpose::Training, &examples);
        let message = checked.unwrap_err().to_string();
        assert!(message.starts_with("cpu has") && message.contains(fix), "{message}");
    }
}

/// Two matrices in a row. From batch 2 on, the second is also used by a plain burn operation.
#[derive(Module, Debug)]
struct Chain {
    layers: [Param<Tensor<2>>; 2],
}

struct Changing;

impl Batches<Chain> for Changing {
    fn count(&self) -> usize {
        4
    }

    fn examples(&self, _: usize) -> usize {
        2
    }

    fn footprint(&self, _: Precision, _: bool) -> Footprint {
        Footprint { bytes: 1, largest_tensor_bytes: 1, carried_bytes: 0 }
    }

    fn losses(
        &self,
        model: &Chain,
        index: usize,
        examples: Range<usize>,
        _: Vec<Tensor<3>>,
        pass: &Pass,
    ) -> Losses {
        let [first, second] = &model.layers;
        let rows: Vec<_> = examples.clone().map(|example| example as u32).collect();
        let mut x = Linear::new(second).apply(embedding(first, &rows, pass), pass);
        if index >= 2 {
            x = x.matmul(second.val());
        }
        let per_target = x.square().reshape([-1]);
        Losses { per_target, tokens: examples.len(), carried: Vec::new(), answers: None }
    }
}

#[test]
fn a_gradient_that_grows_after_it_was_sent_is_summed_again() {
    let [one, two] = [1, 2].map(|devices| {
        let layers =
            [(); 2].map(|()| parameter(vec![0.5, -1.0, 0.25, 1.0], &[2, 2], &Device::flex()));
        let mut team = Team::new(Chain { layers }, placement(devices, 1)).unwrap();
        let reports = [0, 1, 2, 3].map(|index| team.step(&Changing, index, 1, &sgd(None), 0.1));
        [reports[1].gradient_norm, reports[2].gradient_norm, reports[3].gradient_norm]
    });
    assert_near(two, one);
}
