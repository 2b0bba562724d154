//! What a model predicts.

use std::collections::BTreeMap;

use kiln_hub::{Folder, Result, refuse};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// How a classifier's outputs are read, under the names of `problem_type` in `config.json`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Problem {
    /// A softmax over the labels.
    #[serde(rename = "single_label_classification")]
    Single,
    /// A sigmoid for each label.
    #[serde(rename = "multi_label_classification")]
    Multi,
    /// The outputs themselves.
    #[serde(rename = "regression")]
    Regression,
}

impl Problem {
    /// Turns one example's outputs into probabilities; those of a regression stay as they are.
    pub fn probabilities(self, outputs: &[f32]) -> Vec<f32> {
        let most = outputs.iter().copied().fold(f32::MIN, f32::max);
        let sum: f32 = outputs.iter().map(|output| (output - most).exp()).sum();
        let of = |&output: &f32| match self {
            Self::Single => (output - most).exp() / sum,
            Self::Multi => (1.0 + (-output).exp()).recip(),
            Self::Regression => output,
        };
        outputs.iter().map(of).collect()
    }
}

/// The layers after the encoder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Head {
    /// An output for each label, from a sequence's first token.
    Classifier {
        /// How the outputs are read.
        problem: Problem,
        /// Their names.
        labels: Vec<String>,
    },
    /// A softmax over the vocabulary at some tokens.
    MaskedWords,
}

impl Head {
    /// The classifier that the folder's `config.json` describes, with transformers' defaults.
    pub fn classifier_of(folder: &Folder) -> Result<Self> {
        let config = Value::Object(folder.config()?);
        let count = config["num_labels"].as_u64().unwrap_or(2).min(1 << 20);
        let unnamed = || (0..count as usize).map(|id| (id, json!(format!("LABEL_{id}")))).collect();
        let names = Option::<BTreeMap<usize, Value>>::deserialize(&config["id2label"])
            .map(|names| names.unwrap_or_else(unnamed));
        let (Ok(names), Ok(problem)) =
            (names, Option::<Problem>::deserialize(&config["problem_type"]))
        else {
            refuse!(
                "config.json of {folder}: id2label or problem_type is not as transformers writes it. Correct it there."
            );
        };
        if names.is_empty() || !names.keys().copied().eq(0..names.len()) {
            refuse!("config.json of {folder}: id2label skips a number. Number the labels from 0.");
        }
        let name = |name: Value| name.as_str().map_or_else(|| name.to_string(), Into::into);
        let problem =
            problem.unwrap_or(if names.len() == 1 { Problem::Regression } else { Problem::Single });
        Ok(Self::Classifier { problem, labels: names.into_values().map(name).collect() })
    }

    /// Adds the head's part to a `config.json`.
    pub(crate) fn describe(&self, class: &str, config: &mut Value) {
        let Self::Classifier { problem, labels } = self else {
            return config["architectures"] = json!([format!("{class}ForMaskedLM")]);
        };
        let numbered = || labels.iter().enumerate();
        config["architectures"] = json!([format!("{class}ForSequenceClassification")]);
        config["problem_type"] = json!(problem);
        config["id2label"] = numbered().map(|(id, name)| (id.to_string(), json!(name))).collect();
        config["label2id"] = numbered().map(|(id, name)| (name.clone(), json!(id))).collect();
    }
}
