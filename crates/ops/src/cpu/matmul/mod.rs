//! Matrix products with f32 sums.
//!
//! Each sum runs over its words in order, in blocks that depend on the shape alone, so a result is
//! the same bit for bit however the work is shared between threads.

mod pack;

use std::ops::Range;

use rayon::prelude::*;

pub(crate) use pack::{Left, Panels, Right, Source, Word, pack_rows};

use super::buffer::Buffer;
use super::matrix::{Matrix, MatrixMut, Tile, ranges};
use super::simd::{Element, LANES, Vector, vectorized};

/// Rows of a register tile: 6 × 4 vectors of sums fill AVX-512's registers, 6 × 1 AVX2's or NEON's.
const TILE_ROWS: usize = 6;
/// Words of the right operand that stay in the second-level cache while rows stream past them.
const CACHED_WORDS: usize = 96 * 1024;
/// Longer sums are split, so that a tile's panels fit in [`CACHED_WORDS`].
const MOST_DEPTH: usize = CACHED_WORDS / (4 * LANES);

/// What happens to the values that the result lands on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Write {
    Replace,
    Add,
}

/// Words and lines of the right operand that are worked on at once.
fn cached_block(right: &Panels) -> (usize, usize) {
    let depth = right.words.div_ceil(right.words.div_ceil(MOST_DEPTH));
    let groups = right.lines.div_ceil(4 * LANES);
    let blocks = groups.div_ceil(MOST_DEPTH / depth);
    (depth, groups.div_ceil(blocks) * 4 * LANES)
}

/// `out = left · right` or `out += left · right`, on this thread.
pub(crate) fn multiply(left: &Left, right: Panels, out: &mut MatrixMut<f32>, write: Write) {
    assert!(left.words == right.words && left.word == right.word && left.words > 0);
    assert!(out.rows == left.lines && out.columns == right.lines && out.rows > 0);
    // The bounds that `tile` relies on.
    assert!((left.lines - 1) * left.stride_bytes + 4 * left.words <= left.bytes().len());
    assert!((right.lines - 1) / LANES * right.stride + right.words * LANES <= right.values.len());

    let (depth, width) = cached_block(&right);
    for columns in ranges(right.lines, width) {
        for words in ranges(right.words, depth) {
            let write = if words.start == 0 { write } else { Write::Add };
            let block = Block { left, right, words, write };
            vectorized!(|V| if V::HAS_PAIRS && left.word == Word::Pair {
                block.run::<V, true>(&columns, out);
            } else {
                block.run::<V, false>(&columns, out);
            });
        }
    }
}

struct Block<'a> {
    left: &'a Left<'a>,
    right: Panels<'a>,
    words: Range<usize>,
    write: Write,
}

