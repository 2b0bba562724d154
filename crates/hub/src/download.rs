//! Files from the Hugging Face hub.

use std::error::Error as _;
use std::io::IsTerminal;
use std::path::PathBuf;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError};
use indicatif::{ProgressBar, ProgressStyle};

use crate::{Error, Result, note};

/// A model or a data set on the hub.
#[derive(Clone, Debug)]
pub struct Repository {
    name: String,
    /// Data sets are pinned to a revision; models follow their main branch.
    dataset_revision: Option<String>,
}

impl Repository {
    /// The main branch of the model `name`, such as `transfo-xl/transfo-xl-wt103`.
    pub fn model(name: &str) -> Self {
        Self { name: name.into(), dataset_revision: None }
    }

    /// The data set `name` at the commit `revision`.
    pub fn dataset(name: &str, revision: &str) -> Self {
        Self { name: name.into(), dataset_revision: Some(revision.into()) }
    }

    /// The repository's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// As [`Self::fetch`], for a file that the repository is known to have.
    pub fn required(&self, file: &str) -> Result<PathBuf> {
        self.fetch(file)?.ok_or_else(|| {
            Error::Failure(format!("{file} of {} is not cached, and the hub is switched off (HF_HUB_OFFLINE) or does not have it (check HF_ENDPOINT).", self.name))
        })
    }

    /// The cached copy of `file`, downloaded if need be; `None` if there is no such file.
    pub fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        let offline = std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()));
        let (owner, name) = hf_hub::split_id(&self.name);
        let bar = ProgressBar::no_length();
        // The two kinds of repository are different types with the same methods.
        macro_rules! download {
            ($repository:expr, $offline:expr) => {
                ($repository.download_file().filename(file))
                    .maybe_revision(self.dataset_revision.clone())
                    .local_files_only($offline)
                    .progress(Bar { bar: bar.clone(), file: file.into() })
                    .send()
            };
        }
        let outcome = HFClientSync::new().and_then(|client| {
            let attempt = |offline: bool| match self.dataset_revision {
                Some(_) => download!(client.dataset(owner, name), offline),
                None => download!(client.model(owner, name), offline),
            };
            // With the network down, hf-hub serves cached files, but not its note that a file is absent.
            attempt(offline).map_err(|error| match attempt(true) {
                Err(absent @ HFError::EntryNotFound { .. }) => absent,
                _ => error,
            })
        });
        bar.finish_and_clear();
        match outcome {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(
                HFError::RepoNotFound { .. }
                | HFError::AuthRequired { .. }
                | HFError::Forbidden { .. },
            ) => Err(Error::Input(format!(
                "the Hugging Face hub does not serve {}. Check the name; if it is private, set HF_TOKEN.",
                self.name
            ))),
            Err(error) => {
                let root = std::iter::successors(error.source(), |&cause| cause.source()).last();
                let root = root.map(|cause| format!(": {cause}")).unwrap_or_default();
                Err(Error::Failure(format!(
                    "cannot download {file} of {}: {error}{root}.",
                    self.name
                )))
            }
        }
    }
}

struct Bar {
    bar: ProgressBar,
    file: String,
}

impl Bar {
    /// A file that is cached starts too, but goes straight to its end.
    fn reach(&self, bytes: u64) {
        let total = self.bar.length().unwrap_or(0);
        if self.bar.position() == 0
            && (1..total).contains(&bytes)
            && !std::io::stderr().is_terminal()
        {
            note!("downloading {} ({})", self.file, indicatif::HumanBytes(total));
        }
        self.bar.set_position(bytes);
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                let template = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
                self.bar
                    .set_style(ProgressStyle::with_template(template).expect("a valid template"));
                self.bar.set_length(*total_bytes);
                self.bar.set_message(self.file.clone());
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.reach(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.reach(*bytes_completed)
            }
            DownloadEvent::Complete => {}
        }
    }
}
