//! The forward pass: a cube takes some queries of one head through the keys, a tile at a time, with
//! a running softmax.

use cubecl::prelude::*;

use super::heads::{Starts, await_stages, new_stage, stage};
use super::plan::{Pitches, Sizes, Tiling};
use super::tile::{
    SIDE, column_of, half_of, lane, multiply, row_in, row_of, store, straight, zeros,
};
use crate::gpu::cross_entropy::LOWEST;
use crate::gpu::dropout::{Mask, dropped, row_key};
use crate::gpu::warp::{Exchange, WARP, exp};

/// Where, among a warp's scores by distance, its sum `index` of a tile of keys finds its own.
#[cube]
pub(super) fn shifted(#[comptime] index: usize, #[comptime] tiling: Tiling) -> usize {
    row_of(index) * comptime!(tiling.band_pitch() - 1) + column_of(index) + comptime!(SIDE - 1)
}

/// The dropout keys of this unit's two queries.
#[cube]
pub(super) fn query_keys(mask: &Mask, sizes: &Sizes, first: usize) -> Array<u32> {
    let mut keys = Array::new(2usize);
    #[unroll]
    for half in 0..2usize {
        let query = min(first + row_in(half), sizes.queries - 1);
        keys[half] = row_key(mask, sizes.first_row + query);
    }
    keys
}

