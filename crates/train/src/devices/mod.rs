//! Which devices there are, and which a run uses.

#[cfg(feature = "gpu")]
mod gpu;
pub(crate) mod memory;

use std::sync::LazyLock;

use burn::tensor::Device;
use kiln_hub::{note, refuse};
use kiln_ops::InstructionSet;

use crate::{Cluster, Place, Precision, Result};

const MOST_REPLICAS: usize = 1024;

/// Whether a GPU's kernels and sums are tried before a run relies on them. `KILN_CHECK=off` says no.
pub fn checks_devices() -> bool {
    is_on("KILN_CHECK")
}

/// `KILN_KERNELS=off` runs each operation's reference in plain burn instead.
pub(crate) fn uses_kernels() -> bool {
    static IS_ON: LazyLock<bool> = LazyLock::new(|| is_on("KILN_KERNELS"));
    *IS_ON
}

fn is_on(switch: &str) -> bool {
    std::env::var_os(switch).is_none_or(|value| value != "off")
}

/// A way to compute, in `auto`'s order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// NVIDIA GPUs.
    Cuda,
    /// Any GPU, through Vulkan, Metal or DirectX.
    Wgpu,
    /// The CPU.
    Cpu,
}

impl Backend {
    /// All backends, in `auto`'s order.
    pub const ALL: [Self; 3] = [Self::Cuda, Self::Wgpu, Self::Cpu];

    /// Its name in a device list.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Wgpu => "wgpu",
            Self::Cpu => "cpu",
        }
    }

    /// Its devices, or why there are none. Listing them opens none.
    pub fn devices(self) -> Result<Vec<Hardware>, String> {
        match self {
            Self::Cpu => Ok(vec![Hardware {
                name: "cpu".into(),
                backend: self,
                device: Device::flex(),
                is_emulated: false,
            }]),
            #[cfg(feature = "cuda")]
            Self::Cuda => gpu::cuda_devices(),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => gpu::wgpu_devices(),
            #[cfg(not(all(feature = "cuda", feature = "wgpu")))]
            _ => Err(format!(
                "this kiln was built without the cargo feature `{}`; build it with that",
                self.name()
            )),
        }
    }
}

/// A device that can hold a replica.
#[derive(Clone, Debug)]
pub struct Hardware {
    /// As in a device list: `cpu`, `cuda:1`.
    pub name: String,
    /// How it computes.
    pub backend: Backend,
    /// burn's device, without autodiff.
    pub device: Device,
    /// Whether it is a GPU that the CPU imitates, which `auto` never picks.
    pub is_emulated: bool,
}

impl Hardware {
    /// The devices of a list such as `cuda:3,cuda:1`. `auto` is every CUDA GPU, else the best real GPU
    /// through WGPU, else the CPU.
    pub fn select(list: &str) -> Result<Vec<Self>> {
        Self::select_in(list, Cluster::ALONE)
    }

    /// As [`Self::select`], but the processes of one machine divide `auto`'s GPUs between them.
    pub fn select_in(list: &str, cluster: Cluster) -> Result<Vec<Self>> {
        let list = list.trim().to_lowercase();
        if list == "auto" {
            let (chosen, passed_over) = Self::first_usable(Backend::devices);
            passed_over.iter().for_each(|reason| note!("devices: {reason}"));
            return Ok(divided(chosen, cluster.local));
        }
        if list.split(',').count() > MOST_REPLICAS {
            refuse!(
                "devices lists more than {MOST_REPLICAS} devices, which is the limit. Shorten the list."
            );
        }
        list.split(',').map(|name| Self::named(name.trim())).collect()
    }

    /// The devices of `auto`.
    pub fn auto() -> Vec<Self> {
        Self::first_usable(Backend::devices).0
    }

    /// Also says why each backend before theirs has none.
    fn first_usable(
        devices_of: impl Fn(Backend) -> Result<Vec<Self>, String>,
    ) -> (Vec<Self>, Vec<String>) {
        let mut reasons = Vec::new();
        for backend in Backend::ALL {
            let reason = match devices_of(backend) {
                Ok(mut found) if found.iter().any(|device| !device.is_emulated) => {
                    found.retain(|device| !device.is_emulated);
                    found.truncate(if backend == Backend::Cuda { MOST_REPLICAS } else { 1 });
                    return (found, reasons);
                }
                Ok(_) => "its only driver is software, which is slower than the CPU".into(),
                Err(reason) => reason,
            };
            reasons.push(format!("no {}: {reason}", backend.name()));
        }
        unreachable!("there is always the CPU")
    }

