//! Data as token ids: word-level corpora such as WikiText, and tables of labelled text such as GLUE.
//!
//! A [`Text`] is read once and cached. With a [`Vocabulary`] it gives [`Tokens`], which [`Lanes`]
//! cuts into the segments that a model reads. A table gives [`Examples`], whose [`Labels`] are
//! checked against a task's, and an [`Order`] deals them into batches.

mod cache;
mod count;
mod documents;
mod examples;
mod folder;
mod glue;
mod labels;
mod lanes;
mod order;
mod read;
mod subwords;
pub mod synthetic;
mod table;
mod text;
mod wikitext;

pub use cache::Cache;
pub use documents::Documents;
pub use examples::{Columns, Examples};
pub use folder::text_files;
pub use glue::{Glue, split_table};
pub use kiln_hub::{Error, Result, Vocabulary};
pub use labels::{Kind, Labels};
pub use lanes::{Lanes, Segment};
pub use order::{Order, hold_out};
pub use subwords::{fingerprint, subwords};
pub use text::{Text, Tokens, count_vocabulary};
pub use wikitext::{Split, WikiText, split_files};
