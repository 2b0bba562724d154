//! Tables as people save them.

use serde_json::json;

use super::{COLOURS, sandbox, table};

#[test]
fn every_form_of_a_table_trains_the_same_model() {
    let sandbox = sandbox();
    let named = |header, line: fn(&str, &str) -> String| {
        table(header, 2, 30, |text, colour| line(text, COLOURS[colour]))
    };
    let clean = named("text,label", |text, label| format!("{text},{label}"));
    let utf16: Vec<u8> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let objects =
        named("", |text, label| json!({ "id": 1, "label": label, "text": text }).to_string());
    let forms = [
        ("clean.csv", clean.clone().into_bytes()),
        ("windows.CSV", format!("\u{feff}{}", clean.replace('\n', "\r\n")).into()),
        ("wide.csv", utf16),
        ("titled.csv", format!("My survey,\n,\n{}", clean.replace('\n', "\n,\n\n")).into()),
        (
            "semicolons.csv",
            named(" Label ;Text;", |text, label| format!(" {label};\"{text}\";")).into(),
        ),
        (
            "broken.csv",
            named(",sentence,class", |text, label| {
                format!("0,\"{}\",{label}", text.replacen(' ', "\n", 1))
            })
            .into(),
        ),
        ("tabs.tsv", clean.replace(',', "\t").replacen("\tred", "\tRED", 1).into()),
        ("lines.jsonl", objects.clone().into()),
        ("array.json", format!("[{}]", objects.trim().replace('\n', ",")).into()),
    ];
    for (name, bytes) in &forms {
        sandbox.write(name, bytes);
        sandbox.tune("classify", &format!("{name}-run"), &format!("data={name} steps=3"));
        assert!(
            sandbox.weights(&format!("{name}-run")) == sandbox.weights("clean.csv-run"),
            "{name}"
        );
        assert_eq!(sandbox.json(&format!("{name}-run/model/config.json"))["id2label"]["2"], "red");
    }
}

#[test]
fn every_form_of_several_labels_trains_the_same_model() {
    let sandbox = sandbox();
    let forms = [
        ("text,labels", ["a", "a;b", ""], ""),
        ("text,labels", ["a", "\"b, a\"", ""], ""),
        ("text,labels", ["['a']", "\"['a', 'b']\"", "[]"], ""),
        ("text,labels", ["\"[1,0]\"", "\"[1,1]\"", "\"[0,0]\""], ""),
        ("text,labels", ["['a']", "['a' 'b']", "[]"], ""),
        ("text,labels", ["\"('a',)\"", "\"('a', 'b')\"", "()"], ""),
        ("text,labels", ["[1 0]", "[1 1]", "[0 0]"], ""),
        ("text,a,b", ["1,0", "TRUE,1", "0,0"], "label=a,b"),
        ("text,a,b", ["1,0", "1,1", "0,0"], "label=b,a labels=a,b"),
    ];
    for (index, (header, cells, key)) in forms.into_iter().enumerate() {
        sandbox.write(
            "tags.csv",
            table(header, 2, 30, |text, colour| format!("{text},{}", cells[colour])),
        );
        sandbox.tune("classify", &index.to_string(), &format!("data=tags.csv steps=3 {key}"));
        assert!(sandbox.weights(&index.to_string()) == sandbox.weights("0"), "{cells:?}");
    }
}

#[test]
fn numbers_as_classes_keep_their_order_and_columns_can_be_chosen() {
    let sandbox = sandbox();
    let stars = ["10", "2.0", "-1"];
    sandbox.write(
        "stars.csv",
        table("head,body,stars", 2, 30, |text, colour| format!(",{text},{}", stars[colour])),
    );
    sandbox.tune("classify", "run", "data=stars.csv steps=1 text=head text_pair=body label=stars");
    assert_eq!(
        sandbox.json("run/model/config.json")["id2label"],
        json!({ "0": "-1", "1": "2", "2": "10" })
    );
    assert_eq!(sandbox.predict("run stars.csv").len(), 30);
}

#[test]
fn numbers_stand_for_names_only_in_an_order_that_is_given() {
    let sandbox = sandbox();
    sandbox.tune("classify", "run", "data=colours.csv epochs=8");
    sandbox.write(
        "numbers.csv",
        table("text,label", 4, 20, |text, colour| format!("{text},{}", 2 - colour)),
    );
    let eval = "eval run data=numbers.csv devices=cpu";
    sandbox.fails(eval, 2, &["numbers.csv, line 2", "labels="]);
    assert_eq!(sandbox.run(&format!("{eval} labels=red,green,blue"))["accuracy"], 1.0);

    sandbox.write("gaps.csv", "id,text\n1,red\n,\n\n2,blue\n");
    let lines: Vec<_> =
        sandbox.predict("run gaps.csv").iter().map(|one| one["line"].clone()).collect();
    assert_eq!(lines, [2, 5]);
}

#[test]
fn masked_words_come_from_a_tables_texts_alone() {
    let sandbox = sandbox();
    sandbox.write(
        "plain.jsonl",
        table("", 1, 300, |text, label| json!({ "text": text, "label": label }).to_string()),
    );
    for data in ["plain.txt", "plain.jsonl"] {
        sandbox.tune("mlm", &format!("{data}-run"), &format!("data={data} steps=2"));
    }
    assert!(sandbox.weights("plain.jsonl-run") == sandbox.weights("plain.txt-run"));
}
