//! How a batch is cut between devices, and into micro-batches that fit.

use std::ops::Range;

use indicatif::HumanBytes;
use kiln_hub::refuse;

use crate::{Backend, Batches, Cluster, Hardware, Precision, Result};

/// Activations of one pass on the CPU, or on a GPU that does not state its size. More would not be
/// faster. It is fixed, so that the same devices always cut a batch the same way.
const DEFAULT_BUDGET: u64 = 768 << 20;

/// What a model is placed for, which decides how many copies of each weight there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Weights, gradients and moments.
    Training,
    /// Weights alone.
    Evaluation,
}

/// Where and how a run computes. None of it changes the run's results beyond rounding.
#[derive(Clone, Debug)]
pub struct Placement {
    devices: Vec<Hardware>,
    cluster: Cluster,
    /// Of the devices of all processes, in the order of their ranks.
    shares: Vec<f64>,
    /// Where this process's devices start among those.
    first: usize,
    micro_batch: Option<usize>,
    precision: Precision,
    pub(crate) recomputes: bool,
}

impl Placement {
    /// `shares` weighs each device's part of a batch; by default they are equal. `micro_batch` limits
    /// the examples of one pass; by default it is what fits.
    pub fn new(
        devices: Vec<Hardware>,
        shares: Option<Vec<f64>>,
        micro_batch: Option<usize>,
        precision: Precision,
    ) -> Result<Self> {
        Self::across(Cluster::ALONE, devices, shares, micro_batch, precision)
    }

    /// As [`Self::new`], in each process of `cluster` with its own `devices`. `shares` covers them all.
    pub fn across(
        cluster: Cluster,
        devices: Vec<Hardware>,
        shares: Option<Vec<f64>>,
        micro_batch: Option<usize>,
        precision: Precision,
    ) -> Result<Self> {
        let counts = cluster.gather(&[devices.len()]).concat();
        let (first, all) = (counts[..cluster.world.rank].iter().sum(), counts.iter().sum());
        let shares = shares.unwrap_or_else(|| vec![1.0; all]);
        if shares.len() != all {
            refuse!(
                "shares has {} numbers for {all} devices. Give one for each device.",
                shares.len()
            );
        }
        if !shares.iter().all(|share| (0.0..1e15).contains(share))
            || shares.iter().all(|&share| share == 0.0)
        {
            refuse!("shares is {shares:?}. Make each at least 0, and one of them more.");
        }
        if micro_batch == Some(0) {
            refuse!("micro_batch is 0. Set it to 1 or more.");
        }
        Ok(Self { devices, cluster, shares, first, micro_batch, precision, recomputes: false })
    }

    /// With `recomputes`, training keeps one layer's activations at a time, and computes each layer twice.
    pub fn with_recomputation(self, recomputes: bool) -> Self {
        Self { recomputes, ..self }
    }

    /// This process's devices, without the other processes.
    pub fn alone(&self) -> Self {
        let mut shares = self.shares[self.first..][..self.devices.len()].to_vec();
        if shares.iter().all(|&share| share == 0.0) {
            shares.fill(1.0);
        }
        Self { cluster: Cluster::ALONE, shares, first: 0, ..self.clone() }
    }

    /// The processes that take part.
    pub fn cluster(&self) -> Cluster {
        self.cluster
    }

    /// The number of this process's first device, and how many all processes have.
    pub fn first_and_count(&self) -> (usize, usize) {
        (self.first, self.shares.len())
    }

    pub(crate) fn set_shares(&mut self, shares: Vec<f64>) {
        self.shares = shares;
    }

    /// This process's devices, one for each replica.
    pub fn devices(&self) -> &[Hardware] {
        &self.devices
    }

