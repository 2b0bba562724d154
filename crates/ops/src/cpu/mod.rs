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
pub(crate) mod peak;
mod rows;
pub(crate) mod simd;

/// `with_element!(dtype, |T| body)` runs `body` with `T` naming that type of activations.
macro_rules! with_element {
    (@as $name:ident = $type:ty, $body:expr) => {{
        type $name = $type;
        $body
    }};
    ($dtype:expr, |$name:ident| $body:expr) => {
        match $dtype {
            burn::tensor::DType::BF16 => $crate::cpu::with_element!(@as $name = half::bf16, $body),
            burn::tensor::DType::F16 => $crate::cpu::with_element!(@as $name = half::f16, $body),
            _ => $crate::cpu::with_element!(@as $name = f32, $body),
        }
    };
}
pub(crate) use with_element;

/// Calls `kernel::<T>(arguments.., pass)` with `T` the pass's type of activations.
macro_rules! in_precision {
    ($pass:expr, $($kernel:ident)::+, $($argument:expr),+) => {
        $crate::cpu::with_element!(
            $pass.precision().dtype(),
            |T| $($kernel)::+::<T>($($argument),+, $pass)
        )
    };
}
pub(crate) use in_precision;
