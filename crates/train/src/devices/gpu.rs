//! CUDA and WGPU devices.

use burn::backend::DispatchDevice;
use burn::tensor::{Device, DeviceType};

use super::memory::Capacity;
use super::{Backend, Hardware};

fn enumerate(kind: DeviceType) -> Vec<Device> {
    // By default each thread has a stream of its own. A replica's tensors pass between its thread and
    // the trainer's, and across WGPU streams a gradient can be read with wrong values.
    burn_std::stream::set_policy(burn_std::stream::StreamPolicy::Single);
    Device::enumerate(kind).into_vec()
}

#[cfg(feature = "cuda")]
pub(super) fn cuda_devices() -> Result<Vec<Hardware>, String> {
    let devices = enumerate(DeviceType::Cuda);
    if devices.is_empty() {
        return Err("no NVIDIA driver or GPU was found".into());
    }
    // Kernels are compiled as they are needed, and cubecl panics there without the toolkit's headers.
    if !cubecl::cuda::install::cuda_path()
        .is_some_and(|toolkit| toolkit.join("include/cuda_runtime.h").exists())
    {
        return Err(
            "the CUDA toolkit was not found; install it, or set CUDA_PATH to its folder".into()
        );
    }
    // SAFETY: this only loads NVIDIA's library, as the first kernel would.
    #[allow(unsafe_code)]
    if !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
        return Err("NVRTC was not found; add the CUDA toolkit's lib64 to LD_LIBRARY_PATH".into());
    }
    // SAFETY: as above.
    #[allow(unsafe_code)]
    if !unsafe { cudarc::cublas::sys::is_culib_present() } {
        return Err("cuBLAS was not found; add the CUDA toolkit's lib64 to LD_LIBRARY_PATH".into());
    }
    Ok(numbered(Backend::Cuda, devices.into_iter().map(|device| (device, false))))
}

/// Discrete GPUs first, software last.
#[cfg(feature = "wgpu")]
pub(super) fn wgpu_devices() -> Result<Vec<Hardware>, String> {
    use cubecl::wgpu::WgpuDeviceKind as Kind;
    const SOFTWARE: u8 = 3;
    let rank = |device: &Device| match device.as_dispatch() {
        DispatchDevice::Cube(cubecl::Device::Wgpu(wgpu)) => match wgpu.kind {
            Kind::DiscreteGpu(_) => 0,
            Kind::IntegratedGpu(_) => 1,
            Kind::Cpu => SOFTWARE,
            _ => 2,
        },
        _ => SOFTWARE,
    };
    let mut devices = enumerate(DeviceType::Wgpu);
    if devices.is_empty() {
        return Err("no Vulkan, Metal or DirectX device was found; install the GPU's driver".into());
    }
    devices.sort_by_key(rank);
    Ok(numbered(
        Backend::Wgpu,
        devices.iter().map(|device| (device.clone(), rank(device) == SOFTWARE)),
    ))
}

fn numbered(backend: Backend, devices: impl Iterator<Item = (Device, bool)>) -> Vec<Hardware> {
    let hardware = |(index, (device, is_emulated))| Hardware {
        name: format!("{}:{index}", backend.name()),
        backend,
        device,
        is_emulated,
    };
    devices.enumerate().map(hardware).collect()
}

/// cubecl offers bf16 on every NVIDIA GPU, but only those that also have TF32 multiply it in hardware.
pub(super) fn has_bf16_hardware(device: &Device) -> bool {
    use cubecl::ir::{ElemType, FloatKind};
    let DispatchDevice::Cube(device) = device.as_dispatch() else { return false };
    device.client().properties().supports_type(ElemType::Float(FloatKind::TF32))
}

/// `None` for the CPU.
pub(super) fn capacity(device: &Device) -> Option<Capacity> {
    let DispatchDevice::Cube(device) = device.as_dispatch() else { return None };
    let client = device.client();
    let memory = &client.properties().memory;
    // Kernels count values in 32 bits.
    let largest_buffer = Some(memory.max_page_size.min(8 << 30));
    Some(Capacity { memory: memory.max_memory(), largest_buffer })
}
