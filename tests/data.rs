//! The forms that a corpus comes in.

use std::sync::Arc;

use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use crate::support::{Sandbox, number, text};

/// `lines` as the hub stores WikiText: a row for each, with its line end unless it is blank.
pub fn parquet<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<u8> {
    let row = |line: &str| if line.is_empty() { String::new() } else { format!(" {line} \n") };
    text_column(&lines.map(row).collect::<Vec<_>>())
}

/// A parquet file with these rows.
pub fn text_column(rows: &[impl AsRef<str>]) -> Vec<u8> {
    let rows: Vec<ByteArray> = rows.iter().map(|row| row.as_ref().into()).collect();
    let schema = parse_message_type("message schema { optional binary text (STRING); }").unwrap();
    let mut file =
        SerializedFileWriter::new(Vec::new(), Arc::new(schema), Default::default()).unwrap();
    for rows in rows.chunks(40) {
        let mut group = file.next_row_group().unwrap();
        let mut column = group.next_column().unwrap().unwrap();
        column
            .typed::<ByteArrayType>()
            .write_batch(rows, Some(&vec![1; rows.len()]), None)
            .unwrap();
        column.close().unwrap();
        group.close().unwrap();
    }
    file.into_inner().unwrap()
}

/// The corpus of every [`Sandbox`], under the names of the hub's WikiText-103.
pub fn hub_files() -> [(&'static str, Vec<u8>); 4] {
    let train = text(1, 150);
    [
        ("train-00000-of-00002.parquet", parquet(train.lines().take(70))),
        ("train-00001-of-00002.parquet", parquet(train.lines().skip(70))),
        ("validation-00000-of-00001.parquet", parquet(text(2, 30).lines())),
        ("test-00000-of-00001.parquet", parquet(text(3, 30).lines())),
    ]
}

#[test]
fn parquet_shards_give_the_run_of_the_token_files() {
    let sandbox = Sandbox::new();
    for (name, bytes) in hub_files() {
        sandbox.write(&format!("hub/wikitext-103-v1/{name}"), bytes);
    }
    assert_eq!(sandbox.train_tiny("shards", "data=hub"), sandbox.train_tiny("tokens", ""));
    assert_eq!(sandbox.metric("shards", "test", "loss"), sandbox.metric("tokens", "test", "loss"));
    std::fs::remove_file(sandbox.path("hub/wikitext-103-v1/train-00001-of-00002.parquet")).unwrap();
    sandbox.fails("train tiny.toml data=hub", 2, &["lacks train-00001-of-00002.parquet"]);
}

#[test]
fn text_reads_the_same_however_it_was_saved() {
    let (sandbox, clean) = (Sandbox::new(), text(3, 30));
    sandbox.train_tiny("run", "");
    let loss = |bytes: &[u8]| {
        sandbox.write("text.txt", bytes);
        number(&sandbox.run("eval run data=text.txt")["loss"])
    };
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let spaced = clean.replace(' ', " \t").replace('\n', " \r");
    for bytes in [windows.as_bytes(), &utf16, spaced.as_bytes()] {
        assert_eq!(loss(bytes), loss(clean.as_bytes()));
    }
    assert_ne!(loss(text(4, 30).as_bytes()), loss(clean.as_bytes()), "the cache goes by content");
}

#[test]
fn one_file_has_a_part_held_out_which_eval_finds_again() {
    let sandbox = Sandbox::new();
    let result = sandbox.run("train tiny.toml out=run data=corpus/wiki.train.tokens");
    assert_eq!(sandbox.run("eval run")["loss"], result["valid"]["loss"]);
}

#[test]
fn a_damaged_cache_is_made_again() {
    let sandbox = Sandbox::new();
    let first = sandbox.train_tiny("first", "");
    for entry in sandbox.list("cache/words-1") {
        let entry = format!("cache/words-1/{entry}");
        let mut bytes = sandbox.read(&entry);
        bytes[8] ^= 1;
        sandbox.write(&entry, bytes);
    }
    assert_eq!(sandbox.train_tiny("second", ""), first);
}
