//! The gradients of attention.

use std::ops::Range;

use rayon::prelude::*;

use super::head::{Dense, Head, Padded, Scores, Sparse};
use super::{BLOCK_QUERIES, Block, Inputs, Sizes};
use crate::cpu::buffer::Buffer;
use crate::cpu::matmul::{Left, Right, Source, Word, Write, multiply, pack_rows};
use crate::cpu::matrix::{Matrix, MatrixMut};
use crate::cpu::node::Outgoing;
use crate::cpu::rows::{add_all, copy};
use crate::cpu::simd::{Element, Vector, steps, vectorized};

/// The gradient of a head's keys, values or positions, as `[h, keys]`. Summing it this way round
/// transposes only the narrow operand of each product, and not the block of scores.
struct Transposed {
    sums: Buffer<f32>,
    sizes: Sizes,
}

impl Transposed {
    fn new(sizes: Sizes) -> Self {
        Self { sums: Buffer::zeroed(sizes.h * sizes.padded_keys()), sizes }
    }

    /// Adds `narrowᵀ · wide` over a block's queries to `columns`.
    fn add<T: Element>(
        &mut self,
        narrow: &Padded<T>,
        wide: &Sparse<T>,
        block: &Block,
        columns: &Range<usize>,
    ) {
        let word = Word::of::<T>();
        let left =
            Left::new(Source::Columns(narrow.matrix().row_range(block.queries.clone())), word);
        let right =
            Right::new(Source::Columns(wide.matrix(block.queries.len(), columns.clone())), word);
        let all = MatrixMut::new(&mut self.sums, self.sizes.padded_keys());
        multiply(
            &left,
            right.whole(),
            &mut all.into_block(0..self.sizes.h, columns.clone()),
            Write::Add,
        );
    }

    /// Writes a row for each key to `parts`, one after another.
    fn write<'a, T: Element>(&self, parts: impl IntoIterator<Item = MatrixMut<'a, T>>) {
        let (keys, stride) = (self.sizes.padded_keys(), self.sizes.padded_h());
        let mut by_key = Buffer::dirty(keys * stride);
        pack_rows(
            Source::Columns(Matrix::new(&self.sums, keys)),
            Word::Single,
            &mut by_key,
            stride,
        );
        let mut rows = by_key.chunks_exact(stride);
        for mut part in parts {
            vectorized!(|V| for (row, from) in (0..part.rows).zip(&mut rows) {
                copy::<V, f32, T>(from, part.row(row));
            });
        }
    }
}

/// Where the gradients of one head of one lane go.
struct Destination<'a, T> {
    lane: usize,
    qkv: [MatrixMut<'a, T>; 3],
    memory: Option<[MatrixMut<'a, T>; 2]>,
}

/// For each lane and head, its block in each of `PARTS` matrices that stand side by side.
fn by_head<'a, T, const PARTS: usize>(
    values: &'a mut [T],
    starts: &[usize],
    sizes: Sizes,
) -> Vec<[MatrixMut<'a, T>; PARTS]> {
    let all = MatrixMut::new(values, PARTS * sizes.heads * sizes.h);
    let mut tiles: Vec<_> =
        all.into_uneven_tiles(starts, sizes.h).into_iter().map(|tile| Some(tile.values)).collect();
    (0..tiles.len() / PARTS)
        .map(|index| {
            let (lane, head) = (index / sizes.heads, index % sizes.heads);
            std::array::from_fn(|part| {
                tiles[(lane * PARTS + part) * sizes.heads + head]
                    .take()
                    .expect("each tile is taken once")
            })
        })
        .collect()
}

/// Gradients of one head that are summed over lanes.
struct Shared {
    positions: Transposed,
    biases: [Buffer<f32>; 2],
}

