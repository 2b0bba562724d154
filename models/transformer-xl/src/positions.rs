//! Sinusoidal encodings of distances.

use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::{DType, Device, Tensor, TensorData};

/// `ω_f = 10000^(−2f/d)`, in f32 as the reference code has it.
pub(crate) fn frequencies(width: usize) -> Vec<f32> {
    (0..width / 2).map(|f| 10_000f32.powf((2 * f) as f32 / width as f32).recip()).collect()
}

/// The encodings of distances 0, 1, 2 and on, as far as they have been needed. They are made on the
/// host, because a GPU's sine may be coarse for large angles.
#[derive(Clone, Default)]
pub(crate) struct Sinusoids(Arc<Mutex<Vec<f32>>>);

impl Sinusoids {
    /// `[distances, width]`: all sines, then all cosines.
    pub(crate) fn table(
        &self,
        distances: impl Iterator<Item = usize>,
        width: usize,
        device: &Device,
    ) -> Tensor<2> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (frequencies, mut rows) = (frequencies(width), Vec::new());
        for distance in distances {
            for next in known.len() / width..=distance {
                for wave in [f32::sin, f32::cos] {
                    known.extend(frequencies.iter().map(|frequency| wave(next as f32 * frequency)));
                }
            }
            rows.extend_from_slice(&known[distance * width..][..width]);
        }
        let shape = [rows.len() / width, width];
        Tensor::from_data(TensorData::new(rows, shape), (device, DType::F32))
    }
}

impl std::fmt::Debug for Sinusoids {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Sinusoids")
    }
}
