//! Reports as single HTML files, with no script and nothing to fetch. maud escapes every text.

mod chart;

use std::collections::BTreeSet;

use kiln_hub::{Error, Result};
use maud::{DOCTYPE, Html, html};

use crate::comparison::{Group, Row, groups};
use crate::encoder::review::Review;
use crate::record::Record;

const GENERATOR: &str = r#"<meta name="generator" content="kiln">"#;

/// Whether kiln wrote `page`.
pub fn is_ours(page: &str) -> bool {
    page.contains(GENERATOR)
}

pub fn of_run(record: &Record) -> Result<String> {
    let records = std::slice::from_ref(record);
    let state = if record.is_finished { "Finished after" } else { "Unfinished, at" };
    let body = html! {
        p.aside { (state) " step " (record.step) "." }
        h2 { "Scores" }
        (scores(&groups(records)[0]))
        (curves(records)?)
        @if let Some(review) = &record.review { (mistakes(review)) }
        (provenance(records))
    };
    Ok(page(&record.name, body))
}

pub fn of_runs(records: &[Record]) -> Result<String> {
    let body = html! {
        h2 { "Scores" }
        @for group in groups(records) {
            h3 { (group.name) }
            div.aside { (group.runs.join(", ")) }
            (scores(&group))
        }
        (curves(records)?)
        (provenance(records))
    };
    Ok(page(&format!("{} runs", records.len()), body))
}

fn page(title: &str, body: Html) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                (Html::from_already_escaped_const(GENERATOR))
                meta name="viewport" content="width=device-width";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                style { (Html::from_already_escaped_const(include_str!("style.css"))) }
            }
            body { h1 { (title) } (body) }
        }
    };
    page.into_string()
}

fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Html {
    html! {
        table {
            thead { tr { @for heading in headings { th { (heading) } } } }
            @for row in rows { tr { @for cell in row { td { (cell) } } } }
        }
    }
}

fn scores(group: &Group) -> Html {
    let (mut headings, mut rows) = (Row::HEADINGS.to_vec(), Vec::new());
    rows.extend(group.scores.iter().map(|row| row.cells().to_vec()));
    if group.runs.len() == 1 {
        headings.splice(2..4, ["value"]);
        rows.iter_mut().for_each(|row| _ = row.remove(3));
    }
    html! {
        @if rows.is_empty() { p { "Nothing was evaluated." } } @else { (table(&headings, rows)) }
        @if let Some(source) = group.source { p.aside { "Published: " (source) } }
    }
}

fn curves(records: &[Record]) -> Result<Html> {
    let mut charts: Vec<(String, Vec<Vec<_>>)> = Vec::new();
    for name in Record::CURVES {
        let own = |record: &Record| record.curves.get(name).cloned().unwrap_or_default();
        charts.push((name.into(), records.iter().map(own).collect()));
    }
    let validated = records.iter().flat_map(|record| &record.validations).flat_map(|(_, all)| all);
    for name in validated.map(|(name, _)| name).collect::<BTreeSet<_>>().into_iter().rev() {
        let point = |(step, all): &(u64, Vec<(String, f64)>)| {
            Some((*step as f64, all.iter().find(|score| score.0 == *name)?.1))
        };
        let own = |record: &Record| record.validations.iter().filter_map(point).collect();
        charts.insert(1, (format!("validation {name}"), records.iter().map(own).collect()));
    }
    charts.retain(|(_, runs)| runs.iter().any(|points| !points.is_empty()));
    let failed = |cause| Error::Failure(format!("cannot draw a chart: {cause}."));
    Ok(html! {
        h2 { "Curves" }
        @if records.len() > 1 {
            ul.key {
                @for (index, record) in records.iter().enumerate() {
                    @let colour = chart::colour(index);
                    li style={ "border-color: rgb(" (colour.0) "," (colour.1) "," (colour.2) ")" } { (record.name) }
                }
            }
        }
        @for (name, runs) in &charts {
            figure { figcaption { (name) } (Html::from_already_escaped(chart::lines(runs).map_err(failed)?)) }
        }
    })
}

fn mistakes(review: &Review) -> Html {
    let rows = review.worst.iter().map(|one| {
        vec![one.line.to_string(), one.label.clone(), one.predicted.clone(), one.text.clone()]
    });
    html! {
        @if !review.confusion.is_empty() {
            h2 { "Confusion matrix" }
            p.aside { "Of the best validation. A row is a label, and a column a prediction." }
            table.confusion {
                thead { tr { th {} @for label in &review.labels { th { (label) } } } }
                @for (label, counts) in review.labels.iter().zip(&review.confusion) {
                    @let all = counts.iter().sum::<u64>().max(1) as f64;
                    tr {
                        th { (label) }
                        @for &count in counts {
                            td style=(format!("background: rgb(0 114 178 / {:.2})", count as f64 / all / 2.0)) { (count) }
                        }
                    }
                }
            }
        }
        h2 { "Worst mistakes" }
        p.aside { "In " (review.file) "." }
        @if review.worst.is_empty() {
            p { "There are none." }
        } @else {
            div.mistakes { (table(&["line", "label", "predicted", "text"], rows)) }
        }
    }
}

/// Settings, versions and data. Of several runs, only the settings in which they differ.
fn provenance(records: &[Record]) -> Html {
    let all: Vec<_> = records.iter().map(|record| record.settings.to_texts()).collect();
    let keys: BTreeSet<_> = all.iter().flat_map(|settings| settings.keys()).collect();
    let differs = |key: &&String| all.iter().any(|settings| settings.get(*key) != all[0].get(*key));
    let value = |run: usize, key: &String| all[run].get(key).cloned().unwrap_or_default();
    let settings = match records {
        [_] => table(&["key", "value"], keys.iter().map(|&key| vec![key.clone(), value(0, key)])),
        _ => {
            let keys: Vec<_> = keys.into_iter().filter(differs).collect();
            let headings: Vec<_> =
                ["run"].into_iter().chain(keys.iter().map(|key| &key[..])).collect();
            let row = |(run, record): (usize, &Record)| {
                [record.name.clone()]
                    .into_iter()
                    .chain(keys.iter().map(|key| value(run, key)))
                    .collect()
            };
            table(&headings, records.iter().enumerate().map(row))
        }
    };
    let versions = records.iter().flat_map(|record| {
        record.versions.iter().map(|one| {
            let (step, processes) = (one.after_step.to_string(), one.processes.to_string());
            vec![
                record.name.clone(),
                step,
                one.kiln.clone(),
                one.burn.clone(),
                one.precision.clone(),
                processes,
                one.devices.join(", "),
            ]
        })
    });
    let fingerprints = records.iter().flat_map(|record| {
        record
            .fingerprints
            .iter()
            .map(|(part, hash)| vec![record.name.clone(), part.clone(), hash.clone()])
    });
    html! {
        h2 { "Versions" }
        (table(&["run", "after step", "kiln", "burn", "precision", "processes", "devices of the first"], versions))
        h2 { "Data" }
        (table(&["run", "part", "fingerprint"], fingerprints))
        h2 { @if records.len() > 1 { "Settings that differ" } @else { "Settings" } }
        (settings)
    }
}
