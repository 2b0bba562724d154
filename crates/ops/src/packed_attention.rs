//! Attention within each of several sequences that lie one after another, with no padding.

use burn::tensor::activation::softmax;
use burn::tensor::{DType, Tensor};

use crate::pass::cast;
use crate::{Dropout, Pass, cpu};

/// Scaled dot-product attention (Vaswani et al. 2017), in which a token sees all of its own sequence.
pub struct Attention<'a> {
    /// How many heads share the width.
    pub heads: usize,
    /// The first row of each sequence, then the number of rows. No sequence is empty.
    pub starts: &'a [u32],
    /// Dropout on the attention weights. A query's columns are `head · length + j`.
    pub dropout: Option<Dropout>,
}

impl Attention<'_> {
    /// From queries, keys and values, `[rows, 3 · width]`, to `[rows, width]`.
    pub fn apply(self, qkv: Tensor<2>, pass: &Pass) -> Tensor<2> {
        let [rows, joined] = qkv.dims();
        assert!(joined.is_multiple_of(3 * self.heads) && self.starts.is_sorted_by(|a, b| a < b));
        assert!(matches!(self.starts, &[0, .., end] if end as usize == rows));
        let qkv = pass.cast(qkv);
        #[cfg(feature = "gpu")]
        if pass.uses_gpu_kernels(&qkv.device())
            && let Some(plan) = crate::gpu::attention::Plan::packed(&qkv, &self)
        {
            return crate::gpu::attention::packed_attention(qkv, self, plan, pass);
        }
        if pass.uses_cpu_kernels(&qkv.device()) {
            return cpu::in_precision!(pass, cpu::attention::packed_attention, qkv, self);
        }

        let (heads, width) = (self.heads, joined / 3);
        let masks = self
            .dropout
            .as_ref()
            .map(|dropout| dropout.mask(heads * self.longest(), DType::F32, &qkv.device()));
        let of_sequence = |&[start, end]: &[u32; 2]| {
            let (start, len) = (start as usize, (end - start) as usize);
            // [len, heads · columns] to [heads, len, columns]
            let by_head = |x: &Tensor<2>, first, all| {
                let block = x.clone().narrow(0, start, len).narrow(1, first, all);
                block.reshape([len, heads, all / heads]).swap_dims(0, 1)
            };
            let [q, k, v] = [0, 1, 2].map(|part| by_head(&qkv, part * width, width));
            let scores =
                cast(q.matmul(k.transpose()), DType::F32) / ((width / heads) as f64).sqrt();
            let mut weights = softmax(scores, 2);
            if let Some(masks) = &masks {
                weights = weights * by_head(masks, 0, heads * len);
            }
            pass.cast(weights).matmul(v).swap_dims(0, 1).reshape([len, width])
        };
        Tensor::cat(self.starts.array_windows().map(of_sequence).collect(), 0)
    }

    pub(crate) fn longest(&self) -> usize {
        self.starts.array_windows().map(|[start, end]| end - start).max().unwrap_or(0) as usize
    }
}
