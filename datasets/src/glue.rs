//! The tasks of GLUE (Wang et al. 2018): their labels, and where their splits are.

use std::path::{Path, PathBuf};

use kiln_hub::{Error, Repository, Result};

use crate::examples::plain;
use crate::wikitext::entries;
use crate::{Kind, Labels, Split};

const REPOSITORY: &str = "nyu-mll/glue";
const REVISION: &str = "bcdcba79d07bc864c1c254ccfcedcce55bcc9a8c";

/// One task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Glue {
    /// As the hub has it.
    pub name: &'static str,
    /// As the official archive and a submission have it.
    pub title: &'static str,
    /// In the hub's order; none for the regression.
    classes: &'static [&'static str],
    /// Whether its examples are pairs of texts.
    pub is_paired: bool,
}

const fn task(
    name: &'static str,
    title: &'static str,
    classes: &'static [&'static str],
    is_paired: bool,
) -> Glue {
    Glue { name, title, classes, is_paired }
}

const TASKS: [Glue; 9] = [
    task("cola", "CoLA", &["unacceptable", "acceptable"], false),
    task("sst2", "SST-2", &["negative", "positive"], false),
    task("mrpc", "MRPC", &["not_equivalent", "equivalent"], true),
    task("stsb", "STS-B", &[], true),
    task("qqp", "QQP", &["not_duplicate", "duplicate"], true),
    task("mnli", "MNLI", &["entailment", "neutral", "contradiction"], true),
    task("qnli", "QNLI", &["entailment", "not_entailment"], true),
    task("rte", "RTE", &["entailment", "not_entailment"], true),
    task("wnli", "WNLI", &["not_entailment", "entailment"], true),
];

impl Glue {
    /// The task of this name, as the hub has it.
    pub fn named(name: &str) -> Option<Self> {
        TASKS.into_iter().find(|task| task.name == name)
    }

    /// Its labels, in the hub's order.
    pub fn labels(self) -> Result<Labels> {
        match self.classes {
            [] => Labels::new(Kind::Regression, vec!["similarity".into()]),
            names => Labels::new(Kind::Single, names.iter().map(|&name| name.into()).collect()),
        }
    }

    pub(crate) fn headless_columns(self) -> Option<&'static [&'static str]> {
        (self.name == "cola").then_some(&["source", "label", "mark", "sentence"])
    }

    /// The sets of `split`, by the ends of their files' names. The first is the main one.
    pub fn sets(self, split: Split) -> &'static [&'static str] {
        if self.name == "mnli" && split != Split::Train {
            &["_matched", "_mismatched"]
        } else {
            &[""]
        }
    }

    /// The subfolder of `folder` that is named after this task, or else `folder` itself.
    pub fn within(self, folder: &Path) -> Result<PathBuf> {
        let own = entries(folder)?
            .into_iter()
            .find(|(name, path)| plain(name) == self.name && path.is_dir());
        Ok(own.map_or_else(|| folder.into(), |(_, path)| path))
    }

    /// The hub's parquet file of a set, downloaded unless it is cached.
    pub fn download(self, split: Split, set: &str) -> Result<PathBuf> {
        let file = format!("{}/{}{set}-00000-of-00001.parquet", self.name, split.hub_name());
        let fetched = Repository::dataset(REPOSITORY, REVISION).required(&file);
        fetched.map_err(|cause| {
            Error::Failure(format!("{cause}\nTo use a copy of {}, pass data=FOLDER, where FOLDER holds the official TSV files or the hub's parquet files.", self.title))
        })
    }

    /// What a submission says of an example whose class is `class`.
    pub fn submitted(self, class: usize) -> String {
        if ["mnli", "qnli", "rte"].contains(&self.name) {
            self.classes[class].into()
        } else {
            class.to_string()
        }
    }
}

/// The table of `split` in `folder`, named in any letter case: `dev_matched.tsv` for the `set`
/// `_matched`, `validation.csv`, `train-00000-of-00001.parquet` and their like.
pub fn split_table(folder: &Path, split: Split, set: &str) -> Result<Option<PathBuf>> {
    let stems: &[&str] = match split {
        Split::Train => &["train"],
        Split::Valid => &["dev", "valid", "validation", "val"],
        Split::Test => &["test"],
    };
    let endings = [".tsv", ".csv", ".jsonl", ".json", ".parquet", "-00000-of-00001.parquet"];
    let names = stems.iter().flat_map(|stem| endings.map(|ending| format!("{stem}{set}{ending}")));
    // MRPC's test labels are in this file alone.
    let labelled = (split == Split::Test).then(|| "msr_paraphrase_test.txt".to_owned());
    let files = entries(folder)?;
    let find = |wanted: String| {
        files.iter().find(|(name, _)| *name == wanted).map(|(_, path)| path.clone())
    };
    Ok(labelled.into_iter().chain(names).find_map(find))
}
