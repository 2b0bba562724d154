//! The readers of tables, on generated and on damaged files. `PROPTEST_CASES` sets how many.

use std::path::Path;

use kiln_datasets::{Columns, Examples, Labels};
use kiln_hub::{Error, Result};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

const SAMPLES: [(&str, &str); 5] = [
    ("csv", "Reviews\n\ntext,label\n\"a, \"\"b\"\"\nc\",yes\né,no\n"),
    ("tsv", "sentence1\tsentence2\tscore\r\n\"a\tb\t1,5\r\nc\td\t2,25\r\n"),
    ("csv", "text;tags\na;['x', 'y']\nb;[]\nc;x|z\n"),
    ("jsonl", "{\"text\":\"a\",\"label\":[\"x\"]}\n{\"text\":null,\"label\":[\"y\"]}\n"),
    ("txt", "one line\n\nanother\n"),
];

fn read(path: &Path, bytes: &[u8]) -> Result<Examples> {
    std::fs::write(path, bytes).unwrap();
    Examples::read(path, &Columns::default(), None, true)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_damaged_table_is_read_or_refused_as_input(
        (ending, sample) in select(&SAMPLES[..]),
        edits in vec((any::<Index>(), prop_oneof![any::<u8>(), select(&b"\"\n\r\t,;|[]{}' 1.-"[..])], 0..3usize), 1..6),
    ) {
        let mut bytes = sample.as_bytes().to_vec();
        for (place, byte, removed) in edits {
            let at = place.index(bytes.len());
            bytes.splice(at..bytes.len().min(at + removed), [byte]);
        }
        let folder = tempfile::tempdir().unwrap();
        let outcome = read(&folder.path().join("table").with_extension(ending), &bytes).and_then(|examples| {
            let labels = Labels::of(&examples, None)?;
            Ok((examples.texts().len() * labels.width(), labels.values(&examples)?))
        });
        match outcome {
            Ok((count, values)) => prop_assert!(values.len() == count && values.iter().all(|value| value.is_finite())),
            Err(error) => prop_assert!(matches!(error, Error::Input(_)), "{error}"),
        }
    }

    #[test]
    fn what_a_spreadsheet_saves_is_read_back_row_for_row(
        texts in vec("[a-cé,;|\t\"\n ']{0,8}", 1..6),
        separator in select(&b",;\t"[..]),
        title in select(&["", "Reviews of 2026\n", "Reviews\n\n"][..]),
        (has_crlf, is_utf16) in any::<(bool, bool)>(),
    ) {
        let mut table = csv::WriterBuilder::new().delimiter(separator).from_writer(title.as_bytes().to_vec());
        table.write_record(["Text", "LABEL"]).unwrap();
        texts.iter().for_each(|text| table.write_record([text, "x"]).unwrap());
        let text = String::from_utf8(table.into_inner().unwrap()).unwrap();
        let text = format!("\u{feff}{}", text.replace('\n', if has_crlf { "\r\n" } else { "\n" }));
        let bytes = if is_utf16 { text.encode_utf16().flat_map(u16::to_le_bytes).collect() } else { text.into_bytes() };
        let folder = tempfile::tempdir().unwrap();
        let examples = read(&folder.path().join("table.csv"), &bytes).unwrap();
        prop_assert_eq!(Vec::from_iter(examples.texts().into_iter().map(|(text, _)| text)), texts);
    }
}

#[test]
fn a_cell_over_the_limit_is_refused_by_its_line() {
    let (folder, table) = (
        tempfile::tempdir().unwrap(),
        format!("text,label\na,1\n{},0\n", "a".repeat((16 << 20) + 1)),
    );
    let error = read(&folder.path().join("long.csv"), table.as_bytes()).err().unwrap();
    assert!(error.to_string().contains("long.csv, line 3: a cell is over the limit of 16 MiB"));
}

#[test]
fn spellings_decimal_commas_and_totals_are_not_misread() {
    let folder = tempfile::tempdir().unwrap();
    let values = |table: &str| {
        let examples = read(&folder.path().join("table.csv"), table.as_bytes())?;
        Labels::of(&examples, None)?.values(&examples)
    };
    let spellings = "text,label\na,café\nb,cafe\u{301}\nc,Café.\nd,ｔｅａ\ne,tea\n";
    assert_eq!(values(spellings).unwrap(), [0.0, 0.0, 0.0, 1.0, 1.0]);
    assert_eq!(values("text;score\na;1,5\nb;2\n").unwrap(), [1.5, 2.0]);
    assert_eq!(values("text;label\na;1,5\nb;2,0625\n").unwrap(), [1.5, 2.0625]);
    assert_eq!(values("text,score\na,1.5\nb,2\nc,3.5\n").unwrap(), [1.5, 2.0, 3.5]);
    for table in ["text,score\na,1.5\nb,2\nTotal,3.5\n", "text,label\na,1\nb,0\nc,1\n,2\n"] {
        assert!(values(table).unwrap_err().to_string().contains("the sum of the rows above"));
    }
}
