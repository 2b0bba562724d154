//! Sums each gradient over all replicas, while the backward pass computes the others.

#[cfg(feature = "cuda")]
mod nccl;

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::tensor::Device;
use kiln_ops::optimizer::add_into;
use kiln_ops::{HostValues, WeightStore};

use crate::{Cluster, Placement};

/// Gradients travel in buckets of about this many values, or a sixteenth of a small model's.
const BUCKET_VALUES: usize = 8 << 20;

/// Indices of slots.
type Buckets = Arc<[Vec<usize>]>;

pub(crate) struct Exchange {
    /// In an order that is the same everywhere, and near that in which gradients become complete.
    buckets: Buckets,
    replicas: Vec<(Arc<WeightStore>, Device)>,
    cluster: Cluster,
    /// One for each replica; none if the sums are taken on the host.
    #[cfg(feature = "cuda")]
    members: Vec<Arc<Mutex<kiln_ops::nccl::Member>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Exchange {
    pub(crate) fn new(stores: Vec<Arc<WeightStore>>, placement: &Placement) -> Self {
        let slots = stores[0].slots();
        // Vectors come last: they are small, and one may serve every layer.
        let mut order: Vec<_> = (0..slots.len()).rev().collect();
        order.sort_by_key(|&index| slots[index].is_vector());
        let most = BUCKET_VALUES.min(slots.iter().map(|slot| slot.values()).sum::<usize>() / 16);
        let (mut buckets, mut filled) = (vec![Vec::new()], 0);
        for index in order {
            filled += slots[index].values();
            match buckets.last_mut().filter(|bucket| bucket.is_empty() || filled <= most) {
                Some(bucket) => bucket.push(index),
                None => {
                    buckets.push(vec![index]);
                    filled = slots[index].values();
                }
            }
        }
        let devices = placement.devices().iter().map(|device| device.device.clone());
        Self {
            buckets: buckets.into(),
            replicas: stores.into_iter().zip(devices).collect(),
            cluster: placement.cluster(),
            #[cfg(feature = "cuda")]
            members: nccl::join(placement),
        }
    }

    /// Runs `passes`, which gets an outbox for each replica. When it returns, each replica's store has
    /// the sums, or its device will have them before it runs anything else.
    pub(crate) fn during<R>(&self, passes: impl FnOnce(Vec<Outbox>) -> R) -> R {
        let outboxes = |routes: Vec<Route>| {
            let outbox = |((store, _), route): (&(Arc<WeightStore>, _), _)| {
                let (store, buckets) = (store.clone(), self.buckets.clone());
                Outbox(Arc::new(Mutex::new(Queue { store, buckets, sent: 0, route })))
            };
            self.replicas.iter().zip(routes).map(outbox).collect()
        };
        #[cfg(feature = "cuda")]
        if !self.members.is_empty() {
            return passes(outboxes(self.members.iter().cloned().map(Route::Nccl).collect()));
        }
        let channels = self.replicas.iter().map(|_| mpsc::channel());
        let (routes, receivers): (_, Vec<_>) =
            channels.map(|(sender, receiver)| (Route::Host(sender), receiver)).unzip();
        std::thread::scope(|scope| {
            // burn's GPU backends call deep.
            let thread = std::thread::Builder::new().name("exchange".into()).stack_size(16 << 20);
            thread.spawn_scoped(scope, || self.sum_on_host(receivers)).expect("a thread starts");
            passes(outboxes(routes))
        })
    }

    /// In the order of the device list, and then over the ranks.
    fn sum_on_host(&self, ready: Vec<Receiver<()>>) {
        let cpu = Device::flex();
        for bucket in self.buckets.iter() {
            ready.iter().for_each(|replica| replica.recv().expect("an outbox sends every bucket"));
            for &index in bucket {
                let terms = (self.replicas.iter())
                    .map(|(store, _)| HostValues::of(store.slots()[index].take_gradient()))
                    .map(|term| term.to_tensor(&cpu));
                let sum = terms.reduce(|mut sum, term| {
                    add_into(&mut sum, term);
                    sum
                });
                let mut sum = HostValues::of(sum.expect("a team has a replica"));
                self.cluster.sum(&mut sum);
                for (store, device) in &self.replicas {
                    store.slots()[index].set_gradient(sum.to_tensor(device));
                }
            }
        }
    }
}

enum Route {
    Host(Sender<()>),
    #[cfg(feature = "cuda")]
    Nccl(Arc<Mutex<kiln_ops::nccl::Member>>),
}

struct Queue {
    store: Arc<WeightStore>,
    buckets: Buckets,
    sent: usize,
    route: Route,
}

impl Queue {
    fn send_while(&mut self, is_ready: impl Fn(&WeightStore, usize) -> bool) {
        while let Some(bucket) = self.buckets.get(self.sent)
            && bucket.iter().all(|&index| is_ready(&self.store, index))
        {
            match &self.route {
                // If the summing thread has panicked, its scope reports that.
                Route::Host(sender) => _ = sender.send(()),
                #[cfg(feature = "cuda")]
                Route::Nccl(member) => {
                    lock(member).sum(bucket.iter().map(|&index| &self.store.slots()[index]))
                }
            }
            self.sent += 1;
        }
    }
}

/// One replica's part in one step. Dropping it sends what is left, so that a replica that panics
/// leaves no other waiting.
pub(crate) struct Outbox(Arc<Mutex<Queue>>);

impl Outbox {
    /// For the step's last backward pass: it sends the gradients that are complete.
    pub(crate) fn listener(&self) -> impl Fn() + Send + Sync + 'static {
        let queue = self.0.clone();
        move || lock(&queue).send_while(WeightStore::is_settled)
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        let mut queue = lock(&self.0);
        queue.send_while(|_, _| true);
        #[cfg(feature = "cuda")]
        if let Route::Nccl(member) = &queue.route {
            lock(member).wait();
        }
    }
}
