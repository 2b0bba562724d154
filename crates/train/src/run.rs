//! A run's folder.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use kiln_hub::{files, note, refuse};
use serde_json::{Value, json};

use crate::tensorboard::EventFile;
use crate::{Checkpoint, Error, Result, Task, Totals};

const METRICS: &str = Run::METRICS;
const EVENTS: &str = "tensorboard";

/// A run's folder, which no other process can write to while this value lives.
pub struct Run {
    folder: PathBuf,
    /// Locked.
    metrics: File,
    events: OnceLock<EventFile>,
}

impl Run {
    /// The file of a run's settings, which marks a folder as a run.
    pub const SETTINGS: &str = "config.toml";
    /// The file with a line for each step and evaluation.
    pub const METRICS: &str = "metrics.jsonl";

    /// Refuses a `folder` that [`Self::create`] would, without making anything.
    pub fn check_free(folder: &Path) -> Result<()> {
        let path = folder.display();
        if folder.join(Self::SETTINGS).exists() {
            refuse!(
                "out: {path} already holds a run. Continue it with `kiln resume {path}`, or choose another out=."
            );
        }
        if folder.exists()
            && !fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_none())
        {
            refuse!("out: {path} exists and is not an empty folder. Choose another out=.");
        }
        Ok(())
    }

    /// Starts a run in a new or empty `folder`.
    pub fn create(folder: &Path) -> Result<Self> {
        Self::check_free(folder)?;
        let options = File::options().append(true).create_new(true).clone();
        match fs::create_dir_all(folder).and_then(|()| options.open(folder.join(METRICS))) {
            Ok(metrics) => Self::locked(folder, metrics),
            Err(cause) => refuse!(
                "out: cannot start a run in {}: {cause}. Choose another out=.",
                folder.display()
            ),
        }
    }

    /// Opens a run to continue it, and clears away what a killed process left half written.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(METRICS);
        let metrics = File::options().append(true).create(true).open(&path);
        let run = Self::locked(folder, metrics.map_err(|cause| Error::writing(&path, cause))?)?;
        for path in
            [run.checkpoints_folder(), run.model_folder()].iter().flat_map(|folder| entries(folder))
        {
            if files::is_fragment(&path) {
                note!("removing {}, which was never finished", path.display());
                fs::remove_file(&path).map_err(|cause| Error::writing(&path, cause))?;
            }
        }
        Ok(run)
    }

    fn locked(folder: &Path, metrics: File) -> Result<Self> {
        // Some cluster file systems have no locks at all; a run there goes on without one.
        if let Err(TryLockError::WouldBlock) = metrics.try_lock() {
            refuse!(
                "another process is writing to {}. Wait for it to end, or stop it.",
                folder.display()
            );
        }
        Ok(Self { folder: folder.into(), metrics, events: OnceLock::new() })
    }

    /// The run's folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Where the best weights go.
    pub fn model_folder(&self) -> PathBuf {
        self.folder.join("model")
    }

    fn checkpoints_folder(&self) -> PathBuf {
        self.folder.join("checkpoints")
    }

    pub(crate) fn checkpoint_path(&self, step: usize) -> PathBuf {
        self.checkpoints_folder().join(format!("step-{step:08}.safetensors"))
    }

    /// Newest first.
    fn checkpoints(&self) -> Vec<PathBuf> {
        let step = |path: &Path| {
            path.file_name()?
                .to_str()?
                .strip_prefix("step-")?
                .strip_suffix(".safetensors")?
                .parse::<u64>()
                .ok()
        };
        let mut found: Vec<_> = entries(&self.checkpoints_folder())
            .filter_map(|path| Some((step(&path)?, path)))
            .collect();
        found.sort();
        found.into_iter().rev().map(|(_, path)| path).collect()
    }

    /// The newest whole checkpoint. Damaged ones are reported and renamed to `*.damaged`.
    pub fn latest_checkpoint(&self) -> Result<Option<Checkpoint>> {
        for path in self.checkpoints() {
            match Checkpoint::open(&path)? {
                Ok(checkpoint) => return Ok(Some(checkpoint)),
                Err(damage) => note!("setting {} aside as damaged: {damage}", path.display()),
            }
            fs::rename(&path, path.with_added_extension("damaged"))
                .map_err(|cause| Error::writing(&path, cause))?;
        }
        Ok(None)
    }

    pub(crate) fn keep_checkpoints(&self, keep: usize) -> Result<()> {
        let remove =
            |path: &PathBuf| fs::remove_file(path).map_err(|cause| Error::writing(path, cause));
        self.checkpoints().iter().skip(keep).try_for_each(remove)
    }

    fn with_metrics<R>(&self, action: impl FnOnce(&File) -> io::Result<R>) -> Result<R> {
        action(&self.metrics).map_err(|cause| Error::writing(&self.folder.join(METRICS), cause))
    }

    fn events_failed(&self, cause: io::Error) -> Error {
        Error::writing(&self.folder.join(EVENTS), cause)
    }

    /// Appends a line to `metrics.jsonl`, and its numbers to TensorBoard's file, unbuffered.
    pub(crate) fn log(&self, line: &Value) -> Result<()> {
        self.with_metrics(|mut file| file.write_all(format!("{line}\n").as_bytes()))?;
        let Some(events) = self.events.get() else { return Ok(()) };
        let split = line["split"].as_str().unwrap_or_default();
        let fields = line.as_object().into_iter().flatten().filter(|(name, _)| *name != "step");
        let scalars =
            fields.filter_map(|(name, value)| Some((format!("{split}/{name}"), value.as_f64()?)));
        let step = line["step"].as_u64().unwrap_or(0);
        events.add(step, scalars).map_err(|cause| self.events_failed(cause))
    }

    /// Logs an evaluation of the weights of `step`.
    pub fn log_scores(
        &self,
        split: &str,
        step: usize,
        task: &impl Task,
        totals: &Totals,
    ) -> Result<()> {
        let mut line = json!({ "split": split, "step": step });
        task.scores().iter().for_each(|score| line[score.name] = json!((score.of)(totals)));
        line[task.unit()] = json!(totals.targets);
        self.log(&line)
    }

    /// Makes the lines so far last, and returns their length.
    pub(crate) fn sync_metrics(&self) -> Result<u64> {
        self.with_metrics(|file| file.sync_data().and_then(|()| Ok(file.metadata()?.len())))
    }

    /// Moves `model/` and a copy of the metrics into a new folder. With no checkpoint they are all
    /// that is left of the training so far, and starting again would overwrite them.
    pub(crate) fn set_results_aside(&self) -> Result<()> {
        if !self.model_folder().exists() {
            return Ok(());
        }
        let mut names = (1..).map(|number| self.folder.join(format!("before-restart-{number}")));
        let aside = names.find(|path| !path.exists()).expect("some number is free");
        fs::create_dir(&aside)
            .and_then(|()| fs::copy(self.folder.join(METRICS), aside.join(METRICS)))
            .and_then(|_| fs::rename(self.model_folder(), aside.join("model")))
            .map_err(|cause| Error::writing(&aside, cause))?;
        note!("the model and metrics so far are kept in {}", aside.display());
        Ok(())
    }

    /// Drops the metrics after `step`, which will be run again. Those up to it are `bytes` long.
    pub(crate) fn rewind_metrics(&self, step: usize, bytes: u64) -> Result<()> {
        self.with_metrics(|file| file.set_len(bytes.min(file.metadata()?.len())))?;
        let events = EventFile::create(&self.folder.join(EVENTS), step + 1);
        let events = events.map_err(|cause| self.events_failed(cause))?;
        self.events.get_or_init(|| events);
        Ok(())
    }
}

/// Nothing, if the folder has not been made yet.
fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
