//! What is wrong is named before step 1.

use serde_json::json;

use super::sandbox;

#[test]
fn failure_2_a_bad_label_or_table_is_refused_by_file_and_line() {
    let sandbox = sandbox();
    let cases = [
        ("a.csv", "body,verdict\ncat,1\n", &["[\"body\", \"verdict\"]", "text=NAME"][..]),
        ("b.csv", "text,verdict\ncat,1\n", &["[\"text\", \"verdict\"]", "label=NAME"]),
        (
            "c.csv",
            "text,label\ncat,1\n\ncat, dog,0\n",
            &["c.csv, line 4 has 3 cells", "quotation marks"],
        ),
        ("d.csv", "label,text\n1,cat\n0,\"dog\n1,mat\n", &["d.csv, line 3", "not closed"]),
        ("e.csv", "text,label\ncat,1\ndog,\nmat,0\n", &["e.csv, line 3", "label \"\""]),
        (
            "f.csv",
            "text,label\ncat,1.5\ndog,n/a\nmat,0.2\n",
            &["f.csv, line 3", "\"n/a\" is not a number"],
        ),
        ("g.csv", "text;label\ncat;1,5\ndog;2\n", &["g.csv, line 2", "problem=regression"]),
        ("h.csv", "text,label\ncat,1\ndog,1\n", &["there are 1 labels", "label="]),
        ("i.csv", "text,label\n", &["i.csv has no rows"]),
        ("j.csv", "text,label,label\ncat,1,0\n", &["two columns named \"label\""]),
        (
            "k.jsonl",
            "{\"text\":\"cat\",\"label\":1}\n{\"text\":\"dog\"}\n",
            &["k.jsonl, line 2", "\"label\""],
        ),
        ("l.jsonl", "{\"text\":\"cat\",\"label\":1}\n{text}\n", &["l.jsonl, line 2"]),
        ("n.csv", "id,body\n1,cat\n2,Review\n3,dog\n", &["[\"id\", \"body\"]", "text=NAME"]),
        ("o.csv", "text,label\ncat,1\ndog,0\nmat,NA\n", &["o.csv, line 4", "\"NA\""]),
        ("p.csv", "text;label\ncat;1.5\ndog;2.5\nmat;1,011\n", &["p.csv, line 4", "thousands"]),
        ("q.csv", "text;label\ncat;Toys, Games\ndog;Video, Games\n", &["problem=single"]),
        ("m.parquet", "text,label\n", &["m.parquet is truncated or damaged"]),
    ];
    for (name, text, parts) in cases {
        sandbox.write(name, text);
        sandbox.fails(
            &format!("train classify model=base devices=cpu out=run data={name}"),
            2,
            parts,
        );
    }
    sandbox.write("valid.csv", "text,label\ncat,red\ndog,mauve\n");
    let parts = ["valid.csv, line 3", "\"mauve\"", "[\"blue\", \"green\", \"red\"]"];
    sandbox.fails(
        "train classify model=base devices=cpu out=run data=colours.csv valid=valid.csv",
        2,
        &parts,
    );
    assert!(!sandbox.path("run").exists());
}

#[test]
fn failure_2_a_bad_token_type_or_position_is_refused_on_the_host() {
    let sandbox = sandbox();
    let train = "train classify devices=cpu out=run data=pairs.csv model";
    sandbox.write("pairs.csv", "sentence1,sentence2,label\ncat,dog,0\ncat,zebra,1\n");
    sandbox.fails(&format!("{train}=base seq_len=41"), 2, &["seq_len is 41", "40 or less"]);
    sandbox.fails(&format!("{train}=base seq_len=3"), 2, &["seq_len is 3", "Raise it"]);
    sandbox.fails(
        &format!("{train}=base arch.type_vocab_size=1"),
        2,
        &["pairs.csv, line 2", "type 1"],
    );
    sandbox.write("words/added_tokens.json", json!({ "zebra": 18 }).to_string());
    sandbox.fails(
        &format!("{train}=base tokenizer=words"),
        2,
        &["pairs.csv, line 3", "id 18", "vocab_size is 18"],
    );
    assert!(!sandbox.path("run").exists());
}

#[test]
fn roberta_takes_pairs_and_as_many_tokens_as_it_has_positions_after_the_padding() {
    let sandbox = sandbox();
    sandbox.write("roberta/vocab.txt", "[UNK]\n[PAD]\n[CLS]\n[SEP]\n[MASK]\ncat");
    sandbox.write(
        "long.csv",
        format!("text,text_pair,label\n{0},{0},0\n{0},{0},1\n", "cat ".repeat(400)),
    );
    let new = "train mlm data=plain.txt tokenizer=roberta out=new steps=0 arch.model_type=roberta arch.type_vocab_size=1";
    sandbox.run(&format!("{new} arch.max_position_embeddings=514 arch.num_hidden_layers=1 arch.hidden_size=12 arch.intermediate_size=9 devices=cpu"));
    let train = "train classify model=new data=long.csv devices=cpu steps=1 out=run";
    sandbox.fails(&format!("{train} seq_len=513"), 2, &["512 or less"]);
    sandbox.run(&format!("{train} seq_len=512"));
    assert_eq!(sandbox.metric("run", "train", "tokens"), [512.0]);
}

#[test]
fn a_model_is_never_partly_random_in_silence() {
    let sandbox = sandbox();
    let train = "train classify model=base data=colours.csv devices=cpu steps=1";
    sandbox.fails(
        &format!("{train} arch.num_hidden_layers=3"),
        2,
        &["has no tensor bert.encoder.layer.2."],
    );
    sandbox.fails(&format!("{train} arch.num_hidden_layers=1"), 2, &["more layers"]);
    let messages =
        crate::support::stderr(&sandbox.command(&format!("{train} out=run")).output().unwrap());
    assert!(
        messages.contains("random values: bert.pooler.dense.weight")
            && messages.contains("classifier.bias")
    );
    sandbox.fails(
        "predict base/model colours.csv devices=cpu",
        2,
        &["has not been trained for this task"],
    );
    sandbox.fails("predict base colours.csv", 2, &["needs a classifier"]);
    sandbox.fails(
        "eval mlm model=run data=plain.txt devices=cpu",
        2,
        &["has not been trained for this task"],
    );
}

#[test]
fn keys_and_scores_of_another_task_are_refused() {
    let sandbox = sandbox();
    sandbox.fails(
        "train classify model=base mem_len=5",
        2,
        &["mem_len is a key of Transformer-XL"],
    );
    sandbox.fails("train tiny.toml label=x", 2, &["label is a key of BERT"]);
    sandbox.fails("train classify model=base devices=cpu", 2, &["data=PATH"]);
    sandbox.fails(
        "train classify model=base data=colours.csv best_by=pearson devices=cpu",
        2,
        &["loss, accuracy, f1"],
    );
    sandbox.fails("train mrpc model=base data=colours.csv devices=cpu", 2, &["pairs of texts"]);
    sandbox.fails("train mrpc model=base devices=cpu", 1, &["nyu-mll/glue", "data=FOLDER"]);
}
