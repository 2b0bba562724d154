//! Whether NCCL can take a run's sums, decided alike on every rank.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use kiln_hub::note;
use kiln_ops::nccl::{self, GroupId, Member};

use crate::{Backend, Cluster, Hardware, Placement, checks_devices};

/// A member for each device, or none if gradients must go through the host.
pub(super) fn join(placement: &Placement) -> Vec<Arc<Mutex<Member>>> {
    let (devices, cluster) = (placement.devices(), placement.cluster());
    let distinct: HashSet<_> = devices.iter().map(|device| &device.name).collect();
    let are_gpus = devices.iter().all(|device| device.backend == Backend::Cuda);
    if cluster.any(!are_gpus || distinct.len() < devices.len()) {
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

fn members(placement: &Placement) -> Result<Vec<Member>, String> {
    let (cluster, (first, size)) = (placement.cluster(), placement.first_and_count());
    everywhere(cluster, nccl::check_library())?;
    let id = everywhere(cluster, cluster.is_leader().then(nccl::new_group).transpose())?;
    let id = GroupId::try_from(cluster.of_leader(&id.unwrap_or([0; _]))).expect("a whole id");
    let join = |(rank, device): (usize, &Hardware)| {
        let mut member = Member::join(&device.device, id, rank, size)?;
        let expected = (size * (size + 1) / 2) as f32;
        if checks_devices() && member.sum_of(rank as f32 + 1.0) != expected {
            return Err("a trial sum was wrong".into());
        }
        Ok(member)
    };
    let joined = std::thread::scope(|scope| {
        let start = |member| scope.spawn(move || join(member));
        let threads: Vec<_> = (first..).zip(placement.devices()).map(start).collect();
        let panicked = |_| Err("it failed as it started".into());
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(panicked)).collect()
    });
    everywhere(cluster, joined)
}

/// `outcome`, unless it is an error on some rank.
fn everywhere<T>(cluster: Cluster, outcome: Result<T, String>) -> Result<T, String> {
    let causes = cluster.gather(outcome.as_ref().err().map_or(&[], String::as_bytes));
    match causes.iter().find(|cause| !cause.is_empty()) {
        Some(cause) => Err(String::from_utf8_lossy(cause).into()),
        None => outcome,
    }
}