    fn named(name: &str) -> Result<Self> {
        let (kind, index) = name.split_once(':').unwrap_or((name, "0"));
        let backend = Backend::ALL.into_iter().find(|backend| backend.name() == kind);
        let problem = match (backend.map(Backend::devices), index.parse::<usize>()) {
            (Some(Ok(mut found)), Ok(index)) if index < found.len() => {
                return Ok(found.swap_remove(index));
            }
            (Some(Ok(_)), Ok(_)) => "there is no such device".into(),
            (Some(Err(reason)), Ok(_)) => reason,
            _ => "a device is named cpu, cuda:N or wgpu:N".into(),
        };
        let present =
            Backend::ALL.into_iter().flat_map(|backend| backend.devices().into_iter().flatten());
        let present: Vec<_> = present.map(|device| device.name).collect();
        refuse!(
            "devices: cannot use {name:?}: {problem}. Use devices=auto, or a list of: {}.",
            present.join(", ")
        )
    }

    /// What the device is. This opens a GPU.
    pub fn description(&self) -> String {
        #[cfg(feature = "gpu")]
        if let Some(identity) = self.device.identity() {
            return identity.name
                + if self.is_emulated { " (software; auto never picks it)" } else { "" };
        }
        format!("{} threads, {}", rayon::current_num_threads(), InstructionSet::current())
    }

    /// Whether it computes in `precision`. This opens a GPU.
    pub fn has(&self, precision: Precision) -> bool {
        match (self.backend, precision) {
            (Backend::Cpu, _) | (_, Precision::F32) => true,
            #[cfg(feature = "gpu")]
            (Backend::Cuda, Precision::Bf16) => gpu::has_bf16_hardware(&self.device),
            (_, Precision::Bf16) => false,
            (_, Precision::F16) => self.device.supports_dtype(precision.dtype()),
        }
    }

    fn is_faster_in_bf16(&self) -> bool {
        self.has(Precision::Bf16)
            && (self.backend != Backend::Cpu || InstructionSet::current().is_faster_in_bf16())
    }
}

/// The part of `devices` for one of the processes that see them. If they are too few, some share one.
fn divided<T>(devices: Vec<T>, Place { rank, size }: Place) -> Vec<T> {
    let first = rank % devices.len();
    devices.into_iter().skip(first).step_by(size).collect()
}

/// `wanted` if every device has it. With none: bf16 if every device is faster in it, else f32.
pub fn choose_precision(wanted: Option<Precision>, devices: &[Hardware]) -> Result<Precision> {
    let Some(wanted) = wanted else {
        let is_faster = devices.iter().all(Hardware::is_faster_in_bf16);
        return Ok(if is_faster { Precision::Bf16 } else { Precision::F32 });
    };
    if let Some(device) = devices.iter().find(|device| !device.has(wanted)) {
        let own = Precision::ALL.into_iter().filter(|&precision| device.has(precision));
        refuse!(
            "precision={0}: {1} has no {0}. Use precision={2}, or other devices.",
            wanted.name(),
            device.name,
            own.map(Precision::name).collect::<Vec<_>>().join(" or ")
        );
    }
    Ok(wanted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_prefers_all_cuda_then_one_real_gpu_then_the_cpu() {
        let choice = |cuda: usize, wgpu_emulated: &[bool]| {
            let (chosen, reasons) = Hardware::first_usable(|backend| {
                let emulated = match backend {
                    Backend::Cuda if cuda == 0 => return Err("no driver".into()),
                    Backend::Cuda => vec![false; cuda],
                    Backend::Wgpu => wgpu_emulated.to_vec(),
                    Backend::Cpu => vec![false],
                };
                let device = |(index, is_emulated)| Hardware {
                    name: format!("{}:{index}", backend.name()),
                    backend,
                    device: Device::flex(),
                    is_emulated,
                };
                Ok(emulated.into_iter().enumerate().map(device).collect())
            });
            assert_eq!(reasons.first().is_some_and(|why| why == "no cuda: no driver"), cuda == 0);
            chosen.into_iter().map(|device| device.name).collect::<Vec<_>>().join(",")
        };
        assert_eq!(choice(2, &[false]), "cuda:0,cuda:1");
        assert_eq!(choice(0, &[false, false, true]), "wgpu:0");
        assert_eq!(choice(0, &[true]), "cpu:0");
    }

    #[test]
    fn the_ranks_of_a_machine_divide_its_gpus() {
        let parts = |gpus: usize, size| {
            Vec::from_iter((0..size).map(|rank| divided((0..gpus).collect(), Place { rank, size })))
        };
        assert_eq!(parts(4, 2), [[0, 2], [1, 3]]);
        assert_eq!(parts(2, 3), [[0], [1], [0]]);
    }
}
