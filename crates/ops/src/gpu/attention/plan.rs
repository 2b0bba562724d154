//! How attention is cut into tiles that fit a device.

use burn::tensor::{DType, Tensor};
use cubecl::features::MmaConfig;
use cubecl::prelude::*;

use super::tile::{Layout, Product, SIDE, straight, transposed};
use crate::gpu::device::{Gpu, UNITS, element};
use crate::gpu::node::values_of;
use crate::gpu::warp::WARP;
use crate::{Attention, RelativeAttention};

/// Rows of shared memory are this much longer than their values, so that eight of them lie in
/// different banks.
const SPARE: usize = 8;
/// A wider head would not fit in a unit's registers.
const WIDEST_HEAD: usize = 256;

/// What a kernel is compiled for. Each warp takes 16 queries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    pub(super) head: usize,
    /// `head`, padded.
    pub(super) depth: usize,
    pub(super) warps: usize,
    /// The keys of a tile, in blocks of 16.
    pub(super) blocks: usize,
    /// Whether there are positions and biases.
    pub(super) is_relative: bool,
    pub(super) on_tensor_cores: bool,
    pub(super) is_cuda: bool,
}

impl Tiling {
    pub(super) fn units(self) -> usize {
        self.warps * WARP
    }

    pub(super) fn queries(self) -> usize {
        self.warps * SIDE
    }

    pub(super) fn keys(self) -> usize {
        self.blocks * SIDE
    }

    /// The shared memory for `rows` rows of a head. Only tensor cores need them there.
    pub(super) fn stage_len(self, rows: usize) -> usize {
        if self.on_tensor_cores { (rows * self.head_pitch()).max(1) } else { 1 }
    }

    /// `count` for what only relative attention needs.
    pub(super) fn if_relative(self, count: usize) -> usize {
        if self.is_relative { count } else { 0 }
    }

    pub(super) fn head_pitch(self) -> usize {
        self.depth + if self.on_tensor_cores { SPARE } else { 0 }
    }

    pub(super) fn score_pitch(self) -> usize {
        self.keys() + SPARE
    }

    /// 16 queries meet a tile's keys at 15 more distances than there are keys.
    pub(super) fn band_pitch(self) -> usize {
        self.keys() + SIDE + SPARE
    }

    /// Rows of a head times `columns` other such rows.
    pub(super) fn scoring(self, columns: usize) -> Product {
        let Self { depth, on_tensor_cores, .. } = self;
        let (left, right) = (straight(self.head_pitch()), transposed(self.head_pitch()));
        Product { left, right, depth, columns, on_tensor_cores }
    }

    /// `depth` rows of a head, weighted by scores that lie as `left` says.
    pub(super) fn mixing(self, left: Layout, depth: usize) -> Product {
        let right = straight(self.head_pitch());
        Product { left, right, depth, columns: self.depth, on_tensor_cores: self.on_tensor_cores }
    }

    fn shared_bytes(self, dtype: DType, is_backward: bool) -> usize {
        let staged = self.stage_len(
            self.queries() + 2 * self.keys() + self.if_relative(2 * self.queries() + self.keys()),
        );
        let backward = if is_backward { self.head_pitch() + 2 * self.score_pitch() } else { 0 };
        let band =
            if is_backward { self.if_relative(self.band_pitch()) } else { self.band_pitch() };
        let values = staged + self.queries() * (band + backward);
        values * dtype.size() + 4 * self.units() + 256
    }
}

/// The sizes of one use of attention, for kernels. A lane is a sequence of packed attention, and
/// `queries` and `keys` are those of the longest until `of_lane` replaces them.
#[derive(CubeLaunch, CubeType, Clone, Copy, Default)]
pub(super) struct Sizes {
    pub(super) lanes: usize,
    pub(super) heads: usize,
    pub(super) queries: usize,
    pub(super) keys: usize,
    pub(super) window: usize,
    /// How many later keys a query sees.
    pub(super) ahead: usize,
    /// The row of the lane's first query.
    pub(super) first_row: usize,
    /// The rows of a head's queries, with each bias that they get.
    pub(super) query_rows: usize,
    /// Whole tiles of both passes.
    pub(super) padded_queries: usize,
    pub(super) padded_keys: usize,
}

