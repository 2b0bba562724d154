//! `kiln predict`.

use std::path::Path;

use kiln_datasets::{Columns, Examples, Glue, Kind, Labels};
use kiln_hub::{Folder, Result, refuse};
use kiln_train::scores::highest;
use kiln_train::{Purpose, Run};
use serde_json::{Value, json};

use super::eval::{MEANT_FOR_EVALUATION, of_run};
use crate::encoder::classes::{Classes, kind_named, labels_of};
use crate::encoder::labelled::{Labelled, Rows};
use crate::encoder::{self, Settings};
use crate::report::Report;
use crate::settings::{Family, Layer};
use crate::workload::{announce, with_progress};

pub fn predict(model: &str, file: &Path, changes: &[String]) -> Result<Report> {
    let changes = Layer::changes(changes)?.renamed(&MEANT_FOR_EVALUATION);
    let is_run = Path::new(model).join(Run::SETTINGS).is_file();
    let mut recipe =
        if is_run { of_run(model.as_ref(), &changes)? } else { Layer::recipe("classify")? };
    if Family::of(&[&recipe]) != Family::Encoder || recipe.get("task") == Some(&"mlm".into()) {
        refuse!(
            "{model} is a language model, and `kiln predict` needs a classifier. Score it with `kiln eval {model}`."
        );
    }
    if !is_run {
        recipe.set("model", model.into())?;
    }
    let mut settings = Settings::with_model(recipe, changes.clone())?;
    settings.seq_len = settings.eval.seq_len().unwrap_or(if is_run {
        settings.seq_len
    } else {
        settings.arch.longest()
    });
    let (placement, tokenizer) =
        (settings.placement()?, encoder::tokenizer(&mut settings, &changes, None)?);
    let folder = Folder::find(settings.model.as_deref().unwrap_or(model))?;
    let (kind, names) = labels_of(&folder)?;
    let kind = settings.problem.as_deref().and_then(kind_named).unwrap_or(kind);
    let classes = Classes::new(Labels::new(kind, names)?, None, None)?;

    let examples = read(file, &settings, &changes, is_run)?;
    let rows = Rows::new(&examples, false, &classes, &tokenizer, &settings)?;
    let data = Labelled::new(rows, &classes, &settings, false);
    placement.check_memory(settings.arch.parameters() as u64, Purpose::Evaluation, &data)?;
    let mut team = encoder::trained(&settings, Some(&classes), &folder, &placement)?;
    announce(&placement);

    let (names, mut report) = (classes.names(), Report::default());
    let totals = with_progress(&mut team, &data, "texts");
    for (row, outputs) in totals.outputs.chunks(names.len()).enumerate() {
        let values = classes.problem().1.probabilities(outputs);
        let (text, label) = match kind {
            Kind::Single => {
                let best = highest(&values);
                (format!("{}\t{:.4}", names[best], values[best]), json!(names[best]))
            }
            Kind::Multi => {
                let likely = names.iter().zip(&values).filter(|(_, value)| **value > 0.5);
                let chosen: Vec<_> = likely.map(|(name, _)| &name[..]).collect();
                (chosen.join("|"), json!(chosen))
            }
            Kind::Regression => (values[0].to_string(), json!(values[0])),
        };
        // Empty rows are skipped, so each result says which row it is for.
        let mut object = json!({ "line": examples.line(row), "label": label });
        if kind != Kind::Regression {
            object["probabilities"] = names.iter().cloned().zip(values).collect::<Value>();
        }
        report.item(format!("{}\t{text}", examples.line(row)), object);
    }
    Ok(report)
}

/// The columns that the command names, else those that the run was trained on, else the plain ones.
fn read(file: &Path, settings: &Settings, changes: &Layer, is_run: bool) -> Result<Examples> {
    let glue = Glue::named(&settings.task);
    let trained_on = Columns {
        text: settings.text.clone(),
        text_pair: settings.text_pair.clone(),
        label: Vec::new(),
    };
    let examples = match Examples::read(file, &trained_on, glue, false) {
        Err(error) if changes.get("text").or(changes.get("text_pair")).is_none() => {
            Examples::read(file, &Columns::default(), glue, false).map_err(|_| error)?
        }
        read => read?,
    };
    let wants_pairs = glue.map_or(trained_on.text_pair.is_some(), |glue| glue.is_paired);
    if is_run && wants_pairs != examples.columns.text_pair.is_some() {
        let (wanted, keys) = if wants_pairs {
            ("pairs of texts", "text= and text_pair=")
        } else {
            ("single texts", "text=")
        };
        refuse!(
            "the model was trained on {wanted}, and {} does not have those. Name its columns with {keys}.",
            file.display()
        );
    }
    Ok(examples)
}