/// `log_sums` gets the logarithm of each softmax's sum, `[pairs, padded_queries]`.
#[cube(launch_unchecked)]
pub(super) fn attend<E: Float>(
    heads: &[E],
    starts: &Starts,
    mask: &Mask,
    output: &mut [E],
    log_sums: &mut [f32],
    sizes: Sizes,
    pitches: Pitches,
    #[comptime] tiling: Tiling,
    #[define(E)] _element: ElemType,
) {
    let (rows, span, depth) = comptime!((tiling.queries(), tiling.keys(), tiling.depth));
    let (head_pitch, band_pitch) = comptime!((tiling.head_pitch(), tiling.band_pitch()));
    let scale = comptime!((tiling.head as f32).sqrt().recip());
    let turns = (sizes.queries + rows - 1) / rows;
    let (pair, top) = (CUBE_POS / turns, CUBE_POS % turns * rows);
    let sizes = sizes.of_lane(starts, min(pair / sizes.heads, sizes.lanes - 1));
    if pair >= sizes.lanes * sizes.heads || top >= sizes.queries {
        terminate!();
    }
    let (head, own) = (pair % sizes.heads, UNIT_POS as usize / WARP * SIDE);
    let first_query = top + own;

    let mut exchange = Exchange::new(comptime!(tiling.units()), tiling.is_cuda);
    let mut content_stage = new_stage::<E>(rows, tiling);
    let (position_rows, distance_rows) =
        comptime!((tiling.if_relative(rows), tiling.if_relative(rows + span)));
    let mut position_stage = new_stage::<E>(position_rows, tiling);
    let mut key_stage = new_stage::<E>(span, tiling);
    let mut value_stage = new_stage::<E>(span, tiling);
    let mut distance_stage = new_stage::<E>(distance_rows, tiling);
    // Scores by distance, and then the attention weights.
    let mut band = Shared::<[E]>::new_aligned_slice(comptime!(rows * band_pitch), 16usize);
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

    let dropout_keys = query_keys(mask, &sizes, first_query);
    let mut mixed = zeros(depth);
    let mut most = Array::<f32>::new(2usize);
    let mut sums = zeros(4usize);
    most[0] = LOWEST;
    most[1] = LOWEST;
    let oldest = max(sizes.reach(top + 1), sizes.window) - sizes.window;
    for first_key in range_stepped(oldest / span * span, sizes.reach(top + rows), span) {
        sync_cube();
        let keys =
            stage(heads, sizes.keys_of(pair) + first_key, key_stage.as_mut_slice(), span, tiling);
        let values = stage(
            heads,
            sizes.values_of(pair) + first_key,
            value_stage.as_mut_slice(),
            span,
            tiling,
        );
        let farthest = sizes.positions_of(head) + sizes.padded_queries - rows - top + first_key;
        let distances =
            stage(heads, farthest, distance_stage.as_mut_slice(), distance_rows, tiling);
        await_stages(tiling);

        // Elsewhere, a warp's barriers are the whole cube's, so none may skip them.
        let mut has_work = true;
        if comptime!(tiling.is_cuda) {
            has_work = first_query < sizes.queries && first_key < sizes.reach(first_query + SIDE);
        }
        if has_work {
            if comptime!(tiling.is_relative) {
                let mut by_distance = zeros(comptime!(span + SIDE));
                multiply(
                    &mut by_distance,
                    position_queries,
                    own * head_pitch,
                    distances,
                    (rows - SIDE - own) * head_pitch,
                    comptime!(tiling.scoring(span + SIDE)),
                );
                store(
                    &by_distance,
                    band.as_mut_slice(),
                    own * band_pitch,
                    band_pitch,
                    comptime!(span + SIDE),
                    tiling.on_tensor_cores,
                );
            }
            let mut scores = zeros(span);
            multiply(
                &mut scores,
                content_queries,
                own * head_pitch,
                keys,
                0usize,
                comptime!(tiling.scoring(span)),
            );
            sync_plane();

            let mut new_most = Array::<f32>::new(2usize);
            new_most[0] = most[0];
            new_most[1] = most[1];
            #[unroll]
            for index in 0..comptime!(span / 2) {
                let half = comptime!(half_of(index));
                let mut score = scores[index];
                if comptime!(tiling.is_relative) {
                    score += f32::cast_from(band[own * band_pitch + shifted(index, tiling)]);
                }
                let is_seen = sizes.sees(first_query + row_of(index), first_key + column_of(index));
                scores[index] = select(is_seen, score * scale, LOWEST);
                new_most[half] = max(new_most[half], scores[index]);
            }
            // A query that has seen no key yet gathers rubbish, which its first real score fades to zero.
            let mut fading = Array::<f32>::new(2usize);
            #[unroll]
            for half in 0..2usize {
                let highest = exchange.max(new_most[half], 2u32);
                fading[half] = exp(most[half] - highest, tiling.is_cuda);
                most[half] = highest;
                sums[half] *= fading[half];
            }
            #[unroll]
            for index in 0..comptime!(span / 2) {
                let half = comptime!(half_of(index));
                let weight = exp(scores[index] - most[half], tiling.is_cuda);
                sums[half] += weight;
                scores[index] = dropped(
                    mask,
                    weight,
                    dropout_keys[half],
                    head * sizes.keys + first_key + column_of(index),
                );
            }
            #[unroll]
            for index in 0..comptime!(depth / 2) {
                mixed[index] *= fading[comptime!(half_of(index))];
            }
            sync_plane();
            store(
                &scores,
                band.as_mut_slice(),
                own * band_pitch,
                band_pitch,
                span,
                tiling.on_tensor_cores,
            );
            sync_plane();
            multiply(
                &mut mixed,
                band.as_slice(),
                own * band_pitch,
                values,
                0usize,
                comptime!(tiling.mixing(straight(band_pitch), span)),
            );
        }
    }

    #[unroll]
    for half in 0..2usize {
        let (sum, query) = (exchange.sum(sums[half], 0u32, 2u32), first_query + row_in(half));
        sums[half] = 1.0f32 / sum;
        if query < sizes.queries && lane().is_multiple_of(4) {
            log_sums[pair * sizes.padded_queries + query] = most[half] + sum.ln();
        }
    }
    #[unroll]
    for index in 0..comptime!(depth / 2) {
        let (query, column) = (first_query + row_of(index), column_of(index));
        if query < sizes.queries && column < tiling.head {
            let at = (sizes.first_row + query) * pitches.single + head * tiling.head + column;
            output[at] = E::cast_from(mixed[index] * sums[comptime!(half_of(index))]);
        }
    }
}
