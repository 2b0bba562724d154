//! Time and work by operation.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use burn::tensor::{Device, Tensor};

use crate::Pass;
use crate::weights::lock;

/// What an operation must do at the least, which its time is measured against.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    /// Multiplications and additions in matrix products.
    pub flops: f64,
    /// Read plus written, for an operation that has no product.
    pub bytes: f64,
}

impl Work {
    /// A product of matrices with these sizes.
    pub(crate) fn product(rows: usize, inner: usize, columns: usize) -> Self {
        Self { flops: 2.0 * rows as f64 * inner as f64 * columns as f64, bytes: 0.0 }
    }

    /// `count` reads or writes of as much as `tensor`.
    pub(crate) fn passes<const D: usize>(count: f64, tensor: &Tensor<D>) -> Self {
        Self::moving(count * (tensor.shape().num_elements() * tensor.dtype().size()) as f64)
    }

    /// So many bytes, read plus written.
    pub fn moving(bytes: f64) -> Self {
        Self { flops: 0.0, bytes }
    }
}

/// The sums of one operation in one direction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Entry {
    /// How often it ran.
    pub calls: usize,
    /// Wall time, until its device had finished.
    pub seconds: f64,
    /// What those calls did.
    pub work: Work,
}

/// Collects the times of one device's kernels. It waits for the device around each, which slows a GPU.
pub struct Profile {
    device: Device,
    entries: Mutex<BTreeMap<String, Entry>>,
}

impl Profile {
    /// An empty profile of `device`.
    pub fn new(device: &Device) -> Arc<Self> {
        Arc::new(Self { device: device.clone(), entries: Mutex::default() })
    }

    /// Empties the profile, and returns what it held by name.
    pub fn take(&self) -> BTreeMap<String, Entry> {
        std::mem::take(&mut lock(&self.entries))
    }

    /// Adds the time until the result is dropped to the entry `name`.
    pub fn start(self: &Arc<Self>, name: impl Into<String>, work: Work) -> Stopwatch {
        Stopwatch { profile: self.clone(), name: name.into(), work, started: self.now() }
    }

    fn now(&self) -> Instant {
        // A failure of the device is reported by the next read of a result.
        let _ = self.device.sync();
        Instant::now()
    }
}

/// See [`Profile::start`].
pub struct Stopwatch {
    profile: Arc<Profile>,
    name: String,
    work: Work,
    started: Instant,
}

impl Drop for Stopwatch {
    fn drop(&mut self) {
        let seconds = (self.profile.now() - self.started).as_secs_f64();
        let mut entries = lock(&self.profile.entries);
        let entry = entries.entry(std::mem::take(&mut self.name)).or_default();
        entry.calls += 1;
        entry.seconds += seconds;
        entry.work.flops += self.work.flops;
        entry.work.bytes += self.work.bytes;
    }
}

/// The operation that a profiled pass is inside.
#[derive(Clone)]
pub(crate) struct Probe {
    profile: Arc<Profile>,
    name: &'static str,
    work: Work,
}

impl Probe {
    pub(crate) fn forward(&self) -> Stopwatch {
        self.profile.start(self.name, self.work)
    }

    /// Each product has two in the backward pass. An input that needs no gradient saves one.
    pub(crate) fn backward(&self, has_both_products: bool) -> Stopwatch {
        let flops = self.work.flops * if has_both_products { 2.0 } else { 1.0 };
        self.profile.start(format!("{}, backward", self.name), Work { flops, ..self.work })
    }
}

impl Pass {
    /// Adds the time of each kernel to `profile`.
    pub fn with_profile(mut self, profile: &Arc<Profile>) -> Self {
        self.probe = Some(Probe { profile: profile.clone(), name: "other", work: Work::default() });
        self
    }

    /// This pass, for the kernel of the operation `name`.
    pub(crate) fn doing(&self, name: &'static str, work: impl FnOnce() -> Work) -> Cow<'_, Self> {
        let mut pass = Cow::Borrowed(self);
        if let Some(Probe { profile, .. }) = &self.probe {
            pass.to_mut().probe = Some(Probe { profile: profile.clone(), name, work: work() });
        }
        pass
    }
}
