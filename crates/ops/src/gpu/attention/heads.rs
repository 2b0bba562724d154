//! Each head's rows in one buffer, padded with zeros so that tiles load them with no checks.
//!
//! For each *pair* of a lane and a head it has the queries plus the content bias, the queries plus
//! the position bias, the keys and the values. Then come each head's positions, moved down by the
//! padding of the queries, so that a tile's distances begin at a multiple of 16.

use cubecl::prelude::barrier::copy_async;
use cubecl::prelude::*;

use super::plan::{Pitches, Sizes, SizesExpand, Tiling};
use crate::gpu::gather::load;
use crate::gpu::parameter::Values;

#[cube]
impl Sizes {
    pub(super) fn remembered(&self) -> usize {
        self.keys - self.queries
    }

    pub(super) fn content_queries_of(&self, pair: usize) -> usize {
        pair * 2 * (self.padded_queries + self.padded_keys)
    }

    pub(super) fn position_queries_of(&self, pair: usize) -> usize {
        self.content_queries_of(pair) + self.padded_queries
    }

    pub(super) fn keys_of(&self, pair: usize) -> usize {
        self.position_queries_of(pair) + self.padded_queries
    }

    pub(super) fn values_of(&self, pair: usize) -> usize {
        self.keys_of(pair) + self.padded_keys
    }

    pub(super) fn positions_of(&self, head: usize) -> usize {
        self.content_queries_of(self.lanes * self.heads)
            + head * (self.padded_queries + self.padded_keys)
    }

    /// Whether `query` sees `key`. A later key wraps around to a huge distance.
    pub(super) fn sees(&self, query: usize, key: usize) -> bool {
        self.remembered() + query - key < self.window
    }
}

/// Units go along the rows of the inputs: each lane's queries and keys, then the positions.
#[cube(launch_unchecked)]
pub(super) fn split_heads<E: Float, N: Size>(
    qkv: &[E],
    memory: &[E],
    positions: &[E],
    content_bias: &Values,
    position_bias: &Values,
    heads: &mut [Vector<E, N>],
    sizes: Sizes,
    pitches: Pitches,
    #[comptime] head_size: usize,
    #[comptime] vectors: usize,
    #[define(E)] _element: ElemType,
) {
    let (vector, head) = (ABSOLUTE_POS % vectors, ABSOLUTE_POS / vectors % sizes.heads);
    let line = ABSOLUTE_POS / vectors / sizes.heads;
    let rows = sizes.padded_queries + sizes.padded_keys;
    let (lane, row) = (line / rows, line % rows);
    let (pair, width) = (lane * sizes.heads + head, sizes.heads * head_size);
    let (start, first, len) = (head * head_size, vector * N::value(), head_size.runtime());
    let mut one = Vector::<E, N>::zeroed();
    let mut other = Vector::<E, N>::zeroed();
    if lane == sizes.lanes {
        // Rows before the first wrap around, and are zero like those after the last.
        let position = row - (sizes.padded_queries - sizes.queries);
        if position < sizes.keys {
            one = load::<E, E, N>(positions, position * pitches.single + start, first, len);
        }
        heads[(sizes.positions_of(head) + row) * vectors + vector] = one;
    } else if lane < sizes.lanes && row < sizes.padded_queries {
        if row < sizes.queries {
            let query = load::<E, f32, N>(
                qkv,
                (lane * sizes.queries + row) * pitches.qkv + start,
                first,
                len,
            );
            one = Vector::cast_from(query + content_bias.vector::<N>(start + first, start + len));
            other =
                Vector::cast_from(query + position_bias.vector::<N>(start + first, start + len));
        }
        heads[(sizes.content_queries_of(pair) + row) * vectors + vector] = one;
        heads[(sizes.position_queries_of(pair) + row) * vectors + vector] = other;
    } else if lane < sizes.lanes {
        let (key, remembered) = (row - sizes.padded_queries, sizes.remembered());
        if key < remembered {
            let at = (lane * remembered + key) * pitches.memory + start;
            one = load::<E, E, N>(memory, at, first, len);
            other = load::<E, E, N>(memory, at + width, first, len);
        } else if key < sizes.keys {
            let at = (lane * sizes.queries + key - remembered) * pitches.qkv + width + start;
            one = load::<E, E, N>(qkv, at, first, len);
            other = load::<E, E, N>(qkv, at + width, first, len);
        }
        heads[(sizes.keys_of(pair) + key) * vectors + vector] = one;
        heads[(sizes.values_of(pair) + key) * vectors + vector] = other;
    }
}

#[cube]
pub(super) fn new_stage<E: Float>(
    #[comptime] rows: usize,
    #[comptime] tiling: Tiling,
) -> Shared<[E]> {
    Shared::new_aligned_slice(comptime!(tiling.stage_len(rows)), 16usize)
}

/// `rows` rows from `first` on, where products read them, once [`await_stages`] has returned.
#[cube]
pub(super) fn stage<'a, E: Float>(
    heads: &'a [E],
    first: usize,
    to: &'a mut [E],
    #[comptime] rows: usize,
    #[comptime] tiling: Tiling,
) -> &'a [E] {
    let start = first * tiling.depth;
    if comptime!(tiling.on_tensor_cores) {
        let (vectors, units) = comptime!((tiling.depth / 8, tiling.units()));
        #[unroll]
        for turn in 0..comptime!((rows * vectors).div_ceil(units)) {
            let index = comptime!(turn * units) + UNIT_POS as usize;
            if index < comptime!(rows * vectors) {
                let from = start + index * 8;
                let at = index / vectors * comptime!(tiling.head_pitch()) + index % vectors * 8;
                copy_async(&heads[from..from + 8], &mut to[at..at + 8], 8u32);
            }
        }
        &to[..]
    } else {
        &heads[start..start + comptime!(rows * tiling.depth)]
    }
}

#[cube]
pub(super) fn await_stages(#[comptime] tiling: Tiling) {
    if comptime!(tiling.on_tensor_cores) {
        gpu_asm!("cp.async.wait_all;");
    }
    sync_cube();
}
