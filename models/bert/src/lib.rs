//! BERT (Devlin et al. 2019) and RoBERTa (Liu et al. 2019) as a burn module, with Hugging Face's
//! tensor names.
//!
//! A batch is [`Sequences`] packed one after another, so no padding token is ever computed.

mod config;
mod head;
mod model;
mod sequences;
mod tensors;

pub use config::{Config, Family, HiddenAct};
pub use head::{Head, Problem};
pub use kiln_hub::{Encoded, Error, Folder, Result, Tokenizer};
pub use kiln_ops::{Pass, Precision};
pub use model::Bert;
pub use sequences::Sequences;
