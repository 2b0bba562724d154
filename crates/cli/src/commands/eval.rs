//! `kiln eval`.

use std::path::Path;

use kiln_hub::{Result, refuse};
use kiln_train::Run;

use crate::record::settings_of_run;
use crate::report::Report;
use crate::settings::{Family, Layer, RECIPES, Settings};
use crate::workload::{Workload, for_family};

/// There is no training here, so these keys can only mean evaluation's.
pub(super) const MEANT_FOR_EVALUATION: [(&str, &str); 6] = [
    ("batch", "eval.batch"),
    ("seq_len", "eval.seq_len"),
    ("mem_len", "eval.mem_len"),
    ("arch.mem_len", "eval.mem_len"),
    ("arch.clamp_len", "eval.clamp_len"),
    ("arch.same_length", "eval.same_length"),
];

pub fn eval(subject: &str, changes: &[String]) -> Result<Report> {
    let changes = Layer::changes(changes)?.renamed(&MEANT_FOR_EVALUATION);
    let path = Path::new(subject);
    let is_recipe =
        RECIPES.iter().any(|(name, _)| *name == subject) && !path.join(Run::SETTINGS).exists();
    let recipe = if path.is_dir() && !is_recipe {
        of_run(path, &changes)?
    } else {
        Layer::recipe(subject).map_err(|error| match path.exists() {
            true => error,
            false => error.reworded(|cause| format!("there is no run `{subject}`, and {cause}")),
        })?
    };
    for_family!(Family::of(&[&recipe, &changes]), evaluate(subject, recipe, &changes))
}

fn evaluate<W: Workload>(subject: &str, recipe: Layer, changes: &Layer) -> Result<Report> {
    let settings = Settings::with_model(recipe, changes.clone())?;
    let Some(model) = settings.model.clone() else {
        refuse!(
            "`{subject}` names no trained model. Add model=FOLDER or a hub name, or name a run's folder."
        );
    };
    W::evaluate(settings, changes, &model)
}

/// A run's settings, with its own model and without the machine that it ran on.
pub(super) fn of_run(folder: &Path, changes: &Layer) -> Result<Layer> {
    let model = folder.join("model");
    let has_other_data = changes.get("data").is_some();
    let mut layer = settings_of_run(folder)?.without(|key| {
        ["vocab", "tokenizer", "devices", "shares", "micro_batch"].contains(&key)
            || (key == "valid" && has_other_data)
            || (key == "precision" && changes.get("devices").is_some())
    });
    if !model.is_dir() && changes.get("model").is_none() {
        refuse!("{0} has no model/ yet. Let it go on with `kiln resume {0}`.", folder.display());
    }
    layer.set("model", model.display().to_string().into())?;
    Ok(layer)
}
