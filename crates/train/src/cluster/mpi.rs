//! The few calls that kiln makes of MPI. An error in one ends the job, which is MPI's default.

use std::sync::{Mutex, PoisonError};

use kiln_hub::refuse;
use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};

use super::{Cluster, Place};
use crate::Result;

/// Values in one sum: MPI counts in 32 bits, and needs a second buffer.
const PIECE: usize = 1 << 22;

/// Dropping it waits for all ranks, so that is left to [`leave`].
static UNIVERSE: Mutex<Option<Universe>> = Mutex::new(None);

pub(super) fn join(_started: usize) -> Result<Cluster> {
    // Gradients are summed on a thread of their own, while no other calls MPI.
    let (universe, threading) =
        mpi::initialize_with_threading(Threading::Serialized).expect("a process joins once");
    *UNIVERSE.lock().unwrap_or_else(PoisonError::into_inner) = Some(universe);
    if threading < Threading::Serialized {
        refuse!(
            "this MPI cannot be called from a second thread. Use one with MPI_THREAD_SERIALIZED."
        );
    }
    let world = SimpleCommunicator::world();
    let place = |group: &SimpleCommunicator| Place {
        rank: group.rank() as usize,
        size: group.size() as usize,
    };
    Ok(Cluster { world: place(&world), local: place(&world.split_shared(world.rank())) })
}

pub(super) fn leave(failure: Option<u8>) {
    match failure {
        Some(status) => SimpleCommunicator::world().abort(status.into()),
        None => drop(UNIVERSE.lock().unwrap_or_else(PoisonError::into_inner).take()),
    }
}

pub(super) fn gather(own: &[u8]) -> Vec<Vec<u8>> {
    // A byte in front, because empty bytes have the address 1, which Open MPI reads as MPI_IN_PLACE.
    let own = &[&[0], own].concat()[..];
    let world = SimpleCommunicator::world();
    let count = |bytes: usize| i32::try_from(bytes).expect("ranks exchange under 2 GiB at once");
    let mut counts = vec![0; world.size() as usize];
    world.all_gather_into(&count(own.len()), &mut counts[..]);
    let mut end = 0;
    let starts = counts.iter().map(|&len| {
        let start = end;
        end += len as usize;
        count(start)
    });
    let starts: Vec<_> = starts.collect();
    let mut all = vec![0u8; end];
    world.all_gather_varcount_into(
        own,
        &mut PartitionMut::new(&mut all[..], &counts[..], &starts[..]),
    );
    starts
        .iter()
        .zip(counts)
        .map(|(&start, len)| all[start as usize..][1..len as usize].into())
        .collect()
}

pub(super) fn sum(values: &mut [f32]) {
    let (world, mut own) = (SimpleCommunicator::world(), Vec::new());
    for piece in values.chunks_mut(PIECE) {
        piece.clone_into(&mut own);
        world.all_reduce_into(&own[..], piece, SystemOperation::sum());
    }
}

pub(super) fn collect(values: &mut Vec<f32>) {
    let world = SimpleCommunicator::world();
    if world.rank() > 0 {
        return world.process_at_rank(0).send(&values[..]);
    }
    (1..world.size())
        .for_each(|rank| values.extend(world.process_at_rank(rank).receive_vec::<f32>().0));
}
