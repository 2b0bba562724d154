//! The step: replicas that each take a share of the batch, and all make the same update.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Instant;

use burn::module::Module;
use kiln_ops::optimizer::Update;
use kiln_ops::profile::{Profile, Stopwatch, Work};
use kiln_ops::{HostValues, flat_values};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::checkpoint::checksum;
use crate::devices::uses_kernels;
use crate::exchange::{Exchange, Outbox};
use crate::loss_scale::LossScale;
use crate::placement::parts;
use crate::replica::{Learning, Pending, Replica};
use crate::{Backend, Batches, Error, Optimizer, Pass, Placement, Precision, Result, Totals};

/// What one step did.
#[derive(Clone, Debug)]
pub struct StepReport {
    /// Sums over the whole batch.
    pub totals: Totals,
    /// The norm of the mean gradient, before clipping.
    pub gradient_norm: f64,
    /// Whether the weights changed. An update that is not finite is never applied.
    pub is_applied: bool,
    /// In f16, what the losses were multiplied by.
    pub loss_scale: Option<f64>,
}

/// A replica of one model on each device of a [`Placement`]. Only gradients move between them.
pub struct Team<M> {
    pub(crate) replicas: Vec<Replica<M>>,
    /// Each replica computes on threads of its own. Those on the CPU divide its cores.
    pools: Vec<ThreadPool>,
    pub(crate) placement: Placement,
    /// Made at the first step, if there is more than one replica.
    exchange: Option<Arc<Exchange>>,
    /// Of the first replica.
    profile: Option<Arc<Profile>>,
    pub(crate) loss_scale: LossScale,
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
        Ok(Self {
            replicas,
            pools,
            placement,
            exchange: None,
            profile: None,
            loss_scale: LossScale::START,
            parameters: model.num_params() as u64,
            updates: 0,
        })
    }

    /// The first replica's model.
    pub fn model(&self) -> &M {
        self.replicas[0].model()
    }

    /// A hash of the weights.
    pub fn fingerprint(&self) -> String {
        let weights = flat_values(self.model()).into_iter();
        checksum(
            String::from_iter(weights.map(|(_, one)| checksum(&HostValues::of(one)))).as_bytes(),
        )
    }

    /// Runs `work` for every replica at once, each on its own threads and with one of `inputs`. A
    /// panic in one is passed on.
    fn each<I: Send, R: Send>(
        &mut self,
        inputs: impl IntoIterator<Item = I>,
        work: impl Fn(I, &mut Replica<M>) -> R + Sync,
    ) -> Vec<R> {
        let mut all = self.replicas.iter_mut().zip(&self.pools).zip(inputs);
        let run = |((replica, pool), input): ((&mut Replica<M>, &ThreadPool), I)| {
            pool.install(|| work(input, replica))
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

    /// Times the first replica's kernels from now on.
    pub fn start_profile(&mut self) -> Arc<Profile> {
        self.profile.insert(Profile::new(&self.replicas[0].device)).clone()
    }

    /// Times what reads or writes `passes` f32 values for each parameter.
    fn timing(&self, name: &str, passes: usize) -> Option<Stopwatch> {
        let work = Work::moving((4 * passes as u64 * self.parameters) as f64);
        self.profile.as_ref().map(|profile| profile.start(name, work))
    }

    /// `pass` as replica `at` runs it.
    fn pass(&self, at: usize, pass: Pass, learns: bool) -> Pass {
        let pass = pass.with_precision(self.placement.precision());
        let pass = if uses_kernels() { pass } else { pass.with_references() };
        let pass =
            if learns && self.placement.recomputes { pass.with_recomputation() } else { pass };
        match &self.profile {
            Some(profile) if at == 0 && learns => pass.with_profile(profile),
            _ => pass,
        }
    }

    /// Takes each replica forward and backward through an even share of the first of `batches`, or one
    /// micro-batch of that, and changes no weight. This compiles a GPU's kernels. Returns each
    /// replica's examples a second. Call it before the first step.
    pub fn rehearse(&mut self, batches: &dyn Batches<M>) -> Vec<f64> {
        let even = batches.examples(0).div_ceil(self.placement.first_and_count().1);
        let trial = |(at, most): (usize, usize)| {
            (0..most.min(even), self.pass(at, Pass::training(0, 0), true))
        };
        let trials: Vec<_> =
            self.micro_batches(batches).into_iter().enumerate().map(trial).collect();
        let speeds = self.each(trials, |(examples, pass), replica| {
            let learning = Learning { scale: 1.0, outbox: None, may_overlap: false };
            let (count, started) = (examples.len() as f64, Instant::now());
            let pending = replica.run(batches, 0, &[examples], pass, Some(learning));
            replica.finish_with_norm(pending);
            count / started.elapsed().as_secs_f64()
        });
        self.each(0.., |_, replica| replica.discard_step());
        speeds
    }

    /// Gives each device a share in proportion to its best speed in three rehearsals, and returns the
    /// shares.
    pub fn balance(&mut self, batches: &dyn Batches<M>) -> Vec<f64> {
        let faster =
            |best: Vec<f64>, next| best.into_iter().zip(next).map(|(a, b)| a.max(b)).collect();
        let speeds = (0..3).map(|_| self.rehearse(batches)).reduce(faster).unwrap_or_default();
        let speeds = self.placement.cluster().gather(&speeds).concat();
        let fastest = speeds.iter().copied().fold(0.0, f64::max);
        let shares: Vec<_> = speeds.iter().map(|speed| (100.0 * speed / fastest).round()).collect();
        self.placement.set_shares(shares.clone());
        shares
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
        let mut scale = (self.placement.precision() == Precision::F16).then_some(self.loss_scale);
        let may_repeat = scale.is_some() || self.placement.first_and_count().1 > 1;
        let carried: Vec<_> =
            self.replicas.iter().filter(|_| may_repeat).map(|one| one.carried.clone()).collect();
        // A batch that overflows is run again at a lower scale, so f16 trains on the same batches.
        let (totals, norm, factor) = loop {
            let factor = scale.map_or(1.0, |scale| scale.factor);
            let (totals, norm, is_spoilt) = self.learn(batches, index, seed, factor);
            let has_overflowed = totals.loss.is_finite() && !norm.is_finite();
            match scale.and_then(LossScale::lowered) {
                _ if is_spoilt => {}
                Some(lower) if has_overflowed => scale = Some(lower),
                _ => break (totals, norm, factor),
            }
            self.each(carried.clone(), |carried, replica| {
                replica.discard_step();
                replica.carried = carried;
            });
        };
        let divisor = totals.targets as f64 * factor;
        let gradient_norm = norm / divisor;

        let is_applied = gradient_norm.is_finite() && totals.loss.is_finite();
        if is_applied {
            self.updates += 1;
            self.loss_scale = scale.map_or(self.loss_scale, LossScale::after_update);
            let Optimizer { rule, betas, epsilon, weight_decay, clip } = *optimizer;
            let clipping = clip.map_or(1.0, |limit| (limit / (gradient_norm + 1e-6)).min(1.0));
            let update = Update {
                rule,
                step: self.updates,
                rate,
                betas,
                epsilon,
                weight_decay,
                gradient_scale: clipping / divisor,
            };
            let _stopwatch = self.timing("optimizer", 2 * (2 + rule.moments()));
            self.each(0.., |_, replica| replica.update(update));
        } else {
            self.each(0.., |_, replica| replica.discard_step());
        }
        StepReport { totals, gradient_norm, is_applied, loss_scale: scale.map(|_| factor) }
    }

    /// Leaves the batch's gradient in every replica. Returns its totals, the gradient's norm, and
    /// whether it is [spoilt](Pending::is_spoilt); all are the same on every rank.
    fn learn(
        &mut self,
        batches: &dyn Batches<M>,
        index: usize,
        seed: u64,
        scale: f64,
    ) -> (Totals, f64, bool) {
        // The first step finds out about late gradients, and allocates, which can block NCCL. With
        // recomputation, a layer's kernels are not there until its turn comes.
        let may_overlap = self.exchange.is_some() && !self.placement.recomputes;
        if self.exchange.is_none() && self.placement.first_and_count().1 > 1 {
            let stores = self.replicas.iter().map(|replica| replica.store.clone()).collect();
            self.exchange = Some(Arc::new(Exchange::new(stores, &self.placement)));
        }
        let exchange = self.exchange.clone();
        let mut passes = |outboxes: Vec<Outbox>| {
            let mut outboxes = outboxes.into_iter();
            let learning = || Some(Learning { scale, outbox: outboxes.next(), may_overlap });
            self.run(batches, index, || Pass::training(seed, index as u64), learning)
        };
        let mut shares = match exchange {
            Some(exchange) => exchange.during(passes),
            None => passes(Vec::new()),
        };

        let _stopwatch = self.timing("gradient norm", 1);
        let is_spoilt = shares.iter().any(|share| share.is_spoilt);
        let (first, its_share) = (&mut self.replicas[0], shares.remove(0));
        let (own, norm) = self.pools[0].install(move || first.finish_with_norm(its_share));
        let totals = self.totals(own, shares);
        let all = self.placement.cluster().gather(&[norm, is_spoilt.into()]);
        (totals, all[0][0], all.iter().any(|rank| rank[1] != 0.0))
    }

    fn run(
        &mut self,
        batches: &dyn Batches<M>,
        index: usize,
        pass: impl Fn() -> Pass,
        mut learning: impl FnMut() -> Option<Learning>,
    ) -> Vec<Pending> {
        let job = |(at, parts)| {
            let learning = learning();
            (parts, self.pass(at, pass(), learning.is_some()), learning)
        };
        let jobs: Vec<_> = self.parts(batches, index).into_iter().enumerate().map(job).collect();
        self.each(jobs, |(parts, pass, learning): (Vec<_>, _, _), replica| {
            replica.run(batches, index, &parts, pass, learning)
        })
    }

    /// `own` and `shares`, summed over all ranks.
    fn totals(&self, mut own: Totals, shares: Vec<Pending>) -> Totals {
        shares.into_iter().for_each(|share| own += share.finish());
        own.over(self.placement.cluster())
    }

    /// Scores every batch once. `progress` is told how many are done; if it breaks, there is no result.
    pub fn evaluate(
        &mut self,
        batches: &dyn Batches<M>,
        mut progress: impl FnMut(usize) -> ControlFlow<()>,
    ) -> Option<Totals> {
        let (mut totals, mut unread) = (Totals::default(), Vec::new());
        let flow = (0..batches.count()).try_for_each(|index| {
            // A batch is read after the next has been queued, so that a GPU always has work.
            let queued = self.run(batches, index, Pass::evaluation, || None);
            totals += self.totals(Totals::default(), std::mem::replace(&mut unread, queued));
            progress(index + 1)
        });
        totals += self.totals(Totals::default(), unread);
        self.replicas.iter_mut().for_each(|replica| replica.carried_in_evaluation.clear());
        flow.is_continue().then_some(totals)
    }
}
