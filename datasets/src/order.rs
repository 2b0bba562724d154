//! The order in which examples are trained on.

use std::sync::{Arc, Mutex, PoisonError};

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// `0..len` in an order that depends on `seed` and `round` alone.
fn shuffled(len: usize, seed: u64, round: u64) -> Vec<u32> {
    let mut order: Vec<u32> = (0..len as u32).collect();
    order.sort_by_cached_key(|&index| {
        xxh3_64_with_seed(bytemuck::bytes_of(&[round, index.into()]), seed)
    });
    order
}

/// Divides `0..len` into what is trained on and a seeded twentieth, both in order.
pub fn hold_out(len: usize, seed: u64) -> [Vec<u32>; 2] {
    let mut rest = shuffled(len, seed, u64::MAX);
    let held = rest.split_off(len - len.div_ceil(20));
    [rest, held].map(|mut part| {
        part.sort_unstable();
        part
    })
}

/// Batches of examples. Each epoch has every example once, and may end in a short batch.
pub struct Order {
    len: usize,
    batch: usize,
    /// `None` keeps the examples in their own order.
    seed: Option<u64>,
    latest: Mutex<Option<(usize, Arc<[u32]>)>>,
}

impl Order {
    /// `len` examples in batches of `batch`, shuffled anew in each epoch if there is a `seed`.
    pub fn new(len: usize, batch: usize, seed: Option<u64>) -> Self {
        Self { len, batch, seed, latest: Mutex::default() }
    }

    /// The batches in an epoch.
    pub fn batches(&self) -> usize {
        self.len.div_ceil(self.batch)
    }

    /// The epoch of batch `index`, from 0.
    pub fn epoch(&self, index: usize) -> usize {
        index / self.batches()
    }

    /// The examples of batch `index`, which may be in any epoch.
    pub fn batch(&self, index: usize) -> Vec<usize> {
        let start = index % self.batches() * self.batch;
        let places = start..self.len.min(start + self.batch);
        let (Some(seed), epoch) = (self.seed, self.epoch(index)) else { return places.collect() };
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        latest.take_if(|(known, _)| *known != epoch);
        let (_, order) =
            latest.get_or_insert_with(|| (epoch, shuffled(self.len, seed, epoch as u64).into()));
        order[places].iter().map(|&example| example as usize).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn each_epoch_has_every_example_once_in_a_new_order(len in 12..90usize, batch in 1..40usize, seed: u64) {
            let order = Order::new(len, batch, Some(seed));
            let epoch = |epoch: usize| (0..order.batches()).flat_map(|index| order.batch(epoch * order.batches() + index)).collect::<Vec<_>>();
            let (mut second, first) = (epoch(1), epoch(0));
            prop_assert!(first != second && second == epoch(1));
            second.sort();
            prop_assert!(second.into_iter().eq(0..len));
        }
    }
}
