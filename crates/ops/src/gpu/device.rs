//! A GPU, and the plain buffers on it.

use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device, Shape, Tensor};
use burn_cubecl::CubeDevice;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::node::{constant, values_of};

/// The units of a cube, in kernels that do not choose. Every WGPU device allows this many.
pub(super) const UNITS: usize = 256;

#[derive(Clone)]
pub(super) struct Gpu {
    pub(super) client: Client,
    pub(super) device: CubeDevice,
}

impl Gpu {
    pub(super) fn of(tensor: &CubeTensor) -> Self {
        Self { client: tensor.client.clone(), device: tensor.device.clone() }
    }

    pub(super) fn at(device: &Device) -> Self {
        let DispatchDevice::Cube(device) = device.clone().without_autodiff().as_dispatch().clone()
        else {
            panic!("GPU kernels run on a GPU")
        };
        Self { client: device.client(), device }
    }

    pub(super) fn as_burn(&self) -> Device {
        DispatchDevice::Cube(self.device.clone()).into()
    }

    /// Whether a plane is 32 consecutive units, which can exchange values directly.
    pub(super) fn is_cuda(&self) -> bool {
        self.device.runtime() == cubecl::RuntimeId::Cuda
    }

    /// A grid of at least `cubes` cubes.
    pub(super) fn cubes(&self, cubes: usize) -> CubeCount {
        cubecl::calculate_cube_count_elemwise(&self.client, cubes, CubeDim::new_1d(1))
    }

    /// A grid of at least `units` units, in cubes of [`cube`].
    pub(super) fn units(&self, units: usize) -> CubeCount {
        self.cubes(units.div_ceil(UNITS))
    }

    pub(super) fn empty(&self, len: usize, dtype: DType) -> Buffer {
        assert!(u32::try_from(len).is_ok(), "a GPU tensor has fewer than 2³² values, not {len}");
        Buffer { handle: self.client.empty(len * dtype.size()), len }
    }

    pub(super) fn zeros(&self, len: usize, dtype: DType) -> Buffer {
        values_of(Tensor::<1>::zeros([len], (&self.as_burn(), dtype))).into()
    }

    pub(super) fn upload(&self, values: &[u32]) -> Buffer {
        let handle = self.client.create_from_slice(bytemuck::cast_slice(values));
        Buffer { handle, len: values.len() }
    }

    /// `buffer` as an f32 tensor.
    pub(super) fn tensor(&self, buffer: Buffer, shape: impl Into<Shape>) -> CubeTensor {
        let Self { client, device } = self.clone();
        CubeTensor::new_contiguous(client, device, shape.into(), buffer.handle, DType::F32)
    }
}

pub(super) fn cube() -> CubeDim {
    CubeDim::new_1d(UNITS as u32)
}

pub(super) fn element(dtype: DType) -> ElemType {
    match dtype {
        DType::F32 => ElemType::Float(FloatKind::F32),
        DType::BF16 => ElemType::Float(FloatKind::BF16),
        DType::F16 => ElemType::Float(FloatKind::F16),
        _ => panic!("GPU kernels compute in f32, bf16 or f16, not {dtype:?}"),
    }
}

/// `len` values in a row. A clone is the same memory.
#[derive(Clone)]
pub(super) struct Buffer {
    pub(super) handle: Handle,
    pub(super) len: usize,
}

impl From<CubeTensor> for Buffer {
    fn from(tensor: CubeTensor) -> Self {
        Self { len: tensor.meta.shape().num_elements(), handle: into_contiguous(tensor).handle }
    }
}

impl Buffer {
    /// The memory of `home` for a kernel to change, copied first if another tensor shares it.
    pub(super) fn in_place(home: &mut Tensor<1>) -> Self {
        let mut values = None;
        home.inplace(|tensor| {
            let tensor = into_contiguous(values_of(tensor));
            let own = if tensor.can_mut() { tensor } else { tensor.copy() };
            values = Some(own.clone());
            constant(own)
        });
        values.expect("the closure has run").into()
    }

    pub(super) fn arg(&self) -> BufferArg {
        // SAFETY: every constructor makes `handle` hold at least `len` values.
        unsafe { BufferArg::from_raw_parts(self.handle.clone(), self.len) }
    }
}
