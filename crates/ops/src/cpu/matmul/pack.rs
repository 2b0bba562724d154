//! The two operands of a product, laid out for the inner loop.
//!
//! The summed dimension is counted in 32-bit *words*: one f32, or two neighbouring bf16 where the
//! CPU multiplies those. One inner loop and one set of layouts then serve both precisions.

use std::ops::Range;

use burn::tensor::DType;
use rayon::prelude::*;

use crate::cpu::buffer::Buffer;
use crate::cpu::matrix::{Matrix, ROWS_AHEAD};
use crate::cpu::simd::{Element, LANES, Vector, steps, vectorized};

/// What a word holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Word {
    Single,
    Pair,
}

impl Word {
    /// The fastest word for activations stored as `T`.
    pub(crate) fn of<T: Element>() -> Self {
        let is_paired = T::DTYPE == DType::BF16 && vectorized!(|V| V::HAS_PAIRS);
        if is_paired { Self::Pair } else { Self::Single }
    }

    #[inline(always)]
    pub(crate) fn values(self) -> usize {
        match self {
            Self::Single => 1,
            Self::Pair => 2,
        }
    }
}

/// A stored matrix, and which way the summed dimension runs through it.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a, T> {
    /// Each row is summed: `x` in `x · w`, or `w` in `x · wᵀ`.
    Rows(Matrix<'a, T>),
    /// Each column is summed: `w` in `x · w`, or `x` in `xᵀ · w`.
    Columns(Matrix<'a, T>),
}

impl<T: Element> Source<'_, T> {
    /// How many rows or columns are summed.
    pub(crate) fn lines(&self) -> usize {
        match self {
            Self::Rows(matrix) => matrix.rows,
            Self::Columns(matrix) => matrix.columns,
        }
    }

    fn words(&self, word: Word) -> usize {
        match self {
            Self::Rows(matrix) => matrix.columns.div_ceil(word.values()),
            Self::Columns(matrix) => matrix.rows.div_ceil(word.values()),
        }
    }

    pub(crate) fn line_range(&self, lines: Range<usize>) -> Self {
        match self {
            Self::Rows(matrix) => Self::Rows(matrix.row_range(lines)),
            Self::Columns(matrix) => Self::Columns(matrix.block(0..matrix.rows, lines)),
        }
    }
}

/// Words `first..first + 16` of row `index`.
#[inline(always)]
fn words_along<V: Vector, T: Element>(
    from: &Matrix<T>,
    index: usize,
    first: usize,
    word: Word,
) -> V {
    let row = from.row(index);
    from.prefetch(index + ROWS_AHEAD, word.values() * first);
    if V::HAS_PAIRS && word == Word::Pair {
        from.prefetch(index + ROWS_AHEAD, 2 * first + LANES);
        let rest = &row[2 * first..];
        V::pairs_along(V::load(rest), V::load(&rest[LANES.min(rest.len())..]))
    } else {
        V::load(&row[first..])
    }
}

/// Word `index` of columns `first..first + 16`.
#[inline(always)]
fn words_across<V: Vector, T: Element>(
    from: &Matrix<T>,
    index: usize,
    first: usize,
    word: Word,
) -> V {
    from.prefetch(word.values() * (index + ROWS_AHEAD), first);
    if V::HAS_PAIRS && word == Word::Pair {
        from.prefetch(2 * (index + ROWS_AHEAD) + 1, first);
        let has_odd = 2 * index + 1 < from.rows;
        let odd = if has_odd { V::load(&from.row(2 * index + 1)[first..]) } else { V::zero() };
        V::pairs_across(V::load(&from.row(2 * index)[first..]), odd)
    } else {
        V::load(&from.row(index)[first..])
    }
}

enum Words<'a> {
    Borrowed(&'a [u8]),
    Packed(Buffer<f32>),
}

/// The left operand: each line's words in a row.
pub(crate) struct Left<'a> {
    storage: Words<'a>,
    pub(super) lines: usize,
    pub(super) words: usize,
    pub(super) stride_bytes: usize,
    pub(super) word: Word,
}

impl<'a> Left<'a> {
    /// Borrows `source` if its rows are whole words already.
    pub(crate) fn new<T: Element>(source: Source<'a, T>, word: Word) -> Self {
        let (lines, words) = (source.lines(), source.words(word));
        if let Source::Rows(matrix) = source
            && size_of::<T>() * word.values() == size_of::<f32>()
            && matrix.columns.is_multiple_of(word.values())
        {
            let storage = Words::Borrowed(bytemuck::cast_slice(matrix.span()));
            return Self {
                storage,
                lines,
                words,
                stride_bytes: matrix.stride * size_of::<T>(),
                word,
            };
        }
        let stride = words.next_multiple_of(LANES);
        let mut packed = Buffer::dirty(lines.next_multiple_of(LANES) * stride);
        pack_rows(source, word, &mut packed, stride);
        Self { storage: Words::Packed(packed), lines, words, stride_bytes: 4 * stride, word }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        match &self.storage {
            Words::Borrowed(bytes) => bytes,
            Words::Packed(buffer) => bytemuck::cast_slice(buffer),
        }
    }

