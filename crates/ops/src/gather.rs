//! Rows picked by indices that the host knows.

use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use crate::profile::Work;
use crate::{Pass, Weight, cpu};

pub(crate) fn indices(values: &[u32], device: &Device) -> Tensor<1, Int> {
    Tensor::from_data(TensorData::new(values.to_vec(), [values.len()]), (device, DType::I32))
}

/// A GPU would report a bad index late and obscurely, or not at all.
pub(crate) fn check_indices(values: &[u32], len: usize) {
    if let Some(index) = values.iter().find(|&&index| index as usize >= len) {
        panic!("index {index} is outside a table of {len} rows");
    }
}

fn picking(rows: &[u32], width: usize, pass: &Pass) -> Work {
    Work::moving((2 * rows.len() * width * pass.precision().dtype().size()) as f64)
}

/// Row `ids[i]` of `table` for each `i`. Only those rows get a gradient.
pub fn embedding<'a>(table: impl Into<Weight<'a, 2>>, ids: &[u32], pass: &Pass) -> Tensor<2> {
    let table = table.into();
    check_indices(ids, table.rows.len());
    let device = table.param.lazy_device();
    let pass = &*pass.doing("rows", || picking(ids, table.param.lazy_shape()[1], pass));
    #[cfg(feature = "gpu")]
    if pass.uses_gpu_kernels(&device) {
        return crate::gpu::gather::embedding(table, ids, pass);
    }
    if pass.uses_cpu_kernels(&device) {
        return cpu::in_precision!(pass, cpu::gather::embedding, table, ids);
    }
    pass.cast(table.value(DType::F32).select(0, indices(ids, &device)))
}

/// Row `rows[i]` of the activation `x` for each `i`.
pub fn select_rows(x: Tensor<2>, rows: &[u32], pass: &Pass) -> Tensor<2> {
    check_indices(rows, x.dims()[0]);
    let (device, x) = (x.device(), pass.cast(x));
    let pass = &*pass.doing("rows", || picking(rows, x.dims()[1], pass));
    #[cfg(feature = "gpu")]
    if pass.uses_gpu_kernels(&device) {
        return crate::gpu::gather::select_rows(x, rows, pass);
    }
    if pass.uses_cpu_kernels(&device) {
        return cpu::in_precision!(pass, cpu::gather::select_rows, x, rows);
    }
    x.select(0, indices(rows, &device))
}
