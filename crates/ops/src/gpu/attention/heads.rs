//! Each head's rows in one buffer, padded with zeros so that tiles load them with no checks.
//!
//! For each *pair* of a lane and a head it has the queries plus the content bias, the queries plus
//! the position bias, the keys and the values. Then come each head's positions, moved down by the
//! padding of the queries, so that a tile's distances begin at a multiple of 16. Packed attention
//! has its queries once, and no positions.

use cubecl::prelude::barrier::copy_async;
use cubecl::prelude::*;

use super::plan::{Pitches, Sizes, SizesExpand, Tiling};
use crate::gpu::gather::load;
use crate::gpu::parameter::Values;

/// The first row of each sequence of packed attention, then the number of rows.
pub(super) type Starts = ComptimeOption<Box<[u32]>>;

#[cube]
impl Sizes {
    pub(super) fn of_lane(&self, starts: &Starts, lane: usize) -> Sizes {
        let mut first_row = lane * self.queries;
        let mut queries = self.queries;
        #[comptime]
        if let ComptimeOption::Some(starts) = starts {
            first_row = starts[lane] as usize;
            queries = starts[lane + 1] as usize - first_row;
        }
        Sizes {
            lanes: self.lanes,
            heads: self.heads,
            queries,
            keys: self.remembered() + queries,
            window: self.window,
            ahead: self.ahead,
            first_row,
            query_rows: self.query_rows,
            padded_queries: self.padded_queries,
            padded_keys: self.padded_keys,
        }
    }

    /// The end of the keys that the queries before `end` see.
    pub(super) fn reach(&self, end: usize) -> usize {
        min(self.remembered() + end + self.ahead, self.keys)
    }

    pub(super) fn remembered(&self) -> usize {
        self.keys - self.queries
    }

    pub(super) fn content_queries_of(&self, pair: usize) -> usize {
        pair * (self.query_rows + 2 * self.padded_keys)
    }

    pub(super) fn position_queries_of(&self, pair: usize) -> usize {
        self.content_queries_of(pair) + self.padded_queries
    }

    pub(super) fn keys_of(&self, pair: usize) -> usize {
        self.content_queries_of(pair) + self.query_rows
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
        self.reach(query + 1) - 1 - key < self.window
    }
}

#[derive(CubeLaunch, CubeType)]
pub(super) struct Relative<E: Float> {
    positions: Box<[E]>,
    content_bias: Values,
    position_bias: Values,
}

/// Units go along the rows of the inputs: each lane's queries and keys, then the positions.
#[cube(launch_unchecked)]
pub(super) fn split_heads<E: Float, N: Size>(
    qkv: &[E],
    memory: &[E],
    relative: &ComptimeOption<Relative<E>>,
    starts: &Starts,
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
    let sizes = sizes.of_lane(starts, min(lane, sizes.lanes - 1));
    if lane == sizes.lanes {
        #[comptime]
        if let ComptimeOption::Some(relative) = relative {
            // Rows before the first wrap around, and are zero like those after the last.
            let position = row - (sizes.padded_queries - sizes.queries);
            if position < sizes.keys {
                one = load::<E, E, N>(
                    &relative.positions,
                    position * pitches.single + start,
                    first,
                    len,
                );
            }
            heads[(sizes.positions_of(head) + row) * vectors + vector] = one;
        }
    } else if lane < sizes.lanes && row < sizes.padded_queries {
        if row < sizes.queries {
            one = load::<E, E, N>(qkv, (sizes.first_row + row) * pitches.qkv + start, first, len);
        }
        #[comptime]
        if let ComptimeOption::Some(relative) = relative {
            let query = Vector::<f32, N>::cast_from(one);
            one = Vector::cast_from(
                query + relative.content_bias.vector::<N>(start + first, start + len),
            );
            other = Vector::cast_from(
                query + relative.position_bias.vector::<N>(start + first, start + len),
            );
            heads[(sizes.position_queries_of(pair) + row) * vectors + vector] = other;
        }
        heads[(sizes.content_queries_of(pair) + row) * vectors + vector] = one;
    } else if lane < sizes.lanes {
        let (key, remembered) = (row - sizes.padded_queries, sizes.remembered());
        if key < remembered {
            let at = (lane * remembered + key) * pitches.memory + start;
            one = load::<E, E, N>(memory, at, first, len);
            other = load::<E, E, N>(memory, at + width, first, len);
        } else if key < sizes.keys {
            let at = (sizes.first_row + key - remembered) * pitches.qkv + width + start;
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
