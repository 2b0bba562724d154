//! `kiln eval`, and the scoring that ends a run.

use std::io::IsTerminal;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use kiln_datasets::{Split, Tokens};
use kiln_hub::{Result, Vocabulary, note, refuse};
use kiln_train::{Batches, Purpose, Run, Team, Totals};
use kiln_transformer_xl::TransformerXl;
use serde_json::json;

use super::{announce, settings_of_run};
use crate::language_model::corpus::{Corpus, tokens};
use crate::language_model::segments::Segments;
use crate::language_model::{self, PERPLEXITY, SCORES};
use crate::report::Report;
use crate::settings::{Layer, Protocol, RECIPES, Settings};

/// There is no training here, so these keys can only mean evaluation's.
const MEANT_FOR_EVALUATION: [(&str, &str); 6] = [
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
    let mut settings = Settings::with_model(recipe, changes.clone())?;
    let Some(model) = settings.model.clone() else {
        refuse!(
            "`{subject}` names no trained model. Add model=FOLDER or a hub name, or name a run's folder."
        );
    };
    let placement = settings.placement()?;

    let corpus = Corpus::new(&settings)?;
    let vocabulary = match corpus.given_vocabulary()? {
        Some(vocabulary) => vocabulary,
        None => {
            note!("data: {model} has no vocabulary, so one is counted from the training split");
            corpus.counted_vocabulary(&corpus.required_text(Split::Train)?)?
        }
    };
    let config = language_model::architecture(&settings, &changes, &vocabulary)?;
    let is_given_a_file = corpus.is_one_file() && changes.get("data").is_some();
    let (split, tokens) = if is_given_a_file {
        let text = corpus.required_text(Split::Train)?;
        (settings.eval_split().unwrap_or(Split::Test), tokens(&text, &vocabulary)?)
    } else {
        split_to_score(&corpus, &settings, &vocabulary)?
    };
    let segments = Segments::new(tokens.clone(), split, settings.protocol(split)?, &config)?;
    placement.check_memory(config.parameters() as u64, Purpose::Evaluation, &segments)?;
    let mut team =
        language_model::team(language_model::model(&config, Some(model.as_ref()), 0)?, &placement)?;

    announce(&placement);
    note!("data: {} tokens of {}", HumanCount(tokens.count() as u64), tokens.name());
    if is_given_a_file {
        settings.published.perplexity = None;
    }
    Ok(score(&mut team, &segments, split, &settings).0)
}

/// A run's settings, with its own model and without the machine that it ran on.
fn of_run(folder: &Path, changes: &Layer) -> Result<Layer> {
    let model = folder.join("model");
    let has_other_data = changes.get("data").is_some();
    let mut layer = settings_of_run(folder)?.without(|key| {
        ["vocab", "devices", "shares", "micro_batch"].contains(&key)
            || (key == "valid" && has_other_data)
            || (key == "precision" && changes.get("devices").is_some())
    });
    if !model.is_dir() && changes.get("model").is_none() {
        refuse!("{0} has no model/ yet. Let it go on with `kiln resume {0}`.", folder.display());
    }
    layer.set("model", model.display().to_string().into())?;
    Ok(layer)
}

/// The split asked for; else the test split; else the validation split, which may be a held-out part.
fn split_to_score(
    corpus: &Corpus,
    settings: &Settings,
    vocabulary: &Vocabulary,
) -> Result<(Split, Tokens)> {
    let wanted = settings.eval_split();
    for split in wanted.map_or(vec![Split::Test, Split::Valid], |split| vec![split]) {
        if let Some(text) = corpus.text(split)? {
            return Ok((split, tokens(&text, vocabulary)?));
        }
    }
    if wanted != Some(Split::Test)
        && settings.eval_every > 0
        && let Some(text) = corpus.text(Split::Train)?
    {
        return Ok((Split::Valid, tokens(&text, vocabulary)?.hold_out(settings.seed).1));
    }
    Err(corpus.lacks(wanted.unwrap_or(Split::Test)))
}

/// Scores `segments`, and reports the figures with their protocol.
pub(super) fn score(
    team: &mut Team<TransformerXl>,
    segments: &Segments,
    split: Split,
    settings: &Settings,
) -> (Report, Totals) {
    let started = Instant::now();
    let (totals, mut report) = (with_progress(team, segments, split), Report::default());
    report.set("split", split.to_string());
    SCORES.iter().for_each(|score| report.set(score.name, (score.of)(&totals)));
    report.set("tokens", totals.targets);
    report.set("seconds", started.elapsed().as_secs_f64());

    let Protocol { batch, seq_len, reach } = segments.protocol;
    let clamp =
        reach.clamp_len.map(|len| format!(", distances clamped at {len}")).unwrap_or_default();
    let with_memory = if settings.eval.without_memory { " with memory" } else { "" };
    report.say(format!(
        "{split} perplexity{with_memory}: {:.2} (loss {:.4} over {} tokens; batch {batch}, segment {seq_len}, memory {}{clamp}{})",
        (PERPLEXITY.of)(&totals),
        totals.mean_loss(),
        HumanCount(totals.targets as u64),
        reach.mem_len,
        if reach.same_length { ", same length" } else { "" }
    ));
    report.set(
        "protocol",
        json!({ "batch": batch, "seq_len": seq_len, "mem_len": reach.mem_len, "clamp_len": reach.clamp_len, "same_length": reach.same_length }),
    );
    if settings.eval.without_memory {
        let perplexity = (PERPLEXITY.of)(&with_progress(team, &segments.without_memory(), split));
        report.say(format!("{split} perplexity without memory: {perplexity:.2}"));
        report.set("perplexity_without_memory", perplexity);
    }
    if let Some(published) = settings.published.perplexity.filter(|_| split == Split::Test) {
        let source = settings
            .published
            .source
            .as_ref()
            .map(|source| format!(" ({source})"))
            .unwrap_or_default();
        report.say(format!("published: {published}{source}"));
        report.set("published_perplexity", published);
    }
    (report, totals)
}

fn with_progress(team: &mut Team<TransformerXl>, segments: &Segments, split: Split) -> Totals {
    let style = ProgressStyle::with_template("scoring {msg} {wide_bar} {pos}/{len} {eta}")
        .expect("a valid template");
    let bar =
        ProgressBar::new(segments.count() as u64).with_style(style).with_message(split.to_string());
    let (is_plain, mut last_line) = (!std::io::stderr().is_terminal(), Instant::now());
    let totals = team.evaluate(segments, |done| {
        bar.inc(1);
        if is_plain && last_line.elapsed() >= Duration::from_secs(5) {
            note!("scoring {split}: batch {done}/{}", segments.count());
            last_line = Instant::now();
        }
        ControlFlow::Continue(())
    });
    bar.finish_and_clear();
    totals.expect("nothing breaks this evaluation off")
}