pub(super) fn backward<T: Element>(inputs: &Inputs, upstream: Matrix<T>, outgoing: &mut Outgoing) {
    let sizes = inputs.sizes;
    let mut for_qkv = Buffer::<T>::dirty(inputs.qkv.0.shape().num_elements());
    let mut for_memory =
        inputs.memory.as_ref().map(|(memory, _)| Buffer::<T>::dirty(memory.shape().num_elements()));

    // A task is one head of a few lanes: enough tasks for many threads, few sums left to add.
    let task_lanes = (inputs.lanes() * sizes.heads).div_ceil(64);
    let mut tasks: Vec<Vec<Destination<T>>> = Vec::new();
    tasks.resize_with(inputs.lanes().div_ceil(task_lanes) * sizes.heads, Vec::new);
    let memory_starts: Vec<_> = (0..=inputs.lanes()).map(|lane| lane * sizes.remembered).collect();
    let mut memory = for_memory.iter_mut().flat_map(|all| by_head(all, &memory_starts, sizes));
    for (index, qkv) in by_head(&mut for_qkv, &inputs.starts, sizes).into_iter().enumerate() {
        let (lane, head) = (index / sizes.heads, index % sizes.heads);
        tasks[lane / task_lanes * sizes.heads + head].push(Destination {
            lane,
            qkv,
            memory: memory.next(),
        });
    }
    drop(memory);

    let (to_score, to_mix) =
        (inputs.packed_positions::<T>(Source::Rows), inputs.packed_positions::<T>(Source::Columns));
    let shared: Vec<Shared> = (tasks.into_par_iter().enumerate())
        .map(|(task, lanes)| {
            let head = task % sizes.heads;
            let biases = [(); 2].map(|()| Buffer::zeroed(sizes.padded_h()));
            let mut shared = Shared { positions: Transposed::new(sizes), biases };
            for destination in lanes {
                one_head(
                    inputs,
                    upstream,
                    head,
                    to_score.get(head).zip(to_mix.get(head)),
                    destination,
                    &mut shared,
                );
            }
            shared
        })
        .collect();
    outgoing.set(inputs.qkv.1, for_qkv, inputs.qkv.0.shape());
    if let (Some((memory, port)), Some(gradient)) = (&inputs.memory, for_memory) {
        outgoing.set(*port, gradient, memory.shape());
    }

    let Some(relative) = &inputs.relative else { return };
    let of_head = |head: usize| shared.iter().skip(head).step_by(sizes.heads);

    let mut for_positions = Buffer::<T>::dirty(relative.positions.0.shape().num_elements());
    let tiles =
        MatrixMut::new(&mut for_positions, sizes.heads * sizes.h).into_tiles(sizes.keys(), sizes.h);
    tiles.into_par_iter().enumerate().for_each(|(head, tile)| {
        let mut total = Transposed::new(sizes);
        add_all(of_head(head).map(|shared| &*shared.positions.sums), &mut total.sums);
        total.write([tile.values]);
    });
    for (which, bias) in relative.biases.iter().enumerate() {
        bias.add_gradient(outgoing, |sum| {
            for (head, sum) in sum.chunks_mut(sizes.h).enumerate() {
                add_all(of_head(head).map(|shared| &shared.biases[which][..sizes.h]), sum);
            }
        });
    }
    outgoing.set(relative.positions.1, for_positions, relative.positions.0.shape());
}

