//! The backward pass: a cube takes one head of one lane, and computes each tile of weights again.
//! A launch is one *turn*: as many queries, from `top` on, as the cube has room for.
//!
//! Its warps first work on their own queries. Then they share out the sums that run across queries:
//! those of the keys, the values and the positions. A sum that outlasts a tile waits in device
//! memory, where the same unit always reads and writes it.

use cubecl::prelude::*;

use super::forward::{query_keys, shifted};
use super::heads::{Starts, await_stages, new_stage, stage};
use super::plan::{Pitches, Sizes, Tiling};
use super::positions::{add_positions, band_blocks, score_band};
use super::tile::{
    SIDE, column_of, half_of, lane, multiply, row_in, row_of, store, straight, transposed, zeros,
};
use crate::gpu::cross_entropy::LOWEST;
use crate::gpu::dropout::{Mask, dropped};
use crate::gpu::warp::{Exchange, WARP, exp};

#[derive(CubeLaunch, CubeType)]
pub(super) struct Gradients<E: Float> {
    qkv: Box<[E]>,
    memory: Box<[E]>,
    /// Tiles of keys and values between turns: `[pairs, 2, padded_keys / 16]`.
    carried: Box<[f32]>,
    /// Each lane's tiles of positions: `[pairs, position_blocks]`.
    positions: Box<[f32]>,
    /// Each warp's terms for the two biases: `[2, lanes · turns · warps, width]`.
    biases: Box<[f32]>,
}

/// How many blocks of the tile at `first_key` the 16 queries from `first_query` reach.
#[cube]
pub(super) fn blocks_reached(
    sizes: &Sizes,
    first_query: usize,
    first_key: usize,
    #[comptime] tiling: Tiling,
) -> usize {
    let end = max(sizes.reach(first_query + SIDE), first_key);
    select(
        first_query < sizes.queries,
        min((end - first_key + SIDE - 1) / SIDE, tiling.blocks),
        0usize,
    )
}

/// Tile number `tile` of `stored` if it `exists`, else zeros.
#[cube]
pub(super) fn fetch(
    stored: &[f32],
    tile: usize,
    exists: bool,
    #[comptime] depth: usize,
) -> Array<f32> {
    let mut sums = zeros(depth);
    if exists {
        #[unroll]
        for index in 0..comptime!(depth / 2) {
            sums[index] = stored[tile * comptime!(SIDE * depth) + comptime!(index * WARP) + lane()];
        }
    }
    sums
}

#[cube]
pub(super) fn keep(sums: &Array<f32>, stored: &mut [f32], tile: usize, #[comptime] depth: usize) {
    #[unroll]
    for index in 0..comptime!(depth / 2) {
        stored[tile * comptime!(SIDE * depth) + comptime!(index * WARP) + lane()] = sums[index];
    }
}

