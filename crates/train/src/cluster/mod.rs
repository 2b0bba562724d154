//! The processes that `mpirun` or `srun` started for one run.

#[cfg_attr(feature = "mpi", path = "mpi.rs")]
#[cfg_attr(not(feature = "mpi"), path = "no_mpi.rs")]
mod transport;

use std::collections::BTreeMap;

use bytemuck::Pod;
use kiln_hub::refuse;
use kiln_ops::HostValues;

use crate::Result;

/// Where Open MPI, MPICH and Slurm say how many processes they started.
const SIZE_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

/// A process's number, of so many.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    /// From 0.
    pub rank: usize,
    /// How many there are.
    pub size: usize,
}

/// This process among the others of its run. All must make the same calls in the same order.
#[derive(Clone, Copy, Debug)]
pub struct Cluster {
    /// Among all.
    pub world: Place,
    /// Among those on its machine.
    pub local: Place,
}

impl Cluster {
    /// A run in one process.
    pub const ALONE: Self =
        Self { world: Place { rank: 0, size: 1 }, local: Place { rank: 0, size: 1 } };

    /// Meets the other processes, if a launcher started any. Call it once, and then [`Self::leave`].
    pub fn join() -> Result<Self> {
        let number = |name| std::env::var(name).ok()?.parse::<usize>().ok();
        let started = SIZE_VARIABLES.into_iter().find_map(number).unwrap_or(1);
        if started <= 1 {
            return Ok(Self::ALONE);
        }
        let cluster = transport::join(started)?;
        if cluster.world.size != started {
            refuse!(
                "{started} processes were started, and MPI connects {}. Use the mpirun of the MPI that kiln was built with, or `srun --mpi=pmix`.",
                cluster.world.size
            );
        }
        Ok(cluster)
    }

    /// Waits for the others to end. With a `failure`, it ends them all with that exit status.
    pub fn leave(self, failure: Option<u8>) {
        if !self.is_alone() {
            transport::leave(failure);
        }
    }

    /// Whether this is the process that writes the run's folder.
    pub fn is_leader(self) -> bool {
        self.world.rank == 0
    }

    /// Whether there is no other.
    pub fn is_alone(self) -> bool {
        self.world.size == 1
    }

    /// Every process's `values`, in the order of their ranks.
    pub(crate) fn gather<T: Pod>(self, values: &[T]) -> Vec<Vec<T>> {
        if self.is_alone() {
            return vec![values.into()];
        }
        let all = transport::gather(bytemuck::cast_slice(values));
        all.iter().map(|bytes| bytemuck::pod_collect_to_vec(bytes)).collect()
    }

    /// The leader's `values`.
    pub(crate) fn of_leader<T: Pod>(self, values: &[T]) -> Vec<T> {
        self.gather(if self.is_leader() { values } else { &[] }).swap_remove(0)
    }

    /// In the leader, every process's `values`, one after another. The others keep their own.
    pub(crate) fn collect(self, mut values: Vec<f32>) -> Vec<f32> {
        if !self.is_alone() {
            transport::collect(&mut values);
        }
        values
    }

    /// The sum of every process's `count`.
    pub fn total(self, count: usize) -> usize {
        self.gather(&[count]).concat().iter().sum()
    }

    /// Whether any process says `true`.
    pub fn any(self, is_so: bool) -> bool {
        self.gather(&[u8::from(is_so)]).iter().any(|answer| answer == &[1])
    }

    /// Replaces `values` with their sum over all processes.
    pub(crate) fn sum(self, values: &mut HostValues) {
        if !self.is_alone() {
            transport::sum(values.make_mut());
        }
    }

    /// Refuses to go on unless every process has the leader's `facts`.
    pub fn agree(self, facts: &BTreeMap<String, String>) -> Result<()> {
        let own = serde_json::to_vec(facts).expect("texts are JSON");
        let parse = |bytes: Vec<u8>| serde_json::from_slice(&bytes).unwrap_or_default();
        let all: Vec<BTreeMap<String, String>> = self.gather(&own).into_iter().map(parse).collect();
        for (rank, theirs) in all.iter().enumerate() {
            let mut names = all[0].keys().chain(theirs.keys());
            if let Some(name) = names.find(|&name| all[0].get(name) != theirs.get(name)) {
                let [first, other] =
                    [&all[0], theirs].map(|facts| facts.get(name).map_or("unset", String::as_str));
                refuse!(
                    "{name} is {first} on rank 0 and {other} on rank {rank}. Give every rank the same kiln, settings and files."
                );
            }
        }
        Ok(())
    }
}
