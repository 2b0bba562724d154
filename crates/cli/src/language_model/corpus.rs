//! Finds a run's text and vocabulary from its settings.

use std::path::PathBuf;

use kiln_datasets::{
    Cache, Split, Text, Tokens, WikiText, count_vocabulary, split_files, synthetic,
};
use kiln_hub::{Error, Folder, Result, Vocabulary, note};

use super::Settings;
use crate::settings::Dataset;

/// Where the splits come from.
enum Source {
    Song,
    Hub(WikiText),
    Folder(PathBuf),
    /// One file, which is the training split.
    File(PathBuf),
}

pub struct Corpus<'a> {
    source: Source,
    settings: &'a Settings,
}

/// What a training run reads.
pub struct Splits {
    pub vocabulary: Vocabulary,
    pub train: Tokens,
    pub valid: Option<Tokens>,
    pub test: Option<Tokens>,
}

impl<'a> Corpus<'a> {
    pub fn new(settings: &'a Settings) -> Result<Self> {
        settings.check_paths()?;
        let wikitext = if settings.dataset == Dataset::WikiText2 {
            WikiText::Two
        } else {
            WikiText::HundredAndThree
        };
        let source = match &settings.data {
            Some(path) if path.is_dir() => Source::Folder(wikitext.within(path)),
            Some(path) => Source::File(path.clone()),
            None if settings.dataset == Dataset::Synthetic => Source::Song,
            None => Source::Hub(wikitext),
        };
        Ok(Self { source, settings })
    }

    pub fn is_one_file(&self) -> bool {
        matches!(self.source, Source::File(_))
    }

    pub fn is_synthetic(&self) -> bool {
        matches!(self.source, Source::Song)
    }

    pub fn text(&self, split: Split) -> Result<Option<Text>> {
        let files = match (&self.source, &self.settings.valid) {
            (_, Some(valid)) if split == Split::Valid => vec![valid.clone()],
            (Source::Song, _) => return synthetic::song(split).map(Some),
            (Source::Hub(wikitext), _) => wikitext.download(split)?,
            (Source::Folder(folder), _) => split_files(folder, split)?,
            (Source::File(file), _) => {
                Vec::from_iter((split == Split::Train).then(|| file.clone()))
            }
        };
        if files.is_empty() { Ok(None) } else { Cache::of_user()?.text(&files).map(Some) }
    }

    pub fn required_text(&self, split: Split) -> Result<Text> {
        self.text(split)?.ok_or_else(|| self.lacks(split))
    }

    pub fn lacks(&self, split: Split) -> Error {
        Error::Input(match &self.source {
            Source::Folder(folder) => format!(
                "data: {} has no {split} split. Put wiki.{split}.tokens, {split}.txt or the hub's parquet files there, or name one file.",
                folder.display()
            ),
            _ => format!(
                "the data is one file, with no {split} split. Pass data=FILE to score a whole file."
            ),
        })
    }

    /// `vocab`, or else the model's own, if there is either.
    pub fn given_vocabulary(&self) -> Result<Option<Vocabulary>> {
        match (&self.settings.vocab, &self.settings.model) {
            (Some(path), _) => Vocabulary::read(path)
                .map(Some)
                .map_err(|error| error.reworded(|cause| format!("vocab: {cause}"))),
            (None, Some(model)) => Vocabulary::of(&Folder::find(model)?),
            (None, None) => Ok(None),
        }
    }

    /// The words of the training split; for WikiText-2 those of all splits, as its authors count them.
    pub fn counted_vocabulary(&self, train: &Text) -> Result<Vocabulary> {
        let mut others = Vec::new();
        if self.settings.dataset == Dataset::WikiText2 {
            others
                .extend([self.text(Split::Valid)?, self.text(Split::Test)?].into_iter().flatten());
        }
        Ok(count_vocabulary(&[train].into_iter().chain(&others).collect::<Vec<_>>()))
    }

    /// Evaluation splits are read only if the run evaluates.
    pub fn splits(&self, vocabulary: Option<Vocabulary>) -> Result<Splits> {
        let text = self.required_text(Split::Train)?;
        let vocabulary = vocabulary.map_or_else(|| self.counted_vocabulary(&text), Ok)?;
        let mut splits =
            Splits { train: tokens(&text, &vocabulary)?, vocabulary, valid: None, test: None };
        if self.settings.evaluates() {
            let read =
                |split| self.text(split)?.map(|text| tokens(&text, &splits.vocabulary)).transpose();
            (splits.valid, splits.test) = (read(Split::Valid)?, read(Split::Test)?);
            if splits.valid.is_none() {
                let (rest, held_out) = splits.train.hold_out(self.settings.seed);
                note!(
                    "data: {} tokens are held out for validation; valid=FILE replaces them",
                    held_out.count()
                );
                (splits.train, splits.valid) = (rest, Some(held_out));
            }
        }
        Ok(splits)
    }
}

pub fn tokens(text: &Text, vocabulary: &Vocabulary) -> Result<Tokens> {
    let tokens = text.tokens(vocabulary)?;
    if tokens.unlisted_share() > 0.0 {
        let percent = 100.0 * tokens.unlisted_share();
        note!(
            "data: {percent:.2}% of {} is outside the vocabulary, and read as <unk>",
            tokens.name()
        );
    }
    Ok(tokens)
}
