//! Which of a folder's text files belong to which split.

use std::path::{Path, PathBuf};

use kiln_hub::{Error, Result, note};
use walkdir::{DirEntry, WalkDir};

use crate::read::extension;
use crate::{Split, split_files};

const EXTENSIONS: [&str; 10] =
    ["txt", "md", "rst", "raw", "tokens", "jsonl", "ndjson", "parquet", "csv", "tsv"];

/// The split that a file or folder is named for: `train`, `dev.txt`, `test2.csv`, `wiki.valid.raw` or
/// `validation-00000-of-00001.parquet`, but not `test-results.txt`.
fn named_split(name: &str) -> Option<Split> {
    let name = name.to_lowercase();
    let name = name.trim_start_matches("wiki.");
    let (word, rest) = name.split_at(name.find(|c: char| !c.is_alphabetic()).unwrap_or(name.len()));
    let split = match word {
        "train" | "training" => Split::Train,
        "dev" | "val" | "valid" | "validation" => Split::Valid,
        "test" => Split::Test,
        _ => return None,
    };
    let goes_on = rest
        .strip_prefix(['-', '_', ' '])
        .is_some_and(|more| more.starts_with(char::is_alphabetic));
    (!goes_on).then_some(split)
}

/// The text files of `split` in and below `folder`, in the order of their paths. If none is named for
/// training, that split has all that are named for no other. `valid` is never trained on.
pub fn text_files(folder: &Path, split: Split, valid: Option<&Path>) -> Result<Vec<PathBuf>> {
    // For its refusal of a set of shards with a gap.
    split_files(folder, split)?;
    // A run's folder may be inside its data's.
    let is_run =
        |path: &Path| ["config.toml", "metrics.jsonl"].iter().all(|name| path.join(name).exists());
    let is_shown = |entry: &DirEntry| {
        let is_hidden = entry.file_name().to_string_lossy().starts_with('.');
        entry.depth() == 0 || !(is_hidden || (entry.file_type().is_dir() && is_run(entry.path())))
    };
    let valid = valid.and_then(|path| path.canonicalize().ok());
    let (mut own, mut unnamed, mut left_out) = (Vec::new(), Vec::new(), Vec::new());
    for entry in WalkDir::new(folder)
        .follow_links(true)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(is_shown)
    {
        let entry = entry.map_err(|cause| Error::reading(folder, cause))?;
        if !entry.file_type().is_file()
            || (valid.is_some() && entry.path().canonicalize().ok() == valid)
        {
            continue;
        }
        let named = entry
            .path()
            .iter()
            .rev()
            .take(entry.depth())
            .find_map(|part| named_split(part.to_str()?));
        let ending = extension(entry.path());
        let is_text =
            EXTENSIONS.contains(&ending.as_str()) || (ending == "json" && named.is_some());
        match named {
            _ if !is_text => left_out.push(entry.into_path()),
            None => unnamed.push(entry.into_path()),
            Some(named) if named == split => own.push(entry.into_path()),
            Some(_) => {}
        }
    }
    if split == Split::Train {
        if own.is_empty() {
            own = unnamed
        } else {
            left_out.extend(unnamed)
        }
        if !left_out.is_empty() {
            let (count, some) = (left_out.len(), &left_out[..left_out.len().min(5)]);
            note!(
                "data: {count} files are left out, since they are not text or not named for a split, such as {some:?}"
            );
        }
    }
    Ok(own)
}
