//! A warp's products of 16-row tiles: on tensor cores, or with plain loops in the same layout.
//!
//! A tile of sums is spread over the warp as NVIDIA's `m16n8k16` instruction has it: of every eight
//! columns, a unit holds two neighbours in row `lane / 4` and the two eight rows below.

use cubecl::prelude::cmma::MatrixIdent;
use cubecl::prelude::*;

use crate::gpu::warp::WARP;

/// The rows of a tile, and the step of all its other sizes.
pub(super) const SIDE: usize = 16;

/// How one operand lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Layout {
    pitch: usize,
    is_transposed: bool,
}

pub(super) fn straight(pitch: usize) -> Layout {
    Layout { pitch, is_transposed: false }
}

pub(super) fn transposed(pitch: usize) -> Layout {
    Layout { pitch, is_transposed: true }
}

/// `[16, depth]` times `[depth, columns]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Product {
    pub(super) left: Layout,
    pub(super) right: Layout,
    pub(super) depth: usize,
    pub(super) columns: usize,
    pub(super) on_tensor_cores: bool,
}

#[cube]
pub(super) fn lane() -> usize {
    UNIT_POS as usize % WARP
}

/// Which of this unit's two rows holds its sum number `index`.
pub(super) fn half_of(index: usize) -> usize {
    index / 2 % 2
}

#[cube]
pub(super) fn row_in(#[comptime] half: usize) -> usize {
    lane() / 4 + comptime!(8 * half)
}

#[cube]
pub(super) fn row_of(#[comptime] index: usize) -> usize {
    row_in(comptime!(half_of(index)))
}

#[cube]
pub(super) fn column_of(#[comptime] index: usize) -> usize {
    lane() % 4 * 2 + comptime!(index / 4 * 8 + index % 2)
}

#[cube]
pub(super) fn zeros(#[comptime] columns: usize) -> Array<f32> {
    let mut sums = Array::new(comptime!(columns / 2));
    #[unroll]
    for index in 0..comptime!(columns / 2) {
        sums[index] = 0.0f32;
    }
    sums
}

#[cube]
fn offset(row: usize, column: usize, #[comptime] layout: Layout) -> usize {
    if comptime!(layout.is_transposed) {
        column * layout.pitch + row
    } else {
        row * layout.pitch + column
    }
}

/// `sums += left · right`, whose first values are at `left_at` and `right_at`. For tensor cores
/// both are in shared memory, in rows aligned to 16 bytes.
#[cube]
pub(super) fn multiply<E: Float>(
    sums: &mut Array<f32>,
    left: &[E],
    left_at: usize,
    right: &[E],
    right_at: usize,
    #[comptime] product: Product,
) {
    if comptime!(product.on_tensor_cores) {
        let mma = cmma::MmaDefinition::<E, E, f32>::new(16usize, 8usize, 16usize);
        // Each unit names one row of one of four 8 × 8 blocks, which go down and then across.
        let (down, across, within) = (lane() / 8 % 2 * 8, lane() / 16 * 8, lane() % 8);
        let left_row = left_at + offset(down, across, product.left) + within * product.left.pitch;
        let right_row =
            right_at + offset(down, across, product.right) + within * product.right.pitch;
        #[unroll]
        for step in 0..comptime!(product.depth / SIDE) {
            let depth = comptime!(step * SIDE).runtime();
            let at = left_row + offset(0usize, depth, product.left);
            let a = mma.load_matrix::<E, Const<2>>(
                &left[at..at + 8],
                MatrixIdent::A,
                4usize,
                product.left.is_transposed,
            );
            #[unroll]
            for block in 0..comptime!(product.columns / SIDE) {
                let at =
                    right_row + offset(depth, comptime!(block * SIDE).runtime(), product.right);
                let both = mma.load_matrix::<E, Const<2>>(
                    &right[at..at + 8],
                    MatrixIdent::B,
                    4usize,
                    comptime!(!product.right.is_transposed),
                );
                #[unroll]
                for side in 0..2usize {
                    let first = comptime!(8 * block + 4 * side);
                    let mut b = Array::new(2usize);
                    let mut c = Array::<Vector<f32, Const<2>>>::new(2usize);
                    #[unroll]
                    for half in 0..2usize {
                        b[half] = both[comptime!(2 * side + half)];
                        c[half] = pair(
                            sums[comptime!(first + 2 * half)],
                            sums[comptime!(first + 2 * half + 1)],
                        );
                    }
                    let d = mma.execute(&a, &b, &c);
                    #[unroll]
                    for index in 0..4usize {
                        sums[comptime!(first + index)] =
                            d[comptime!(index / 2)].extract(comptime!(index % 2));
                    }
                }
            }
        }
    } else {
        for depth in 0..product.depth {
            let upper = f32::cast_from(left[left_at + offset(row_in(0usize), depth, product.left)]);
            let lower = f32::cast_from(left[left_at + offset(row_in(1usize), depth, product.left)]);
            #[unroll]
            for column in 0..comptime!(product.columns / 4) {
                let index = comptime!(column / 2 * 4 + column % 2);
                let factor = f32::cast_from(
                    right[right_at + offset(depth, column_of(index), product.right)],
                );
                sums[index] += upper * factor;
                sums[comptime!(index + 2)] += lower * factor;
            }
        }
    }
}

#[cube]
fn pair(first: f32, second: f32) -> Vector<f32, Const<2>> {
    let mut pair = Vector::empty();
    pair.insert(0usize, first);
    pair.insert(1usize, second);
    pair
}

/// Writes a tile of `columns` to shared memory from `at` on, which is even like `pitch`.
#[cube]
pub(super) fn store<E: Float>(
    sums: &Array<f32>,
    to: &mut [E],
    at: usize,
    #[comptime] pitch: usize,
    #[comptime] columns: usize,
    #[comptime] on_tensor_cores: bool,
) {
    #[unroll]
    for couple in 0..comptime!(columns / 4) {
        let index = comptime!(2 * couple);
        let (first, second) = (sums[index], sums[comptime!(index + 1)]);
        if on_tensor_cores {
            let place = at / 2 + row_of(index) * comptime!(pitch / 2) + column_of(index) / 2;
            let pairs = to.as_vectorized_mut().with_vector_size_mut::<Const<2>>();
            pairs[place] = Vector::cast_from(pair(first, second));
        } else {
            let place = at + row_of(index) * pitch + column_of(index);
            to[place] = E::cast_from(first);
            to[place + 1] = E::cast_from(second);
        }
    }
}
