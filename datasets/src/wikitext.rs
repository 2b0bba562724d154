//! Where WikiText's splits are: in a folder, or on the hub.

use std::fmt;
use std::path::{Path, PathBuf};

use kiln_hub::{Error, Repository, Result, refuse};

const REPOSITORY: &str = "Salesforce/wikitext";
const REVISION: &str = "b08601e04326c79dfdd32d625aee71d232d685c3";

/// A part of a data set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// Trained on.
    Train,
    /// Scored during training.
    Valid,
    /// Scored at the end.
    Test,
}

impl Split {
    pub(crate) fn hub_name(self) -> String {
        if self == Self::Valid { "validation".into() } else { self.to_string() }
    }
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Train => "train",
            Self::Valid => "valid",
            Self::Test => "test",
        })
    }
}

/// The corpora of Merity et al. (2016).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WikiText {
    /// 2 million training tokens.
    Two,
    /// 103 million training tokens.
    HundredAndThree,
    /// The first with no word replaced by `<unk>`.
    TwoRaw,
    /// The second likewise.
    HundredAndThreeRaw,
}

impl WikiText {
    /// The folder that the official archive unpacks to.
    fn name(self) -> &'static str {
        match self {
            Self::Two => "wikitext-2",
            Self::HundredAndThree => "wikitext-103",
            Self::TwoRaw => "wikitext-2-raw",
            Self::HundredAndThreeRaw => "wikitext-103-raw",
        }
    }

    /// The hub's parquet files of `split`, downloaded unless they are cached.
    pub fn download(self, split: Split) -> Result<Vec<PathBuf>> {
        let shards = if matches!(self, Self::HundredAndThree | Self::HundredAndThreeRaw)
            && split == Split::Train
        {
            2
        } else {
            1
        };
        let repository = Repository::dataset(REPOSITORY, REVISION);
        let ending = if self.name().ends_with("raw") { "raw" } else { "tokens" };
        let fetch = |shard| {
            let file = format!("{}-v1/{}", self.name(), shard_name(split, shard, shards));
            repository.required(&file)
        };
        (0..shards).map(fetch).collect::<Result<_>>().map_err(|cause| {
            Error::Failure(format!(
                "{cause}\nTo use a copy of {}, pass data=FOLDER, where FOLDER holds wiki.train.{ending}, \
                 wiki.valid.{ending} and wiki.test.{ending}, or the hub's parquet files.",
                self.name()
            ))
        })
    }

    /// The subfolder of `folder` that is named after this corpus, or else `folder` itself.
    pub fn within(self, folder: &Path) -> PathBuf {
        let named =
            [self.name().to_owned(), format!("{}-v1", self.name())].map(|name| folder.join(name));
        named.into_iter().find(|path| path.is_dir()).unwrap_or_else(|| folder.into())
    }
}

fn shard_name(split: Split, shard: usize, shards: usize) -> String {
    format!("{}-{shard:05}-of-{shards:05}.parquet", split.hub_name())
}

/// What is in `folder`, sorted by its name in lower case.
pub(crate) fn entries(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let entries =
        std::fs::read_dir(folder).and_then(|entries| entries.collect::<Result<Vec<_>, _>>());
    let mut files: Vec<_> = (entries.map_err(|cause| Error::reading(folder, cause))?.iter())
        .map(|entry| (entry.file_name().to_string_lossy().to_lowercase(), entry.path()))
        .collect();
    files.sort();
    Ok(files)
}

/// The files of `split` in `folder`, named in any letter case: `wiki.train.tokens`, or `train.txt`,
/// or all of `train-00000-of-00002.parquet` and its like. Empty if there are none.
pub fn split_files(folder: &Path, split: Split) -> Result<Vec<PathBuf>> {
    let files = entries(folder)?;
    let find =
        |wanted: &str| files.iter().find(|(name, _)| name == wanted).map(|(_, path)| path.clone());

    let hub_name = split.hub_name();
    let whole = [
        format!("wiki.{split}.tokens"),
        format!("wiki.{split}.raw"),
        format!("{split}.txt"),
        format!("{hub_name}.txt"),
    ];
    if let Some(path) = whole.iter().find_map(|name| find(name)) {
        return Ok(vec![path]);
    }
    let shards = files.iter().find_map(|(name, _)| {
        let numbers = name.strip_prefix(&format!("{hub_name}-"))?.strip_suffix(".parquet")?;
        numbers.split_once("-of-")?.1.parse().ok()
    });
    let shards = shards.unwrap_or(0);
    (0..shards)
        .map(|shard| match find(&shard_name(split, shard, shards)) {
            Some(path) => Ok(path),
            None => refuse!(
                "{} lacks {}. Copy it there.",
                folder.display(),
                shard_name(split, shard, shards)
            ),
        })
        .collect()
}
