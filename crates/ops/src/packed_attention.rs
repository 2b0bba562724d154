//! Attention within each of several sequences that lie one after another, with no padding.

use burn::tensor::activation::softmax;
use burn::tensor::{DType, Tensor};

use crate::pass::cast;
use crate::profile::Work;
use crate::{Dropout, Pass, cpu};

/// Scaled dot-product attention (Vaswani et al. 2017), in which a token sees only its own sequence.
pub struct Attention<'a> {
    /// How many heads share the width.
    pub heads: usize,
    /// The first row of each sequence, then the number of rows. No sequence is empty.
    pub starts: &'a [u32],
    /// Whether a token sees only itself and those before it.
    pub is_causal: bool,
    /// The keys, then the values, of `m` tokens before each sequence: `[sequences, m, 2 · width]`.
    pub memory: Option<Tensor<3>>,
    /// Dropout on the attention weights. A query's columns are `head · (m + length) + j`.
    pub dropout: Option<Dropout>,
}

impl Attention<'_> {
    /// From queries, keys and values, `[rows, 3 · width]`, to `[rows, width]`.
    pub fn apply(mut self, qkv: Tensor<2>, pass: &Pass) -> Tensor<2> {
        let [rows, joined] = qkv.dims();
        assert!(joined.is_multiple_of(3 * self.heads) && self.starts.is_sorted_by(|a, b| a < b));
        assert!(matches!(self.starts, &[0, .., end] if end as usize == rows));
        let (sequences, remembered) = (self.starts.len() - 1, self.remembered());
        assert!(
            self.memory
                .iter()
                .all(|memory| memory.dims() == [sequences, remembered, joined / 3 * 2])
        );
        let qkv = pass.cast(qkv);
        self.memory = self.memory.map(|memory| pass.cast(memory));
        let pass = &*pass.doing("attention", || Work::product(self.pairs(), joined / 3, 2));
        #[cfg(feature = "gpu")]
        if pass.uses_gpu_kernels(&qkv.device())
            && let Some(plan) = crate::gpu::attention::Plan::packed(&qkv, &self)
        {
            return crate::gpu::attention::packed_attention(qkv, self, plan, pass);
        }
        if pass.uses_cpu_kernels(&qkv.device()) {
            return cpu::in_precision!(pass, cpu::attention::packed_attention, qkv, self);
        }

        let (heads, width, device) = (self.heads, joined / 3, qkv.device());
        let masks = self.dropout.as_ref().map(|dropout| {
            dropout.mask(heads * (remembered + self.longest()), DType::F32, &device)
        });
        // [rows, heads · columns] to [heads, rows, columns]
        let by_head = |x: Tensor<2>| {
            x.clone().reshape([x.dims()[0], heads, x.dims()[1] / heads]).swap_dims(0, 1)
        };
        let of_sequence = |(sequence, &[start, end]): (usize, &[u32; 2])| {
            let len = (end - start) as usize;
            let own = |x: &Tensor<2>, first, columns| {
                x.clone().narrow(0, start as usize, len).narrow(1, first, columns)
            };
            let memory = self
                .memory
                .iter()
                .map(|memory| memory.clone().narrow(0, sequence, 1).flatten(0, 1));
            let kv = Tensor::cat(memory.chain([own(&qkv, width, 2 * width)]).collect(), 0);
            let [k, v] = [0, width].map(|first| by_head(kv.clone().narrow(1, first, width)));
            let mut scores = cast(by_head(own(&qkv, 0, width)).matmul(k.transpose()), DType::F32)
                / ((width / heads) as f64).sqrt();
            if self.is_causal {
                let all = Tensor::<2>::full([len, remembered + len], -1e30, (&device, DType::F32));
                scores = scores + all.triu(remembered as i64 + 1).unsqueeze();
            }
            let mut weights = softmax(scores, 2);
            if let Some(masks) = &masks {
                weights = weights * by_head(own(masks, 0, heads * (remembered + len)));
            }
            pass.cast(weights).matmul(v).swap_dims(0, 1).reshape([len, width])
        };
        Tensor::cat(self.starts.array_windows().enumerate().map(of_sequence).collect(), 0)
    }

    /// Of a query and a key that it sees.
    fn pairs(&self) -> usize {
        let lens = self.starts.array_windows().map(|[start, end]| (end - start) as usize);
        let own = |len: usize| if self.is_causal { len * (len + 1) / 2 } else { len * len };
        lens.map(|len| len * self.remembered() + own(len)).sum()
    }

    pub(crate) fn remembered(&self) -> usize {
        self.memory.as_ref().map_or(0, |memory| memory.dims()[1])
    }

    pub(crate) fn longest(&self) -> usize {
        self.starts.array_windows().map(|[start, end]| end - start).max().unwrap_or(0) as usize
    }
}
