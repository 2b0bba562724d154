//! Causal attention over a segment and its memory, with relative positions.

use burn::module::Param;
use burn::tensor::activation::softmax;
use burn::tensor::{DType, Int, Tensor};

use crate::pass::cast;
use crate::profile::Work;
use crate::{Dropout, Pass, cpu};

/// The attention of Transformer-XL (Dai et al. 2019, section 3.3).
///
/// With `Q` queries, `m` rows of memory and `K = m + Q` keys, query `i` is at distance
/// `δ = m + i − j` from key `j`, sees it if `0 ≤ δ < window`, and in each head of width `h` scores it
/// `((q + content_bias) · k + (q + position_bias) · r_δ) / √h`. `width` is `heads · h`.
pub struct RelativeAttention<'a> {
    /// How many heads share the width.
    pub heads: usize,
    /// The memory's keys, then its values: `[lanes, m, 2 · width]`.
    pub memory: Option<Tensor<3>>,
    /// `r` by falling distance, `K − 1` down to 0: `[K, width]`.
    pub positions: Tensor<2>,
    /// `[width]`.
    pub content_bias: &'a Param<Tensor<1>>,
    /// `[width]`.
    pub position_bias: &'a Param<Tensor<1>>,
    /// How many keys a query sees at most, its own included.
    pub window: Option<usize>,
    /// Dropout on the attention weights. A query's columns are `head · K + j`.
    pub dropout: Option<Dropout>,
}

impl RelativeAttention<'_> {
    /// From queries, keys and values, `[lanes, Q, 3 · width]`, to `[lanes · Q, width]`.
    pub fn apply(self, qkv: Tensor<3>, pass: &Pass) -> Tensor<2> {
        let [lanes, queries, joined] = qkv.dims();
        let remembered = self.memory.as_ref().map_or(0, |memory| memory.dims()[1]);
        assert!(self.window != Some(0) && joined.is_multiple_of(3 * self.heads));
        assert_eq!(self.positions.dims(), [remembered + queries, joined / 3]);
        assert!(
            self.memory.iter().all(|memory| memory.dims() == [lanes, remembered, joined / 3 * 2])
        );

        let attention = Self {
            memory: self.memory.map(|memory| pass.cast(memory)),
            positions: pass.cast(self.positions),
            ..self
        };
        let qkv = pass.cast(qkv);
        let pass = &*pass.doing("attention", || {
            let seen =
                |query: usize| (remembered + query).min(attention.window.unwrap_or(usize::MAX));
            Work::product(lanes * (1..=queries).map(seen).sum::<usize>(), joined / 3, 3)
        });
        #[cfg(feature = "gpu")]
        if pass.uses_gpu_kernels(&qkv.device())
            && let Some(plan) = crate::gpu::attention::Plan::relative(&qkv, &attention)
        {
            return crate::gpu::attention::relative_attention(qkv, attention, plan, pass);
        }
        if pass.uses_cpu_kernels(&qkv.device()) {
            cpu::in_precision!(pass, cpu::attention::relative_attention, qkv, attention)
        } else {
            attention.reference(qkv, pass)
        }
    }

    fn reference(self, qkv: Tensor<3>, pass: &Pass) -> Tensor<2> {
        let ([lanes, queries, _], [keys, width]) = (qkv.dims(), self.positions.dims());
        let (device, heads) = (qkv.device(), self.heads);
        // [lanes, rows, width] to [lanes, heads, rows, h]
        let by_head = |x: Tensor<3>| {
            let [lanes, rows, _] = x.dims();
            x.reshape([lanes, rows, heads, width / heads]).swap_dims(1, 2)
        };
        let q = cast(qkv.clone().narrow(2, 0, width), DType::F32);
        let biased =
            |bias: &Param<Tensor<1>>| by_head(pass.cast(q.clone() + bias.val().unsqueeze()));
        let kv = Tensor::cat(
            self.memory.into_iter().chain([qkv.narrow(2, width, 2 * width)]).collect(),
            1,
        );
        let (k, v) = (by_head(kv.clone().narrow(2, 0, width)), by_head(kv.narrow(2, width, width)));
        let r = by_head(self.positions.unsqueeze());

        // [lanes, heads, Q, K]
        let content = cast(biased(self.content_bias).matmul(k.transpose()), DType::F32);
        let by_distance = cast(biased(self.position_bias).matmul(r.transpose()), DType::F32);
        // A zero column, read back in rows one shorter, moves row i left by Q − 1 − i.
        let padding = Tensor::zeros([lanes, heads, queries, 1], (&device, DType::F32));
        let position = Tensor::cat(vec![padding, by_distance], 3)
            .reshape([lanes, heads, keys + 1, queries])
            .narrow(2, 1, keys)
            .reshape([lanes, heads, queries, keys]);
        let scores = (content + position).div_scalar(((width / heads) as f64).sqrt());

        let counting = |from: usize| Tensor::<1, Int>::arange(from as i64..keys as i64, &device);
        let distance = counting(keys - queries).unsqueeze_dim::<2>(1) - counting(0).unsqueeze();
        let too_far = distance.clone().greater_equal_scalar(self.window.unwrap_or(keys) as i64);
        let hidden =
            distance.lower_scalar(0).bool_or(too_far).unsqueeze::<4>().expand(scores.dims());
        let mut weights = softmax(scores.mask_fill(hidden, -1e30), 3);
        if let Some(dropout) = &self.dropout {
            let mask = dropout.mask(heads * keys, DType::F32, &device);
            weights = weights * mask.reshape([lanes, queries, heads, keys]).swap_dims(1, 2);
        }
        pass.cast(weights).matmul(v).swap_dims(1, 2).reshape([lanes * queries, width])
    }
}
