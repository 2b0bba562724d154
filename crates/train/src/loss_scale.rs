//! The factor that keeps gradients within f16's range (Micikevicius et al. 2018).

use serde::{Deserialize, Serialize};

/// Losses are summed and not averaged, so a target's gradient starts near the factor itself.
const FIRST: f64 = 1024.0;
const HIGHEST: f64 = 32_768.0;
const LOWEST: f64 = 1.0 / 16_384.0;
const STEPS_TO_DOUBLE: u32 = 1000;

/// A power of two, so that scaling rounds nothing.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct LossScale {
    pub(crate) factor: f64,
    /// Since the factor last changed.
    steps: u32,
}

impl LossScale {
    pub(crate) const START: Self = Self { factor: FIRST, steps: 0 };

    /// After an overflow; `None` if no factor is left to try.
    pub(crate) fn lowered(self) -> Option<Self> {
        (self.factor > LOWEST).then_some(Self { factor: self.factor / 2.0, steps: 0 })
    }

    pub(crate) fn after_update(self) -> Self {
        match self.steps + 1 {
            STEPS_TO_DOUBLE.. => Self { factor: HIGHEST.min(2.0 * self.factor), steps: 0 },
            steps => Self { steps, ..self },
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter::successors;

    use super::*;

    #[test]
    fn the_factor_halves_to_a_floor_and_doubles_to_a_ceiling() {
        let falling = successors(Some(LossScale::START), |scale| scale.lowered());
        assert_eq!(falling.last().unwrap().factor, LOWEST);
        let after = |steps| (0..steps).fold(LossScale::START, |scale, _| scale.after_update());
        assert_eq!([999, 1000, 9000].map(|steps| after(steps).factor), [1024.0, 2048.0, HIGHEST]);
    }
}
