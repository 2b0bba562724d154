//! GLUE's files, labels and submissions.

use std::sync::Arc;

use kiln_datasets::{Columns, Examples, Glue};
use parquet::data_type::{ByteArray, ByteArrayType, Int64Type};
use parquet::file::writer::SerializedFileWriter;
use serde_json::json;

use super::{rows, sandbox, table};
use crate::support::{Sandbox, number, repository};

const NAMES: [&str; 3] = ["entailment", "neutral", "contradiction"];

/// MNLI as the official archive has it, in `glue/MNLI`.
fn write_mnli(sandbox: &Sandbox) {
    for (name, seed, count) in [("train", 1, 200), ("dev_matched", 2, 20), ("dev_mismatched", 3, 9)]
    {
        let line = |text: &str, class: usize| format!("7\t{text}\t\t{}", NAMES[class]);
        sandbox.write(
            &format!("glue/MNLI/{name}.tsv"),
            table("index\tsentence1\tsentence2\tgold_label", seed, count, line),
        );
    }
    for (name, seed) in [("test_matched", 4), ("test_mismatched", 5)] {
        sandbox.write(
            &format!("glue/MNLI/{name}.tsv"),
            table("sentence1\tsentence2", seed, 5, |text, _| format!("{text}\t")),
        );
    }
}

