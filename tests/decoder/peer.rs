//! Tokens, logits, losses and generated text beside those of transformers.

use burn::tensor::Device;
use kiln_gpt2::{Folder, Gpt2, Pass, Tokenizer};
use serde_json::json;

use super::generate;
use crate::support::{ON_THE_CPU, Sandbox, assert_close, number, numbers, widened};

const PROMPT: &str = "The naïve robot's  plan, in 2024, was";
const TEXT: &str = " = A title = \n\nIt wasn't raining in 東京,  so we walked to the café.\tThen we \
                    went home, and the 12 cats were asleep on the mat.\n\n\nNobody knew why.";

/// `model` is a folder, or a hub name.
fn assert_same_model(sandbox: &Sandbox, model: &str, lr: f64, logits_within: f64) {
    sandbox.write("prompt.txt", PROMPT);
    let theirs = |action, arguments| sandbox.ask("gpt2.py", action, arguments);
    let assert_same_predictions = |model: &str| {
        let local = sandbox.path(model);
        let folder = Folder::find(if local.exists() { local } else { model.into() }).unwrap();
        let (ours, ids) = (
            Gpt2::load(&folder, &Device::flex()).unwrap(),
            Tokenizer::of(&folder).unwrap().ids(PROMPT).unwrap(),
        );
        let expected =
            theirs("predict", json!({ "model": model, "file": "prompt.txt", "tokens": 50 }));
        assert_eq!(json!(ids), expected["ids"]);
        let pass = Pass::evaluation();
        let logits = widened(ours.logits(ours.forward(&[&ids], 0, &pass), &pass));
        assert_close(&logits, &numbers(&expected["logits"]), logits_within, model);
        assert_eq!(generate(sandbox, model, PROMPT, "tokens=50")["ids"], expected["following"]);
    };
    assert_same_predictions(model);

    let common = format!("gpt2 model={model} data=text.txt seq_len=17 {ON_THE_CPU}");
    for stride in [17, 5] {
        let ours = sandbox.run(&format!("eval {common} eval.stride={stride}"));
        let expected = theirs(
            "score",
            json!({ "model": model, "file": "text.txt", "seq_len": 17, "stride": stride }),
        );
        assert_eq!(ours["tokens"], expected["tokens"]);
        assert_close(&[number(&ours["loss"])], &[number(&expected["loss"])], 1e-4, model);
    }
    let run = format!("tuned-{}", model.replace('/', "-"));
    sandbox.run(&format!("train {common} out={run} steps=5 lr={lr} schedule=constant weight_decay=0.1 dropout=0 eval_every=0 save_every=0"));
    let expected = theirs(
        "train",
        json!({ "model": model, "file": "text.txt", "seq_len": 17, "steps": 5, "lr": lr }),
    );
    assert_close(&sandbox.metric(&run, "train", "loss"), &numbers(&expected), 1e-4, &run);
    assert_same_predictions(&format!("{run}/model"));
}

#[test]
#[ignore = "needs Python with tests/peer/requirements.txt"]
fn a_small_model_of_odd_sizes_matches_transformers() {
    let sandbox = Sandbox::new();
    sandbox.write("text.txt", TEXT);
    let config =
        json!({ "n_embd": 21, "n_head": 3, "n_inner": 37, "n_layer": 3, "n_positions": 101 });
    sandbox.ask(
        "gpt2.py",
        "make",
        json!({ "folder": "odd", "file": "text.txt", "config": config }),
    );
    assert_same_model(&sandbox, "odd", 1e-3, 1e-4);
}

#[test]
#[ignore = "needs Python with tests/peer/requirements.txt, and models from the hub"]
fn published_models_match_transformers() {
    let sandbox = Sandbox::with_real_hub();
    sandbox.write("text.txt", TEXT);
    for name in ["distilbert/distilgpt2", "openai-community/gpt2"] {
        // Their logits reach −136, where transformers' own f32 is 1.3e-4 from its f64.
        assert_same_model(&sandbox, name, 5e-5, 5e-4);
    }
}
