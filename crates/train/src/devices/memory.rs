//! How much memory a device has, and how much is in use.

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

use super::{Backend, Hardware};

/// In bytes, within the limits of this process's container.
pub(crate) struct MainMemory {
    pub(crate) total: u64,
    pub(crate) free: u64,
}

pub(crate) fn main_memory() -> Option<MainMemory> {
    let system = System::new_with_specifics(
        RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()),
    )
    .ok()?;
    let mut memory = MainMemory { total: system.total_memory(), free: system.available_memory() };
    if let Some(limits) = system.cgroup_limits() {
        memory.total = memory.total.min(limits.total_memory);
        // Its own figure of free memory counts cached files as used.
        memory.free = memory.free.min(limits.total_memory.saturating_sub(limits.rss));
    }
    Some(memory).filter(|memory| memory.total > 0)
}

/// A device's sizes in bytes, where it states them.
pub(crate) struct Capacity {
    pub(crate) memory: Option<u64>,
    pub(crate) largest_buffer: Option<u64>,
}

impl Hardware {
    pub(crate) fn capacity(&self) -> Capacity {
        #[cfg(feature = "gpu")]
        if let Some(capacity) = super::gpu::capacity(&self.device) {
            return capacity;
        }
        Capacity { memory: main_memory().map(|memory| memory.total), largest_buffer: None }
    }

    /// The bytes that this process holds on the device.
    pub(crate) fn memory_in_use(&self) -> Option<u64> {
        if self.backend != Backend::Cpu {
            return self.device.memory_pool_usage().map(|usage| usage.bytes_reserved);
        }
        let (own, mut system) = (sysinfo::get_current_pid().ok()?, System::new().ok()?);
        let memory = ProcessRefreshKind::nothing().with_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, memory);
        Some(system.process(own)?.memory())
    }
}
