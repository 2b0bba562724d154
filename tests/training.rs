//! What a run learns, prints and leaves in its folder.

use crate::support::{Sandbox, assert_bf16_follows, mean, number, stderr};

#[test]
fn the_demo_learns_to_use_its_memory() {
    let sandbox = Sandbox::new();
    let output = sandbox.command("train demo devices=cpu").output().unwrap();
    let (result, progress) = (String::from_utf8_lossy(&output.stdout), stderr(&output));
    assert!(output.status.success() && progress.contains("synthetic"), "{progress}");
    assert!(progress.matches("valid at step").count() >= 3, "{progress}");
    let after = |label: &str| {
        let (_, rest) = result.split_once(label).expect(&result);
        rest.split_whitespace().next().unwrap()
    };
    let [with, without] = ["with memory:", "without memory:"].map(|label| after(label).parse());
    let (with, without): (f64, f64) = (with.unwrap(), without.unwrap());
    assert!(3.0 * with < without, "{result}");
    assert_eq!(sandbox.list(after("run:")), RUN_FOLDER);
}

const RUN_FOLDER: [&str; 10] = [
    "checkpoints",
    "config.toml",
    "fingerprints.json",
    "metrics.jsonl",
    "model",
    "report.html",
    "result.json",
    "tensorboard",
    "versions.json",
    "vocab.txt",
];

#[test]
fn every_optimizer_learns_in_its_own_way() {
    let sandbox = Sandbox::new();
    let mut endings = Vec::new();
    for (optimizer, rate) in [("adam", 0.01), ("adamw", 0.01), ("lamb", 0.05), ("sgd", 2.0)] {
        let changes = format!("optimizer={optimizer} lr={rate} weight_decay=1e-4 steps=150");
        let losses = sandbox.train_tiny(optimizer, &changes);
        let ending = mean(&losses[140..]);
        assert!(ending < losses[0] - 0.3, "{optimizer} went from {} to {ending}", losses[0]);
        assert!(!endings.contains(&ending));
        endings.push(ending);
    }
}

#[test]
fn bf16_follows_f32_for_200_steps() {
    let sandbox = Sandbox::new();
    let [exact, rounded] = ["f32", "bf16"]
        .map(|name| sandbox.train_tiny(name, &format!("precision={name} steps=200 lr=1e-3")));
    assert_bf16_follows(&rounded, &exact);
}

#[test]
fn a_run_repeats_from_its_stored_settings_and_not_from_another_seed() {
    let sandbox = Sandbox::new();
    let first = sandbox.train_tiny("first", "epochs=1.5 warmup=0.2");
    sandbox.run("train first/config.toml out=again");
    assert_eq!(sandbox.metric("again", "train", "loss"), first);
    assert_ne!(sandbox.train_tiny("other", "epochs=1.5 warmup=0.2 seed=2"), first);
}

#[test]
fn an_epoch_predicts_each_token_of_each_lane_once() {
    let sandbox = Sandbox::new();
    sandbox.train_tiny("run", "epochs=2");
    let text = String::from_utf8(sandbox.read("corpus/wiki.train.tokens")).unwrap();
    let tokens = text.split_whitespace().count() + text.lines().count();
    let trained: f64 = sandbox.metric("run", "train", "tokens").iter().sum();
    assert_eq!(trained as usize, 2 * 7 * (tokens / 7 - 1));
}

#[test]
fn the_model_folder_holds_the_best_validated_weights() {
    let sandbox = Sandbox::new();
    // Words in the opposite order, so that learning the training text soon does harm.
    let backwards: Vec<_> = (0..400).rev().map(|word| format!("é{}", word % 40)).collect();
    sandbox.write("backwards.txt", backwards.join(" "));
    let result = sandbox.run("train tiny.toml out=run valid=backwards.txt steps=100 lr=0.02");
    let losses = sandbox.metric("run", "valid", "loss");
    let best = losses.iter().copied().fold(f64::INFINITY, f64::min);
    assert!(losses.len() == 10 && best < losses[9], "{losses:?}");
    assert_eq!(number(&sandbox.run("eval run eval.split=valid")["loss"]), best);
    assert_eq!(sandbox.run("eval run")["loss"], result["test"]["loss"]);
}

#[test]
fn without_evaluation_the_model_folder_holds_the_last_weights() {
    let sandbox = Sandbox::new();
    let result = sandbox.run("train tiny.toml out=unscored eval_every=0");
    assert!(result["test"].is_null() && sandbox.metric("unscored", "valid", "loss").is_empty());
    sandbox.train_tiny("scored", "eval_every=20");
    assert!(sandbox.weights("unscored") == sandbox.weights("scored"));
}

#[test]
fn a_run_goes_on_from_another_runs_model() {
    let sandbox = Sandbox::new();
    let first = sandbox.train_tiny("first", "steps=100 lr=0.01");
    let second = sandbox.train_tiny("second", "model=first steps=1");
    assert!(second[0] < first[0] - 0.3, "{} after {}", second[0], first[0]);
}

#[test]
fn a_published_figure_stands_beside_the_test_split_under_its_protocol() {
    let sandbox = Sandbox::new();
    let small = "arch.n_layer=1 arch.d_model=8 arch.d_embed=8 arch.d_inner=8 arch.n_head=1";
    let result = sandbox.run(&format!("train wt103 data=corpus devices=cpu steps=1 {small}"));
    assert_eq!(result["test"]["published_perplexity"], 24.03);
    assert_eq!(
        result["test"]["protocol"].to_string(),
        r#"{"batch":10,"seq_len":64,"mem_len":640,"clamp_len":400,"same_length":true}"#
    );
}

#[test]
fn a_run_that_diverges_stops_and_names_the_step() {
    let sandbox = Sandbox::new();
    let line = "train tiny.toml out=run optimizer=sgd lr=1e11 clip=0 steps=100 save_every=1";
    sandbox.fails(line, 1, &["not been finite since step", "lower lr"]);
    assert!(!sandbox.list("run/checkpoints").is_empty());
}
