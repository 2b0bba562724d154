//! Texts and their labels, from the columns of a table.

use std::path::Path;

use kiln_hub::{Error, Result, refuse};

use crate::table::{Cell, Hints, Table};
use crate::{Glue, Labels};

/// In order of preference, as [`plain`] writes them.
const PAIRS: [[&str; 2]; 9] = [
    ["sentence1", "sentence2"],
    ["premise", "hypothesis"],
    ["question1", "question2"],
    ["1string", "2string"],
    ["text1", "text2"],
    ["texta", "textb"],
    ["text", "textpair"],
    ["sentencea", "sentenceb"],
    ["question", "sentence"],
];
const TEXTS: [&str; 9] = [
    "text",
    "sentence",
    "review",
    "comment",
    "commenttext",
    "content",
    "message",
    "tweet",
    "document",
];
const LABELS: [&str; 11] = [
    "label",
    "labels",
    "goldlabel",
    "isduplicate",
    "target",
    "class",
    "category",
    "sentiment",
    "tags",
    "quality",
    "score",
];

/// `name` without what varies between spellings: letter case, spaces and punctuation.
pub(crate) fn plain(name: &str) -> String {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Which columns to read. Those left unset are found by their names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Columns {
    /// The text, or the first of a pair.
    pub text: Option<String>,
    /// The second text of a pair.
    pub text_pair: Option<String>,
    /// One column of labels, or a column of 0 and 1 for each label.
    pub label: Vec<String>,
}

impl Columns {
    /// The places of the texts in `header`, and of the labels, if it has any.
    fn find(&self, header: &[String], path: &Path) -> Result<[Vec<usize>; 2]> {
        let lacks = |what: String, key: &str| {
            Error::Input(format!(
                "{} has {what}. Its columns are {header:?}. Choose one with {key}=NAME.",
                path.display()
            ))
        };
        let like = |name: &str| header.iter().position(|column| plain(column) == name);
        let given = |name: &String, key| {
            let exact = header.iter().position(|column| column == name);
            exact
                .or_else(|| like(&plain(name)))
                .ok_or_else(|| lacks(format!("no column {name:?}"), key))
        };
        let pair = PAIRS.iter().find_map(|[first, second]| Some(vec![like(first)?, like(second)?]));
        let single = || TEXTS.iter().find_map(|name| like(name)).map(|column| vec![column]);
        let mut texts = match &self.text {
            Some(name) => vec![given(name, "text")?],
            None => pair
                .or_else(single)
                .ok_or_else(|| lacks("no column that is plainly the text".into(), "text"))?,
        };
        if let Some(name) = &self.text_pair {
            texts = vec![texts[0], given(name, "text_pair")?];
        }
        let labels: Vec<_> = match &self.label[..] {
            [] => LABELS
                .iter()
                .filter_map(|name| like(name))
                .filter(|column| !texts.contains(column))
                .take(1)
                .collect(),
            names => names.iter().map(|name| given(name, "label")).collect::<Result<_>>()?,
        };
        if let Some(&column) = labels.iter().find(|column| texts.contains(column)) {
            refuse!(
                "{:?} is both the text and the label. Choose another column with label=NAME.",
                header[column]
            );
        }
        let is_repeated =
            |&&column: &&usize| header.iter().filter(|name| **name == header[column]).count() > 1;
        if let Some(&column) = texts.iter().chain(&labels).find(is_repeated) {
            refuse!("{} has two columns named {:?}. Rename one.", path.display(), header[column]);
        }
        Ok([texts, labels])
    }
}

/// The rows of a table, with their labels as they were written.
pub struct Examples {
    table: Table,
    /// How many of a row's cells are texts. The others are labels.
    texts: usize,
    /// The columns that were read.
    pub columns: Columns,
    header: Vec<String>,
}

impl Examples {
    /// Reads `path`. With `needs_labels` false, no column of labels is looked for.
    pub fn read(
        path: &Path,
        wanted: &Columns,
        glue: Option<Glue>,
        needs_labels: bool,
    ) -> Result<Self> {
        let given: Vec<_> = wanted
            .text
            .iter()
            .chain(&wanted.text_pair)
            .chain(&wanted.label)
            .map(|name| plain(name))
            .collect();
        let is_known = |name: &str| {
            let name = plain(name);
            given.contains(&name)
                || PAIRS.iter().flatten().chain(&TEXTS).chain(&LABELS).any(|known| *known == name)
        };
        let hints = Hints {
            is_known: &is_known,
            is_glue: glue.is_some(),
            headless: glue.and_then(Glue::headless_columns),
        };
        let wanted = Columns {
            label: if needs_labels { wanted.label.clone() } else { Vec::new() },
            ..wanted.clone()
        };
        let (mut columns, mut names) = (Columns::default(), Vec::new());
        let table = Table::read(path, &hints, &mut |header| {
            let [texts, mut labels] = wanted.find(header, path)?;
            labels.retain(|_| needs_labels);
            let name = |&column: &usize| header[column].clone();
            columns = Columns {
                text: texts.first().map(name),
                text_pair: texts.get(1).map(name),
                label: labels.iter().map(name).collect(),
            };
            names = header.into();
            Ok([texts, labels].concat())
        })?;
        let examples = Self {
            table,
            texts: 1 + usize::from(columns.text_pair.is_some()),
            columns,
            header: names,
        };
        let is_list = |cell: &Cell| matches!(cell, Cell::List(_));
        if let Some(row) = examples
            .table
            .rows
            .iter()
            .position(|row| row.cells[..examples.texts].iter().any(is_list))
        {
            refuse!("{}: the text is a list. Join it into one string.", examples.place(row));
        }
        Ok(examples)
    }

    /// The file.
    pub fn path(&self) -> &Path {
        &self.table.path
    }

    /// The line on which `row` starts; in parquet and in a JSON array, its number from 1.
    pub fn line(&self, row: usize) -> u64 {
        self.table.rows[row].line
    }

    /// The file and line of `row`, for a message.
    pub fn place(&self, row: usize) -> String {
        format!(
            "{}, {} {}",
            self.table.path.display(),
            self.table.counts,
            self.table.rows[row].line
        )
    }

    /// Each row's text, or pair of texts.
    pub fn texts(&self) -> Vec<(&str, Option<&str>)> {
        fn text(cell: &Cell) -> &str {
            if let Cell::Text(text) = cell { text } else { "" }
        }
        self.table
            .rows
            .iter()
            .map(|row| (text(&row.cells[0]), row.cells[1..self.texts].first().map(text)))
            .collect()
    }

    /// Each row's cells of labels.
    pub(crate) fn label_cells(&self) -> Result<impl Iterator<Item = &[Cell]> + Clone> {
        if self.columns.label.is_empty() {
            refuse!(
                "{} has no column that is plainly the label. Its columns are {:?}. Choose one with label=NAME.",
                self.table.path.display(),
                self.header
            );
        }
        Ok(self.table.rows.iter().map(|row| &row.cells[self.texts..]))
    }

    /// Whether there are labels. The hub's test sets have -1 or nothing in their place.
    pub fn is_labelled(&self, labels: &Labels) -> bool {
        let is_blank = |cell: &Cell| matches!(cell, Cell::Text(text) if text.is_empty() || (text.parse() == Ok(-1.0) && labels.index(text).is_none()));
        self.label_cells().is_ok_and(|mut rows| !rows.all(|cells| cells.iter().all(is_blank)))
    }
}
