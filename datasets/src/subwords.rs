//! Plain text as one stream of subword ids.

use std::path::PathBuf;

use indicatif::ProgressBar;
use kiln_hub::{Result, Tokenizer};

use crate::read::{extension, read_pieces};
use crate::{Columns, Examples};

/// The ids of all lines of `files`, in order, with no special tokens. A table gives the texts in
/// its `columns`.
pub fn subwords(files: &[PathBuf], columns: &Columns, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let bar = ProgressBar::new(
        files.iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum(),
    );
    let mut ids = Vec::new();
    for file in files {
        let extension = extension(file);
        // Parquet with a column `text` streams, and so has no limit on its size.
        if ["csv", "tsv", "json", "jsonl", "ndjson"].contains(&extension.as_str())
            || (extension == "parquet" && columns.text.is_some())
        {
            let examples = Examples::read(file, columns, None, false)?;
            let texts = examples
                .texts()
                .into_iter()
                .flat_map(|(first, second)| [first].into_iter().chain(second));
            tokenizer.extend(&mut ids, &texts.collect::<Vec<_>>())?;
            continue;
        }
        read_pieces(file, &bar, |piece| {
            let lines: Vec<_> = piece.lines().filter(|line| !line.trim().is_empty()).collect();
            tokenizer.extend(&mut ids, &lines)
        })?;
    }
    bar.finish_and_clear();
    Ok(ids)
}

/// A hash of `ids`.
pub fn fingerprint(ids: &[u32]) -> String {
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(ids)))
}
