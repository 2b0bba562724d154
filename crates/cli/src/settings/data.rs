//! What the settings say of a run's data and of the model that it starts from.

use std::path::Path;

use kiln_datasets::Order;
use kiln_hub::{Folder, Result, Tokenizer, note, refuse};

use super::{Layer, Settings};

impl<A> Settings<A> {
    pub fn evaluates(&self) -> bool {
        self.eval_every != Some(0)
    }

    pub fn check_paths(&self) -> Result<()> {
        for (key, path) in [("data", &self.data), ("valid", &self.valid)] {
            if let Some(path) = path.as_ref().filter(|path| !path.exists()) {
                refuse!("{key}: there is no file or folder {}. Check the path.", path.display());
            }
        }
        Ok(())
    }

    /// The model to start from; none if its weights `are_moot`, because a checkpoint replaces them.
    pub fn start(&self, are_moot: bool) -> Result<Option<Folder>> {
        if self.model.is_none() && !are_moot {
            note!("model: random weights; model= names trained ones to start from");
        }
        self.model.as_ref().filter(|_| !are_moot).map(Folder::find).transpose()
    }

    /// That of the `resumed` run, else that of `tokenizer`, else the model's.
    pub fn tokenizer(&self, resumed: Option<&Path>) -> Result<Tokenizer> {
        Tokenizer::of(&match (resumed, self.tokenizer.as_ref().or(self.model.as_ref())) {
            (Some(run), _) => Folder::Local(run.into()),
            (None, Some(name)) => Folder::find(name)?,
            (None, None) => refuse!(
                "there is no model to take a tokenizer from. Add model= or tokenizer=, with a folder or a hub name."
            ),
        })
    }

    /// Lowers a recipe's `seq_len` to the `longest` that the model takes, and refuses a longer one
    /// that was asked for.
    pub fn hold_seq_len(&mut self, longest: usize, changes: &Layer) -> Result<()> {
        for (key, len) in [
            ("seq_len", changes.get("seq_len").map(|_| self.seq_len)),
            ("eval.seq_len", self.eval.seq_len()),
        ] {
            if let Some(len) = len.filter(|&len| len > longest) {
                refuse!(
                    "{key} is {len}, and the model has positions for {longest} tokens. Set it to {longest} or less."
                );
            }
        }
        self.seq_len = self.seq_len.min(longest);
        Ok(())
    }

    /// Batches of `len` examples. Evaluation takes `eval.batch` of them, or else `by_default`.
    pub fn order(&self, len: usize, is_training: bool, by_default: usize) -> Order {
        match is_training {
            true => Order::new(len, self.batch, Some(self.seed)),
            false => Order::new(len, self.eval.batch().unwrap_or(by_default), None),
        }
    }

    /// How many layers' worth of activations are alive at once. A layer's input is a tenth or less.
    pub fn live_layers(&self, layers: usize, is_training: bool) -> usize {
        match (is_training, self.recompute) {
            (true, false) => layers,
            (true, true) => 2 + layers / 10,
            (false, _) => 2,
        }
    }
}
