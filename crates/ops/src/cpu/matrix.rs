//! Views of row-major matrices.

use std::marker::PhantomData;
use std::ops::Range;

/// How far a loop that walks down a matrix prefetches.
pub(crate) const ROWS_AHEAD: usize = 16;

/// Asks the second-level cache for the line at `_place`, which may be any address.
#[inline(always)]
fn prefetch<T>(_place: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, which cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_place.cast());
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, T> {
    values: &'a [T],
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) stride: usize,
}

impl<'a, T> Matrix<'a, T> {
    pub(crate) fn new(values: &'a [T], columns: usize) -> Self {
        Self { values, rows: values.len() / columns, columns, stride: columns }
    }

    /// The values from the first to the last, with any gaps between rows.
    pub(crate) fn span(&self) -> &'a [T] {
        self.values
    }

    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> &'a [T] {
        &self.values[row * self.stride..][..self.columns]
    }

    /// Asks the cache for the values at a place, which may be beyond the view. The CPU foresees
    /// reads along a row by itself, but not short ones down a column.
    #[inline(always)]
    pub(crate) fn prefetch(&self, row: usize, column: usize) {
        prefetch(self.values.as_ptr().wrapping_add(row * self.stride + column));
    }

    pub(crate) fn block(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let start = (rows.start * self.stride + columns.start).min(self.values.len());
        let values = &self.values[start..];
        Self { values, rows: rows.len(), columns: columns.len(), stride: self.stride }
    }

    pub(crate) fn row_range(&self, rows: Range<usize>) -> Self {
        self.block(rows, 0..self.columns)
    }
}

/// A mutable view that can be cut into blocks of columns, which a slice cannot.
pub(crate) struct MatrixMut<'a, T> {
    start: *mut T,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) stride: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: a view is the only way to its values, like the `&mut [T]` that it came from.
unsafe impl<T: Send> Send for MatrixMut<'_, T> {}

impl<'a, T> MatrixMut<'a, T> {
    pub(crate) fn new(values: &'a mut [T], columns: usize) -> Self {
        let rows = values.len() / columns;
        Self { start: values.as_mut_ptr(), rows, columns, stride: columns, borrow: PhantomData }
    }

    /// As [`Matrix::prefetch`].
    #[inline(always)]
    pub(crate) fn prefetch(&self, row: usize, column: usize) {
        prefetch(self.start.wrapping_add(row * self.stride + column));
    }

    #[inline(always)]
    pub(crate) fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows);
        // SAFETY: the row is within the view, which `&mut self` borrows exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.columns) }
    }

    /// Callers keep the blocks that are alive at one time disjoint.
    fn aliased_block(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let start = self.start.wrapping_add(rows.start * self.stride + columns.start);
        Self { start, rows: rows.len(), columns: columns.len(), ..*self }
    }

    pub(crate) fn block(&mut self, rows: Range<usize>, columns: Range<usize>) -> MatrixMut<'_, T> {
        self.aliased_block(rows, columns)
    }

    pub(crate) fn into_block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        self.aliased_block(rows, columns)
    }

    /// Cuts the view into blocks of at most `height` by `width`, row by row.
    pub(crate) fn into_tiles(self, height: usize, width: usize) -> Vec<Tile<'a, T>> {
        let starts: Vec<_> = (0..self.rows).step_by(height).chain([self.rows]).collect();
        self.into_uneven_tiles(&starts, width)
    }

    /// Cuts the view at the rows `starts`, which rise, and into blocks of at most `width`.
    pub(crate) fn into_uneven_tiles(self, starts: &[usize], width: usize) -> Vec<Tile<'a, T>> {
        assert!(starts.is_sorted());
        let mut tiles = Vec::new();
        for rows in starts.array_windows().map(|&[start, end]| start..end) {
            for columns in ranges(self.columns, width) {
                let values = self.aliased_block(rows.clone(), columns.clone());
                tiles.push(Tile { rows: rows.clone(), columns, values });
            }
        }
        tiles
    }
}

/// A block of a matrix, with its place there.
pub(crate) struct Tile<'a, T> {
    pub(crate) rows: Range<usize>,
    pub(crate) columns: Range<usize>,
    pub(crate) values: MatrixMut<'a, T>,
}

/// `0..len` in pieces of `size`; the last may be shorter.
pub(crate) fn ranges(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}
