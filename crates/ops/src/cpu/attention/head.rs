//! One head of one lane: its inputs, gathered, and its scores.

use std::ops::Range;

use super::{BLOCK_QUERIES, Block, Inputs, Sizes};
use crate::cpu::buffer::Buffer;
use crate::cpu::matmul::{Left, Right, Source, Word, Write, multiply};
use crate::cpu::matrix::{Matrix, MatrixMut, ROWS_AHEAD};
use crate::cpu::rows::copy;
use crate::cpu::simd::{Element, LANES, Vector, steps, vectorized};

#[inline(always)]
fn prefetch_ahead<T>(head: &Matrix<T>, row: usize) {
    for column in steps(head.columns + LANES) {
        head.prefetch(row + ROWS_AHEAD, column);
    }
}

/// Rows of one head's width, padded with zeros to whole vectors.
pub(super) struct Padded<T> {
    values: Buffer<T>,
    h: usize,
    stride: usize,
}

impl<T: Element> Padded<T> {
    fn new(rows: usize, sizes: Sizes) -> Self {
        let stride = sizes.padded_h();
        Self { values: Buffer::dirty(rows * stride), h: sizes.h, stride }
    }

    /// The rows of all `parts`, one after another.
    pub(super) fn gather(parts: &[Matrix<T>], sizes: Sizes) -> Self {
        let mut padded = Self::new(parts.iter().map(|part| part.rows).sum(), sizes);
        let mut rows = padded.values.chunks_exact_mut(padded.stride);
        vectorized!(|V| for part in parts {
            for (row, to) in (0..part.rows).zip(&mut rows) {
                prefetch_ahead(part, row);
                copy::<V, T, T>(part.row(row), to);
            }
        });
        padded
    }

    /// `(queries + bias) / √h`.
    fn biased(queries: Matrix<T>, bias: &[f32], sizes: Sizes) -> Self {
        let mut padded = Self::new(queries.rows, sizes);
        let scale = (sizes.h as f32).sqrt().recip();
        vectorized!(
            |V| for (row, to) in padded.values.chunks_exact_mut(padded.stride).enumerate() {
                prefetch_ahead(&queries, row);
                for i in steps(bias.len()) {
                    ((V::load(&queries.row(row)[i..]) + V::load(&bias[i..])) * V::splat(scale))
                        .store(&mut to[i..]);
                }
            }
        );
        padded
    }

    pub(super) fn matrix(&self) -> Matrix<'_, T> {
        let all = Matrix::new(&self.values, self.stride);
        all.block(0..all.rows, 0..self.h)
    }

    /// `rows` as a left operand. The padding completes an odd last word, which saves a copy.
    pub(super) fn left(&self, rows: Range<usize>) -> Left<'_> {
        let word = Word::of::<T>();
        let columns = 0..self.h.next_multiple_of(word.values());
        Left::new(Source::Rows(Matrix::new(&self.values, self.stride).block(rows, columns)), word)
    }
}

pub(super) struct Head<T> {
    /// Divided by `√h`. Relative attention has them with the content bias, then the position bias.
    pub(super) queries: Vec<Padded<T>>,
    keys: Padded<T>,
    values: Padded<T>,
    packed_keys: Right,
}

impl<T: Element> Head<T> {
    pub(super) fn gather(inputs: &Inputs, lane: usize, head: usize) -> Self {
        let sizes = inputs.sizes_of(lane);
        let of_lane = |rows: usize| lane * rows..(lane + 1) * rows;
        let segment =
            |part| inputs.qkv.0.matrix::<T>().block(inputs.rows(lane), sizes.columns(part, head));
        let [keys, values] = [0, 1].map(|part| match &inputs.memory {
            Some((memory, _)) => {
                let memory =
                    memory.matrix().block(of_lane(sizes.remembered), sizes.columns(part, head));
                Padded::gather(&[memory, segment(part + 1)], sizes)
            }
            None => Padded::gather(&[segment(part + 1)], sizes),
        });
        let biased = |bias: &[f32]| Padded::biased(segment(0), bias, sizes);
        let queries = match &inputs.relative {
            Some(relative) => relative
                .biases
                .iter()
                .map(|bias| biased(&bias.slice()[sizes.columns(0, head)]))
                .collect(),
            None => vec![biased(&Buffer::zeroed(sizes.h))],
        };
        let packed_keys = Right::new(Source::Rows(keys.matrix()), Word::of::<T>());
        Self { queries, keys, values, packed_keys }
    }

    pub(super) fn keys(&self) -> Matrix<'_, T> {
        self.keys.matrix()
    }

    pub(super) fn values(&self) -> Matrix<'_, T> {
        self.values.matrix()
    }
}

/// f32 rows for a block's queries. A row has a spare vector, so whole vectors can be read anywhere.
pub(super) struct Dense {
    values: Buffer<f32>,
    stride: usize,
}

impl Dense {
    pub(super) fn new(sizes: Sizes) -> Self {
        let stride = sizes.padded_keys() + 2 * LANES;
        Self { values: Buffer::dirty(BLOCK_QUERIES * stride), stride }
    }

