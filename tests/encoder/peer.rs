//! Tokens, logits, losses and scores beside those of transformers, scikit-learn and SciPy.

use burn::tensor::Device;
use kiln_bert::{Bert, Config, Folder, Head, Pass, Sequences, Tokenizer};
use serde_json::{Value, json};

use super::ON_THE_CPU;
use crate::support::{Sandbox, assert_close, number, numbers, widened};

const SEQ_LEN: usize = 23;
const TEXTS: [&str; 9] = [
    "The quick brown fox jumps over the lazy dog.",
    "Café au lait — naïve, ÜBER-cool? 東京 2024!",
    "",
    "  two  spaces,\ta tab and a \"quote\" ",
    "He said the foodservice pie business doesn't fit the company's long-term growth strategy, which is long.",
    "a [MASK] and a <mask>, a [SEP] and a <pad> here",
    "unaffable xyzzyqq 😀",
    "no",
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the age of foolishness.",
];

type Texts = Vec<(&'static str, Option<&'static str>)>;

fn texts(are_pairs: bool) -> Texts {
    (0..TEXTS.len())
        .map(|row| (TEXTS[row], are_pairs.then(|| TEXTS[(2 * row + 1) % TEXTS.len()])))
        .collect()
}

fn python(sandbox: &Sandbox, action: &str, arguments: Value) -> Value {
    sandbox.ask("bert.py", action, arguments)
}

fn folder(sandbox: &Sandbox, name: &str) -> Folder {
    Folder::find(sandbox.path(name)).unwrap()
}

/// kiln reads `ours`, and transformers `theirs`.
fn assert_same_tokens(sandbox: &Sandbox, ours: &Folder, theirs: &str) {
    // First, so that a hub model's files are in the cache.
    let (_, tokenizer) = (ours.config().unwrap(), Tokenizer::of(ours).unwrap());
    let all = [texts(false), texts(true)].concat();
    let expected =
        python(sandbox, "encode", json!({ "tokenizer": theirs, "texts": all, "seq_len": SEQ_LEN }));
    for (row, own) in tokenizer.encode(&all, SEQ_LEN).unwrap().iter().enumerate() {
        let (ids, types) = (&expected[row]["input_ids"], &expected[row]["token_type_ids"]);
        assert_eq!((&json!(own.ids), &json!(own.types)), (ids, types), "{theirs}: {:?}", all[row]);
    }
}

/// Scores and trains the classifier `model` in both programs. transformers takes its tokenizer from
/// `tokenizer`.
fn assert_same_classifier(sandbox: &Sandbox, model: &str, tokenizer: &str, labels: Value, lr: f64) {
    let texts = texts(true);
    let line =
        |(row, (a, b))| json!({ "text": a, "text_pair": b, "label": labels[row] }).to_string();
    sandbox.write(
        "rows.jsonl",
        texts.iter().copied().enumerate().map(line).collect::<Vec<_>>().join("\n"),
    );
    let theirs = |model: &str, tokenizer: &str, steps| {
        let arguments = json!({ "model": model, "tokenizer": tokenizer, "texts": texts, "seq_len": SEQ_LEN, "labels": labels, "steps": steps, "lr": lr });
        python(sandbox, "classify", arguments)
    };
    let assert_same_logits = |model: &str, theirs: &Value| {
        let folder = folder(sandbox, model);
        let (ours, encoded) = (
            Bert::load(&folder, &Device::flex()).unwrap(),
            Tokenizer::of(&folder).unwrap().encode(&texts, SEQ_LEN).unwrap(),
        );
        let logits = ours.logits(&Sequences::new(ours.config(), 0, &encoded), &Pass::evaluation());
        assert_close(&widened(logits), &numbers(&theirs["logits"]), 1e-4, model);
    };
    let before = theirs(model, tokenizer, 5);
    assert_same_logits(model, &before);

    let common = format!("classify model={model} data=rows.jsonl seq_len={SEQ_LEN} {ON_THE_CPU}");
    let scores = sandbox.run(&format!("eval {common}"));
    for (name, value) in before["scores"].as_object().unwrap() {
        assert_close(&[number(&scores[name])], &[number(value)], 1e-5, name);
    }
    let run = format!("{model}-tuned");
    sandbox.run(&format!("train {common} out={run} steps=5 lr={lr} schedule=constant warmup=0 weight_decay=0.1 dropout=0 eval_every=0 save_every=0"));
    assert_close(&sandbox.metric(&run, "train", "loss"), &numbers(&before["losses"]), 1e-4, &run);
    let export = format!("{run}/model");
    assert_same_logits(&export, &theirs(&export, &export, 0));
}