fn one_head<T: Element>(
    inputs: &Inputs,
    upstream: Matrix<T>,
    index: usize,
    positions: Option<(&Right, &Right)>,
    Destination { lane, qkv: [mut for_q, for_k, for_v], memory }: Destination<T>,
    shared: &mut Shared,
) {
    let (sizes, word) = (inputs.sizes_of(lane), Word::of::<T>());
    let (positions_to_score, positions_to_mix) = positions.unzip();
    let (h, padded_h) = (sizes.h, sizes.padded_h());
    let head = Head::<T>::gather(inputs, lane, index);
    let upstream =
        Padded::gather(&[upstream.block(inputs.rows(lane), sizes.columns(0, index))], sizes);
    let values = Right::new(Source::Rows(head.values()), word);
    let keys_to_mix = Right::new(Source::Columns(head.keys()), word);

    let (mut scores, mut for_weights) = (Scores::new(sizes), Dense::new(sizes));
    // The weights after dropout, and the gradient of the scores laid out by key and by position.
    let [mut weights, mut by_key, mut by_position] = [(); 3].map(|()| Sparse::<T>::new(sizes));
    let [mut for_keys, mut for_values] = [(); 2].map(|()| Transposed::new(sizes));
    let mut for_queries = [(); 2].map(|()| Buffer::<f32>::zeroed(BLOCK_QUERIES * padded_h));

    for block in sizes.blocks() {
        let rows = block.queries.len();
        scores.compute(&head, positions_to_score, &block);
        for_weights.multiply(&upstream.left(block.queries.clone()), rows, &values, &block.keys);
        for (row, query) in block.queries.clone().enumerate() {
            let (visible, mask) = (sizes.visible_keys(query), inputs.mask(lane, query));
            let (len, first_column) = (visible.len(), index * sizes.keys() + visible.start);
            let (exponentials, inverse_sum) = scores.row(row, len);
            let for_weights = for_weights.row(row, visible.clone());
            let weights = weights.row(row, &block.keys, visible.clone());
            let by_key = by_key.row(row, &block.keys, visible);
            let by_position =
                by_position.row(row, &block.positions, sizes.visible_positions(query));
            vectorized!(|V| {
                let mut mean = V::zero();
                for i in steps(len) {
                    let probability = V::load(&exponentials[i..]) * V::splat(inverse_sum);
                    let weight = mask.apply(probability, first_column + i);
                    weight.store(&mut weights[i..]);
                    let term = weight * V::load(&for_weights[i..]).first(len - i, 0.0);
                    term.store(&mut for_weights[i..]);
                    mean = mean + term;
                }
                let factor = V::splat(-mean.sum() * inverse_sum);
                for i in steps(len) {
                    let gradient =
                        V::load(&exponentials[i..]).mul_add(factor, V::load(&for_weights[i..]));
                    gradient.store(&mut by_key[i..]);
                    gradient.store(&mut by_position[i..]);
                }
            });
        }

        for_values.add(&upstream, &weights, &block, &block.keys);
        for_keys.add(&head.queries[0], &by_key, &block, &block.keys);
        if let Some(queries) = head.queries.get(1) {
            shared.positions.add(queries, &by_position, &block, &block.positions);
        }
        let paths = [
            (&by_key, Some(&keys_to_mix), &block.keys),
            (&by_position, positions_to_mix, &block.positions),
        ];
        for ((scores, mixed, columns), out) in paths.into_iter().zip(&mut for_queries) {
            let Some(mixed) = mixed else { continue };
            let mut out = MatrixMut::new(out, padded_h).into_block(0..rows, 0..h);
            multiply(
                &scores.left(rows, columns),
                mixed.whole().depth_range(columns.clone()),
                &mut out,
                Write::Replace,
            );
        }
        let scale = (h as f32).sqrt().recip();
        vectorized!(|V| for (row, query) in block.queries.clone().enumerate() {
            for i in steps(h) {
                let mut total = V::zero();
                for (path, bias) in for_queries.iter().zip(&mut shared.biases) {
                    let gradient = V::load(&path[row * padded_h + i..]) * V::splat(scale);
                    gradient.add_to(&mut bias[i..]);
                    total = total + gradient;
                }
                total.store(&mut for_q.row(query)[i..]);
            }
        });
    }

    let [remembered_k, remembered_v] = memory.map_or([None, None], |parts| parts.map(Some));
    for_keys.write(remembered_k.into_iter().chain([for_k]));
    for_values.write(remembered_v.into_iter().chain([for_v]));
}
