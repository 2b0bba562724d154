//! Both kinds of attention, one head of one lane and one block of queries at a time.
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
use crate::{Attention, Dropout, Pass, RelativeAttention};

const BLOCK_QUERIES: usize = 48;

/// Of one lane, which is a sequence of packed attention.
#[derive(Clone, Copy)]
struct Sizes {
    heads: usize,
    /// The width of one head.
    h: usize,
    queries: usize,
    remembered: usize,
    window: usize,
    is_causal: bool,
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
        let end = if self.is_causal { self.remembered + query + 1 } else { self.keys() };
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
                ..self.visible_keys(queries.end - 1).end,
            positions: self.visible_positions(queries.end - 1).start / LANES * LANES..self.keys(),
            queries,
        })
    }
}

struct Inputs {
    /// Of the longest lane.
    sizes: Sizes,
    /// The first row of each lane, then the number of rows.
    starts: Vec<usize>,
    qkv: (Values, Port),
    memory: Option<(Values, Port)>,
    relative: Option<Relative>,
    dropout: Option<Dropout>,
}

struct Relative {
    positions: (Values, Port),
    /// Content, then position.
    biases: [Parameter; 2],
}

impl Inputs {
    fn lanes(&self) -> usize {
        self.starts.len() - 1
    }

    fn rows(&self, lane: usize) -> Range<usize> {
        self.starts[lane]..self.starts[lane + 1]
    }

    fn sizes_of(&self, lane: usize) -> Sizes {
        Sizes { queries: self.rows(lane).len(), ..self.sizes }
    }

    /// Each head's positions, packed as `side` says; none for packed attention.
    fn packed_positions<'a, T: Element>(
        &'a self,
        side: fn(Matrix<'a, T>) -> Source<'a, T>,
    ) -> Vec<Right> {
        let Some(relative) = &self.relative else { return Vec::new() };
        let (all, sizes) = (relative.positions.0.matrix::<T>(), self.sizes);
        (0..sizes.heads)
            .into_par_iter()
            .map(|head| {
                Right::new(side(all.block(0..all.rows, sizes.columns(0, head))), Word::of::<T>())
            })
            .collect()
    }

    fn mask(&self, lane: usize, query: usize) -> RowMask {
        RowMask::new(&self.dropout, self.starts[lane] + query)
    }

    fn attend<T: Element>(self, node: Node) -> Tensor<2> {
        let shape = [self.starts[self.lanes()], self.sizes.heads * self.sizes.h];
        node.finish(forward::<T>(&self).into_tensor(shape), move |upstream, outgoing| {
            backward::backward::<T>(&self, upstream.matrix(), outgoing)
        })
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
            heads,
            h: width / heads,
            queries,
            remembered: keys - queries,
            window,
            is_causal: true,
        },
        starts: (0..=lanes).map(|lane| lane * queries).collect(),
        qkv: node.input(qkv),
        memory: attention.memory.map(|memory| node.input(memory)),
        relative: Some(Relative {
            positions: node.input(attention.positions),
            biases: [attention.content_bias, attention.position_bias]
                .map(|bias| Parameter::new(&mut node, bias)),
        }),
        dropout: attention.dropout,
    };
    inputs.attend::<T>(node)
}

pub(crate) fn packed_attention<T: Element>(
    qkv: Tensor<2>,
    attention: Attention,
    pass: &Pass,
) -> Tensor<2> {
    let (heads, queries, mut node) = (attention.heads, attention.longest(), Node::new(pass));
    let (h, remembered) = (qkv.dims()[1] / 3 / heads, attention.remembered());
    let inputs = Inputs {
        sizes: Sizes {
            heads,
            h,
            queries,
            remembered,
            window: remembered + queries,
            is_causal: attention.is_causal,
        },
        starts: attention.starts.iter().map(|&start| start as usize).collect(),
        qkv: node.input(qkv),
        memory: attention.memory.map(|memory| node.input(memory)),
        relative: None,
        dropout: attention.dropout,
    };
    inputs.attend::<T>(node)
}

fn forward<T: Element>(inputs: &Inputs) -> Buffer<T> {
    let sizes = inputs.sizes;
    let (h, padded_h) = (sizes.h, sizes.padded_h());
    let positions = inputs.packed_positions::<T>(Source::Rows);
    let mut output = Buffer::<T>::dirty(inputs.starts[inputs.lanes()] * sizes.heads * h);
    let tiles = MatrixMut::new(&mut output, sizes.heads * h).into_uneven_tiles(&inputs.starts, h);
    tiles.into_par_iter().enumerate().for_each(|(pair, mut tile)| {
        let (lane, index) = (pair / sizes.heads, pair % sizes.heads);
        let sizes = inputs.sizes_of(lane);
        let head = Head::<T>::gather(inputs, lane, index);
        let values = Right::new(Source::Columns(head.values()), Word::of::<T>());
        let (mut scores, mut weights) = (Scores::new(sizes), Sparse::<T>::new(sizes));
        let mut mixed = Buffer::<f32>::dirty(BLOCK_QUERIES * padded_h);

        for block in sizes.blocks() {
            scores.compute(&head, positions.get(index), &block);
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
