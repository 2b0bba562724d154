//! Text and parquet files as pieces of text that end between words.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use indicatif::ProgressBar;
use kiln_hub::{Error, Result, files, refuse};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::Type;

/// The size of a piece, and so the limit on the length of a word. Lines have no limit.
const PIECE_BYTES: usize = 4 << 20;

/// In lower case.
pub(crate) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Hands the file's text to `take` in order. Every line ends in `\n`, the last one too.
/// A row of parquet's `text` column is a line; an empty or null one is a blank line.
pub(crate) fn read_pieces(
    path: &Path,
    bar: &ProgressBar,
    mut take: impl FnMut(String) -> Result<()>,
) -> Result<()> {
    let mut rest = String::new();
    if extension(path) == "parquet" {
        parquet_texts(path, "text", bar, |line| {
            let line = with_plain_line_ends(line);
            rest.extend([line.strip_suffix('\n').unwrap_or(&line), "\n"]);
            if rest.len() >= PIECE_BYTES { take(std::mem::take(&mut rest)) } else { Ok(()) }
        })?;
    } else {
        read_exactly(path, bar, |piece| {
            rest = if piece.ends_with('\n') { "" } else { "\n" }.into();
            take(piece)
        })?;
    }
    take(rest)
}

/// Hands a text file to `take` in order, with plain line ends and nothing added. No piece is empty.
pub(crate) fn read_exactly(
    path: &Path,
    bar: &ProgressBar,
    take: impl FnMut(String) -> Result<()>,
) -> Result<()> {
    let file = File::open(path).map_err(|cause| Error::reading(path, cause))?;
    read_text(files::decoded(bar.wrap_read(file)), path, PIECE_BYTES, take)
}

pub(crate) fn with_plain_line_ends(text: &str) -> String {
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.into() }
}

fn read_text(
    mut reader: impl Read,
    path: &Path,
    size: usize,
    mut take: impl FnMut(String) -> Result<()>,
) -> Result<()> {
    let (mut bytes, mut lines) = (Vec::new(), 0);
    loop {
        let read = (&mut reader).take(size as u64).read_to_end(&mut bytes);
        let is_last = read.map_err(|cause| Error::reading(path, cause))? < size;
        // A `\r` at the very end may be half of a line end.
        let searched = bytes.strip_suffix(b"\r").unwrap_or(&bytes);
        let end = match searched.iter().rposition(u8::is_ascii_whitespace) {
            _ if is_last => bytes.len(),
            Some(space) => space + 1,
            None => refuse!(
                "{}, line {}: a word is over the limit of {} MiB. Put spaces between words.",
                path.display(),
                lines + 1,
                size >> 20
            ),
        };
        let piece = with_plain_line_ends(files::as_text(&bytes[..end], path, lines)?);
        lines += piece.bytes().filter(|&byte| byte == b'\n').count() as u64;
        if !piece.is_empty() {
            take(piece)?;
        }
        if is_last {
            return Ok(());
        }
        bytes.drain(..end);
    }
}

/// Hands each row of the column `name` to `take`. A null one is empty.
pub(crate) fn parquet_texts(
    path: &Path,
    name: &str,
    bar: &ProgressBar,
    mut take: impl FnMut(&str) -> Result<()>,
) -> Result<()> {
    let file = File::open(path).map_err(|cause| Error::reading(path, cause))?;
    let damaged = |cause| Error::damaged(path, cause);
    let reader = SerializedFileReader::new(file).map_err(damaged)?;
    let schema = reader.metadata().file_metadata().schema();
    let Some(column) =
        schema.get_fields().iter().find(|field| field.name().eq_ignore_ascii_case(name))
    else {
        let names: Vec<_> = schema.get_fields().iter().map(|field| field.name()).collect();
        refuse!(
            "{} has the columns {names:?}. Name the one that holds the text {name:?}.",
            path.display()
        );
    };
    let only_text = Type::group_type_builder(schema.name())
        .with_fields(vec![column.clone()])
        .build()
        .map_err(damaged)?;

    for group in 0..reader.num_row_groups() {
        let group = reader.get_row_group(group).map_err(damaged)?;
        for row in group.get_row_iter(Some(only_text.clone())).map_err(damaged)? {
            match row.map_err(damaged)?.get_column_iter().next() {
                Some((_, Field::Str(text))) => take(text)?,
                Some((_, Field::Null)) => take("")?,
                _ => refuse!(
                    "{}: the text column does not hold strings. Store it as UTF-8 text.",
                    path.display()
                ),
            }
        }
        bar.inc(group.metadata().compressed_size() as u64);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn pieces_join_to_the_text_and_cut_no_word(text in "([aé]{0,3}(\r\n|\n|\r| )){0,30}a?", size in 8..20usize) {
            let mut pieces = Vec::new();
            read_text(text.as_bytes(), Path::new("text"), size, |piece| {
                pieces.push(piece);
                Ok(())
            })
            .unwrap();
            prop_assert_eq!(pieces.concat(), with_plain_line_ends(&text));
            prop_assert!(pieces.iter().rev().skip(1).all(|piece| !piece.ends_with(['a', 'é'])));
        }
    }
}
