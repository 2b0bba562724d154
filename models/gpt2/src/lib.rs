//! GPT-2 (Radford et al. 2019) as a burn module, with Hugging Face's tensor names.

mod config;
mod model;
mod reader;
mod tensors;

pub use config::{ActivationFunction, Config};
pub use kiln_hub::{Error, Folder, Result, Tokenizer};
pub use kiln_ops::sampling::{Reader, Sampler};
pub use kiln_ops::{Pass, Precision};
pub use model::Gpt2;
