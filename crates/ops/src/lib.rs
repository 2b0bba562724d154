//! The fused operations that kiln's models are written in.
//!
//! Each has a *reference* in plain burn operations, which defines it and runs on any backend, a CPU
//! kernel for burn's Flex device, and with the feature `cuda` or `wgpu` a GPU kernel. All are
//! differentiable by burn's autodiff.
//!
//! Activations are `[rows, width]`, a row for each token. Weights are ordinary f32
//! [`Param`](burn::module::Param)s. A [`Pass`] says how one forward and backward pass is computed.

mod activation;
pub mod check;
#[allow(unsafe_code)]
mod cpu;
mod cross_entropy;
mod dropout;
mod gather;
#[cfg(feature = "gpu")]
#[allow(unsafe_code)]
mod gpu;
mod history;
mod host;
mod linear;
mod node;
mod norm;
pub mod optimizer;
mod packed_attention;
mod pass;
pub mod profile;
pub mod random;
mod recompute;
mod regroup;
mod relative_attention;
pub mod sampling;
mod sum;
mod weights;

pub use activation::Activation;
pub use cpu::peak::cpu_peak;
pub use cpu::simd::InstructionSet;
pub use cross_entropy::{Classes, linear_cross_entropy};
pub use dropout::{Dropout, Rows, scale_and_drop};
pub use gather::{embedding, select_rows};
#[cfg(feature = "cuda")]
pub use gpu::nccl;
pub use history::newest_rows;
pub use host::HostValues;
pub use linear::Linear;
pub use norm::LayerNorm;
pub use packed_attention::Attention;
pub use pass::{Pass, Precision};
pub use regroup::regroup;
pub use relative_attention::RelativeAttention;
pub use sum::add;
pub use weights::{Slot, Weight, WeightStore, flat_values, map_flat, parameter};
