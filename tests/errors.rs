//! A mistake gets exit status 2 and a message that names it and the fix, before any training.

use crate::support::Sandbox;

fn assert_refused(sandbox: &Sandbox, cases: &[(&str, &[&str])]) {
    for (changes, parts) in cases {
        sandbox.fails(&format!("train tiny.toml out=refused {changes}"), 2, parts);
        assert!(!sandbox.path("refused").exists(), "{changes} left a run behind");
    }
}

#[test]
fn a_wrong_setting() {
    let cases: &[(&str, &[&str])] = &[
        ("bacth=8", &["`bacth`", "Did you mean `batch`"]),
        ("n_layer=2", &["Did you mean `arch.n_layer`"]),
        ("batch", &["key=value"]),
        ("batch=2.5", &["batch is \"2.5\"", "whole number"]),
        ("batch=0", &["batch", "from 1"]),
        ("lr=nan", &["lr", "a number"]),
        ("dropout=1", &["dropout", "below 1"]),
        ("optimizer=adom", &["\"adom\"", "adam, adamw, lamb, sgd"]),
        ("warmup=2.5", &["warmup", "fraction"]),
        ("arch.d_model=19", &["d_model is 19", "even"]),
        ("arch.cutoffs=20,10", &["cutoffs", "rise"]),
        ("arch.d_inner=30000000 arch.d_model=30000", &["parameters", "limit"]),
        ("eval.mem_len=0 eval.same_length=true", &["eval.same_length=false"]),
        ("batch=5000", &["wiki.train.tokens", "lower batch"]),
        ("devices=tpu", &["\"tpu\"", "devices=auto", "cpu"]),
        ("devices=cpu,cuda:999", &["\"cuda:999\"", "devices=auto"]),
        ("devices=cpu,cpu shares=1", &["1 numbers for 2 devices"]),
    ];
    let sandbox = Sandbox::new();
    assert_refused(&sandbox, cases);
    sandbox.fails("train wt130", 2, &["Did you mean `wt103`"]);
    sandbox.fails("eval wt103", 2, &["model="]);
    sandbox.fails("resume corpus", 2, &["corpus is not a run"]);
    sandbox.write("typo.toml", "[arch]\nn_layers = 2");
    sandbox.fails("train typo.toml", 2, &["typo.toml", "`arch.n_layer`"]);
    sandbox.write("empty.toml", "");
    sandbox.fails("train empty.toml", 2, &["empty.toml has no settings"]);
    sandbox.write("broken.toml", "batch = 2\nlr =");
    sandbox.fails("train broken.toml", 2, &["broken.toml", "line 2"]);
}

#[test]
fn a_configuration_that_asks_for_a_trillion_parameters_is_refused_unbuilt() {
    let sandbox = Sandbox::with_stored();
    for (model, width, layers) in [
        ("gpt2", "n_embd", "n_layer"),
        ("mlm", "hidden_size", "num_hidden_layers"),
        ("xl", "d_inner", "n_layer"),
    ] {
        sandbox.edit_json(&format!("format-1/{model}/model/config.json"), |config| {
            (config[width], config[layers]) = (30_000_000.into(), 1000.into());
        });
        sandbox.fails(
            &format!("train {model}.toml model=format-1/{model}"),
            2,
            &["parameters, over the limit"],
        );
    }
}

#[test]
fn a_wrong_path_or_text() {
    let sandbox = Sandbox::new();
    sandbox.write("empty.txt", "");
    sandbox.write("blank.txt", "\n \r\n\n");
    sandbox.write("latin.txt", b"a b\ncaf\xe9\n");
    sandbox.write("few.txt", "<eos>\né1\n");
    sandbox.write("cut.parquet", "PAR1");
    sandbox.write("other/notes.md", "words");
    let cases: &[(&str, &[&str])] = &[
        ("data=nowhere", &["data:", "nowhere", "Check the path"]),
        ("valid=nowhere", &["valid:", "nowhere"]),
        ("vocab=nowhere", &["vocab:", "nowhere"]),
        ("model=./nowhere", &["no folder ./nowhere"]),
        ("model=corpus/nowhere", &["no folder corpus/nowhere. Name"]),
        ("model=corpus", &["no config.json", "corpus"]),
        ("data=other", &["other has no train split", "wiki.train.tokens"]),
        ("data=empty.txt", &["empty.txt is empty", "holds text"]),
        ("valid=blank.txt", &["blank.txt is empty"]),
        ("data=latin.txt", &["latin.txt, line 2", "0xE9", "UTF-8"]),
        ("data=cut.parquet", &["cut.parquet is truncated"]),
        ("vocab=few.txt", &["wiki.train.tokens, line", "has no <unk>"]),
    ];
    assert_refused(&sandbox, cases);
    sandbox.fails("train tiny.toml out=corpus", 2, &["not an empty folder"]);
}

#[test]
fn a_wrong_model() {
    let sandbox = Sandbox::new();
    sandbox.train_tiny("run", "steps=1");
    sandbox.write("few.txt", "<eos>\n<unk>\n");
    let cases: &[(&str, &[&str])] = &[
        ("model=run arch.d_inner=40", &["CoreNet.0.weight is [37, 18]", "[40, 18]"]),
        ("model=run arch.n_layer=3", &["no tensor transformer.layers.2"]),
        ("model=run arch.n_layer=1", &["more layers than n_layer"]),
        ("model=run arch.untie_r=false", &["r_w_bias differ", "untie_r"]),
        ("model=run vocab=few.txt", &["2 words", "vocab="]),
    ];
    assert_refused(&sandbox, cases);
    sandbox.fails("eval run/model", 2, &["kiln eval RECIPE model=run/model"]);
    sandbox.fails("train run", 2, &["kiln resume run"]);

    let weights = sandbox.weights("run");
    for kept in [0, 5, 100, weights.len() - 1] {
        sandbox.write("run/model/model.safetensors", &weights[..kept]);
        let parts: &[&str] = &["model.safetensors is truncated", "copy it again"];
        assert_refused(&sandbox, &[("model=run", parts)]);
        sandbox.fails("eval run", 2, parts);
    }
    sandbox.write("run/model/config.json", r#"{"model_type": "bert"}"#);
    assert_refused(&sandbox, &[("model=run", &["config.json", "\"bert\""])]);
}
