//! Each head learns, on any devices and through any interruption.

use serde_json::json;

use super::{COLOURS, ON_THE_CPU, rows, sandbox, table};
use crate::support::{assert_close, number};

#[test]
fn a_classifier_learns_and_labels_new_texts_in_their_order() {
    let sandbox = sandbox();
    let result = sandbox.tune("classify", "run", "data=colours.csv epochs=8");
    assert_eq!(result["valid"]["accuracy"], 1.0);
    let again = sandbox.run("eval run devices=cpu");
    assert_close(
        &[number(&again["loss"])],
        &[number(&result["valid"]["loss"])],
        1e-6,
        "held-out part",
    );
    assert_eq!(again["examples"], 11);

    sandbox.write("new.txt", table("", 5, 10, |text, _| text.into()).trim_start());
    let expected: Vec<_> = rows(5, 10).iter().map(|&(_, colour)| json!(COLOURS[colour])).collect();
    for model in ["run", "run/model"] {
        let predicted = sandbox.predict(&format!("{model} new.txt batch=4"));
        assert!(predicted.iter().map(|one| &one["label"]).eq(&expected));
        let sum: f64 =
            COLOURS.iter().map(|name| number(&predicted[0]["probabilities"][name])).sum();
        assert_close(&[sum], &[1.0], 1e-6, "probabilities");
    }
}

#[test]
fn a_regression_and_several_labels_a_row_are_learnt() {
    let sandbox = sandbox();
    sandbox.write(
        "numbers.csv",
        table("text,score", 2, 203, |text, colour| format!("{text},{colour}.5")),
    );
    assert!(
        number(
            &sandbox.tune("classify", "numbers", "data=numbers.csv epochs=8")["valid"]["pearson"]
        ) > 0.95
    );

    let tags = ["cold", "cold|leaf", ""];
    sandbox.write(
        "tags.csv",
        table("text,tags", 2, 203, |text, colour| format!("{text},{}", tags[colour])),
    );
    assert_eq!(sandbox.tune("classify", "tags", "data=tags.csv epochs=12")["valid"]["f1"], 1.0);
    sandbox.write("new.txt", "the green cat\nred dog");
    let predicted = sandbox.predict("tags new.txt");
    assert_eq!(
        [&predicted[0]["label"], &predicted[1]["label"]],
        [&json!(["cold", "leaf"]), &json!([])]
    );
}

