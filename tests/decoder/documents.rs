//! Files become the ids that the tokenizer gives their whole text.

use kiln_datasets::{Cache, Documents, Split, text_files};
use kiln_gpt2::{Folder, Tokenizer};
use kiln_ops::random::draw;

use super::{END, sandbox};
use crate::data::text_column;
use crate::support::{ON_THE_CPU, Sandbox};

fn tokenizer(sandbox: &Sandbox) -> Tokenizer {
    Tokenizer::of(&Folder::find(sandbox.path("letters")).unwrap()).unwrap()
}

fn ids(sandbox: &Sandbox, names: &[&str]) -> Vec<u32> {
    let files: Vec<_> = names.iter().map(|name| sandbox.path(name)).collect();
    let cache = Cache::new(sandbox.path("cache"));
    Documents::read(&files, None, &tokenizer(sandbox), &cache).unwrap().ids().into()
}

#[test]
fn a_text_that_is_read_in_pieces_has_the_ids_of_the_whole() {
    let sandbox = sandbox();
    // Mostly white space, so that pieces end inside runs of it.
    let parts = [" ", " ", "\n", "\n", "  \n", "é", "cat's", "12", "\u{a0}"];
    let text: String = (0..4_500_000).map(|at| parts[draw(1, at) as usize % parts.len()]).collect();
    assert!(text.len() > 8 << 20);
    sandbox.write("long.txt", &text);
    assert!(ids(&sandbox, &["long.txt"]) == tokenizer(&sandbox).ids(&text).unwrap());
}

#[test]
fn documents_are_joined_by_the_end_token_in_every_kind_of_file() {
    let sandbox = sandbox();
    let [first, second] = ["a b\n\n", " c"].map(|text| tokenizer(&sandbox).ids(text).unwrap());
    let expected = [first, vec![END], second].concat();
    sandbox.write("two/1.txt", "\u{feff}a b\r\n\r\n");
    sandbox.write("two/2.txt", "");
    sandbox.write("two/3.txt", " c");
    sandbox.write("two.jsonl", "{\"Text\": \"a b\\n\\n\"}\r\n\r\n{\"text\": \" c\", \"id\": 2}");
    sandbox.write("two.csv", "id,text\n1,\"a b\n\n\"\n2,\" c\"\n");
    sandbox.write("two.parquet", text_column(&["a b\n\n", " c"]));
    for files in [
        &["two/1.txt", "two/2.txt", "two/3.txt"][..],
        &["two.jsonl"],
        &["two.csv"],
        &["two.parquet"],
    ] {
        assert_eq!(ids(&sandbox, files), expected, "{files:?}");
    }
    // The end token is a target like any other.
    let result = sandbox.run(&format!("eval gpt2 model=base data=two {ON_THE_CPU}"));
    assert_eq!(result["tokens"], expected.len() - 1);
}

#[test]
fn wikitext_has_the_same_ids_as_text_and_as_parquet() {
    let sandbox = sandbox();
    sandbox.write("wiki.test.raw", " \n = a = \n \n b c \n \n");
    sandbox.write("test.parquet", text_column(&["", " = a = \n", "", " b c \n", ""]));
    assert_eq!(ids(&sandbox, &["test.parquet"]), ids(&sandbox, &["wiki.test.raw"]));
}

#[test]
fn a_folder_is_read_to_its_depth_and_no_other_split_is_trained_on() {
    let sandbox = Sandbox::new();
    let names = [
        "plain/2024/b.TXT",
        "plain/a.rst",
        "plain/test-results.md",
        "plain/._a.txt",
        "plain/held.txt",
        "plain/dev.txt",
        "plain/test/c.txt",
        "plain/picture.png",
        "hub/README.md",
        "hub/data/train-00000-of-00001-a09b.parquet",
        "hub/data/train2.jsonl",
        "hub/data/validation-0.jsonl",
        "plain/run/config.toml",
        "plain/run/metrics.jsonl",
    ];
    names.iter().for_each(|name| sandbox.write(name, "a"));
    let held = sandbox.path("plain/2024/../held.txt");
    let cases: [(_, _, &[usize]); 6] = [
        ("plain", Split::Train, &[0, 1, 2]),
        ("plain", Split::Valid, &[5]),
        ("plain", Split::Test, &[6]),
        ("hub", Split::Train, &[9, 10]),
        ("hub", Split::Valid, &[11]),
        ("hub", Split::Test, &[]),
    ];
    for (folder, split, expected) in cases {
        let expected: Vec<_> = expected.iter().map(|&at| sandbox.path(names[at])).collect();
        assert_eq!(text_files(&sandbox.path(folder), split, Some(&held)).unwrap(), expected);
    }
}
