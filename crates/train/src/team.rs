//! The step: replicas that each take a share of the batch, and all make the same update.

use std::ops::{ControlFlow, Range};

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use kiln_ops::HostValues;
use kiln_ops::optimizer::{Update, add_into};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::placement::parts;
use crate::replica::{Pending, Replica};
use crate::{Backend, Batches, Error, Optimizer, Pass, Placement, Result, Totals};

/// What one step did.
#[derive(Clone, Debug)]
pub struct StepReport {
    /// Sums over the whole batch.
    pub totals: Totals,
    /// The norm of the mean gradient, before clipping.
    pub gradient_norm: f64,
    /// Whether the weights changed. An update that is not finite is never applied.
    pub is_applied: bool,
}

/// A replica of one model on each device of a [`Placement`]. Only gradients move between them.
pub struct Team<M> {
    pub(crate) replicas: Vec<Replica<M>>,
    /// Each replica computes on threads of its own. Those on the CPU divide its cores.
    pools: Vec<ThreadPool>,
    placement: Placement,
    parameters: u64,
    /// The updates applied so far.
    pub(crate) updates: u64,
}

impl<M: Module> Team<M> {
    /// Copies `model` to each device.
    pub fn new(model: M, placement: Placement) -> Result<Self> {
        let devices = placement.devices();
        let on_cpu = devices.iter().filter(|device| device.backend == Backend::Cpu).count();
        let pools = devices.iter().map(|device| {
            let threads = if device.backend == Backend::Cpu {
                rayon::current_num_threads().div_ceil(on_cpu)
            } else {
                1
            };
            let name = device.name.clone();
            let pool =
                ThreadPoolBuilder::new().num_threads(threads).thread_name(move |_| name.clone());
            // burn's tensors are large on the stack, and its GPU backends call deep.
            pool.stack_size(16 << 20).build().map_err(|cause| {
                Error::Failure(format!(
                    "cannot start threads for {}: {cause}. List fewer devices.",
                    device.name
                ))
            })
        });
        let pools: Vec<_> = pools.collect::<Result<_>>()?;
        let replicas = (pools.iter().zip(devices))
            .map(|(pool, device)| {
                let model = model.clone();
                pool.install(move || Replica::new(&model, &device.device))
            })
            .collect();
        Ok(Self { replicas, pools, parameters: model.num_params() as u64, placement, updates: 0 })
    }

    /// The first replica's model.
    pub fn model(&self) -> &M {
        self.replicas[0].model()
    }

