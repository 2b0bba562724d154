//! The parts of the backward pass that only relative attention has.

use cubecl::prelude::*;

use super::backward::{blocks_reached, fetch, keep};
use super::plan::{Sizes, Tiling};
use super::tile::{SIDE, column_of, multiply, row_in, row_of, store, transposed, zeros};
use crate::gpu::warp::WARP;

/// The blocks of 16 rows, from the first padded one to the position of distance 0.
#[cube]
fn position_blocks(sizes: &Sizes) -> usize {
    (sizes.padded_queries + sizes.remembered() + SIDE - 1) / SIDE
}

/// The blocks of distances at which 16 queries meet this many `blocks` of keys.
#[cube]
pub(super) fn band_blocks(blocks: usize) -> usize {
    select(blocks > 0, blocks + 1, 0usize)
}

/// Fills the rows of `band` from `own` on with scores by distance, for `blocks` of keys.
#[cube]
pub(super) fn score_band<E: Float>(
    queries: &[E],
    distances: &[E],
    band: &mut [E],
    own: usize,
    blocks: usize,
    #[comptime] tiling: Tiling,
) {
    let (head_pitch, band_pitch) = comptime!((tiling.head_pitch(), tiling.band_pitch()));
    for block in 0..band_blocks(blocks) {
        let mut scores = zeros(SIDE);
        let farthest = comptime!(tiling.queries() - SIDE) - own + block * SIDE;
        multiply(
            &mut scores,
            queries,
            own * head_pitch,
            distances,
            farthest * head_pitch,
            comptime!(tiling.scoring(SIDE)),
        );
        // The corners that belong to no key get no gradient, so they are cleared now.
        #[unroll]
        for index in 0..8usize {
            let key = block * SIDE + column_of(index) + row_of(index) - comptime!(SIDE - 1);
            scores[index] = select(key < blocks * SIDE, scores[index], 0.0f32);
        }
        store(
            &scores,
            band,
            own * band_pitch + block * SIDE,
            band_pitch,
            SIDE,
            tiling.on_tensor_cores,
        );
    }
}

/// Adds one tile's part of the positions' gradient to this cube's `tiles`.
#[cube]
pub(super) fn add_positions<E: Float>(
    band: &[E],
    position_queries: &[E],
    tiles: &mut [f32],
    sizes: &Sizes,
    top: usize,
    first_key: usize,
    #[comptime] tiling: Tiling,
) {
    let (rows, depth, warps) = comptime!((tiling.queries(), tiling.depth, tiling.warps));
    let (head_pitch, band_pitch) = comptime!((tiling.head_pitch(), tiling.band_pitch()));
    let (warp, farthest) =
        (UNIT_POS as usize / WARP, sizes.padded_queries - rows - top + first_key);
    // Block `n` of all positions belongs to warp `n % warps`.
    let (first_block, all_blocks) = (farthest / SIDE, position_blocks(sizes));
    let end = min(comptime!(warps + tiling.blocks), max(all_blocks, first_block) - first_block);
    for block in range_stepped((warp + warps - first_block % warps) % warps, end, warps) {
        let is_new = select(block < warps, first_key == 0, top == 0);
        let tile = CUBE_POS * all_blocks + first_block + block;
        let earlier = fetch(&*tiles, tile, !is_new, depth);
        let mut sums = zeros(depth);
        for other in
            max(block + 1, warps) - block - 1..min(warps, comptime!(warps + tiling.blocks) - block)
        {
            let within = block + other + 1 - warps;
            let reached = blocks_reached(sizes, top + other * SIDE, first_key, tiling);
            if reached > 0 && within <= reached {
                multiply(
                    &mut sums,
                    band,
                    (other * band_pitch + within) * SIDE,
                    position_queries,
                    other * comptime!(SIDE * head_pitch),
                    comptime!(tiling.mixing(transposed(band_pitch), SIDE)),
                );
            }
        }
        #[unroll]
        for index in 0..comptime!(depth / 2) {
            sums[index] += earlier[index];
        }
        keep(&sums, tiles, tile, depth);
    }
}

/// Sums the lanes' tiles of positions into `[keys, width]`. A unit takes one value of one tile.
#[cube(launch_unchecked)]
pub(super) fn sum_positions<E: Float>(
    tiles: &[f32],
    gradient: &mut [E],
    sizes: Sizes,
    pitch: usize,
    #[comptime] tiling: Tiling,
    #[define(E)] _element: ElemType,
) {
    let blocks = position_blocks(&sizes);
    let (tile, index) = (
        ABSOLUTE_POS / comptime!(SIDE * tiling.depth),
        ABSOLUTE_POS / WARP % comptime!(tiling.depth / 2),
    );
    let row = tile % blocks * SIDE + row_in(0usize) + index / 2 % 2 * 8;
    let column = column_of(0usize) + index / 4 * 8 + index % 2;
    let (head, position) = (tile / blocks, row - (sizes.padded_queries - sizes.queries));
    if head < sizes.heads && position < sizes.keys && column < tiling.head {
        let stride = sizes.heads * blocks * comptime!(SIDE * tiling.depth);
        let mut sum = 0.0f32;
        for first in range_stepped(0usize, sizes.lanes, 10usize) {
            #[unroll]
            for step in 0..10usize {
                let term = tiles[min(first + step, sizes.lanes - 1) * stride + ABSOLUTE_POS];
                sum += select(first + step < sizes.lanes, term, 0.0f32);
            }
        }
        gradient[position * pitch + head * tiling.head + column] = E::cast_from(sum);
    }
}