    pub(crate) fn line_range(&self, lines: Range<usize>) -> Left<'_> {
        assert!(lines.end <= self.lines);
        let storage = Words::Borrowed(&self.bytes()[lines.start * self.stride_bytes..]);
        Left { storage, lines: lines.len(), ..*self }
    }
}

/// Writes each line of `source` as a row of `out`, which is padded to whole vectors both ways.
pub(crate) fn pack_rows<T: Element>(source: Source<T>, word: Word, out: &mut [f32], stride: usize) {
    let (lines, words) = (source.lines(), source.words(word));
    vectorized!(|V| match source {
        Source::Rows(from) => {
            for line in 0..lines {
                for first in steps(words) {
                    words_along::<V, T>(&from, line, first, word)
                        .store(&mut out[line * stride + first..]);
                }
            }
        }
        Source::Columns(from) => {
            for first in steps(words) {
                for line in steps(lines) {
                    let mut square = [V::zero(); LANES];
                    for (i, vector) in square.iter_mut().enumerate() {
                        if first + i < words {
                            *vector = words_across(&from, first + i, line, word);
                        }
                    }
                    for (i, vector) in V::transpose(square).iter().enumerate() {
                        vector.store(&mut out[(line + i) * stride + first..][..LANES]);
                    }
                }
            }
        }
    })
}

/// The right operand: panels of sixteen lines, each `[word][line]`, padded with zeros.
pub(crate) struct Right {
    panels: Buffer<f32>,
    pub(crate) lines: usize,
    words: usize,
    word: Word,
}

impl Right {
    fn unfilled<T: Element>(source: &Source<T>, word: Word) -> Self {
        let (lines, words) = (source.lines(), source.words(word));
        Self { panels: Buffer::dirty(lines.next_multiple_of(LANES) * words), lines, words, word }
    }

    pub(crate) fn new<T: Element>(source: Source<T>, word: Word) -> Self {
        let mut right = Self::unfilled(&source, word);
        pack_panels(source, word, &mut right.panels);
        right
    }

    pub(crate) fn new_parallel<T: Element>(source: Source<T>, word: Word) -> Self {
        const LINES: usize = 4 * LANES;
        let mut right = Self::unfilled(&source, word);
        right.panels.par_chunks_mut(LINES * right.words).enumerate().for_each(|(index, panels)| {
            let lines = index * LINES..source.lines().min((index + 1) * LINES);
            pack_panels(source.line_range(lines), word, panels);
        });
        right
    }

    pub(crate) fn whole(&self) -> Panels<'_> {
        let Self { lines, words, word, .. } = *self;
        Panels { values: &self.panels, lines, words, stride: words * LANES, word }
    }
}

fn pack_panels<T: Element>(source: Source<T>, word: Word, out: &mut [f32]) {
    let (lines, words) = (source.lines(), source.words(word));
    vectorized!(|V| match source {
        Source::Rows(from) => {
            for line in steps(lines) {
                let panel = &mut out[line * words..][..LANES * words];
                for first in steps(words) {
                    let mut square = [V::zero(); LANES];
                    for (i, vector) in square.iter_mut().enumerate() {
                        if line + i < lines {
                            *vector = words_along(&from, line + i, first, word);
                        }
                    }
                    for (i, vector) in V::transpose(square).iter().enumerate() {
                        if first + i < words {
                            vector.store(&mut panel[(first + i) * LANES..][..LANES]);
                        }
                    }
                }
            }
        }
        Source::Columns(from) => {
            for index in 0..words {
                for line in steps(lines) {
                    let to = &mut out[line * words + index * LANES..][..LANES];
                    words_across::<V, T>(&from, index, line, word).store(to);
                }
            }
        }
    })
}

/// Part of a [`Right`].
#[derive(Clone, Copy)]
pub(crate) struct Panels<'a> {
    pub(super) values: &'a [f32],
    pub(super) lines: usize,
    pub(super) words: usize,
    /// From one panel to the next.
    pub(super) stride: usize,
    pub(super) word: Word,
}

impl Panels<'_> {
    /// `lines` starts at a multiple of sixteen.
    pub(crate) fn line_range(self, lines: Range<usize>) -> Self {
        assert!(lines.start.is_multiple_of(LANES) && lines.end <= self.lines);
        Self {
            values: &self.values[lines.start / LANES * self.stride..],
            lines: lines.len(),
            ..self
        }
    }

    /// Part of the summed dimension, in values; it starts at a whole word.
    pub(crate) fn depth_range(self, depth: Range<usize>) -> Self {
        let per_word = self.word.values();
        assert!(depth.start.is_multiple_of(per_word) && depth.end <= self.words * per_word);
        let values = &self.values[depth.start / per_word * LANES..];
        Self { values, words: depth.len().div_ceil(per_word), ..self }
    }
}
