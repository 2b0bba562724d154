//! Where a classifier goes wrong on its validation set.

use std::cmp::Reverse;

use kiln_datasets::{Examples, Kind};
use kiln_train::Totals;
use kiln_train::scores::highest;
use serde::{Deserialize, Serialize};

use super::classes::Classes;

const MISTAKES: usize = 20;
/// The confusion matrix shows so many of the commonest labels, and the rest as one.
const LABELS: usize = 25;
const CHARACTERS: usize = 500;

#[derive(Serialize, Deserialize)]
pub struct Review {
    pub file: String,
    pub labels: Vec<String>,
    /// Counts by label and then by prediction. Empty unless each row has one label.
    pub confusion: Vec<Vec<u64>>,
    pub worst: Vec<Mistake>,
}

#[derive(Serialize, Deserialize)]
pub struct Mistake {
    pub line: u64,
    pub label: String,
    pub predicted: String,
    pub text: String,
}

/// The line and the start of the text of each validation example.
#[derive(Default)]
pub struct Quotes {
    file: String,
    rows: Vec<(u64, String)>,
}

impl Quotes {
    pub fn of(examples: &Examples, rows: impl Iterator<Item = usize>) -> Self {
        let start = |text: &str| match text.char_indices().nth(CHARACTERS) {
            Some((end, _)) => format!("{}…", &text[..end]),
            None => text.into(),
        };
        let texts = examples.texts();
        let quote = |row: usize| {
            let (first, second) = texts[row];
            let both: Vec<_> = [first].into_iter().chain(second).map(start).collect();
            (examples.line(row), both.join("\n"))
        };
        Self { file: examples.path().display().to_string(), rows: rows.map(quote).collect() }
    }

    pub fn review(&self, classes: &Classes, totals: &Totals) -> Review {
        let (names, kind) = (&classes.labels.names, classes.labels.kind);
        let rows =
            totals.outputs.chunks(names.len()).zip(totals.labels.chunks(classes.labels.width()));
        let judge = |(outputs, wanted): (&[f32], &[f32])| {
            let values = classes.problem().1.probabilities(outputs);
            let chosen = |values: &[f32]| {
                let likely = names.iter().zip(values).filter(|(_, value)| **value > 0.5);
                likely.map(|(name, _)| &name[..]).collect::<Vec<_>>().join(", ")
            };
            let distance = || values.iter().zip(wanted).map(|(a, b)| (a - b).abs()).sum::<f32>();
            // How wrong, the label, and the prediction.
            match kind {
                Kind::Single => {
                    let (label, best) = (wanted[0] as usize, highest(outputs));
                    let predicted = format!("{} ({:.2})", names[best], values[best]);
                    (outputs[best] - outputs[label], names[label].clone(), predicted)
                }
                Kind::Multi if chosen(wanted) == chosen(&values) => Default::default(),
                Kind::Multi => (distance(), chosen(wanted), chosen(&values)),
                Kind::Regression => {
                    (distance(), wanted[0].to_string(), format!("{:.3}", values[0]))
                }
            }
        };
        let mut wrong: Vec<_> = rows
            .clone()
            .map(judge)
            .zip(&self.rows)
            .filter(|((error, ..), _)| *error > 0.0)
            .collect();
        wrong.sort_by(|a, b| b.0.0.total_cmp(&a.0.0));
        let worst =
            wrong.into_iter().take(MISTAKES).map(|((_, label, predicted), (line, text))| Mistake {
                line: *line,
                label,
                predicted,
                text: text.clone(),
            });
        let pairs = rows.map(|(outputs, wanted)| [wanted[0] as usize, highest(outputs)]);
        let (labels, confusion) =
            if kind == Kind::Single { confusion(names, pairs) } else { Default::default() };
        Review { file: self.file.clone(), labels, confusion, worst: worst.collect() }
    }
}

fn confusion(
    names: &[String],
    pairs: impl Iterator<Item = [usize; 2]> + Clone,
) -> (Vec<String>, Vec<Vec<u64>>) {
    let (mut counts, mut shown) = (vec![0; names.len()], Vec::from_iter(0..names.len()));
    pairs.clone().for_each(|[label, _]| counts[label] += 1);
    shown.sort_by_key(|&label| Reverse(counts[label]));
    shown.truncate(LABELS);
    shown.sort();
    let rest = (shown.len() < names.len()).then(|| "(all others)".into());
    let labels: Vec<_> = shown.iter().map(|&label| names[label].clone()).chain(rest).collect();
    let mut matrix = vec![vec![0; labels.len()]; labels.len()];
    for pair in pairs {
        let [row, column] = pair.map(|label| shown.binary_search(&label).unwrap_or(shown.len()));
        matrix[row][column] += 1;
    }
    (labels, matrix)
}
