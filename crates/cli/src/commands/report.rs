//! `kiln report`.

use std::path::{Path, PathBuf};

use kiln_hub::{Result, files, refuse};
use kiln_train::Run;
use serde_json::json;

use crate::comparison::{Row, groups};
use crate::page;
use crate::record::{PAGE, Record};
use crate::report::Report;
use crate::settings::Layer;

const COMPARISON: &str = "comparison.html";

/// `arguments` are runs, and perhaps `out=FILE`.
pub fn report(arguments: &[String]) -> Result<Report> {
    let is_run = |word: &String| !word.contains('=') || Path::new(word).exists();
    let (runs, changes): (Vec<_>, Vec<_>) = arguments.iter().cloned().partition(is_run);
    if let Some(word) = changes.iter().find(|word| !word.starts_with("out=")) {
        refuse!("{word} is neither a run nor out=FILE, the only key of `kiln report`. Check it.");
    }
    let changes = Layer::changes(&changes)?;
    let (mut records, mut seen) = (Vec::new(), Vec::new());
    for run in &runs {
        let inside = std::fs::read_dir(run).into_iter().flatten().flatten();
        let is_a_run = |folder: &Path| folder.join(Run::SETTINGS).exists();
        if !is_a_run(run.as_ref()) && inside.map(|entry| entry.path()).any(|path| is_a_run(&path)) {
            refuse!(
                "{run} is a folder of runs. Name them, as in `kiln report {}`.",
                Path::new(run).join("*/").display()
            );
        }
        let (record, place) = (Record::read(run.as_ref())?, Path::new(run).canonicalize().ok());
        if seen.contains(&place) {
            refuse!("{run} is named twice, which would count it twice. Name it once.");
        }
        seen.push(place);
        records.push(record);
    }
    let (html, by_default) = match &records[..] {
        [] => refuse!("no run is named. Give the folder of one or more."),
        [record] => (page::of_run(record)?, Path::new(&record.name).join(PAGE)),
        several => (page::of_runs(several)?, COMPARISON.into()),
    };
    let path = changes.text("out").map_or(by_default, PathBuf::from);
    if path.exists() && !files::read_text(&path).is_ok_and(|text| page::is_ours(&text)) {
        refuse!(
            "{} exists and is not a report of kiln's. Name another file with out=.",
            path.display()
        );
    }
    files::write_text(&path, &html)?;

    let (groups, mut report) = (groups(&records), Report::default());
    let line = |[split, score, mean, deviation, published]: [&str; 5]| {
        format!("  {split:<12}{score:<12}{mean:>10}{deviation:>11}{published:>11}")
            .trim_end()
            .to_owned()
    };
    report.say(line(Row::HEADINGS));
    for group in &groups {
        report.say(format!("{}: {}", group.name, group.runs.join(", ")));
        group
            .scores
            .iter()
            .for_each(|row| report.say(line(row.cells().each_ref().map(String::as_str))));
    }
    report.say(format!("report: {}", path.display()));
    report.set("groups", json!(groups));
    report.set("report", path.display().to_string());
    Ok(report)
}
