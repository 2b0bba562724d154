//! Relative attention, one head of one lane and one block of queries at a time.
//!
//! A block's scores stay in cache and cover only the keys that its queries see. Nothing but the
//! inputs is kept for the backward pass, which makes the scores again.

mod backward;
mod head;

use std::ops::Range;

use burn::tensor::Tensor;
use rayon::prelude::*;

use self::head::{Head, Scores, Sparse};
use super::buffer::Buffer;
use super::dropout::RowMask;
use super::matmul::{Right, Source, Word, Write, multiply};
use super::matrix::{Matrix, MatrixMut, ranges};
use super::node::{Node, Port, Values};
use super::parameter::Parameter;
use super::rows::copy;
use super::simd::{Element, LANES, Vector, steps, vectorized};
use crate::{Dropout, Pass, RelativeAttention};

const BLOCK_QUERIES: usize = 48;

#[derive(Clone, Copy)]
struct Sizes {
    lanes: usize,
    heads: usize,
    /// The width of one head.
    h: usize,
    queries: usize,
    remembered: usize,
    window: usize,
}

/// Queries that are scored together, and the keys and rows of `positions` that any of them needs.
/// Both start at a whole vector.
struct Block {
    queries: Range<usize>,
    keys: Range<usize>,
    positions: Range<usize>,
}

impl Sizes {
    fn keys(&self) -> usize {
        self.remembered + self.queries
    }

    /// The length of a row of scores: an odd number of vectors, which spreads rows over the cache.
    fn padded_keys(&self) -> usize {
        (self.keys().div_ceil(LANES) | 1) * LANES
    }

    fn padded_h(&self) -> usize {
        self.h.next_multiple_of(LANES)
    }

    /// The columns of `head` in the `part`-th of several matrices that stand side by side.
    fn columns(&self, part: usize, head: usize) -> Range<usize> {
        let start = (part * self.heads + head) * self.h;
        start..start + self.h
    }

    #[inline(always)]
    fn visible_keys(&self, query: usize) -> Range<usize> {
        let end = self.remembered + query + 1;
        end.saturating_sub(self.window)..end
    }

    /// The rows of `positions` for [`Self::visible_keys`]; the last is distance 0.
    #[inline(always)]
    fn visible_positions(&self, query: usize) -> Range<usize> {
        self.keys() - self.visible_keys(query).len()..self.keys()
    }

    fn blocks(&self) -> impl Iterator<Item = Block> {
        let size = self.queries.div_ceil(self.queries.div_ceil(BLOCK_QUERIES)).next_multiple_of(6);
        ranges(self.queries, size).map(|queries| Block {
            keys: self.visible_keys(queries.start).start / LANES * LANES
                ..self.remembered + queries.end,
            positions: self.visible_positions(queries.end - 1).start / LANES * LANES..self.keys(),
            queries,
        })
    }
}

struct Inputs {
    sizes: Sizes,
    qkv: (Values, Port),
    memory: Option<(Values, Port)>,
    positions: (Values, Port),
    /// Content, then position.
    biases: [Parameter; 2],
    dropout: Option<Dropout>,
}

impl Inputs {
    /// Each head's positions, packed as `side` says.
    fn packed_positions<'a, T: Element>(
        &'a self,
        side: fn(Matrix<'a, T>) -> Source<'a, T>,
    ) -> Vec<Right> {
        let (all, sizes) = (self.positions.0.matrix::<T>(), self.sizes);
        (0..sizes.heads)
            .into_par_iter()
            .map(|head| {
                Right::new(side(all.block(0..all.rows, sizes.columns(0, head))), Word::of::<T>())
            })
            .collect()
    }

    fn mask(&self, lane: usize, query: usize) -> RowMask {
        RowMask::new(&self.dropout, lane * self.sizes.queries + query)
    }
}

pub(crate) fn relative_attention<T: Element>(
    qkv: Tensor<3>,
    attention: RelativeAttention,
    pass: &Pass,
) -> Tensor<2> {
    let ([lanes, queries, _], [keys, width]) = (qkv.dims(), attention.positions.dims());
    let (heads, window) = (attention.heads, attention.window.unwrap_or(keys));
    let mut node = Node::new(pass);
    let inputs = Inputs {
        sizes: Sizes {
            lanes,
            heads,
            h: width / heads,
            queries,
            remembered: keys - queries,
            window,
        },
        qkv: node.input(qkv),
        memory: attention.memory.map(|memory| node.input(memory)),
        positions: node.input(attention.positions),
        biases: [attention.content_bias, attention.position_bias]
            .map(|bias| Parameter::new(&mut node, bias)),
        dropout: attention.dropout,
    };
    let output = forward::<T>(&inputs).into_tensor([lanes * queries, width]);
    node.finish(output, move |upstream, outgoing| {
        backward::backward::<T>(&inputs, upstream.matrix(), outgoing)
    })
}

fn forward<T: Element>(inputs: &Inputs) -> Buffer<T> {
    let sizes = inputs.sizes;
    let (h, padded_h) = (sizes.h, sizes.padded_h());
    let positions = inputs.packed_positions::<T>(Source::Rows);
    let mut output = Buffer::<T>::dirty(sizes.lanes * sizes.queries * sizes.heads * h);
    let tiles = MatrixMut::new(&mut output, sizes.heads * h).into_tiles(sizes.queries, h);
    tiles.into_par_iter().for_each(|mut tile| {
        let (lane, index) = (tile.rows.start / sizes.queries, tile.columns.start / h);
        let head = Head::<T>::gather(inputs, lane, index);
        let values = Right::new(Source::Columns(head.values()), Word::of::<T>());
        let (mut scores, mut weights) = (Scores::new(sizes), Sparse::<T>::new(sizes));
        let mut mixed = Buffer::<f32>::dirty(BLOCK_QUERIES * padded_h);

        for block in sizes.blocks() {
            scores.compute(&head, &positions[index], &block);
            for (row, query) in block.queries.clone().enumerate() {
                let (visible, mask) = (sizes.visible_keys(query), inputs.mask(lane, query));
                let first_column = index * sizes.keys() + visible.start;
                let (exponentials, inverse_sum) = scores.row(row, visible.len());
                let weights = weights.row(row, &block.keys, visible);
                vectorized!(|V| for i in steps(weights.len()) {
                    let weight = V::load(&exponentials[i..]) * V::splat(inverse_sum);
                    mask.apply(weight, first_column + i).store(&mut weights[i..]);
                });
            }
            let rows = block.queries.len();
            let mut mixed = MatrixMut::new(&mut mixed, padded_h).into_block(0..rows, 0..padded_h);
            let values = values.whole().depth_range(block.keys.clone());
            multiply(
                &weights.left(rows, &block.keys),
                values,
                &mut mixed.block(0..rows, 0..h),
                Write::Replace,
            );
            vectorized!(|V| for (row, query) in block.queries.clone().enumerate() {
                copy::<V, f32, T>(mixed.row(row), tile.values.row(query));
            });
        }
    });
    output
}