#[test]
fn masked_words_are_learnt_and_every_token_is_read() {
    let sandbox = sandbox();
    // Padding and truncation in the tokenizer's own file are not the run's.
    sandbox.edit_json("base/model/tokenizer.json", |tokenizer| {
        tokenizer["truncation"] = json!({ "max_length": 4, "strategy": "LongestFirst", "stride": 0 });
        tokenizer["padding"] = json!({ "strategy": { "Fixed": 128 }, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]" });
    });
    sandbox.write("song.txt", "the cat sat on a mat\n\n".repeat(50));
    let result = sandbox.tune(
        "mlm",
        "run",
        "data=song.txt valid=song.txt seq_len=14 batch=25 epochs=300 eval_every=300",
    );
    assert_eq!(sandbox.metric("run", "train", "tokens")[0], 300.0 + 2.0 * 25.0);
    assert!(number(&result["valid"]["perplexity"]) < 1.5, "{result}");
    assert_eq!(
        sandbox.run("eval run devices=cpu")["tokens"],
        sandbox.metric("run", "valid", "tokens")[0] as u64
    );
}

#[test]
fn failure_1_pairs_of_three_classes_train_the_same_on_any_devices() {
    let sandbox = sandbox();
    let pair = |text: &str, colour| format!("{text}\t{}\t{colour}", &text[..text.len() / 2]);
    // 23 are trained on, so each epoch ends in a batch of one.
    sandbox.write("pairs.tsv", table("premise\thypothesis\tlabel", 3, 25, pair));
    for (recipe, data) in [("mnli", "pairs.tsv"), ("mlm", "plain.txt seq_len=40")] {
        for (precision, tolerance) in [("f32", 1e-4), ("bf16", 2e-2), ("f16", 5e-3)] {
            let [one, many] = ["cpu", "cpu,cpu,cpu,cpu micro_batch=2"].map(|devices| {
                let run = format!("{recipe}-{precision}-{}", devices.len());
                sandbox.tune(
                    recipe,
                    &run,
                    &format!(
                        "data={data} epochs=2 lr=1e-3 precision={precision} devices={devices}"
                    ),
                );
                [sandbox.metric(&run, "train", "loss"), sandbox.metric(&run, "valid", "loss")]
                    .concat()
            });
            assert_close(&many, &one, tolerance, &format!("{recipe} in {precision}"));
        }
    }
}

#[test]
fn a_run_resumes_inside_an_epoch_without_the_model_that_it_started_from() {
    let sandbox = sandbox();
    for (recipe, data) in [("classify", "colours.csv"), ("mlm", "plain.txt")] {
        for (run, steps) in [("whole", 50), ("cut", 25)] {
            sandbox.tune(
                recipe,
                &format!("{recipe}-{run}"),
                &format!("data={data} schedule=constant warmup=0 eval_every=25 steps={steps}"),
            );
        }
    }
    std::fs::remove_dir_all(sandbox.path("base")).unwrap();
    for recipe in ["classify", "mlm"] {
        sandbox.run(&format!("resume {recipe}-cut steps=50"));
        let [whole, cut] = ["whole", "cut"].map(|run| format!("{recipe}-{run}"));
        assert_eq!(sandbox.metric(&cut, "train", "loss"), sandbox.metric(&whole, "train", "loss"));
        assert!(sandbox.weights(&cut) == sandbox.weights(&whole));
    }
    sandbox.write(
        "colours.csv",
        table("text,label", 3, 203, |text, colour| format!("{text},{}", COLOURS[colour])),
    );
    sandbox.fails("resume classify-cut steps=60", 2, &["training data is not what"]);
    sandbox.fails("eval classify-cut", 2, &["not what classify-cut was trained on"]);
}

#[test]
fn a_run_that_took_its_order_of_labels_from_a_model_resumes_and_is_scored() {
    let sandbox = sandbox();
    sandbox.tune("classify", "first", "data=colours.csv labels=[red,blue,green] steps=1");
    sandbox.tune("classify", "run", "data=colours.csv model=first steps=2");
    let resumed = sandbox.run("resume run steps=4");
    assert_eq!(sandbox.run("eval run devices=cpu")["accuracy"], resumed["valid"]["accuracy"]);
}

#[test]
fn failure_2_the_search_for_a_rate_plots_and_leaves_the_weights_alone() {
    let sandbox = sandbox();
    let before = sandbox.weights("base");
    let encoder =
        format!("classify model=base data=colours.csv optimizer=lamb find.to=10 {ON_THE_CPU}");
    for (out, search) in [("encoder", &encoder[..]), ("lm", "tiny.toml")] {
        let result = sandbox.run(&format!("lr-find {search} out={out}"));
        assert!((1e-5..1.0).contains(&number(&result["lr"])), "{result}");
        assert_eq!(sandbox.list(out), ["lr-find.svg"]);
        assert!(
            String::from_utf8(sandbox.read(&format!("{out}/lr-find.svg")))
                .unwrap()
                .contains("<polyline")
        );
    }
    assert!(sandbox.weights("base") == before);
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs a GPU, or a software Vulkan driver such as lavapipe"]
fn wgpu_gives_the_losses_of_the_cpu() {
    let sandbox = sandbox();
    for (recipe, data) in [("classify", "colours.csv"), ("mlm", "plain.txt")] {
        let [cpu, wgpu] = ["cpu", "wgpu"].map(|device| {
            let run = format!("{recipe}-{device}");
            sandbox.tune(recipe, &run, &format!("data={data} steps=8 devices={device}"));
            [sandbox.metric(&run, "train", "loss"), sandbox.metric(&run, "valid", "loss")].concat()
        });
        assert_close(&wgpu, &cpu, 1e-4, recipe);
    }
}
