//! The command against figures from the authors' code, and at full size on real text.
#![cfg(unix)]

use serde_json::Value;

use crate::support::{Sandbox, assert_bf16_follows, assert_close, mean, number};

const FIXTURES: [&str; 2] = ["shared/golden/txl-base", "shared/golden/txl-large"];
const WIKITEXT: &str = "shared/data/wikitext";

fn expected(sandbox: &Sandbox, fixture: &str) -> Value {
    serde_json::from_slice(&sandbox.read(&format!("{fixture}/expected.json"))).unwrap()
}

fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(number).collect()
}

#[test]
#[ignore = "needs ../shared"]
fn evaluations_match() {
    let sandbox = Sandbox::with_shared();
    for fixture in FIXTURES {
        let all = expected(&sandbox, fixture);
        for case in ["eval", "eval_batched"].iter().flat_map(|key| all[key].as_array().unwrap()) {
            let result = sandbox.run(&format!(
                "eval wt103 model={fixture} data={fixture}/text.txt devices=cpu precision=f32 \
                 eval.batch={} eval.seq_len={} eval.mem_len={} eval.clamp_len={} eval.same_length={}",
                case["batch"], case["segment"], case["memory"], case["clamp"], case["same_length"]
            ));
            assert_eq!(result["tokens"], case["predicted_tokens"]);
            let [actual, wanted] = [&result["loss"], &case["mean_nll"]].map(|loss| [number(loss)]);
            assert_close(&actual, &wanted, 2e-5, &format!("{fixture} {case}"));
        }
    }
}

#[test]
#[ignore = "needs ../shared"]
fn adam_steps_match_on_one_device_and_on_several() {
    for (fixture, devices) in FIXTURES.iter().flat_map(|f| [(f, "cpu"), (f, "cpu,cpu,cpu,cpu")]) {
        let sandbox = Sandbox::with_shared();
        let result = sandbox.run(&format!(
            "train wt103 model={fixture} data={fixture}/text.txt devices={devices} precision=f32 \
             batch=3 seq_len=20 mem_len=30 steps=5 lr=0.003 schedule=constant eval_every=0 out=run"
        ));
        let all = expected(&sandbox, fixture);
        assert_eq!(result["parameters"], all["parameters"]);
        for field in ["loss", "grad_norm"] {
            let actual = sandbox.metric("run", "train", field);
            assert_close(&actual, &numbers(&all["adam"][field]), 1e-4, field);
        }
    }
}

#[test]
#[ignore = "needs ../shared"]
fn bf16_follows_f32_on_real_text() {
    let sandbox = Sandbox::with_shared();
    let [exact, rounded] = ["f32", "bf16"].map(|precision| {
        sandbox.run(&format!(
            "train wt2 data={WIKITEXT} devices=cpu precision={precision} batch=8 steps=200 \
             warmup=50 lr=5e-4 eval_every=0 save_every=0 out={precision}"
        ));
        sandbox.metric(precision, "train", "loss")
    });
    assert_bf16_follows(&rounded, &exact);
    assert!(mean(&exact[190..]) < exact[0] - 2.0);
}

#[test]
#[ignore = "needs ../shared"]
fn the_base_model_trains_at_full_size() {
    let sandbox = Sandbox::with_shared();
    let result = sandbox.run(&format!(
        "train wt103 data={WIKITEXT} vocab={WIKITEXT}/wikitext-103/vocab.txt devices=cpu batch=4 \
         steps=8 eval_every=0 save_every=0 out=run"
    ));
    assert_eq!(result["parameters"], 151_107_538);
    let losses = sandbox.metric("run", "train", "loss");
    assert!(mean(&losses[5..]) < losses[0] - 0.5, "{losses:?}");
}
