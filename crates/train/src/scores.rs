//! Scores of classification and regression, defined as scikit-learn and SciPy do.

use crate::{Score, Totals};

const fn higher(name: &'static str, of: fn(&Totals) -> f64) -> Score {
    Score { name, higher_is_better: true, of }
}

/// The exponential of the mean loss.
pub const PERPLEXITY: Score =
    Score { name: "perplexity", higher_is_better: false, of: |totals| totals.mean_loss().exp() };

/// A language model's scores.
pub const LANGUAGE: [Score; 2] = [Score::LOSS, PERPLEXITY];

/// The share of examples whose highest output is their label.
pub const ACCURACY: Score = higher("accuracy", |totals| {
    classes(totals).iter().map(|class| class.both).sum::<f64>() / totals.targets as f64
});

/// That of class 1 if there are two, else the mean over the classes that occur or are predicted.
pub const F1: Score = higher("f1", |totals| match &classes(totals)[..] {
    [_, positive] => positive.f1(),
    all => {
        let present = || all.iter().filter(|class| class.predicted + class.actual > 0.0);
        present().map(Counts::f1).sum::<f64>() / present().count() as f64
    }
});

/// Matthews's correlation; 0 if only one class occurs or is predicted.
pub const MATTHEWS: Score = higher("matthews", |totals| {
    let (classes, n) = (classes(totals), totals.targets as f64);
    let sum = |term: fn(&Counts) -> f64| classes.iter().map(term).sum::<f64>();
    let spread = (n * n - sum(|class| class.predicted.powi(2)))
        * (n * n - sum(|class| class.actual.powi(2)));
    let agreement = n * sum(|class| class.both) - sum(|class| class.predicted * class.actual);
    if spread == 0.0 { 0.0 } else { agreement / spread.sqrt() }
});

/// Of outputs and labels.
pub const PEARSON: Score = higher("pearson", |totals| {
    correlation(
        [&totals.outputs, &totals.labels]
            .map(|values| values.iter().map(|&value| value.into()).collect()),
    )
});

/// Pearson's correlation of the ranks. Equal values share their mean rank.
pub const SPEARMAN: Score =
    higher("spearman", |totals| correlation([ranks(&totals.outputs), ranks(&totals.labels)]));

/// With several labels a row: the share of examples with every label right.
pub const EXACT_MATCH: Score = higher("accuracy", |totals| {
    let decisions: Vec<_> = decisions(totals).collect();
    let rows = decisions.chunks(decisions.len() / totals.targets);
    rows.filter(|row| row.iter().all(|(predicted, actual)| predicted == actual)).count() as f64
        / totals.targets as f64
});

/// With several labels a row: F1 over all labels of all examples.
pub const MICRO_F1: Score = higher("f1", |totals| {
    let mut counts = Counts::default();
    for (predicted, actual) in decisions(totals) {
        counts.predicted += f64::from(predicted);
        counts.actual += f64::from(actual);
        counts.both += f64::from(predicted && actual);
    }
    counts.f1()
});

/// The index of the first greatest of `outputs`.
pub fn highest(outputs: &[f32]) -> usize {
    (1..outputs.len())
        .fold(0, |best, index| if outputs[index] > outputs[best] { index } else { best })
}

#[derive(Clone, Default)]
struct Counts {
    predicted: f64,
    actual: f64,
    both: f64,
}

impl Counts {
    fn f1(&self) -> f64 {
        2.0 * self.both / (self.predicted + self.actual).max(1.0)
    }
}

fn classes(totals: &Totals) -> Vec<Counts> {
    let mut classes = vec![Counts::default(); totals.outputs.len() / totals.targets];
    for (outputs, &label) in totals.outputs.chunks(classes.len()).zip(&totals.labels) {
        let (predicted, actual) = (highest(outputs), label as usize);
        classes[predicted].predicted += 1.0;
        classes[actual].actual += 1.0;
        classes[actual].both += f64::from(predicted == actual);
    }
    classes
}

fn decisions(totals: &Totals) -> impl Iterator<Item = (bool, bool)> {
    totals.outputs.iter().zip(&totals.labels).map(|(&logit, &label)| (logit > 0.0, label > 0.5))
}

fn correlation(series: [Vec<f64>; 2]) -> f64 {
    let [x, y] = series.map(|values| {
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        values.into_iter().map(|value| value - mean).collect::<Vec<_>>()
    });
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    dot(&x, &y) / (dot(&x, &x) * dot(&y, &y)).sqrt()
}

fn ranks(values: &[f32]) -> Vec<f64> {
    let mut order: Vec<_> = (0..values.len()).collect();
    order.sort_by(|&a, &b| values[a].total_cmp(&values[b]));
    let (mut ranks, mut below) = (vec![0.0; values.len()], 0);
    for equal in order.chunk_by(|&a, &b| values[a] == values[b]) {
        equal.iter().for_each(|&index| ranks[index] = below as f64 + equal.len() as f64 / 2.0);
        below += equal.len();
    }
    ranks
}

#[cfg(test)]
mod tests {
    use super::*;

    fn score(score: Score, outputs: &[f32], labels: &[f32], targets: usize) -> f64 {
        (score.of)(&Totals {
            outputs: outputs.into(),
            labels: labels.into(),
            targets,
            ..Totals::default()
        })
    }

    #[test]
    fn scores_match_worked_examples() {
        // Two true positives, one false positive, one false negative and one true negative.
        let (outputs, labels) = ([0., 1., 0., 1., 0., 1., 1., 0., 1., 0.], [1., 1., 0., 1., 0.]);
        let cases = [
            (score(ACCURACY, &outputs, &labels, 5), 0.6),
            (score(F1, &outputs, &labels, 5), 2.0 / 3.0),
            (score(MATTHEWS, &outputs, &labels, 5), 1.0 / 6.0),
            (score(MATTHEWS, &[0., 1., 0., 1.], &[0., 1.], 2), 0.0),
            (score(PEARSON, &[1., 2., 4.], &[3., 1., -3.], 3), -1.0),
            (score(SPEARMAN, &[1., 1., 9.], &[1., 2., 3.], 3), 0.75f64.sqrt()),
            (score(EXACT_MATCH, &[1., -1., 1., 1.], &[1., 0., 0., 1.], 2), 0.5),
            (score(MICRO_F1, &[1., -1., 1., 1.], &[1., 0., 0., 1.], 2), 0.8),
        ];
        for (index, (actual, expected)) in cases.into_iter().enumerate() {
            assert!((actual - expected).abs() < 1e-12, "case {index}: {actual} is not {expected}");
        }
    }
}