#[cube(launch_unchecked)]
pub(super) fn attend_backward<E: Float>(
    heads: &[E],
    upstream: &[E],
    output: &[E],
    log_sums: &[f32],
    starts: &Starts,
    mask: &Mask,
    gradients: &mut Gradients<E>,
    sizes: Sizes,
    pitches: Pitches,
    top: usize,
    #[comptime] tiling: Tiling,
    #[define(E)] _element: ElemType,
) {
    let (rows, span, depth, warps) =
        comptime!((tiling.queries(), tiling.keys(), tiling.depth, tiling.warps));
    let (head_pitch, score_pitch, band_pitch) =
        comptime!((tiling.head_pitch(), tiling.score_pitch(), tiling.band_pitch()));
    let (scale, scoring) = comptime!(((tiling.head as f32).sqrt().recip(), tiling.scoring(SIDE)));
    let pair = CUBE_POS;
    let sizes = sizes.of_lane(starts, min(pair / sizes.heads, sizes.lanes - 1));
    if pair >= sizes.lanes * sizes.heads || top >= sizes.queries {
        terminate!();
    }
    let (sequence, head, warp) = (pair / sizes.heads, pair % sizes.heads, UNIT_POS as usize / WARP);
    let (own, remembered, width) = (warp * SIDE, sizes.remembered(), sizes.heads * tiling.head);

    let mut exchange = Exchange::new(comptime!(tiling.units()), tiling.is_cuda);
    let mut content_stage = new_stage::<E>(rows, tiling);
    let (position_rows, distance_rows) =
        comptime!((tiling.if_relative(rows), tiling.if_relative(rows + span)));
    let mut position_stage = new_stage::<E>(position_rows, tiling);
    let mut key_stage = new_stage::<E>(span, tiling);
    let mut value_stage = new_stage::<E>(span, tiling);
    let mut distance_stage = new_stage::<E>(distance_rows, tiling);
    let mut incoming = Shared::<[E]>::new_aligned_slice(comptime!(rows * head_pitch), 16usize);
    let mut weights = Shared::<[E]>::new_aligned_slice(comptime!(rows * score_pitch), 16usize);
    // The gradients of the scores, by key and by distance. The second replace the scores by distance.
    let mut slopes = Shared::<[E]>::new_aligned_slice(comptime!(rows * score_pitch), 16usize);
    let mut band = Shared::<[E]>::new_aligned_slice(
        comptime!(tiling.if_relative(rows * band_pitch).max(1)),
        16usize,
    );

    let first_query = top + own;
    let content_queries = stage(
        heads,
        sizes.content_queries_of(pair) + top,
        content_stage.as_mut_slice(),
        rows,
        tiling,
    );
    let position_queries = stage(
        heads,
        sizes.position_queries_of(pair) + top,
        position_stage.as_mut_slice(),
        position_rows,
        tiling,
    );

    // The softmax's gradient subtracts upstream · output from that of each weight.
    let mut given = zeros(depth);
    let mut means = zeros(4usize);
    #[unroll]
    for index in 0..comptime!(depth / 2) {
        let (query, column) = (first_query + row_of(index), column_of(index));
        let is_inside = query < sizes.queries && column < tiling.head;
        let at = (sizes.first_row + query) * pitches.single + head * tiling.head + column;
        let at = select(is_inside, at, 0usize);
        given[index] = select(is_inside, f32::cast_from(upstream[at]), 0.0f32);
        means[comptime!(half_of(index))] += given[index] * f32::cast_from(output[at]);
    }
    store(
        &given,
        incoming.as_mut_slice(),
        own * head_pitch,
        head_pitch,
        depth,
        tiling.on_tensor_cores,
    );
    let mut logs = Array::<f32>::new(2usize);
    #[unroll]
    for half in 0..2usize {
        means[half] = exchange.sum(means[half], 0u32, 2u32);
        let query = first_query + row_in(half);
        let log_sum = log_sums[pair * sizes.padded_queries + min(query, sizes.queries - 1)];
        logs[half] = select(query < sizes.queries, log_sum, comptime!(-LOWEST));
    }
    let dropout_keys = query_keys(mask, &sizes, first_query);
    let mut through_content = zeros(depth);
    let mut through_position = zeros(depth);

    for first_key in range_stepped(0usize, sizes.reach(top + rows), span) {
        let keys =
            stage(heads, sizes.keys_of(pair) + first_key, key_stage.as_mut_slice(), span, tiling);
        let values = stage(
            heads,
            sizes.values_of(pair) + first_key,
            value_stage.as_mut_slice(),
            span,
            tiling,
        );
        let farthest = sizes.padded_queries - rows - top + first_key;
        let distances = stage(
            heads,
            sizes.positions_of(head) + farthest,
            distance_stage.as_mut_slice(),
            distance_rows,
            tiling,
        );
        await_stages(tiling);

        let blocks = blocks_reached(&sizes, first_query, first_key, tiling);
        let own_distances = (rows - SIDE - own) * head_pitch;
        if comptime!(tiling.is_relative) {
            score_band(position_queries, distances, band.as_mut_slice(), own, blocks, tiling);
        }
        sync_plane();
        for block in 0..blocks {
            let mut scores = zeros(SIDE);
            let mut pulls = zeros(SIDE);
            let block_at = block * comptime!(SIDE * head_pitch);
            multiply(&mut scores, content_queries, own * head_pitch, keys, block_at, scoring);
            multiply(&mut pulls, incoming.as_slice(), own * head_pitch, values, block_at, scoring);
            let own_band = own * band_pitch + block * SIDE;
            #[unroll]
            for index in 0..comptime!(tiling.if_relative(8)) {
                scores[index] += f32::cast_from(band[own_band + shifted(index, tiling)]);
            }
            #[unroll]
            for index in 0..8usize {
                let half = comptime!(half_of(index));
                let key = first_key + block * SIDE + column_of(index);
                let weight = exp(scores[index] * scale - logs[half], tiling.is_cuda);
                let weight = select(sizes.sees(first_query + row_of(index), key), weight, 0.0f32);
                let kept = dropped(mask, weight, dropout_keys[half], head * sizes.keys + key);
                scores[index] = kept;
                pulls[index] = (kept * pulls[index] - weight * means[half]) * scale;
                if comptime!(tiling.is_relative) {
                    band[own_band + shifted(index, tiling)] = E::cast_from(pulls[index]);
                }
            }
            let at = own * score_pitch + block * SIDE;
            store(&scores, weights.as_mut_slice(), at, score_pitch, SIDE, tiling.on_tensor_cores);
            store(&pulls, slopes.as_mut_slice(), at, score_pitch, SIDE, tiling.on_tensor_cores);
        }
        sync_plane();
        for block in 0..blocks {
            multiply(
                &mut through_content,
                slopes.as_slice(),
                own * score_pitch + block * SIDE,
                keys,
                block * comptime!(SIDE * head_pitch),
                comptime!(tiling.mixing(straight(score_pitch), SIDE)),
            );
        }
        if comptime!(tiling.is_relative) {
            for block in 0..band_blocks(blocks) {
                multiply(
                    &mut through_position,
                    band.as_slice(),
                    own * band_pitch + block * SIDE,
                    distances,
                    own_distances + block * comptime!(SIDE * head_pitch),
                    comptime!(tiling.mixing(straight(band_pitch), SIDE)),
                );
            }
        }
        sync_cube();

        // Even warps sum for 16 keys, and odd ones for their values.
        let (block, part) = (warp / 2, warp % 2);
        let tile = ((2 * pair + part) * sizes.padded_keys + first_key) / SIDE + block;
        let mut sums =
            fetch(&gradients.carried, tile, top > 0 && first_key < sizes.reach(top), depth);
        let across = comptime!(tiling.mixing(transposed(score_pitch), SIDE));
        for other in range_stepped(0usize, rows, SIDE) {
            if block < blocks_reached(&sizes, top + other, first_key, tiling) {
                let at = other * score_pitch + block * SIDE;
                if part == 0 {
                    multiply(
                        &mut sums,
                        slopes.as_slice(),
                        at,
                        content_queries,
                        other * head_pitch,
                        across,
                    );
                } else {
                    multiply(
                        &mut sums,
                        weights.as_slice(),
                        at,
                        incoming.as_slice(),
                        other * head_pitch,
                        across,
                    );
                }
            }
        }
        if top + rows < sizes.queries {
            keep(&sums, &mut gradients.carried, tile, depth);
        } else {
            #[unroll]
            for half in 0..2usize {
                let (key, start) =
                    (first_key + block * SIDE + row_in(half), part * width + head * tiling.head);
                if key < remembered {
                    let at = (sequence * remembered + key) * pitches.memory + start;
                    write_row(&sums, &mut gradients.memory, at, half, tiling);
                } else if key < sizes.keys {
                    let at = (sizes.first_row + key - remembered) * pitches.qkv + width + start;
                    write_row(&sums, &mut gradients.qkv, at, half, tiling);
                }
            }
        }

        if comptime!(tiling.is_relative) {
            add_positions(
                band.as_slice(),
                position_queries,
                &mut gradients.positions,
                &sizes,
                top,
                first_key,
                tiling,
            );
        }
        sync_cube();
    }

    if comptime!(tiling.is_relative) {
        let warps_of_lane = (sizes.queries + rows - 1) / rows * warps;
        let term = sequence * warps_of_lane + first_query / SIDE;
        add_rows(
            &through_content,
            &mut exchange,
            &mut gradients.biases,
            term * pitches.single + head * tiling.head,
            tiling,
        );
        let term = term + sizes.lanes * warps_of_lane;
        add_rows(
            &through_position,
            &mut exchange,
            &mut gradients.biases,
            term * pitches.single + head * tiling.head,
            tiling,
        );
        #[unroll]
        for index in 0..comptime!(depth / 2) {
            through_content[index] += through_position[index];
        }
    }
    #[unroll]
    for half in 0..2usize {
        let query = first_query + row_in(half);
        if query < sizes.queries {
            let at = (sizes.first_row + query) * pitches.qkv + head * tiling.head;
            write_row(&through_content, &mut gradients.qkv, at, half, tiling);
        }
    }
}

/// Writes this unit's part of one of its two rows, without the head's padding.
#[cube]
fn write_row<E: Float>(
    sums: &Array<f32>,
    to: &mut [E],
    at: usize,
    #[comptime] half: usize,
    #[comptime] tiling: Tiling,
) {
    #[unroll]
    for column in 0..comptime!(tiling.depth / 4) {
        let index = comptime!(column / 2 * 4 + 2 * half + column % 2);
        if column_of(index) < tiling.head {
            to[at + column_of(index)] = E::cast_from(sums[index]);
        }
    }
}

/// Writes the sum of a tile's rows.
#[cube]
fn add_rows(
    sums: &Array<f32>,
    exchange: &mut Exchange,
    to: &mut [f32],
    at: usize,
    #[comptime] tiling: Tiling,
) {
    let mut total = zeros(tiling.depth);
    #[unroll]
    for column in 0..comptime!(tiling.depth / 4) {
        let index = comptime!(column / 2 * 4 + column % 2);
        total[index] = exchange.sum(sums[index] + sums[comptime!(index + 2)], 2u32, 5u32);
    }
    if row_in(0usize) == 0 {
        write_row(&total, to, at, 0usize, tiling);
    }
}
