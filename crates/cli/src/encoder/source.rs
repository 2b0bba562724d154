//! Finds a task's files from its settings.

use std::path::PathBuf;

use kiln_datasets::{Columns, Examples, Glue, Split, split_table, text_files};
use kiln_hub::{Error, Result, refuse};

use super::Settings;

/// The files of one set of a split. MNLI has two, and the name of the second is `_mismatched`.
pub struct Set {
    pub name: &'static str,
    pub files: Vec<PathBuf>,
}

pub struct Source<'a> {
    settings: &'a Settings,
    pub glue: Option<Glue>,
}

impl<'a> Source<'a> {
    pub fn new(settings: &'a Settings) -> Result<Self> {
        settings.check_paths()?;
        let glue = Glue::named(&settings.task);
        if glue.is_none() && settings.data.is_none() {
            let what = if settings.task == "mlm" {
                "a text file, or a folder of them"
            } else {
                "a CSV, TSV, JSON Lines or parquet file"
            };
            refuse!("{} has no data of its own. Add data=PATH, with {what}.", settings.task);
        }
        Ok(Self { settings, glue })
    }

    pub fn is_one_file(&self) -> bool {
        self.settings.data.as_ref().is_some_and(|path| !path.is_dir())
    }

    /// The sets of `split` that there are. One file as `data` is the training split.
    pub fn sets(&self, split: Split) -> Result<Vec<Set>> {
        let only = |file: &PathBuf| Ok(vec![Set { name: "", files: vec![file.clone()] }]);
        match (&self.settings.valid, &self.settings.data) {
            (Some(valid), _) if split == Split::Valid => return only(valid),
            (_, Some(file)) if self.is_one_file() => {
                return if split == Split::Train { only(file) } else { Ok(Vec::new()) };
            }
            _ => {}
        }
        let mut sets = Vec::new();
        for &name in self.glue.map_or(&[""][..], |glue| glue.sets(split)) {
            let files = match (&self.settings.data, self.glue) {
                (Some(folder), Some(glue)) => {
                    Vec::from_iter(split_table(&glue.within(folder)?, split, name)?)
                }
                (Some(folder), None) if self.settings.task == "mlm" => {
                    text_files(folder, split, self.settings.valid.as_deref())?
                }
                (Some(folder), None) => Vec::from_iter(split_table(folder, split, name)?),
                (None, glue) => {
                    Vec::from_iter(glue.map(|glue| glue.download(split, name)).transpose()?)
                }
            };
            sets.extend((!files.is_empty()).then_some(Set { name, files }));
        }
        Ok(sets)
    }

    pub fn training(&self) -> Result<Vec<PathBuf>> {
        self.sets(Split::Train)?.pop().map(|set| set.files).ok_or_else(|| self.lacks(Split::Train))
    }

    pub fn lacks(&self, split: Split) -> Error {
        let names = if self.settings.task == "mlm" {
            format!("{split}.txt")
        } else {
            format!("{split}.tsv, .csv, .jsonl or .parquet")
        };
        Error::Input(match self.settings.data.as_ref().filter(|_| !self.is_one_file()) {
            Some(folder) => format!(
                "data: {} has no {split} split. Put {names} there, or name one file.",
                folder.display()
            ),
            None => format!(
                "the data is one file, with no {split} split. Pass data=FILE to score a whole file."
            ),
        })
    }

    /// The columns that the settings name. GLUE's are always found by their own names, which differ
    /// between its two formats.
    pub fn columns(&self) -> Columns {
        let Settings { text, text_pair, label, .. } = self.settings.clone();
        Columns { text, text_pair, label: label.unwrap_or_default() }
    }

    pub fn examples(&self, files: &[PathBuf], columns: &Columns) -> Result<Examples> {
        let examples = Examples::read(&files[0], columns, self.glue, true)?;
        if let Some(glue) =
            self.glue.filter(|glue| glue.is_paired != examples.columns.text_pair.is_some())
        {
            let wanted = if glue.is_paired { "pairs of texts" } else { "single texts" };
            refuse!(
                "{} does not have {wanted}, as {} does. Check the recipe and the path, or use the recipe classify.",
                files[0].display(),
                glue.title
            );
        }
        Ok(examples)
    }
}
