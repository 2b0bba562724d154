//! CPU kernels for burn's Flex device: vectorised, threaded, and the same bit for bit on any number
//! of threads, because every sum is split by the shape alone.

pub(crate) mod activation;
pub(crate) mod attention;
mod buffer;
pub(crate) mod cross_entropy;
pub(crate) mod dropout;
pub(crate) mod gather;
pub(crate) mod history;
pub(crate) mod linear;
mod matmul;
mod matrix;
pub(crate) mod node;
pub(crate) mod norm;
pub(crate) mod optimizer;
pub(crate) mod parameter;
mod rows;
pub(crate) mod simd;

/// Calls `kernel::<T>(arguments.., pass)` with `T` the pass's type of activations.
macro_rules! in_precision {
    ($pass:expr, $($kernel:ident)::+, $($argument:expr),+) => {
        match $pass.precision() {
            $crate::Precision::F32 => $($kernel)::+::<f32>($($argument),+, $pass),
            $crate::Precision::Bf16 => $($kernel)::+::<half::bf16>($($argument),+, $pass),
        }
    };
}
pub(crate) use in_precision;