impl Block<'_> {
    #[inline(always)]
    fn run<V: Vector, const PAIRS: bool>(&self, columns: &Range<usize>, out: &mut MatrixMut<f32>) {
        // Generation multiplies one row, which leaves registers for four panels on any CPU.
        if out.rows == 1 {
            self.tiles::<V, PAIRS, 1>(4, columns, out);
        } else {
            self.tiles::<V, PAIRS, TILE_ROWS>(V::TILE_VECTORS, columns, out);
        }
    }

    #[inline(always)]
    fn tiles<V: Vector, const PAIRS: bool, const ROWS: usize>(
        &self,
        widest: usize,
        columns: &Range<usize>,
        out: &mut MatrixMut<f32>,
    ) {
        for row in (0..out.rows).step_by(ROWS) {
            let mut column = columns.start;
            while column < columns.end {
                // Five vectors run as three and two: a tile of one cannot hide its sums' latency.
                let vectors = match (columns.end - column).div_ceil(LANES) {
                    5 => 3.min(widest),
                    remaining => remaining.min(widest),
                };
                match vectors {
                    4 => self.tile::<V, PAIRS, ROWS, 4>(row, column, out),
                    3 => self.tile::<V, PAIRS, ROWS, 3>(row, column, out),
                    2 => self.tile::<V, PAIRS, ROWS, 2>(row, column, out),
                    _ => self.tile::<V, PAIRS, ROWS, 1>(row, column, out),
                }
                column += vectors * LANES;
            }
        }
    }

    #[inline(always)]
    fn tile<V: Vector, const PAIRS: bool, const ROWS: usize, const VECTORS: usize>(
        &self,
        row: usize,
        column: usize,
        out: &mut MatrixMut<f32>,
    ) {
        // Rows past the end repeat the last one, and are not stored.
        let mut lines = [std::ptr::null::<f32>(); TILE_ROWS];
        for (i, line) in lines.iter_mut().enumerate() {
            let offset = (row + i).min(out.rows - 1) * self.left.stride_bytes;
            *line = self.left.bytes().as_ptr().wrapping_add(offset).cast();
        }
        let panels = self.right.values.as_ptr().wrapping_add(column / LANES * self.right.stride);

        // A weight's gradient comes from main memory, so the tile below is asked for early.
        if self.write == Write::Add {
            for below in row + TILE_ROWS..row + 2 * TILE_ROWS {
                (0..VECTORS).for_each(|j| out.prefetch(below, column + j * LANES));
            }
        }

        let mut sums = [[V::zero(); VECTORS]; TILE_ROWS];
        for word in self.words.clone() {
            let mut right = [V::zero(); VECTORS];
            for (j, vector) in right.iter_mut().enumerate() {
                let at = panels.wrapping_add(j * self.right.stride + word * LANES);
                // SAFETY: `multiply` checked that every panel has this word.
                *vector = V::load_f32(unsafe { std::slice::from_raw_parts(at, LANES) });
            }
            for (sums, line) in sums.iter_mut().zip(&lines[..ROWS]) {
                // SAFETY: `multiply` checked that every line has this word.
                let left = V::splat(unsafe { line.add(word).read_unaligned() });
                for (sum, &right) in sums.iter_mut().zip(&right) {
                    *sum = if PAIRS {
                        sum.add_pair_products(left, right)
                    } else {
                        left.mul_add(right, *sum)
                    };
                }
            }
        }

        // Spelled out, because a loop that the compiler left rolled would move `sums` to memory.
        self.store(sums[0], row, column, out);
        self.store(sums[1], row + 1, column, out);
        self.store(sums[2], row + 2, column, out);
        self.store(sums[3], row + 3, column, out);
        self.store(sums[4], row + 4, column, out);
        self.store(sums[5], row + 5, column, out);
    }

    #[inline(always)]
    fn store<V: Vector, const VECTORS: usize>(
        &self,
        sums: [V; VECTORS],
        row: usize,
        column: usize,
        out: &mut MatrixMut<f32>,
    ) {
        if row >= out.rows {
            return;
        }
        let (whole, last) = out.row(row)[column..].split_at_mut((VECTORS - 1) * LANES);
        if self.write == Write::Add {
            for j in 0..VECTORS - 1 {
                sums[j].add_to(&mut whole[j * LANES..]);
            }
            sums[VECTORS - 1].add_to(last);
        } else {
            for j in 0..VECTORS - 1 {
                sums[j].store_f32(&mut whole[j * LANES..]);
            }
            sums[VECTORS - 1].store_f32(last);
        }
    }
}

/// A multiple of `unit`, near `most` or below, that cuts `len` into even shares for the threads.
fn even_share(len: usize, most: usize, unit: usize) -> usize {
    let shares = len.div_ceil(most).next_multiple_of(rayon::current_num_threads());
    len.div_ceil(shares).next_multiple_of(unit)
}

/// Computes `left · right` on all threads. `finish` turns each tile's sums into its part of `out`
/// while they are still in cache.
pub(crate) fn multiply_then<T: Element>(
    left: Matrix<T>,
    right: &Right,
    out: MatrixMut<T>,
    finish: impl Fn(Matrix<f32>, &mut Tile<T>) + Sync,
) {
    let right = right.whole();
    let left = Left::new(Source::Rows(left), right.word);
    let height = even_share(out.rows, 8 * TILE_ROWS, TILE_ROWS);
    let width = cached_block(&right).1.min(1024);
    let mut tiles = out.into_tiles(height, width);
    // A thread takes neighbouring tiles, which should share their part of `right`.
    tiles.sort_by_key(|tile| tile.columns.start);
    tiles.into_par_iter().for_each_init(
        || Buffer::dirty(height * width),
        |sums, mut tile| {
            let (rows, columns) = (0..tile.rows.len(), 0..tile.columns.len());
            let mut block = MatrixMut::new(sums, width).into_block(rows.clone(), columns.clone());
            let right = right.line_range(tile.columns.clone());
            multiply(&left.line_range(tile.rows.clone()), right, &mut block, Write::Replace);
            finish(Matrix::new(sums, width).block(rows, columns), &mut tile);
        },
    );
}

/// `out += leftᵀ · right` on all threads: the gradient of a weight.
pub(crate) fn add_transposed_product<T: Element>(
    left: Matrix<T>,
    right: Matrix<T>,
    out: MatrixMut<f32>,
) {
    let word = Word::of::<T>();
    let right = Right::new_parallel(Source::Columns(right), word);
    let (height, width) = (even_share(out.rows, 16 * TILE_ROWS, TILE_ROWS), out.columns);
    out.into_tiles(height, width).into_par_iter().for_each(|mut tile| {
        let left = Left::new(Source::Columns(left).line_range(tile.rows), word);
        multiply(&left, right.whole(), &mut tile.values, Write::Add);
    });
}
