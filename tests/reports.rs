//! What a run leaves to look back at.

use serde_json::{Value, json};

use crate::support::{Sandbox, assert_close, mean, number, numbers};

fn row<'a>(group: &'a Value, split: &str, score: &str) -> &'a Value {
    let mut rows = group["scores"].as_array().unwrap().iter();
    rows.find(|row| row["split"] == split && row["score"] == score).unwrap()
}

#[test]
fn a_classifiers_report_has_its_mistakes_and_keeps_their_text_as_text() {
    const MARKUP: &str = "<script>alert(1)</script>";
    let sandbox = Sandbox::with_stored();
    sandbox.write("marked.csv", sandbox.text("rows.csv").replace(",red", &format!(",{MARKUP}")));
    // One text under every label, so that two rows are wrong whatever the model says.
    let rows = ["blue", "green", MARKUP].map(|label| format!("cat <img src=x> {MARKUP},{label}\n"));
    sandbox.write("valid.csv", format!("text,label\n\n{}", rows.concat()));
    let train = "train classify.toml data=marked.csv valid=valid.csv steps=6 out=<b>run";
    sandbox.run(&format!("{train} published.accuracy=0.9876 published.source={MARKUP}"));

    let review = sandbox.json("<b>run/mistakes.json");
    let confusion: Vec<_> = review["confusion"].as_array().unwrap().iter().map(numbers).collect();
    let predicted = confusion[0].iter().position(|&count| count == 1.0).unwrap();
    assert!(confusion.len() == 3 && confusion.iter().all(|counts| *counts == confusion[0]));
    assert_eq!(review["worst"].as_array().unwrap().len(), 2);
    for mistake in review["worst"].as_array().unwrap() {
        let (label, line) = (mistake["label"].as_str().unwrap(), number(&mistake["line"]) as usize);
        assert!(
            rows[line - 3].ends_with(&format!("{label}\n")) && review["labels"][predicted] != label
        );
    }

    let page = sandbox.text("<b>run/report.html");
    let hash = sandbox.json("<b>run/fingerprints.json")["training"].take();
    for part in [
        "0.9876",
        "<polyline",
        "cat &lt;img src=x&gt;",
        "Confusion matrix",
        "0.22.1",
        hash.as_str().unwrap(),
    ] {
        assert!(page.contains(part), "{part}");
    }
    assert!(!["<script", "<img", "<b>"].iter().any(|tag| page.contains(tag)));
}

#[test]
fn seeds_are_one_group_with_a_mean_and_a_deviation() {
    let sandbox = Sandbox::new();
    let losses = ["seed=1", "seed=2", "seed=3 devices=cpu,cpu", "lr=0.01"].map(|changes| {
        number(&sandbox.run(&format!("train tiny.toml out={} {changes}", &changes[..6]))["test"]["loss"])
    });
    let groups = sandbox.run("report seed=1 seed=2 seed=3 lr=0.0")["groups"].take();
    assert_eq!([&groups[0]["name"], &groups[1]["name"]], ["lm lr=0.003", "lm lr=0.01"]);
    let (test, centre) = (row(&groups[0], "test", "loss"), mean(&losses[..3]));
    let squares: f64 = losses[..3].iter().map(|loss| (loss - centre).powi(2)).sum();
    let actual = [number(&test["mean"]), number(&test["deviation"])];
    assert_close(&actual, &[centre, (squares / 2.0).sqrt()], 1e-12, "mean and deviation");
    assert_eq!(row(&groups[1], "test", "loss")["deviation"], Value::Null);
    assert!(sandbox.text("comparison.html").contains("<polyline"));

    sandbox.write("mine.html", "my own page");
    sandbox.fails("report seed=1 seed=2 out=mine.html", 2, &["mine.html exists", "out="]);
    sandbox.fails("report seed=1 ./seed=1/", 2, &["named twice"]);
    sandbox.fails("report corpus", 2, &["corpus is not a run"]);
    assert_eq!(sandbox.text("mine.html"), "my own page");
}

#[test]
fn only_new_seeds_on_the_same_data_and_in_one_precision_are_averaged() {
    let sandbox = Sandbox::with_stored();
    sandbox.write("copy.csv", sandbox.read("rows.csv"));
    let train = |run: &str, changes: &str| {
        sandbox.run(&format!("train classify.toml steps=2 out={run} {changes}"))
    };
    let sizes = |runs: &str| {
        let groups = sandbox.run(&format!("report {runs}"))["groups"].take();
        Vec::from_iter(
            groups.as_array().unwrap().iter().map(|group| group["runs"].as_array().unwrap().len()),
        )
    };
    train("held-1", "");
    train("held-2", "seed=2");
    train("again", "devices=cpu,cpu");
    assert_eq!(sizes("held-1 held-2 again"), [2, 1]);

    // As in a sweep of GLUE, where one folder has the data of every task.
    for run in ["other-1 seed=1", "other-2 seed=2"] {
        sandbox.run(&format!("train mlm.toml data=rows.csv steps=1 out={run}"));
    }
    assert_eq!(sizes("held-1 held-2 other-1 other-2"), [2, 2]);

    train("first", "valid=copy.csv");
    train("moved", "valid=rows.csv data=copy.csv seed=2");
    train("mixed", "valid=copy.csv seed=3 precision=f16 steps=1");
    sandbox.run("resume mixed steps=2 precision=f32");
    sandbox.write("copy.csv", "text,label\nred cat,red\n");
    train("changed", "valid=copy.csv seed=4");
    assert_eq!(sizes("first moved mixed changed"), [2, 1, 1]);
}

#[test]
fn a_validation_that_is_not_finite_is_never_the_best() {
    let sandbox = Sandbox::with_stored();
    let line = "train classify.toml out=run precision=f16 optimizer=sgd lr=1e9 clip=0 steps=30";
    sandbox.fails(line, 1, &["not been finite"]);
    assert!(
        sandbox.text("run/metrics.jsonl").contains("\"valid\"")
            && !sandbox.path("run/model").exists()
    );
}

#[test]
fn runs_that_are_old_unfinished_empty_or_diverged_are_reported() {
    let sandbox = Sandbox::with_stored();
    assert_eq!(sandbox.run("report format-1/xl")["groups"][0]["name"], "lm");
    sandbox.train_tiny("empty", "steps=0");
    sandbox.fails("train tiny.toml out=wild optimizer=sgd lr=1e11 clip=0", 1, &["not been finite"]);
    sandbox.write("wild/metrics.jsonl", sandbox.text("wild/metrics.jsonl") + "{\"split\":\"tr");
    let groups = sandbox.run("report empty wild")["groups"].take();
    assert!(groups[1]["name"].as_str().unwrap().contains("unfinished"), "{groups}");
}

#[test]
#[ignore = "needs Python with tests/peer/requirements.txt"]
fn tensorboard_reads_each_step_once_after_a_resume() {
    let sandbox = Sandbox::new();
    sandbox.train_tiny("run", "save_every=13 warmup=2");
    std::fs::remove_file(sandbox.path("run/checkpoints/step-00000020.safetensors")).unwrap();
    sandbox.run("resume run");
    let scalars = sandbox.ask("events.py", "scalars", json!({ "folder": "run/tensorboard" }));
    for (split, field) in
        [("train", "loss"), ("train", "lr"), ("valid", "perplexity"), ("test", "loss")]
    {
        let read = &scalars[format!("{split}/{field}")];
        assert_eq!(numbers(&read["steps"]), sandbox.metric("run", split, "step"));
        assert_close(&numbers(&read["values"]), &sandbox.metric("run", split, field), 1e-5, field);
    }
}