fn make(sandbox: &Sandbox, name: &str, head: &str, form: &str, mut config: Value) {
    let sizes = json!({ "hidden_size": 21, "num_attention_heads": 3, "intermediate_size": 37, "num_hidden_layers": 3, "max_position_embeddings": 31 });
    config.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone());
    python(
        sandbox,
        "make",
        json!({ "folder": name, "texts": TEXTS, "config": config, "head": head, "form": form }),
    );
    assert_same_tokens(sandbox, &folder(sandbox, name), name);
}

#[test]
#[ignore = "needs Python with tests/peer/requirements.txt"]
fn small_classifiers_in_every_form_match_transformers() {
    let sandbox = Sandbox::new();
    let classes = |count: usize| (0..9).map(|row| row * row % 7 % count).collect::<Value>();
    let flags: Value =
        (0..9).map(|row| json!([row % 2, row % 3 / 2, row / 5].map(f64::from))).collect();
    let values: Value = (0..9).map(|row| f64::from(row % 4) * 0.75).collect();
    let cases = [
        ("old bin", json!({ "model_type": "bert", "num_labels": 3 }), classes(3)),
        (
            "shards",
            json!({ "model_type": "roberta", "type_vocab_size": 1, "hidden_act": "gelu_new" }),
            classes(2),
        ),
        ("f16", json!({ "model_type": "bert", "num_labels": 1, "hidden_act": "relu" }), values),
        (
            "bf16",
            json!({ "model_type": "roberta", "num_labels": 3, "problem_type": "multi_label_classification" }),
            flags,
        ),
        ("bin shards", json!({ "model_type": "bert" }), classes(2)),
    ];
    for (form, config, labels) in cases {
        let name = form.replace(' ', "-");
        make(&sandbox, &name, "SequenceClassification", form, config);
        assert_same_classifier(&sandbox, &name, &name, labels, 1e-3);
    }
}

#[test]
#[ignore = "needs Python with tests/peer/requirements.txt"]
fn masked_word_heads_match_transformers() {
    let sandbox = Sandbox::new();
    sandbox.write("plain.txt", TEXTS.join("\n"));
    for (kind, is_tied) in [("bert", true), ("roberta", true), ("bert", false)] {
        let name = format!("{kind}-{is_tied}");
        make(
            &sandbox,
            &name,
            "MaskedLM",
            "plain",
            json!({ "model_type": kind, "tie_word_embeddings": is_tied }),
        );
        sandbox.run(&format!(
            "train mlm model={name} data=plain.txt out={name}-run steps=3 lr=1e-2 {ON_THE_CPU}"
        ));
        for model in [name.clone(), format!("{name}-run/model")] {
            let (folder, texts) = (folder(&sandbox, &model), texts(false));
            let ours = Bert::load_as(
                &Config::of(&folder).unwrap(),
                Head::MaskedWords,
                &folder,
                &Device::flex(),
            )
            .unwrap();
            let encoded = Tokenizer::of(&folder).unwrap().encode(&texts, SEQ_LEN).unwrap();
            let ids: Vec<_> = encoded.iter().flat_map(|one| one.ids.clone()).collect();
            let rows: Vec<_> = (0..ids.len() as u32).collect();
            let losses = ours.word_losses(
                &Sequences::new(ours.config(), 0, &encoded),
                &rows,
                &ids,
                &Pass::evaluation(),
            );
            let theirs = python(
                &sandbox,
                "word_losses",
                json!({ "model": model, "tokenizer": model, "texts": texts, "seq_len": SEQ_LEN }),
            );
            assert_close(&widened(losses), &numbers(&theirs), 1e-4, &model);
        }
    }
}

#[test]
#[ignore = "needs Python with tests/peer/requirements.txt, and models from the hub"]
fn published_models_match_transformers() {
    let sandbox = Sandbox::with_real_hub();
    for name in ["google-bert/bert-base-cased", "FacebookAI/xlm-roberta-base"] {
        assert_same_tokens(&sandbox, &Folder::find(name).unwrap(), name);
    }
    sandbox.write("two.csv", "text,label\na,0\nb,1\n");
    for (name, run) in
        [("google-bert/bert-base-uncased", "bert"), ("FacebookAI/roberta-base", "roberta")]
    {
        assert_same_tokens(&sandbox, &Folder::find(name).unwrap(), name);
        sandbox.run(&format!(
            "train classify model={name} data=two.csv steps=0 eval_every=0 out={run} {ON_THE_CPU}"
        ));
        let model = format!("{run}/model");
        assert_eq!(
            python(&sandbox, "shared_tensors", json!({ "original": name, "copy": model })),
            197
        );
        assert_same_classifier(
            &sandbox,
            &model,
            name,
            (0..9).map(|row| row % 3 % 2).collect(),
            2e-5,
        );
    }
}
