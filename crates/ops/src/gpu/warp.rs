//! Sums over a *warp*: 32 consecutive units of a cube, on any device.

use cubecl::prelude::*;

pub(super) const WARP: usize = 32;

/// How the units of a cube reach each other. All of them must take part in each exchange, unless
/// `is_native`.
#[derive(CubeType)]
pub(super) struct Exchange {
    board: Shared<[f32]>,
    #[cube(comptime)]
    is_native: bool,
}

#[cube]
impl Exchange {
    /// `is_native` says that the device's planes are warps.
    pub(super) fn new(#[comptime] units: usize, #[comptime] is_native: bool) -> Exchange {
        let board = Shared::new_slice(comptime!(if is_native { 1 } else { units }));
        Exchange { board, is_native }
    }

    /// The `value` of the unit whose position differs by the bits of `mask`.
    fn across(&mut self, value: f32, #[comptime] mask: u32) -> f32 {
        if comptime!(self.is_native) {
            plane_shuffle_xor(value, mask)
        } else {
            self.board[UNIT_POS as usize] = value;
            sync_cube();
            let other = self.board[(UNIT_POS ^ mask) as usize];
            sync_cube();
            other
        }
    }

    /// The sum over the units whose positions differ only in bits `from..to`.
    pub(super) fn sum(&mut self, value: f32, #[comptime] from: u32, #[comptime] to: u32) -> f32 {
        let mut sum = value;
        #[unroll]
        for bit in from..to {
            sum += self.across(sum, comptime!(1u32 << bit));
        }
        sum
    }

    /// The maximum over the units whose positions differ only in the lowest `bits` bits.
    pub(super) fn max(&mut self, value: f32, #[comptime] bits: u32) -> f32 {
        let mut most = value;
        #[unroll]
        for bit in 0..bits {
            most = max(most, self.across(most, comptime!(1u32 << bit)));
        }
        most
    }

    pub(super) fn warp_sum(&mut self, value: f32) -> f32 {
        self.sum(value, 0u32, 5u32)
    }
}

/// `e^x`. NVIDIA's own instruction is a sixth of the work of the exact one, and within 2⁻²² of it.
#[cube]
pub(super) fn exp(x: f32, #[comptime] is_cuda: bool) -> f32 {
    if is_cuda {
        let power = x * comptime!(std::f32::consts::LOG2_E);
        let result: f32;
        gpu_asm!("ex2.approx.ftz.f32 {}, {};", out(_) result, in(_) power, options(nomem, pure));
        result
    } else {
        x.exp()
    }
}
