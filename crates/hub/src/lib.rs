//! Hugging Face folders: finding, downloading, reading and writing them.
//!
//! The `download` feature adds the hub itself. It shares Python's cache, and honours `HF_HOME`,
//! `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN` and `HF_HUB_OFFLINE`. The `tokenizer` feature adds subword
//! tokenizers.

#[cfg(feature = "download")]
mod download;
mod error;
pub mod files;
mod folder;
pub mod limits;
mod note;
mod pickle;
#[cfg(feature = "tokenizer")]
mod tokenizer;
mod vocabulary;
mod weights;

#[cfg(feature = "download")]
pub use download::Repository;
pub use error::{Error, Result};
pub use folder::Folder;
pub use note::{mute_notes, write_note};
#[cfg(feature = "tokenizer")]
pub use tokenizer::{Encoded, Tokenizer};
pub use vocabulary::{END_OF_LINE, UNKNOWN, Vocabulary};
pub use weights::{NamedTensor, Weights, write_model, write_safetensors};
