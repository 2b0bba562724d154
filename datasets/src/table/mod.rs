//! Some columns of a CSV, TSV, JSON Lines or parquet file.

mod delimited;
mod records;

use std::path::{Path, PathBuf};

use kiln_hub::{Error, Result, refuse};

/// Texts are held in memory, so a larger file is refused before it is read.
const LARGEST_FILE: u64 = 8 << 30;
/// A text is tokenized whole, which takes about a hundred times its size.
const LARGEST_CELL: usize = 16 << 20;

/// One value. A missing one is an empty text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Cell {
    Text(String),
    List(Vec<String>),
}

pub(crate) struct Row {
    /// The line on which it starts; in parquet and in a JSON array, its number.
    pub(crate) line: u64,
    pub(crate) cells: Vec<Cell>,
}

/// What a reader needs to know before it has found the header.
pub(crate) struct Hints<'a> {
    /// A line that has one of these names is the header.
    pub(crate) is_known: &'a dyn Fn(&str) -> bool,
    /// Whether a quotation mark between tabs is always plain text.
    pub(crate) is_glue: bool,
    /// The columns of a file that turns out to have no header.
    pub(crate) headless: Option<&'a [&'a str]>,
}

/// Picks columns, by their place in a header.
pub(crate) type Choose<'a> = &'a mut dyn FnMut(&[String]) -> Result<Vec<usize>>;

pub(crate) struct Table {
    pub(crate) path: PathBuf,
    /// `line` or `row`.
    pub(crate) counts: &'static str,
    pub(crate) rows: Vec<Row>,
}

impl Table {
    pub(crate) fn read(path: &Path, hints: &Hints, choose: Choose) -> Result<Self> {
        let bytes = path.metadata().map_err(|cause| Error::reading(path, cause))?.len();
        if bytes > LARGEST_FILE {
            refuse!("{} is over the limit of 8 GiB for a table. Use a part of it.", path.display());
        }
        let extension = crate::read::extension(path);
        let (counts, rows) = match extension.as_str() {
            "parquet" => ("row", records::parquet(path, choose)?),
            "xls" | "xlsx" | "ods" => {
                refuse!("{} is a spreadsheet. Save it as CSV.", path.display())
            }
            _ => {
                let text = kiln_hub::files::read_long_text(path)?;
                if ["json", "jsonl", "ndjson"].contains(&extension.as_str())
                    || text.starts_with("{\"")
                {
                    records::json(&text, path, choose)?
                } else {
                    ("line", delimited::read(&text, path, extension == "txt", hints, choose)?)
                }
            }
        };
        if rows.is_empty() {
            refuse!("{} has no rows. Check the path.", path.display());
        }
        let is_long = |cell: &Cell| matches!(cell, Cell::Text(text) if text.len() > LARGEST_CELL);
        if let Some(Row { line, .. }) = rows.iter().find(|row| row.cells.iter().any(is_long)) {
            refuse!(
                "{}, {counts} {line}: a cell is over the limit of 16 MiB. Split it into several rows.",
                path.display()
            );
        }
        Ok(Self { path: path.into(), counts, rows })
    }
}
