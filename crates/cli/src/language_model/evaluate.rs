//! `kiln eval` for Transformer-XL, and the scoring that ends a run.

use std::time::Instant;

use indicatif::HumanCount;
use kiln_datasets::{Split, Tokens};
use kiln_hub::{Result, Vocabulary, note};
use kiln_train::scores::{LANGUAGE, PERPLEXITY};
use kiln_train::{Purpose, Team, Totals};
use kiln_transformer_xl::TransformerXl;
use serde_json::json;

use super::corpus::{Corpus, tokens};
use super::segments::Segments;
use super::{Settings, architecture, trained};
use crate::report::Report;
use crate::settings::{Layer, Protocol};
use crate::workload::{announce, check_unchanged, with_progress};

pub(super) fn evaluate(mut settings: Settings, changes: &Layer, model: &str) -> Result<Report> {
    let placement = settings.placement()?;

    let corpus = Corpus::new(&settings)?;
    let vocabulary = match corpus.given_vocabulary()? {
        Some(vocabulary) => vocabulary,
        None => {
            note!("data: {model} has no vocabulary, so one is counted from the training split");
            corpus.counted_vocabulary(&corpus.required_text(Split::Train)?)?
        }
    };
    let config = architecture(&settings, changes, &vocabulary)?;
    let is_given_a_file = corpus.is_one_file() && changes.get("data").is_some();
    let (split, tokens) = if is_given_a_file {
        let text = corpus.required_text(Split::Train)?;
        (settings.eval_split().unwrap_or(Split::Test), tokens(&text, &vocabulary)?)
    } else {
        split_to_score(&corpus, &settings, changes, &vocabulary)?
    };
    let segments = Segments::new(tokens.clone(), split, settings.protocol(split)?, &config)?;
    placement.check_memory(config.parameters() as u64, Purpose::Evaluation, &segments)?;
    let mut team = trained(&config, model.as_ref(), &placement)?;

    announce(&placement);
    note!("data: {} tokens of {}", HumanCount(tokens.count() as u64), tokens.name());
    if is_given_a_file {
        settings.published.perplexity = None;
    }
    Ok(score(&mut team, &segments, split, &settings).0)
}

/// The split asked for; else the test split; else the validation split, which may be a held-out part.
fn split_to_score(
    corpus: &Corpus,
    settings: &Settings,
    changes: &Layer,
    vocabulary: &Vocabulary,
) -> Result<(Split, Tokens)> {
    let wanted = settings.eval_split();
    for split in wanted.map_or(vec![Split::Test, Split::Valid], |split| vec![split]) {
        if let Some(text) = corpus.text(split)? {
            return Ok((split, tokens(&text, vocabulary)?));
        }
    }
    if wanted != Some(Split::Test)
        && settings.evaluates()
        && let Some(text) = corpus.text(Split::Train)?
    {
        let held = tokens(&text, vocabulary)?.hold_out(settings.seed).1;
        check_unchanged(settings.model.as_deref(), changes, &held.fingerprint())?;
        return Ok((Split::Valid, held));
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
    let totals = with_progress(team, segments, &split.to_string());
    let mut report = Report::of_scores(&LANGUAGE, "tokens", &totals);
    report.set("split", split.to_string());
    report.set("seconds", started.elapsed().as_secs_f64());

    let Protocol { batch, seq_len, reach, .. } = segments.protocol;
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
        let perplexity =
            (PERPLEXITY.of)(&with_progress(team, &segments.without_memory(), &split.to_string()));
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