    /// Fills `columns` of each row with the products of `left` and those lines of `right`.
    pub(super) fn multiply(
        &mut self,
        left: &Left,
        rows: usize,
        right: &Right,
        columns: &Range<usize>,
    ) {
        let mut out =
            MatrixMut::new(&mut self.values, self.stride).into_block(0..rows, columns.clone());
        multiply(left, right.whole().line_range(columns.clone()), &mut out, Write::Replace);
    }

    /// `columns` of a row, lengthened to whole vectors with values of no meaning.
    #[inline(always)]
    pub(super) fn row(&mut self, row: usize, columns: Range<usize>) -> &mut [f32] {
        &mut self.values[row * self.stride + columns.start..]
            [..columns.len().next_multiple_of(LANES)]
    }
}

/// The softmax of a block's scores, not yet divided by its sums.
pub(super) struct Scores {
    sizes: Sizes,
    by_key: Dense,
    by_position: Dense,
    /// Each row starts at its first visible key, and ends in zeros up to a whole vector.
    exponentials: Dense,
    inverse_sums: [f32; BLOCK_QUERIES],
}

impl Scores {
    pub(super) fn new(sizes: Sizes) -> Self {
        let [by_key, by_position, exponentials] = [(); 3].map(|()| Dense::new(sizes));
        Self { sizes, by_key, by_position, exponentials, inverse_sums: [0.0; BLOCK_QUERIES] }
    }

    pub(super) fn compute<T: Element>(
        &mut self,
        head: &Head<T>,
        positions: Option<&Right>,
        block: &Block,
    ) {
        let (sizes, rows) = (self.sizes, block.queries.len());
        let queries = |path: usize| head.queries[path].left(block.queries.clone());
        self.by_key.multiply(&queries(0), rows, &head.packed_keys, &block.keys);
        if let Some(positions) = positions {
            self.by_position.multiply(&queries(1), rows, positions, &block.positions);
        }

        // Two sweeps over the rows, so that no row waits for its own maximum.
        let mut peaks = [0.0; BLOCK_QUERIES];
        vectorized!(|V| {
            for (row, query) in block.queries.clone().enumerate() {
                let len = sizes.visible_keys(query).len();
                let content = self.by_key.row(row, sizes.visible_keys(query));
                let position = self.by_position.row(row, sizes.visible_positions(query));
                let scores = self.exponentials.row(row, 0..len);
                let terms =
                    content.as_chunks::<LANES>().0.iter().zip(position.as_chunks::<LANES>().0);
                let mut peak = V::splat(f32::NEG_INFINITY);
                for (i, ((content, position), to)) in
                    terms.zip(scores.as_chunks_mut::<LANES>().0).enumerate()
                {
                    let mut score = V::load(content);
                    if positions.is_some() {
                        score = score + V::load(position);
                    }
                    let score = score.first(len - i * LANES, f32::NEG_INFINITY);
                    score.store(to);
                    peak = peak.max(score);
                }
                peaks[row] = peak.largest();
            }
            for (row, query) in block.queries.clone().enumerate() {
                let mut sum = V::zero();
                let scores = self.exponentials.row(row, 0..sizes.visible_keys(query).len());
                for score in scores.as_chunks_mut::<LANES>().0 {
                    let term = (V::load(score) - V::splat(peaks[row])).exp();
                    term.store(score);
                    sum = sum + term;
                }
                self.inverse_sums[row] = sum.sum().recip();
            }
        });
    }

    /// The exponentials of a row's `len` visible keys, and what turns them into probabilities.
    pub(super) fn row(&mut self, row: usize, len: usize) -> (&[f32], f32) {
        (self.exponentials.row(row, 0..len), self.inverse_sums[row])
    }
}

/// An operand of a block's products that is zero wherever a query sees nothing.
pub(super) struct Sparse<T> {
    values: Buffer<T>,
    stride: usize,
}

impl<T: Element> Sparse<T> {
    pub(super) fn new(sizes: Sizes) -> Self {
        let stride = sizes.padded_keys() + LANES;
        Self { values: Buffer::dirty(BLOCK_QUERIES * stride), stride }
    }

    /// Zeroes a row's `columns` (and one more, to complete a word) around `visible`, and lends that.
    pub(super) fn row(
        &mut self,
        row: usize,
        columns: &Range<usize>,
        visible: Range<usize>,
    ) -> &mut [T] {
        let row = &mut self.values[row * self.stride..][..self.stride];
        row[columns.start..visible.start].fill(T::zeroed());
        row[visible.end..=columns.end].fill(T::zeroed());
        &mut row[visible]
    }

    pub(super) fn matrix(&self, rows: usize, columns: Range<usize>) -> Matrix<'_, T> {
        Matrix::new(&self.values, self.stride).block(0..rows, columns)
    }

    pub(super) fn left(&self, rows: usize, columns: &Range<usize>) -> Left<'_> {
        let word = Word::of::<T>();
        Left::new(
            Source::Rows(
                self.matrix(rows, columns.start..columns.end.next_multiple_of(word.values())),
            ),
            word,
        )
    }
}
