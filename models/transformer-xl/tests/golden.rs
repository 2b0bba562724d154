//! The model against tensors from the authors' code, with the references and with the kernels.

use std::path::{Path, PathBuf};

use burn::optim::{AdamConfig, GradientsParams};
use burn::tensor::{Device, Tensor};
use kiln_hub::Weights;
use kiln_ops::{HostValues, WeightStore};
use kiln_transformer_xl::{Folder, Memory, Pass, Reach, TransformerXl, Vocabulary};
use serde_json::Value;

/// How the stored tensors were made: three lanes, in segments of twenty.
const LANES: usize = 3;
const SEGMENT: usize = 20;
const REACH: Reach = Reach { mem_len: 30, clamp_len: None, same_length: false };

struct Fixture {
    folder: PathBuf,
    model: TransformerXl,
    text: Vec<u32>,
    tensors: Weights,
    expected: Value,
    pass: Pass,
}

/// Each fixture on each way of computing.
fn fixtures(device: Device) -> impl Iterator<Item = Fixture> {
    let passes = || [Pass::evaluation(), Pass::evaluation().with_references()];
    let cases = ["txl-base", "txl-large"].map(|name| passes().map(|pass| (name, pass)));
    cases.into_iter().flatten().map(move |(name, pass)| {
        let folder =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/golden").join(name);
        let read = |name| std::fs::read_to_string(folder.join(name)).unwrap();
        let vocabulary = Vocabulary::read(&folder.join("vocab.txt")).unwrap();
        let text = read("text.txt").replace('\n', " <eos> ");
        Fixture {
            model: TransformerXl::load(&Folder::find(&folder).unwrap(), &device).unwrap(),
            text: text.split_whitespace().map(|word| vocabulary.id(word).unwrap()).collect(),
            tensors: Weights::safetensors(&folder.join("reference.safetensors")).unwrap(),
            expected: serde_json::from_str(&read("expected.json")).unwrap(),
            folder,
            pass,
        }
    })
}

impl Fixture {
    /// The losses of up to `length` tokens from `start` in each of `lanes`.
    fn losses(
        &self,
        [lanes, start, length]: [usize; 3],
        reach: Reach,
        memory: &mut Memory,
    ) -> Tensor<1> {
        let lane_len = self.text.len() / lanes;
        let length = length.min(lane_len - 1 - start);
        let [inputs, targets] = [0, 1].map(|shift| -> Vec<u32> {
            let all = self.text.chunks_exact(lane_len).take(lanes);
            all.flat_map(|lane| &lane[start + shift..][..length]).copied().collect()
        });
        let hidden;
        (hidden, *memory) =
            self.model.forward(&inputs, 0..lanes, std::mem::take(memory), reach, &self.pass);
        self.model.losses(hidden, &targets, &self.pass)
    }

    fn segment(&self, index: usize, memory: &mut Memory) -> Tensor<1> {
        self.losses([LANES, index * SEGMENT, SEGMENT], REACH, memory)
    }

    fn assert_matches(&self, name: &str, actual: &[f32]) {
        let expected = self.tensors.read(name).unwrap();
        assert_eq!(actual.len(), expected.len(), "{name}");
        let is_close = actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= 1e-4);
        assert!(is_close, "{name} of {}", self.folder.display());
    }
}

fn norm(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().map(|value| value * value).sum::<f32>().sqrt()
}

#[test]
#[ignore = "needs ../shared"]
fn losses_memory_and_gradients_match() {
    for fixture in fixtures(Device::flex().autodiff()) {
        let (model, mut memory) = (&fixture.model, Memory::empty());
        let losses = [0, 1, 2].map(|index| fixture.segment(index, &mut memory));
        for (index, losses) in losses.iter().enumerate() {
            fixture.assert_matches(&format!("nll.{index}"), &HostValues::of(losses.clone()));
        }
        assert_eq!(memory.layers.len(), model.config().n_layer);
        for (layer, rows) in memory.layers.into_iter().enumerate() {
            fixture.assert_matches(&format!("memory.{layer}"), &HostValues::of(rows));
        }

        let store = WeightStore::new(model);
        store.collect(model, losses[2].clone().mean().backward());
        for (name, slot) in model.parameter_names().iter().zip(store.slots()) {
            let actual = slot.with_gradient(|gradient| HostValues::of(gradient.clone()));
            let expected = fixture.tensors.read(&format!("grad.{name}")).unwrap();
            let error = norm(actual.iter().zip(&expected).map(|(a, b)| a - b));
            assert!(error <= 1e-4 * norm(expected), "{name}: {error}");
        }
    }
}

#[test]
#[ignore = "needs ../shared"]
fn evaluations_match() {
    for fixture in fixtures(Device::flex()) {
        let cases = ["eval", "eval_batched"].map(|key| fixture.expected[key].as_array().unwrap());
        for case in cases.into_iter().flatten() {
            let size = |key: &str| case[key].as_u64().map(|size| size as usize);
            let [lanes, length, mem_len] = ["batch", "segment", "memory"].map(|k| size(k).unwrap());
            let reach = Reach {
                mem_len,
                clamp_len: size("clamp"),
                same_length: case["same_length"] == true,
            };
            let (mut memory, mut losses) = (Memory::for_evaluation(), Vec::new());
            for start in (0..fixture.text.len() / lanes - 1).step_by(length) {
                let segment = fixture.losses([lanes, start, length], reach, &mut memory);
                losses.extend(HostValues::of(segment).iter().map(|&loss| f64::from(loss)));
            }
            let mean = losses.iter().sum::<f64>() / losses.len() as f64;
            assert!((mean - case["mean_nll"].as_f64().unwrap()).abs() <= 2e-5, "{mean} in {case}");
        }
    }
}

/// In a plain burn loop, with burn's own optimizer.
#[test]
#[ignore = "needs ../shared"]
fn adam_steps_match() {
    for mut fixture in fixtures(Device::flex().autodiff()) {
        let mut optimizer = AdamConfig::new().with_epsilon(1e-8).init();
        let (mut memory, mut losses, mut norms) = (Memory::empty(), Vec::new(), Vec::new());
        for step in 0..5 {
            // burn clips tensor by tensor, so one pass finds the global norm and a second scales by it.
            let (store, loss) = (
                WeightStore::new(&fixture.model),
                fixture.segment(step, &mut memory.clone()).mean(),
            );
            store.collect(&fixture.model, loss.backward());
            let each = store.slots().iter().map(|slot| {
                slot.with_gradient(|gradient| norm(HostValues::of(gradient.clone()).to_vec()))
            });
            norms.push(norm(each));
            losses.push(loss.into_scalar());

            let clipped = fixture.segment(step, &mut memory).mean() * (0.25 / (norms[step] + 1e-6));
            let gradients = GradientsParams::from_grads(clipped.backward(), &fixture.model);
            fixture.model = optimizer.step(0.003, fixture.model, gradients);
        }
        fixture.assert_matches("adam.loss", &losses);
        fixture.assert_matches("adam.grad_norm", &norms);
    }
}
