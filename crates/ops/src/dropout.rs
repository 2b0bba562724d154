//! Dropout whose mask is a function of (seed, step, site, example, position, column).
//!
//! No mask is stored, and none depends on how a batch was cut between devices and micro-batches.

use std::sync::{Arc, OnceLock};

use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use crate::profile::Work;
use crate::random::{COLUMN_STRIDE, key, mix, mix_tensor};
use crate::{Pass, cpu};

/// The identity of each row of a batch. [`Pass::rows`] makes it.
#[derive(Clone)]
pub struct Rows(Option<Arc<RowKeys>>);

struct RowKeys {
    step: u32,
    rows: Vec<u32>,
    /// `rows`, uploaded once for all uses.
    on_device: OnceLock<Tensor<1, Int>>,
}

impl Rows {
    pub(crate) fn new(step_key: Option<u32>, places: impl IntoIterator<Item = (u64, u64)>) -> Self {
        Self(step_key.map(|step| {
            let rows = places.into_iter().map(|place| key(&<[u64; 2]>::from(place))).collect();
            Arc::new(RowKeys { step, rows, on_device: OnceLock::new() })
        }))
    }

    /// Dropout at `rate` for these rows, or `None` where it would do nothing. Each use in a model
    /// has a `site` number of its own.
    pub fn dropout(&self, site: usize, rate: f64) -> Option<Dropout> {
        assert!((0.0..1.0).contains(&rate), "a dropout rate is at least 0 and below 1, not {rate}");
        let keys = self.0.clone().filter(|_| rate > 0.0)?;
        Some(Dropout {
            keys,
            site: key(&[site as u64]),
            threshold: (rate * 2f64.powi(32)) as u32,
            scale: (1.0 / (1.0 - rate)) as f32,
        })
    }
}

/// One use of dropout in one pass.
#[derive(Clone)]
pub struct Dropout {
    keys: Arc<RowKeys>,
    site: u32,
    /// An element is kept if its draw reaches this.
    pub(crate) threshold: u32,
    pub(crate) scale: f32,
}

impl Dropout {
    /// What all rows' keys share.
    #[inline(always)]
    pub(crate) fn site_key(&self) -> u32 {
        mix(self.keys.step ^ self.site)
    }

    #[inline(always)]
    pub(crate) fn row_key(&self, row: usize) -> u32 {
        mix(self.site_key() ^ self.keys.rows[row])
    }

    /// What sets each row's key apart, `[rows]`.
    pub(crate) fn places(&self, device: &Device) -> Tensor<1, Int> {
        self.keys.on_device.get_or_init(|| upload(self.keys.rows.clone(), device)).clone()
    }

    /// `[rows, columns]`: the scale where an element is kept, else zero.
    pub(crate) fn mask(&self, columns: usize, dtype: DType, device: &Device) -> Tensor<2> {
        let shape = [self.keys.rows.len(), columns];
        let row_keys = mix_tensor(self.places(device).bitwise_xor_scalar(self.site_key()));
        let row_keys = row_keys.unsqueeze_dim::<2>(1).expand(shape);
        let counters = (0..columns as u32).map(|column| column.wrapping_mul(COLUMN_STRIDE));
        let counters = upload(counters.collect(), device).reshape([1, columns]).expand(shape);
        let dropped = mix_tensor(row_keys.bitwise_xor(counters)).lower_scalar(self.threshold);
        Tensor::full(shape, self.scale, (device, dtype)).mask_fill(dropped, 0.0)
    }
}

fn upload(values: Vec<u32>, device: &Device) -> Tensor<1, Int> {
    let shape = [values.len()];
    Tensor::from_data(TensorData::new(values, shape), (device, DType::U32))
}

/// The reference for dropout inside other operations.
pub(crate) fn dropped(x: Tensor<2>, dropout: &Option<Dropout>) -> Tensor<2> {
    match dropout {
        Some(dropout) => dropout.mask(x.dims()[1], x.dtype(), &x.device()) * x,
        None => x,
    }
}

/// `dropout(scale · x)`.
pub fn scale_and_drop(
    x: Tensor<2>,
    scale: f32,
    dropout: Option<Dropout>,
    pass: &Pass,
) -> Tensor<2> {
    let x = pass.cast(x);
    if scale == 1.0 && dropout.is_none() {
        return x;
    }
    let pass = &*pass.doing("dropout", || Work::passes(2.0, &x));
    #[cfg(feature = "gpu")]
    if pass.uses_gpu_kernels(&x.device()) {
        return crate::gpu::epilogue::scale_and_drop(x, scale, dropout, pass);
    }
    if pass.uses_cpu_kernels(&x.device()) {
        cpu::in_precision!(pass, cpu::dropout::scale_and_drop, x, scale, dropout)
    } else {
        // In f32, because bf16 would round the two scales.
        pass.cast(dropped(crate::pass::cast(x, DType::F32).mul_scalar(scale), &dropout))
    }
}
