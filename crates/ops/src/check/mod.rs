//! Holds a device's kernels to the references, which run on the CPU.

mod cases;

use burn::tensor::Device;

pub use self::cases::Case;
use crate::optimizer::Rule;
use crate::{Activation, Pass, Precision};

/// The pass whose dropout a check draws.
pub fn pass() -> Pass {
    Pass::training(7, 3)
}

/// The error of `actual` relative to the norm of `expected`, or to a tenth for each value if that is
/// more. It is infinite if the lengths differ or a value is NaN.
pub fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|x| x * x).sum::<f32>().sqrt();
    let error = norm(&mut actual.iter().zip(expected).map(|(a, b)| a - b));
    let size = norm(&mut expected.iter().copied()).max(0.1 * (expected.len().max(1) as f32).sqrt());
    if error.is_nan() || actual.len() != expected.len() { f32::INFINITY } else { error / size }
}

impl Case {
    /// The greatest [`relative_error`] that rounding explains.
    pub fn tolerance(&self, precision: Precision) -> f32 {
        match (self, precision) {
            (Self::Newest { .. }, _) => 0.0,
            (Self::Optimizer { .. }, _) => 1e-5,
            (_, Precision::F32) => 2e-5,
            (_, Precision::Bf16) => 3e-2,
            (_, Precision::F16) => 1e-2,
        }
    }

    /// The greatest error among the output and the gradients, or what is wrong.
    pub fn check(&self, device: &Device, precision: Precision) -> Result<f32, String> {
        let expected = self.results(&Device::flex(), pass().with_references(), false);
        let actual = self.results(device, pass().with_precision(precision), true);
        assert_eq!(actual.len(), expected.len());
        let errors = actual.iter().zip(&expected).map(|(a, b)| relative_error(a, b));
        let (index, worst) =
            errors.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
        let allowed = self.tolerance(precision);
        if worst > allowed {
            return Err(format!(
                "{self:?} in {precision:?}: result {index} has an error of {worst}, where {allowed} is allowed"
            ));
        }
        Ok(worst)
    }

    /// Cases that reach every kernel, with the recipes' sizes among them.
    pub fn table() -> Vec<Self> {
        let linear = |rows, from, to, [input_major, biased, relu, dropped]: [bool; 4]| {
            Self::Linear { rows, from, to, input_major, biased, relu, dropped }
        };
        let attention = |[lanes, heads, head, queries, remembered]: [usize; 5], window, dropped| {
            Self::Attention { lanes, heads, head, queries, remembered, window, dropped }
        };
        let packed =
            |[sequences, heads, head, longest, remembered]: [usize; 5], is_causal, dropped| {
                Self::Packed { sequences, heads, head, longest, remembered, is_causal, dropped }
            };
        let activation = |function| Self::Activation { rows: 33, width: 41, function };
        let optimizer = |rule, len| Self::Optimizer { rule, len, deviation: 1.0 };
        vec![
            linear(301, 410, 2100, [false, true, true, true]),
            linear(37, 19, 70, [true, true, false, true]),
            linear(1, 64, 3, [false, true, false, false]),
            linear(83, 35, 41, [true, false, false, false]),
            Self::Norm { rows: 301, width: 410, dropped: true },
            Self::Norm { rows: 7, width: 13, dropped: false },
            Self::Embedding { words: 11, width: 41, count: 300 },
            Self::Newest { lanes: 3, old: 20, new: 9, width: 19, keep: 25 },
            Self::Newest { lanes: 2, old: 0, new: 9, width: 19, keep: 5 },
            Self::CrossEntropy { rows: 77, width: 41, first: 5003, second: 3 },
            Self::CrossEntropy { rows: 1, width: 7, first: 2, second: 0 },
            attention([2, 3, 41, 150, 150], None, false),
            attention([2, 2, 41, 150, 0], None, false),
            attention([1, 2, 64, 384, 100], None, true),
            attention([3, 2, 41, 64, 200], Some(90), false),
            attention([2, 1, 5, 1, 18], Some(3), true),
            packed([5, 2, 64, 141, 0], false, true),
            packed([3, 2, 64, 141, 0], true, true),
            packed([2, 2, 64, 1, 70], true, false),
            packed([9, 3, 7, 5, 0], false, false),
            activation(Activation::Gelu),
            activation(Activation::GeluTanh),
            activation(Activation::Tanh),
            optimizer(Rule::Adam, 30_001),
            optimizer(Rule::AdamW, 7),
            optimizer(Rule::Lamb, 30_001),
            optimizer(Rule::Sgd, 1025),
        ]
    }
}
