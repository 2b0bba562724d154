//! A command's result, for people and for programs.

use std::io::{ErrorKind, Write};

use kiln_hub::{Error, Result};
use kiln_train::{Score, Totals};
use serde_json::{Map, Value};

#[derive(Default)]
pub struct Report {
    lines: Vec<String>,
    fields: Map<String, Value>,
    /// Objects that are printed one a line, in place of `fields`.
    items: Vec<String>,
    pub is_interrupted: bool,
}

impl Report {
    /// With a field for each of `scores`, and the count of targets under `unit`.
    pub fn of_scores(scores: &[Score], unit: &str, totals: &Totals) -> Self {
        let mut report = Self::default();
        scores.iter().for_each(|score| report.set(score.name, (score.of)(totals)));
        report.set(unit, totals.targets);
        report.set("tokens_read", totals.tokens);
        report
    }

    /// Adds a line to the text.
    pub fn say(&mut self, line: impl Into<String>) {
        self.lines.push(line.into());
    }

    /// Adds a field to the JSON object.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.fields.insert(key.into(), value.into());
    }

    /// Adds the lines of `part`, and its object under `key`.
    pub fn nest(&mut self, key: &str, part: Report) {
        self.lines.extend(part.lines);
        self.set(key, part.fields);
    }

    /// Adds the lines and fields of `part`.
    pub fn merge(&mut self, part: Report) {
        self.lines.extend(part.lines);
        self.fields.extend(part.fields);
    }

    /// Adds one of many results, as a line and as an object.
    pub fn item(&mut self, line: String, object: Value) {
        self.lines.push(line);
        self.items.push(object.to_string());
    }

    pub fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    pub fn print(&self, as_json: bool) -> Result<()> {
        let text = if as_json && !self.items.is_empty() {
            self.items.join("\n")
        } else if as_json {
            Value::from(self.fields.clone()).to_string()
        } else {
            self.lines.join("\n")
        };
        match writeln!(std::io::stdout(), "{text}") {
            // A reader such as `head` has seen what it wanted.
            Err(cause) if cause.kind() != ErrorKind::BrokenPipe => {
                Err(Error::writing("standard output".as_ref(), cause))
            }
            _ => Ok(()),
        }
    }
}