    /// Runs `work` for every replica at once, each on its own threads. A panic in one is passed on.
    fn each<R: Send>(&mut self, work: impl Fn(usize, &mut Replica<M>) -> R + Sync) -> Vec<R> {
        let mut all = self.replicas.iter_mut().zip(&self.pools).enumerate();
        let run = |(index, (replica, pool)): (usize, (&mut Replica<M>, &ThreadPool))| {
            pool.install(|| work(index, replica))
        };
        std::thread::scope(|scope| {
            let first = all.next();
            let others: Vec<_> = all.map(|member| scope.spawn(|| run(member))).collect();
            let others = others.into_iter().map(|thread| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            first.map(run).into_iter().chain(others).collect()
        })
    }

    /// The most examples in one pass over `batches`, for each replica.
    pub fn micro_batches(&self, batches: &dyn Batches<M>) -> Vec<usize> {
        self.placement.micro_batches(self.parameters, batches)
    }

    /// Each replica's micro-batches of batch `index`.
    pub(crate) fn parts(&self, batches: &dyn Batches<M>, index: usize) -> Vec<Vec<Range<usize>>> {
        let shares = self.placement.cut(batches.examples(index)).into_iter();
        shares
            .zip(self.micro_batches(batches))
            .map(|(share, most)| parts(share, most).collect())
            .collect()
    }

    fn run(
        &mut self,
        batches: &dyn Batches<M>,
        index: usize,
        pass: Pass,
        learn: bool,
    ) -> Vec<Pending> {
        let (parts, pass) =
            (self.parts(batches, index), pass.with_precision(self.placement.precision()));
        let recomputes = learn && self.placement.recomputes;
        self.each(|at, replica| {
            // Each replica records its own layers.
            let pass = if recomputes { pass.clone().with_recomputation() } else { pass.clone() };
            replica.run(batches, index, parts[at].iter().cloned(), &pass, learn)
        })
    }

    /// Trains on batch `index`: sums the gradients of all micro-batches on all devices, divides once
    /// by the number of targets, clips by the global norm, and updates every replica.
    pub fn step(
        &mut self,
        batches: &dyn Batches<M>,
        index: usize,
        seed: u64,
        optimizer: &Optimizer,
        rate: f64,
    ) -> StepReport {
        let mut shares = self.run(batches, index, Pass::training(seed, index as u64), true);
        self.sum_gradients();
        let (first, its_share) = (&mut self.replicas[0], shares.remove(0));
        let (mut totals, norm) = self.pools[0].install(move || first.finish_with_norm(its_share));
        shares.into_iter().for_each(|share| totals += share.finish());
        let gradient_norm = norm / totals.targets as f64;

        let is_applied = gradient_norm.is_finite() && totals.loss.is_finite();
        if is_applied {
            self.updates += 1;
            let Optimizer { rule, betas, epsilon, weight_decay, clip } = *optimizer;
            let clipping = clip.map_or(1.0, |limit| (limit / (gradient_norm + 1e-6)).min(1.0));
            let gradient_scale = clipping / totals.targets as f64;
            let update = Update {
                rule,
                step: self.updates,
                rate,
                betas,
                epsilon,
                weight_decay,
                gradient_scale,
            };
            self.each(|_, replica| replica.update(update));
        } else {
            self.each(|_, replica| replica.discard_step());
        }
        StepReport { totals, gradient_norm, is_applied }
    }

    /// Leaves the sum of all replicas' gradients in each. It is taken in main memory, in the order of
    /// the device list, one parameter at a time.
    fn sum_gradients(&mut self) {
        if self.replicas.len() == 1 {
            return;
        }
        let cpu = Device::flex();
        for parameter in 0..self.replicas[0].store.slots().len() {
            let slots = || {
                self.replicas
                    .iter()
                    .map(|replica| (&replica.store.slots()[parameter], &replica.device))
            };
            let terms = slots().map(|(slot, device)| {
                let taken = slot.with_gradient(|gradient| {
                    std::mem::replace(gradient, Tensor::empty([1], device))
                });
                HostValues::of(taken).to_tensor(&cpu)
            });
            let sum = terms.reduce(|mut sum, term| {
                add_into(&mut sum, term);
                sum
            });
            let sum = HostValues::of(sum.expect("a team has a replica"));
            for (slot, device) in slots() {
                slot.with_gradient(|gradient| *gradient = sum.to_tensor(device));
            }
        }
    }

    /// Scores every batch once. `progress` is told how many are done; if it breaks, there is no result.
    pub fn evaluate(
        &mut self,
        batches: &dyn Batches<M>,
        mut progress: impl FnMut(usize) -> ControlFlow<()>,
    ) -> Option<Totals> {
        let (mut totals, mut unread) = (Totals::default(), Vec::<Pending>::new());
        let flow = (0..batches.count()).try_for_each(|index| {
            // A batch is read after the next has been queued, so that a GPU always has work.
            let queued = self.run(batches, index, Pass::evaluation(), false);
            std::mem::replace(&mut unread, queued)
                .into_iter()
                .for_each(|share| totals += share.finish());
            progress(index + 1)
        });
        unread.into_iter().for_each(|share| totals += share.finish());
        self.replicas.iter_mut().for_each(|replica| replica.carried_in_evaluation.clear());
        flow.is_continue().then_some(totals)
    }
}
