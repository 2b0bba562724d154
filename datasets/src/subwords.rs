//! Plain text as one stream of subword ids.

use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use kiln_hub::{Result, Tokenizer};

use crate::read::read_pieces;
use crate::wikitext::{Split, entries, split_files};

/// The ids of all lines of `files`, in order, with no special tokens.
pub fn subwords(files: &[PathBuf], tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let bar = ProgressBar::new(
        files.iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum(),
    );
    let mut ids = Vec::new();
    for file in files {
        read_pieces(file, &bar, |piece| {
            let lines: Vec<_> = piece.lines().filter(|line| !line.trim().is_empty()).collect();
            tokenizer.extend(&mut ids, &lines)
        })?;
    }
    bar.finish_and_clear();
    Ok(ids)
}

/// The `.txt` and `.md` files in `folder`, by name, but for those of a validation or test split.
pub fn text_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let is_text = |name: &str| name.ends_with(".txt") || name.ends_with(".md");
    let others = [split_files(folder, Split::Valid)?, split_files(folder, Split::Test)?].concat();
    let files =
        entries(folder)?.into_iter().filter(|(name, path)| is_text(name) && !others.contains(path));
    Ok(files.map(|(_, path)| path).collect())
}

/// A hash of `ids`.
pub fn fingerprint(ids: &[u32]) -> String {
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(ids)))
}