/// The pitches of `[_, width]`, `[_, 2 · width]` and `[_, 3 · width]`.
#[derive(CubeLaunch, CubeType, Clone, Copy)]
pub(super) struct Pitches {
    pub(super) single: usize,
    pub(super) memory: usize,
    pub(super) qkv: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub(super) forward: Tiling,
    pub(super) backward: Tiling,
    pub(super) sizes: Sizes,
}

impl Plan {
    pub(crate) fn relative(qkv: &Tensor<3>, attention: &RelativeAttention) -> Option<Self> {
        let ([lanes, queries, _], [keys, _]) = (qkv.dims(), attention.positions.dims());
        let window = attention.window.unwrap_or(keys).min(keys);
        Self::new(
            qkv,
            Sizes { lanes, heads: attention.heads, queries, keys, window, ..Sizes::default() },
            true,
        )
    }

    pub(crate) fn packed(qkv: &Tensor<2>, attention: &Attention) -> Option<Self> {
        let (lanes, heads, len) =
            (attention.starts.len() - 1, attention.heads, attention.longest());
        let (keys, ahead) =
            (attention.remembered() + len, if attention.is_causal { 0 } else { len });
        Self::new(
            qkv,
            Sizes { lanes, heads, queries: len, keys, window: keys, ahead, ..Sizes::default() },
            false,
        )
    }

    /// `None` if a head is too wide for the device.
    fn new<const D: usize>(qkv: &Tensor<D>, sizes: Sizes, is_relative: bool) -> Option<Self> {
        let Sizes { heads, queries, keys, .. } = sizes;
        let (gpu, dtype) = (Gpu::of(&values_of(qkv.clone())), qkv.dtype());
        let width = qkv.dims()[D - 1] / 3;
        let (operand, cd_type) = (element(dtype), element(DType::F32));
        let mma = MmaConfig { a_type: operand, b_type: operand, cd_type, m: 16, n: 8, k: 16 };
        let is_cuda = gpu.is_cuda();
        let on_tensor_cores = is_cuda && gpu.client.features().matmul.mma.contains(&mma);
        let (head, room) = (width / heads, gpu.client.properties().hardware.max_shared_memory_size);
        let depth = Some(head.next_multiple_of(SIDE)).filter(|&depth| depth <= WIDEST_HEAD)?;

        // As few turns as `most` warps allow, and then as few warps.
        let warps = |most: usize| match is_relative {
            true => queries.div_ceil(SIDE * queries.div_ceil(SIDE * most)),
            // Lengths change with every batch, and each tiling would have to be compiled.
            false => most.min(4),
        };
        let tiling = |warps, blocks| Tiling {
            head,
            depth,
            warps,
            blocks,
            is_relative,
            on_tensor_cores,
            is_cuda,
        };
        // Several small cubes on a multiprocessor hide each other's loads.
        let forward = [(5, 4), (4, 2), (2, 1), (1, 1)]
            .map(|(most, blocks)| tiling(warps(most), blocks))
            .into_iter()
            .find(|tiling| tiling.shared_bytes(dtype, false) <= room)?;
        // Each warp sums the gradient of 16 keys or of 16 values. One turn saves carrying those sums.
        let most_blocks = if on_tensor_cores && depth <= 64 { 5 } else { UNITS / WARP / 2 };
        let backward = (1..=most_blocks)
            .rev()
            .map(|most| warps(2 * most).div_ceil(2))
            .map(|blocks| tiling(2 * blocks, blocks))
            .find(|tiling| tiling.shared_bytes(dtype, true) <= room)?;

        let padded = |len: usize, step: fn(Tiling) -> usize| {
            len.next_multiple_of(step(forward)).max(len.next_multiple_of(step(backward)))
        };
        let (padded_queries, padded_keys) =
            (padded(queries, Tiling::queries), padded(keys, Tiling::keys));
        let query_rows = padded_queries + forward.if_relative(padded_queries);
        let sizes = Sizes { query_rows, padded_queries, padded_keys, ..sizes };
        Some(Self { forward, backward, sizes })
    }

    pub(super) fn sizes(&self) -> SizesLaunch {
        let s = self.sizes;
        SizesLaunch::new(
            s.lanes,
            s.heads,
            s.queries,
            s.keys,
            s.window,
            s.ahead,
            s.first_row,
            s.query_rows,
            s.padded_queries,
            s.padded_keys,
        )
    }
}