    /// The type of activations.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    fn replicas_on(&self, device: &Hardware) -> u64 {
        self.devices.iter().filter(|other| other.name == device.name).count() as u64
    }

    /// Refuses `batches` for a model of `parameters` if some device cannot hold them. It needs no
    /// model yet, so that one which is too large is never built.
    pub fn check_memory<M>(
        &self,
        parameters: u64,
        purpose: Purpose,
        batches: &dyn Batches<M>,
    ) -> Result<()> {
        let weights = parameters * if purpose == Purpose::Training { 16 } else { 4 };
        for (device, share) in self.devices.iter().zip(self.cut(batches.examples(0))) {
            let Some(memory) = device.capacity().memory else { continue };
            let footprint = batches.footprint(self.precision, device.backend != Backend::Cpu);
            let (examples, replicas) = (share.len() as u64, self.replicas_on(device));
            let in_a_pass = examples.min(self.micro_batch.unwrap_or(1) as u64);
            let parts = [
                (weights, "a smaller model (arch.*)"),
                (
                    footprint.bytes.saturating_mul(in_a_pass),
                    if in_a_pass == 1 && purpose == Purpose::Training && !self.recomputes {
                        "recompute=true, or a lower seq_len"
                    } else if in_a_pass > 1 {
                        "a lower micro_batch"
                    } else {
                        if footprint.carried_bytes > 0 {
                            "a lower seq_len or mem_len"
                        } else {
                            "a lower seq_len"
                        }
                    },
                ),
                (footprint.carried_bytes.saturating_mul(examples), "a lower batch or mem_len"),
            ];
            let needed = parts
                .iter()
                .fold(0u64, |sum, part| sum.saturating_add(part.0))
                .saturating_mul(replicas);
            if needed > memory {
                let (_, fix) = parts.iter().max().expect("three parts");
                let copies = if replicas > 1 {
                    format!(" for its {replicas} replicas")
                } else {
                    String::new()
                };
                refuse!(
                    "{} has {} of memory and would need about {}{copies}. Use {fix}.",
                    device.name,
                    HumanBytes(memory),
                    HumanBytes(needed)
                );
            }
        }
        Ok(())
    }

    /// Refuses a parameter that does not fit in one buffer of some device.
    pub fn check_parameter(&self, name: &str, values: usize) -> Result<()> {
        let bytes = 4 * values as u64;
        for device in self.devices.iter().filter(|device| device.backend != Backend::Cpu) {
            if let Some(limit) = device.capacity().largest_buffer.filter(|&limit| bytes > limit) {
                refuse!(
                    "{name} takes {}, and a buffer on {} holds {} at most. Use other devices, or a smaller model (arch.*).",
                    HumanBytes(bytes),
                    device.name,
                    HumanBytes(limit)
                );
            }
        }
        Ok(())
    }

    /// The most examples in one pass on each device.
    pub(crate) fn micro_batches<M>(&self, parameters: u64, batches: &dyn Batches<M>) -> Vec<usize> {
        let fitting = |device: &Hardware| {
            let footprint = batches.footprint(self.precision, device.backend != Backend::Cpu);
            if device.backend == Backend::Cpu {
                return DEFAULT_BUDGET / self.replicas_on(device) / footprint.bytes.max(1);
            }
            let capacity = device.capacity();
            // Beside 16 bytes of lasting state, a weight has a padded copy and a gradient in flight.
            let spare = capacity
                .memory
                .map(|all| (all / self.replicas_on(device)).saturating_sub(24 * parameters));
            let by_memory =
                spare.map_or(DEFAULT_BUDGET, |spare| spare / 2) / footprint.bytes.max(1);
            by_memory.min(
                capacity.largest_buffer.unwrap_or(u64::MAX) / footprint.largest_tensor_bytes.max(1),
            )
        };
        self.devices
            .iter()
            .map(|device| self.micro_batch.unwrap_or_else(|| fitting(device).max(1) as usize))
            .collect()
    }

    /// Each device's share of `examples`, in order. A share may be empty.
    pub(crate) fn cut(&self, examples: usize) -> Vec<Range<usize>> {
        let total: f64 = self.shares.iter().sum();
        let (mut before, mut start) = (0.0, 0);
        let next = |share: &f64| {
            before += share;
            let end = (before / total * examples as f64).round() as usize;
            std::mem::replace(&mut start, end)..end
        };
        self.shares.iter().map(next).skip(self.first).take(self.devices.len()).collect()
    }
}

/// `share` in as few parts of at most `most` as can be, of nearly equal sizes.
pub(crate) fn parts(share: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let count = share.len().div_ceil(most);
    let bound = move |part: usize| share.start + part * share.len() / count;
    (0..count).map(move |part| bound(part)..bound(part + 1))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn placement(shares: &[f64]) -> Result<Placement> {
        let devices = Hardware::select(&vec!["cpu"; shares.len()].join(","))?;
        Placement::new(devices, Some(shares.to_vec()), None, Precision::F32)
    }

    #[test]
    fn shares_that_sum_to_the_batch_are_kept() {
        assert_eq!(
            placement(&[4.0, 19.0, 19.0, 18.0]).unwrap().cut(60),
            [0..4, 4..23, 23..42, 42..60]
        );
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn every_example_is_in_one_part(
            shares in proptest::collection::vec(prop_oneof![Just(0.0), 0.01..9.0], 1..9),
            examples in 0..200usize,
            most in 1..50usize,
        ) {
            prop_assume!(shares.iter().any(|&share| share > 0.0));
            let cut = placement(&shares).unwrap().cut(examples);
            prop_assert!(cut.iter().zip(&shares).all(|(range, &share)| share > 0.0 || range.is_empty()));
            let all: Vec<_> = cut.into_iter().flat_map(|share| parts(share, most)).collect();
            prop_assert!(all.iter().all(|part| (1..=most).contains(&part.len())));
            prop_assert!(all.into_iter().flatten().eq(0..examples));
        }
    }
}
