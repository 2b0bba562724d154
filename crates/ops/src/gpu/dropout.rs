//! Dropout inside kernels, with the numbers of [`crate::random`].

use burn::backend::{BackendTensor, DispatchTensorKind};
use burn_cubecl::CubeBackend;
use cubecl::prelude::*;

use super::device::{Buffer, Gpu};
use crate::Dropout;
use crate::node::Target;
use crate::random::{COLUMN_STRIDE, MULTIPLIERS, SHIFTS};

#[derive(CubeLaunch, CubeType)]
pub(super) struct Draws {
    places: Box<[u32]>,
    site_key: u32,
    threshold: u32,
    scale: f32,
}

pub(super) type Mask = ComptimeOption<Draws>;

pub(super) fn mask(dropout: &Option<Dropout>, gpu: &Gpu) -> ComptimeOptionArgs<Draws> {
    let draws = |dropout: &Dropout| {
        let kind: DispatchTensorKind = dropout.places(&gpu.as_burn()).into_dispatch().kind;
        let Some(BackendTensor::Int(places)) = CubeBackend::from_kind(kind) else {
            panic!("a pass's rows are used on one device")
        };
        let places = Buffer::from(places).arg();
        DrawsLaunch::new(places, dropout.site_key(), dropout.threshold, dropout.scale)
    };
    dropout.as_ref().map(draws).into()
}

#[cube]
fn mix(x: u32) -> u32 {
    let x = (x ^ (x >> comptime!(SHIFTS[0]))) * comptime!(MULTIPLIERS[0]);
    let x = (x ^ (x >> comptime!(SHIFTS[1]))) * comptime!(MULTIPLIERS[1]);
    x ^ (x >> comptime!(SHIFTS[2]))
}

#[cube]
pub(super) fn row_key(mask: &Mask, row: usize) -> u32 {
    #[comptime]
    match mask {
        ComptimeOption::Some(draws) => mix(draws.site_key ^ draws.places[row]),
        ComptimeOption::None => 0u32.runtime(),
    }
}

/// `value`, scaled or dropped.
#[cube]
pub(super) fn dropped(mask: &Mask, value: f32, row_key: u32, column: usize) -> f32 {
    #[comptime]
    match mask {
        ComptimeOption::Some(draws) => {
            let draw = mix(row_key ^ (column as u32 * COLUMN_STRIDE));
            select(draw >= draws.threshold, value * draws.scale, 0.0f32)
        }
        ComptimeOption::None => value,
    }
}
