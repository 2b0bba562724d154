//! The limits that every architecture keeps to.

use crate::{Result, refuse};

const MOST_PARAMETERS: u128 = 20_000_000_000;
const MOST_LAYERS: usize = 1000;
const LARGEST_SIZE: usize = 1 << 25;

/// Refuses a count that is not from `least` to `most`.
pub fn check_count(key: &str, count: usize, least: usize, most: usize) -> Result<()> {
    if !(least..=most).contains(&count) {
        refuse!("{key} is {count}. Set it to between {least} and {most}.");
    }
    Ok(())
}

/// Refuses no layers, or too many.
pub fn check_layers(key: &str, layers: usize) -> Result<()> {
    check_count(key, layers, 1, MOST_LAYERS)
}

/// Refuses a size of 0, or one so large that products of sizes could overflow.
pub fn check_sizes(sizes: &[(&str, usize)]) -> Result<()> {
    sizes.iter().try_for_each(|&(key, size)| check_count(key, size, 1, LARGEST_SIZE))
}

/// Refuses a rate that is not at least 0 and below 1.
pub fn check_rates(rates: &[(&str, f64)]) -> Result<()> {
    match rates.iter().find(|(_, value)| !(0.0..1.0).contains(value)) {
        Some((key, value)) => refuse!("{key} is {value}. Set it to at least 0 and below 1."),
        None => Ok(()),
    }
}

/// Refuses a model that is too large for any device.
pub fn check_parameters(parameters: u128) -> Result<()> {
    if parameters > MOST_PARAMETERS {
        refuse!(
            "these sizes make {parameters} parameters, over the limit of {MOST_PARAMETERS}. Lower them."
        );
    }
    Ok(())
}
