//! A model's files, on disk or on the hub.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::{Error, Result, files, refuse};

/// Where a model's files are.
#[derive(Clone, Debug)]
pub enum Folder {
    /// A folder on disk.
    Local(PathBuf),
    /// A repository, whose files are downloaded as they are asked for.
    #[cfg(feature = "download")]
    Hub(crate::Repository),
}

impl Folder {
    /// The folder at `name`, or the `model/` of the run there, or else the hub's model of that name.
    pub fn find(name: impl AsRef<Path>) -> Result<Self> {
        let path = name.as_ref();
        if path.is_dir() {
            let of_run = path.join("model");
            let is_run = !path.join("config.json").exists() && of_run.is_dir();
            return Ok(Self::Local(if is_run { of_run } else { path.into() }));
        }
        if path.exists() {
            refuse!(
                "{} is a file. Name the folder that holds config.json and the weights.",
                path.display()
            );
        }
        #[cfg(feature = "download")]
        if let Some(name) = path.to_str().filter(|name| is_hub_name(name)) {
            let hub = Self::Hub(crate::Repository::model(name));
            // `runs/bsae` is a mistyped path, unless the hub turns out to have it.
            if !path.parent().is_some_and(Path::is_dir)
                || matches!(hub.file("config.json"), Ok(Some(_)))
            {
                return Ok(hub);
            }
        }
        refuse!(
            "there is no folder {}. Name a model's folder, a run, or a model on the hub.",
            path.display()
        )
    }

    /// The path of the file `name`, if the model has it.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Local(folder) => Ok(Some(folder.join(name)).filter(|path| path.exists())),
            #[cfg(feature = "download")]
            Self::Hub(repository) => repository.fetch(name).map_err(|error| {
                error.reworded(|cause| {
                    format!(
                        "there is no folder {self}, and {cause} A folder on disk needs no network."
                    )
                })
            }),
        }
    }

    /// The JSON object in the file `name`, if the model has it.
    pub fn json(&self, name: &str) -> Result<Option<Map<String, Value>>> {
        let read = |path: PathBuf| {
            serde_json::from_str(&files::read_text(&path)?)
                .map_err(|cause| Error::damaged(&path, cause))
        };
        self.file(name)?.map(read).transpose()
    }

    /// `config.json` as an architecture that has passed `check`. A key of `fixed` may have no other
    /// value, and `mend` may change the fields first.
    pub fn architecture<T: DeserializeOwned>(
        &self,
        fixed: &[(&str, Value)],
        mend: impl FnOnce(&mut Map<String, Value>) -> Result<()>,
        check: fn(&T) -> Result<()>,
    ) -> Result<T> {
        let parse = |mut fields: Map<String, Value>| {
            fields.retain(|_, value| !value.is_null());
            for (key, supported) in fixed {
                if let Some(value) = fields.get(*key).filter(|&value| value != supported) {
                    refuse!(
                        "{key} is {value}, and only {supported} is supported. Use a model that has it."
                    );
                }
            }
            mend(&mut fields)?;
            // Field by field first, because serde's message does not say which one is wrong.
            for (key, value) in &fields {
                if let Err(cause) = T::deserialize(json!({ key: value })) {
                    refuse!("{key}: {cause}. Correct it there.");
                }
            }
            let config = T::deserialize(Value::Object(fields))
                .map_err(|cause| Error::Input(cause.to_string()))?;
            check(&config).map(|()| config)
        };
        parse(self.config()?)
            .map_err(|error| error.reworded(|cause| format!("config.json of {self}: {cause}")))
    }

    /// The contents of `config.json`.
    pub fn config(&self) -> Result<Map<String, Value>> {
        let Some(fields) = self.json("config.json")? else {
            refuse!(
                "no config.json was found for {self}. Name a model's folder, a run that has a model/, or a model on the hub (with HF_HUB_OFFLINE set, one that is cached)."
            );
        };
        Ok(fields)
    }
}

/// `name` or `owner/name`, in the characters that the hub allows.
#[cfg(feature = "download")]
fn is_hub_name(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_part)
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => path.display().fmt(f),
            #[cfg(feature = "download")]
            Self::Hub(repository) => repository.name().fmt(f),
        }
    }
}
