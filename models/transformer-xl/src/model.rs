//! The model, in the order of the paper's section 3.

use std::ops::Range;

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use kiln_ops::{
    Dropout, LayerNorm, Linear, Pass, RelativeAttention, Weight, newest_rows, regroup,
    scale_and_drop,
};

use crate::adaptive::AdaptiveWords;
use crate::positions::Sinusoids;
use crate::tensors::Layout;
use crate::{Config, Memory, Reach};

/// Transformer-XL with layer normalisation after each residual connection.
///
/// In shapes, `d` is `d_model`, `width` is `n_head · d_head`, and `rows` is `lanes · length`.
#[derive(Module, Debug)]
pub struct TransformerXl {
    pub(crate) words: AdaptiveWords,
    pub(crate) layers: Vec<Layer>,
    /// One for each layer with `untie_r`, else one for all.
    pub(crate) attention_biases: Vec<AttentionBiases>,
    #[module(skip)]
    pub(crate) config: Config,
    #[module(skip)]
    pub(crate) sinusoids: Sinusoids,
    #[module(skip)]
    pub(crate) layout: Layout,
}

/// The paper's `u` and `v`, each `[width]`.
#[derive(Module, Debug)]
pub(crate) struct AttentionBiases {
    pub(crate) content: Param<Tensor<1>>,
    pub(crate) position: Param<Tensor<1>>,
}

/// Weights are `[out, in]`.
#[derive(Module, Debug)]
pub(crate) struct Layer {
    /// `[3 · width, d]`: queries, keys, values.
    pub(crate) qkv: Param<Tensor<2>>,
    pub(crate) position: Param<Tensor<2>>,
    pub(crate) output: Param<Tensor<2>>,
    pub(crate) attention_norm: LayerNorm,
    pub(crate) expand: Param<Tensor<2>>,
    pub(crate) expand_bias: Param<Tensor<1>>,
    pub(crate) contract: Param<Tensor<2>>,
    pub(crate) contract_bias: Param<Tensor<1>>,
    pub(crate) feed_forward_norm: LayerNorm,
}

/// The uses of dropout. Their numbers decide the masks, so stored runs depend on them.
#[derive(Clone, Copy)]
enum Site {
    Embedding = 0,
    Positions = 1,
    Hidden = 2,
    AttentionWeights = 3,
    AttentionOutput = 4,
    Expanded = 5,
    Contracted = 6,
}

impl Site {
    fn number(self, layer: usize) -> usize {
        8 * layer + self as usize
    }
}

impl TransformerXl {
    /// The architecture.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Reads one segment of some lanes, and returns its hidden states `[rows, d]` and the memory for
    /// the next.
    ///
    /// `ids` is `[lanes, length]`. `lanes` numbers them within the whole batch, so that a lane's
    /// dropout is the same whichever others it is computed with.
    pub fn forward(
        &self,
        ids: &[u32],
        lanes: Range<usize>,
        memory: Memory,
        reach: Reach,
        pass: &Pass,
    ) -> (Tensor<2>, Memory) {
        assert!(
            !ids.is_empty() && ids.len().is_multiple_of(lanes.len()),
            "ids are [lanes, length]"
        );
        let Config { d_model: d, n_head: heads, dropout: rate, dropatt, .. } = self.config;
        let length = ids.len() / lanes.len();
        let rows = pass.rows(
            lanes.clone().flat_map(|lane| (0..length as u64).map(move |at| (lane as u64, at))),
        );
        let dropout = |site: Site| rows.dropout(site.number(0), rate);

        let x = self.words.embed(ids, &self.config, pass);
        let mut x = scale_and_drop(x, (d as f32).sqrt(), dropout(Site::Embedding), pass);
        let positions = self.positions(memory.rows() + length, reach, &x, pass);

        let mut earlier = memory.layers.into_iter().map(|rows| pass.cast(rows));
        let mut next = Memory { layers: Vec::new(), ..memory };
        for (index, layer) in self.layers.iter().enumerate() {
            let remembered = earlier.next();
            let work = Work {
                layer: layer.clone(),
                biases: self.attention_biases[index % self.attention_biases.len()].clone(),
                positions: positions.clone(),
                memory: remembered.clone(),
                is_projected: next.is_projected,
                lanes: lanes.len(),
                heads,
                window: reach.same_length.then_some(reach.mem_len),
                attention_dropout: rows.dropout(Site::AttentionWeights.number(index), dropatt),
                dropouts: [Site::AttentionOutput, Site::Expanded, Site::Contracted]
                    .map(|site| rows.dropout(site.number(index), rate)),
            };
            let (seen, columns);
            if next.is_projected {
                (x, seen) = work.forward(x, pass);
                columns = seen.dims()[2] / 3..seen.dims()[2];
            } else {
                (seen, columns) = (work.by_lane(x.clone().without_autodiff(), pass), 0..d);
                x = pass.layer(x, move |x, pass| work.forward(x, pass).0);
            }
            next.layers.extend(newest_rows(remembered, seen, columns, reach.mem_len, pass));
        }
        (scale_and_drop(x, 1.0, dropout(Site::Hidden), pass), next)
    }

