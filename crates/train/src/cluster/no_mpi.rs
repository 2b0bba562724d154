//! A build without MPI, in which a process is always alone.

use kiln_hub::refuse;

use super::Cluster;
use crate::Result;

pub(super) fn join(started: usize) -> Result<Cluster> {
    refuse!(
        "{started} processes were started, and this kiln was built without MPI, so each would train alone. Build it with `--features mpi`, or start one process."
    )
}

pub(super) fn leave(_failure: Option<u8>) {}

pub(super) fn gather(own: &[u8]) -> Vec<Vec<u8>> {
    vec![own.into()]
}

pub(super) fn sum(_values: &mut [f32]) {}

pub(super) fn collect(_values: &mut Vec<f32>) {}
