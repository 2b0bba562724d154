//! BERT and RoBERTa.

mod errors;
mod glue;
mod peer;
mod tables;
mod training;

use kiln_ops::random::draw;
use serde_json::Value;

use crate::support::{ON_THE_CPU, Sandbox, stderr};

const COLOURS: [&str; 3] = ["blue", "green", "red"];
const FILLERS: [&str; 8] = ["a", "the", "cat", "dog", "sat", "ran", "on", "mat"];

/// Texts of 2 to 9 words, of which one is a colour, each with that colour's index.
fn rows(seed: u32, count: u32) -> Vec<(String, usize)> {
    let row = |row| {
        let key = draw(seed, row);
        let pick = |column, below: usize| draw(key, column) as usize % below;
        let mut words: Vec<_> =
            (0..=pick(0, 8) as u32).map(|at| FILLERS[pick(9 + at, 8)]).collect();
        words.insert(pick(1, words.len()), COLOURS[pick(2, 3)]);
        (words.join(" "), pick(2, 3))
    };
    (0..count).map(row).collect()
}

/// `header`, and a line for each of `count` rows.
fn table(header: &str, seed: u32, count: u32, line: impl Fn(&str, usize) -> String) -> String {
    let lines = rows(seed, count).into_iter().map(|(text, colour)| line(&text, colour) + "\n");
    format!("{header}\n{}", lines.collect::<String>())
}

/// Has an untrained encoder of odd sizes in `base/`, and `colours.csv`.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    let special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", "\""];
    sandbox.write("words/vocab.txt", [&special[..], &COLOURS, &FILLERS].concat().join("\n"));
    sandbox.write("plain.txt", table("", 1, 300, |text, _| text.into()));
    sandbox.write(
        "colours.csv",
        table("text,label", 2, 203, |text, colour| format!("{text},{}", COLOURS[colour])),
    );
    sandbox.run(&format!(
        "train mlm data=plain.txt tokenizer=words out=base steps=0 eval_every=0 arch.num_hidden_layers=2 \
         arch.hidden_size=30 arch.num_attention_heads=3 arch.intermediate_size=37 \
         arch.max_position_embeddings=40 arch.initializer_range=0.1 {ON_THE_CPU}"
    ));
    sandbox
}

impl Sandbox {
    /// Trains `recipe` from `base/` in the folder `run`.
    fn tune(&self, recipe: &str, run: &str, changes: &str) -> Value {
        self.run(&format!(
            "train {recipe} model=base out={run} lr=4e-3 batch=11 {ON_THE_CPU} {changes}"
        ))
    }

    fn predict(&self, arguments: &str) -> Vec<Value> {
        let output =
            self.command(&format!("predict {arguments} {ON_THE_CPU} --json")).output().unwrap();
        assert!(output.status.success(), "{}", stderr(&output));
        serde_json::Deserializer::from_slice(&output.stdout)
            .into_iter()
            .map(Result::unwrap)
            .collect()
    }
}
