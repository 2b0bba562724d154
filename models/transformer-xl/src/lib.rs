//! Transformer-XL for burn: a language model that attends to a memory of earlier segments.
//!
//! Dai et al. 2019, <https://arxiv.org/abs/1901.02860>. The model is an ordinary burn module, so
//! any burn optimizer trains it; `examples/count.rs` does. It reads and writes Hugging Face folders.

mod adaptive;
mod config;
mod memory;
mod model;
mod positions;
mod reader;
mod tensors;

pub use config::Config;
pub use kiln_hub::{Error, Folder, Result, Vocabulary};
pub use kiln_ops::{Pass, Precision};
pub use memory::{Memory, Reach};
pub use model::TransformerXl;
