//! Word-level corpora as streams of ids: WikiText, any text file, and a synthetic one.
//!
//! A [`Text`] is read once and cached. With a [`Vocabulary`] it gives [`Tokens`], which [`Lanes`]
//! cuts into the segments that a model reads.

mod cache;
mod count;
mod lanes;
mod read;
pub mod synthetic;
mod text;
mod wikitext;

pub use cache::Cache;
pub use kiln_hub::{Error, Result, Vocabulary};
pub use lanes::{Lanes, Segment};
pub use text::{Text, Tokens, count_vocabulary};
pub use wikitext::{Split, WikiText, split_files};
