//! Whether NCCL can take a run's sums, decided alike on every rank.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use kiln_hub::note;
use kiln_ops::nccl::{self, GroupId, Member};
use xxhash_rust::xxh3::xxh3_64;

use crate::{Backend, Cluster, Hardware, Placement, checks_devices};

/// A member for each device, or none if gradients must go through the host.
pub(super) fn join(placement: &Placement) -> Vec<Arc<Mutex<Member>>> {
    let (devices, cluster) = (placement.devices(), placement.cluster());
    if cluster.any(devices.iter().any(|device| device.backend != Backend::Cuda)) {
        return Vec::new();
    }
    // NCCL takes each GPU once.
    let cards = cluster.gather(&Vec::from_iter(devices.iter().map(card))).concat();
    if HashSet::<_>::from_iter(&cards).len() < cards.len() {
        return Vec::new();
    }
    match members(placement) {
        Ok(members) => {
            note!("devices: NCCL sums the gradients");
            members.into_iter().map(|member| Arc::new(Mutex::new(member))).collect()
        }
        Err(cause) => {
            note!("devices: gradients are summed on the host, which is slower than NCCL: {cause}");
            Vec::new()
        }
    }
}

/// A hash of a GPU's machine and its place on the bus there.
fn card(device: &Hardware) -> u64 {
    let physical = device.device.identity().and_then(|identity| identity.physical);
    xxh3_64(format!("{:?} {physical:?}", sysinfo::System::host_name().ok()).as_bytes())
}

fn members(placement: &Placement) -> Result<Vec<Member>, String> {
    let (cluster, (first, size)) = (placement.cluster(), placement.first_and_count());
    everywhere(cluster, nccl::check_library())?;
    let id = everywhere(cluster, cluster.is_leader().then(nccl::new_group).transpose())?;
    let id = GroupId::try_from(cluster.of_leader(&id.unwrap_or([0; _]))).expect("a whole id");
    let join = |(rank, device): (usize, &Hardware)| Member::join(&device.device, id, rank, size);
    let joined = everywhere(cluster, at_once((first..).zip(placement.devices()), join))?;
    let tried = |(rank, mut member): (usize, Member)| {
        let expected = (size * (size + 1) / 2) as f32;
        if checks_devices() && member.sum_of(rank as f32 + 1.0) != expected {
            return Err("a trial sum was wrong".into());
        }
        Ok(member)
    };
    everywhere(cluster, at_once((first..).zip(joined), tried))
}

/// Each on a thread of its own, because each waits for all the others.
fn at_once<T: Send>(
    inputs: impl Iterator<Item = T>,
    work: impl Fn(T) -> Result<Member, String> + Sync,
) -> Result<Vec<Member>, String> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = inputs.map(|input| scope.spawn(|| work(input))).collect();
        let panicked = |_| Err("it failed as it started".into());
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(panicked)).collect()
    })
}

/// `outcome`, unless it is an error on some rank.
fn everywhere<T>(cluster: Cluster, outcome: Result<T, String>) -> Result<T, String> {
    let causes = cluster.gather(outcome.as_ref().err().map_or(&[], String::as_bytes));
    match causes.iter().find(|cause| !cause.is_empty()) {
        Some(cause) => Err(String::from_utf8_lossy(cause).into()),
        None => outcome,
    }
}
