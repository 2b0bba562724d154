//! Models that go between kiln and Hugging Face's transformers, in sizes that no fixture has.

use serde_json::{Value, json};

use crate::support::{Sandbox, assert_close, number};

const TEXT: &str = "corpus/wiki.test.tokens";

fn transformers(sandbox: &Sandbox, arguments: &[&str]) -> Vec<u8> {
    let python = std::env::var("PYTHON_XL").unwrap_or("python3".into());
    sandbox.python(&python, "transformer_xl.py", arguments)
}

/// Scores the test text in both programs, and returns what transformers said.
fn assert_same_loss(sandbox: &Sandbox, model: &str, words: &str) -> Value {
    let protocol =
        json!({ "batch": 3, "seq_len": 7, "mem_len": 19, "clamp_len": 11, "same_length": true });
    let theirs = transformers(sandbox, &["score", model, words, TEXT, &protocol.to_string()]);
    let theirs: Value = serde_json::from_slice(&theirs).unwrap();
    let changes = protocol.as_object().unwrap().iter();
    let changes: String = changes.map(|(key, value)| format!(" eval.{key}={value}")).collect();
    let ours = sandbox
        .run(&format!("eval wt103 model={model} data={TEXT} devices=cpu precision=f32{changes}"));
    assert_close(&[number(&ours["loss"])], &[number(&theirs["loss"])], 2e-5, model);
    theirs
}

#[test]
#[ignore = "needs Python with tests/peer/requirements-xl.txt, as PYTHON_XL"]
fn transformers_loads_what_kiln_trained() {
    let sandbox = Sandbox::new();
    let architectures = [
        "",
        "arch.div_val=1 arch.untie_r=false",
        "arch.div_val=1 arch.d_embed=18 arch.cutoffs=[]",
        "arch.tie_word_embeddings=false arch.proj_share_all_but_first=false",
    ];
    for (index, changes) in architectures.iter().enumerate() {
        sandbox.train_tiny(&index.to_string(), &format!("steps=60 lr=0.02 {changes}"));
        let model = format!("{index}/model");
        let theirs = assert_same_loss(&sandbox, &model, &format!("{model}/vocab.txt"));
        for problem in ["missing_keys", "unexpected_keys", "mismatched_keys"] {
            assert_eq!(theirs[problem], json!([]), "{changes}: {problem}");
        }
    }
}

#[test]
#[ignore = "needs Python with tests/peer/requirements-xl.txt, as PYTHON_XL"]
fn kiln_loads_pytorch_files_with_a_pickled_vocabulary() {
    let sandbox = Sandbox::new();
    // The last has the public model's words and clusters, so its pickle is as large.
    let cases = [
        ("saved", 90, json!({ "cutoffs": [20, 50], "div_val": 1, "untie_r": false })),
        ("zipped", 1001, json!({ "cutoffs": [100], "div_val": 2 })),
        ("converted", 267_735, json!({ "cutoffs": [20_000, 40_000, 200_000], "div_val": 2 })),
    ];
    for (form, size, mut config) in cases {
        // The text's forty words are spread over all clusters.
        let mut words: Vec<_> = (0..size).map(|id| format!("w{id}")).collect();
        (0..40).for_each(|word| words[2 + word * (size / 41)] = format!("é{word}"));
        (words[0], words[1]) = ("<eos>".into(), "<unk>".into());
        sandbox.write("words.txt", words.join("\n"));
        let sizes = [("n_layer", 2), ("d_model", 22), ("d_embed", 24), ("n_head", 3)];
        for (key, size) in sizes.into_iter().chain([("d_head", 7), ("d_inner", 35)]) {
            config[key] = json!(size);
        }
        transformers(&sandbox, &["make", form, "words.txt", form, &config.to_string()]);
        assert!(!sandbox.path(form).join("vocab.txt").exists());
        assert_same_loss(&sandbox, form, "words.txt");
    }
}