/// The same rows as the hub has them. A test set has -1 for its labels.
fn write_parquet(sandbox: &Sandbox, name: &str, seed: u32, count: u32) {
    let schema = "message glue { required binary premise (UTF8); required binary hypothesis (UTF8); required int64 label; }";
    let schema = Arc::new(parquet::schema::parser::parse_message_type(schema).unwrap());
    let (mut bytes, rows) = (Vec::new(), rows(seed, count));
    let mut file = SerializedFileWriter::new(&mut bytes, schema, Default::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    for is_first in [true, false] {
        let texts: Vec<ByteArray> =
            rows.iter().map(|(text, _)| if is_first { &text[..] } else { "" }.into()).collect();
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<ByteArrayType>().write_batch(&texts, None, None).unwrap();
        column.close().unwrap();
    }
    let labels: Vec<_> = rows
        .iter()
        .map(|&(_, class)| if name.starts_with("test") { -1 } else { class as i64 })
        .collect();
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<Int64Type>().write_batch(&labels, None, None).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    file.close().unwrap();
    sandbox.write(&format!("hub/mnli/{name}-00000-of-00001.parquet"), bytes);
}

#[test]
fn mnli_reports_both_sets_and_writes_a_submission_from_either_format() {
    let sandbox = sandbox();
    write_mnli(&sandbox);
    for (name, seed, count) in [
        ("train", 1, 200),
        ("validation_matched", 2, 20),
        ("validation_mismatched", 3, 9),
        ("test_matched", 4, 5),
        ("test_mismatched", 5, 5),
    ] {
        write_parquet(&sandbox, name, seed, count);
    }
    for data in ["glue", "hub"] {
        let result = sandbox.tune("mnli", &format!("{data}-run"), &format!("data={data} epochs=8"));
        assert_eq!(
            (&result["valid"]["accuracy"], &result["mismatched"]["examples"]),
            (&json!(1.0), &json!(9))
        );
        let scores = sandbox.run(&format!("eval {data}-run devices=cpu,cpu,cpu"));
        assert_eq!(
            (&scores["examples"], &scores["mismatched"]["accuracy"]),
            (&json!(20), &json!(1.0))
        );

        sandbox.fails(
            &format!("eval {data}-run devices=cpu eval.split=test"),
            2,
            &["no labels", "eval.predictions"],
        );
        sandbox.run(&format!("eval {data}-run devices=cpu eval.predictions={data}-submission"));
        let lines = rows(5, 5)
            .into_iter()
            .enumerate()
            .map(|(index, (_, class))| format!("{index}\t{}\n", NAMES[class]));
        assert_eq!(sandbox.list(&format!("{data}-submission")), ["MNLI-m.tsv", "MNLI-mm.tsv"]);
        assert!(
            sandbox.read(&format!("{data}-submission/MNLI-mm.tsv"))
                == format!("index\tprediction\n{}", lines.collect::<String>()).as_bytes()
        );
    }
    assert!(sandbox.weights("glue-run") == sandbox.weights("hub-run"));
}

#[test]
fn the_order_of_a_checkpoints_own_labels_is_respected() {
    let sandbox = sandbox();
    write_mnli(&sandbox);
    sandbox.tune("mnli", "run", "data=glue epochs=8 labels=contradiction,entailment,neutral");
    let eval = "eval mnli model=run/model data=glue devices=cpu";
    let accuracy = |names: [&str; 3], changes: &str| {
        sandbox.edit_json("run/model/config.json", |config| {
            config["id2label"] = json!({ "0": names[0], "1": names[1], "2": names[2] })
        });
        number(&sandbox.run(&format!("{eval} {changes}"))["accuracy"])
    };
    assert_eq!(accuracy(["LABEL_0", "LABEL_1", "LABEL_2"], ""), 0.0, "the hub's order holds");
    assert_eq!(accuracy(["no", "yes", "maybe"], "labels=contradiction,entailment,neutral"), 1.0);
    sandbox.fails(eval, 2, &["[\"no\", \"yes\", \"maybe\"]", "labels="]);
    assert_eq!(accuracy(["CONTRADICTION", "Entailment", "neutral"], ""), 1.0);

    sandbox.tune("mnli", "more", "data=glue steps=1 lr=0 model=run/model");
    assert!(sandbox.weights("more") == sandbox.weights("run"), "training keeps the head");
}

#[test]
fn a_quotation_mark_is_text_and_a_short_row_is_reported() {
    let sandbox = sandbox();
    let text = "sentence\tlabel\ncat\t1\n\"dog\t0\n\t1\nmat\"\t0\ncat\t1\ndog\t0\n";
    sandbox.write("six.tsv", text);
    sandbox.write("short.tsv", format!("{text}cat\n"));
    for recipe in ["sst2", "classify"] {
        sandbox.tune(recipe, recipe, "data=six.tsv valid=six.tsv steps=1");
        assert_eq!(sandbox.metric(recipe, "valid", "examples"), [6.0]);
        sandbox.fails(
            &format!("train {recipe} model=base data=short.tsv devices=cpu"),
            2,
            &["short.tsv, line 8 has 1 cells"],
        );
    }
}

#[test]
#[ignore = "needs ../shared"]
fn every_file_of_glue_has_its_stated_rows() {
    let stated = [
        ("cola", &[("train", 8551), ("dev", 1043), ("test", 1063)][..]),
        ("sst2", &[("train", 67_349), ("dev", 872), ("test", 1821)]),
        (
            "mrpc",
            &[("train", 3668), ("dev", 408), ("test", 1725), ("msr_paraphrase_test.txt", 1725)],
        ),
        ("stsb", &[("train", 5749), ("dev", 1500), ("test", 1379)]),
        (
            "rte",
            &[
                ("train", 2490),
                ("dev", 277),
                ("test", 3000),
                ("../diagnostic/diagnostic.tsv", 1104),
            ],
        ),
        ("wnli", &[("train", 635), ("dev", 71), ("test", 146)]),
        ("qnli", &[("train", 320), ("dev", 5463), ("test", 5463)]),
        ("qqp", &[("train", 23_496), ("dev", 9), ("test", 9), ("train_heldout", 305)]),
        (
            "mnli",
            &[
                ("train", 480),
                ("dev_matched", 11),
                ("dev_mismatched", 5),
                ("test_matched", 5),
                ("test_mismatched", 5),
            ],
        ),
    ];
    for (task, files) in stated {
        let glue = Glue::named(task).unwrap();
        let folder = glue.within(&repository().join("../shared/data/glue")).unwrap();
        for &(name, count) in files {
            let path =
                folder.join(if name.contains('.') { name.into() } else { format!("{name}.tsv") });
            let examples = Examples::read(&path, &Columns::default(), Some(glue), true).unwrap();
            assert_eq!(examples.texts().len(), count, "{}", path.display());
            assert_eq!(examples.columns.text_pair.is_some(), glue.is_paired);
            if !name.starts_with(['.']) && !name.starts_with("test") {
                assert_eq!(glue.labels().unwrap().values(&examples).unwrap().len(), count);
            }
        }
    }
}