    /// The negative log-likelihood in nats of each row's target, `[rows]`.
    pub fn losses(&self, hidden: Tensor<2>, targets: &[u32], pass: &Pass) -> Tensor<1> {
        self.words.losses(hidden, targets, &self.config, pass)
    }

    /// `[keys, d]` by falling distance, with one dropout for all lanes and layers.
    fn positions(&self, keys: usize, reach: Reach, beside: &Tensor<2>, pass: &Pass) -> Tensor<2> {
        let distances = (0..keys).rev();
        let clamped =
            distances.clone().map(|distance| distance.min(reach.clamp_len.unwrap_or(keys)));
        let table = self.sinusoids.table(clamped, self.config.d_model, &beside.device());
        let rows = pass.rows(distances.map(|distance| (0, distance as u64)));
        scale_and_drop(
            table,
            1.0,
            rows.dropout(Site::Positions.number(0), self.config.dropout),
            pass,
        )
    }
}

/// One layer, with all that it needs for one segment.
struct Work {
    layer: Layer,
    biases: AttentionBiases,
    positions: Tensor<2>,
    memory: Option<Tensor<3>>,
    is_projected: bool,
    lanes: usize,
    heads: usize,
    window: Option<usize>,
    attention_dropout: Option<Dropout>,
    /// After attention, and after each half of the feed-forward layer.
    dropouts: [Option<Dropout>; 3],
}

impl Work {
    fn by_lane(&self, x: Tensor<2>, pass: &Pass) -> Tensor<3> {
        let [rows, width] = x.dims();
        regroup(x, [self.lanes, rows / self.lanes, width], pass)
    }

    /// The layer's output, and its queries, keys and values.
    fn forward(&self, x: Tensor<2>, pass: &Pass) -> (Tensor<2>, Tensor<3>) {
        let (layer, [after_attention, after_expanding, after_contracting]) =
            (&self.layer, self.dropouts.clone());
        let qkv = self.by_lane(Linear::new(&layer.qkv).apply(x.clone(), pass), pass);
        let width = qkv.dims()[2] / 3;
        // Remembered rows ask no questions: they need only keys and values.
        let keys_and_values = |rows: Tensor<3>| {
            if self.is_projected {
                return rows;
            }
            let ([lanes, len, d], projection) =
                (rows.dims(), Linear::new(Weight::rows(&layer.qkv, width..3 * width)));
            self.by_lane(projection.apply(regroup(rows, [lanes * len, d], pass), pass), pass)
        };
        let attention = RelativeAttention {
            heads: self.heads,
            memory: self.memory.clone().map(keys_and_values),
            positions: Linear::new(&layer.position).apply(self.positions.clone(), pass),
            content_bias: &self.biases.content,
            position_bias: &self.biases.position,
            window: self.window,
            dropout: self.attention_dropout.clone(),
        };
        let attended = Linear::new(&layer.output).apply(attention.apply(qkv.clone(), pass), pass);
        let x = layer.attention_norm.add_and_norm(x, attended, after_attention, pass);

        let expand =
            Linear::new(&layer.expand).bias(&layer.expand_bias).relu().dropout(after_expanding);
        let contract = Linear::new(&layer.contract).bias(&layer.contract_bias);
        let contracted = contract.apply(expand.apply(x.clone(), pass), pass);
        (layer.feed_forward_norm.add_and_norm(x, contracted, after_contracting, pass), qkv)
    }
}
