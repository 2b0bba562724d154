//! Matches a task's labels with a classifier's outputs.

use kiln_bert::{Head, Problem};
use kiln_datasets::{Kind, Labels};
use kiln_hub::{Folder, Result, refuse};
use kiln_train::Score;
use kiln_train::scores::{ACCURACY, EXACT_MATCH, F1, MATTHEWS, MICRO_F1, PEARSON, SPEARMAN};

/// The values of the key `problem`.
const PROBLEMS: [(&str, Kind, Problem); 3] = [
    ("single", Kind::Single, Problem::Single),
    ("multi", Kind::Multi, Problem::Multi),
    ("regression", Kind::Regression, Problem::Regression),
];

pub fn kind_named(name: &str) -> Option<Kind> {
    PROBLEMS.iter().find(|known| known.0 == name).map(|known| known.1)
}

/// The labels of the classifier in `folder`, as its `config.json` has them.
pub fn labels_of(folder: &Folder) -> Result<(Kind, Vec<String>)> {
    let Head::Classifier { problem, labels } = Head::classifier_of(folder)? else {
        unreachable!("it is a classifier")
    };
    Ok((
        PROBLEMS.iter().find(|known| known.2 == problem).map_or(Kind::Single, |known| known.1),
        labels,
    ))
}

#[derive(Clone)]
pub struct Classes {
    pub labels: Labels,
    /// The label of each of the model's outputs.
    order: Vec<usize>,
    /// Whether the last layer of the model to start from was trained for these labels.
    pub fits_model: bool,
}

impl Classes {
    /// The outputs are in the order of the names `given`, else in that of the model's own names,
    /// `stored`, else in the task's.
    pub fn new(
        labels: Labels,
        given: Option<&[String]>,
        stored: Option<&[String]>,
    ) -> Result<Self> {
        let count = labels.names.len();
        let order_of = |names: &[String]| {
            let order: Vec<_> =
                names.iter().map(|name| labels.index(name)).collect::<Option<_>>()?;
            (order.len() == count && (0..count).all(|label| order.contains(&label)))
                .then_some(order)
        };
        let given = match given.map(|names| (names, order_of(names))) {
            Some((names, None)) => refuse!(
                "labels is {names:?}. List these in the order of the model's outputs: {:?}.",
                labels.names
            ),
            given => given.and_then(|(_, order)| order),
        };
        let stored = stored.filter(|names| names.len() == count);
        let is_unnamed = |names: &[String]| {
            labels.kind == Kind::Regression
                || names.iter().all(|name| name.to_lowercase().starts_with("label_"))
        };
        let own = stored.and_then(order_of);
        let order = given.or(own.clone()).unwrap_or_else(|| (0..count).collect());
        let fits_model = own.map_or(stored.is_some_and(is_unnamed), |own| own == order);
        Ok(Self { labels, order, fits_model })
    }

    /// The value of the key `problem`.
    pub fn problem(&self) -> (&'static str, Problem) {
        PROBLEMS
            .iter()
            .find(|known| known.1 == self.labels.kind)
            .map(|known| (known.0, known.2))
            .expect("every kind is listed")
    }

    /// In the order of the model's outputs.
    pub fn names(&self) -> Vec<String> {
        self.order.iter().map(|&label| self.labels.names[label].clone()).collect()
    }

    pub fn head(&self) -> Head {
        Head::Classifier { problem: self.problem().1, labels: self.names() }
    }

    /// The model's output for each label; `None` if they are in the same order.
    pub fn outputs(&self) -> Option<Vec<u32>> {
        let mut outputs = vec![0; self.order.len()];
        (0..).zip(&self.order).for_each(|(output, &label)| outputs[label] = output);
        (!self.order.is_sorted()).then_some(outputs)
    }

    /// The loss, and then the official scores of `task`. The first of those picks the best weights.
    pub fn scores(&self, task: &str) -> Vec<Score> {
        let own: &[Score] = match (task, self.labels.kind) {
            (_, Kind::Regression) => &[PEARSON, SPEARMAN],
            (_, Kind::Multi) => &[MICRO_F1, EXACT_MATCH],
            ("cola", _) => &[MATTHEWS, ACCURACY],
            ("mrpc" | "qqp", _) => &[ACCURACY, F1],
            ("classify", _) => &[ACCURACY, F1, MATTHEWS],
            _ => &[ACCURACY],
        };
        [&[Score::LOSS], own].concat()
    }
}
