//! GPU kernels in CubeCL, one source for CUDA and WGPU. No sum uses atomics, so a device gives the
//! same bits each time.
//!
//! Kernels are launched without bounds checks: each checks its own position against the sizes that
//! it is given, and [`matrix::Matrix`] vouches for the size of each buffer.

// cubecl's language has no `div_ceil`, iterators or `let ... else`.
#![allow(clippy::manual_div_ceil, clippy::needless_range_loop, clippy::too_many_arguments)]

pub(crate) mod activation;
pub(crate) mod attention;
pub(crate) mod cross_entropy;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod dropout;
pub(crate) mod epilogue;
pub(crate) mod gather;
pub(crate) mod history;
pub(crate) mod linear;
pub(crate) mod matrix;
#[cfg(feature = "cuda")]
pub mod nccl;
mod node;
pub(crate) mod norm;
pub(crate) mod optimizer;
mod parameter;
mod product;
pub(crate) mod resident;
mod sums;
mod warp;

pub(crate) use node::has_kernels;
