//! Finds GPT-2's documents from its settings.

use std::path::PathBuf;

use indicatif::HumanCount;
use kiln_datasets::{Cache, Documents, Split, WikiText, text_files};
use kiln_hub::{Error, Result, Tokenizer, note, refuse};

use super::Settings;
use crate::settings::Dataset;

/// The files of `split`. One file as `data` is the training split.
fn files(settings: &Settings, split: Split) -> Result<Vec<PathBuf>> {
    let wikitext = match settings.dataset {
        Dataset::WikiText103 => WikiText::HundredAndThreeRaw,
        Dataset::WikiText2 => WikiText::TwoRaw,
        Dataset::Synthetic => refuse!(
            "dataset=synthetic is for Transformer-XL. Use wikitext-103, wikitext-2 or data=."
        ),
    };
    match (&settings.valid, &settings.data) {
        (Some(valid), _) if split == Split::Valid => Ok(vec![valid.clone()]),
        (_, None) => wikitext.download(split),
        (_, Some(file)) if !file.is_dir() => {
            Ok(Vec::from_iter((split == Split::Train).then(|| file.clone())))
        }
        (valid, Some(folder)) => text_files(&wikitext.within(folder), split, valid.as_deref()),
    }
}

pub fn documents(
    settings: &Settings,
    split: Split,
    tokenizer: &Tokenizer,
) -> Result<Option<Documents>> {
    let files = files(settings, split)?;
    if files.is_empty() {
        return Ok(None);
    }
    let documents =
        Documents::read(&files, settings.text.as_deref(), tokenizer, &Cache::of_user()?)?;
    note!("data: {} tokens in {}", HumanCount(documents.ids().len() as u64), documents.name);
    Ok(Some(documents))
}

pub fn lacks(settings: &Settings, split: Split) -> Error {
    let place = settings.data.as_ref().map(|path| path.display().to_string()).unwrap_or_default();
    Error::Input(format!(
        "data: {place} has no {split} split. Name one file, or a folder with {split}.txt or {split}.jsonl."
    ))
}
