//! The kinds of model, each with keys of its own.

use kiln_hub::{Folder, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Layer, Settings};

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    /// Transformer-XL.
    Words,
    /// BERT and RoBERTa.
    Encoder,
    /// GPT-2.
    Decoder,
}

impl Family {
    /// That of the last `task` in `layers`.
    pub fn of(layers: &[&Layer]) -> Self {
        match layers.iter().rev().find_map(|layer| layer.get("task")?.as_str()) {
            None | Some("lm") => Self::Words,
            Some("gpt2") => Self::Decoder,
            Some(_) => Self::Encoder,
        }
    }

    pub fn models(self) -> &'static str {
        match self {
            Self::Words => "Transformer-XL",
            Self::Encoder => "BERT",
            Self::Decoder => "GPT-2",
        }
    }
}

/// What `arch.*` holds.
pub trait Architecture: Clone + Default + Serialize + DeserializeOwned {
    const FAMILY: Family;
    /// The keys that `dropout` sets.
    const DROPOUTS: &[&str];
    /// The keys that ask for random weights, in place of the model that a recipe names.
    const SIZES: &[&str] = &[];

    fn read(folder: &Folder) -> Result<Self>;

    /// Makes the settings that follow each other agree.
    fn reconcile(_settings: &mut Settings<Self>) {}
}

impl Architecture for kiln_transformer_xl::Config {
    const FAMILY: Family = Family::Words;
    const DROPOUTS: &[&str] = &["arch.dropout", "arch.dropatt"];

    fn read(folder: &Folder) -> Result<Self> {
        Self::of(folder)
    }

    fn reconcile(settings: &mut Settings<Self>) {
        settings.arch.mem_len = *settings.mem_len.get_or_insert(settings.arch.mem_len);
    }
}

impl Architecture for kiln_bert::Config {
    const FAMILY: Family = Family::Encoder;
    const DROPOUTS: &[&str] = &[
        "arch.hidden_dropout_prob",
        "arch.attention_probs_dropout_prob",
        "arch.classifier_dropout",
    ];

    fn read(folder: &Folder) -> Result<Self> {
        Self::of(folder)
    }
}

impl Architecture for kiln_gpt2::Config {
    const FAMILY: Family = Family::Decoder;
    const DROPOUTS: &[&str] = &["arch.embd_pdrop", "arch.attn_pdrop", "arch.resid_pdrop"];
    const SIZES: &[&str] = &[
        "arch.vocab_size",
        "arch.n_positions",
        "arch.n_embd",
        "arch.n_layer",
        "arch.n_head",
        "arch.n_inner",
    ];

    fn read(folder: &Folder) -> Result<Self> {
        Self::of(folder)
    }
}
