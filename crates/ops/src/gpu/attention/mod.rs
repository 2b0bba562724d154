//! Flash attention with relative positions. No pass stores more than a tile of scores.
//!
//! A warp scores its 16 queries against the *band* of distances that a tile of keys spans, writes
//! that to shared memory, and reads each row back one place further left than the row below.

mod backward;
mod forward;
mod heads;
mod plan;
mod tile;

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use self::backward::{GradientsLaunch, attend_backward, sum_positions};
pub(crate) use self::plan::Plan;
use self::plan::{PitchesLaunch, Sizes};
use self::tile::SIDE;
use super::device::cube;
use super::dropout::mask;
use super::matrix::{Matrix, pitch_of};
use super::node::Node;
use super::parameter::Parameter;
use super::sums::Terms;
use crate::{Pass, RelativeAttention};

pub(crate) fn relative_attention(
    qkv: Tensor<3>,
    attention: RelativeAttention,
    plan: Plan,
    pass: &Pass,
) -> Tensor<2> {
    let RelativeAttention { memory, positions, content_bias, position_bias, dropout, .. } =
        attention;
    let Plan { forward, backward, sizes } = plan;
    let Sizes { lanes, heads, queries, keys, padded_queries, padded_keys, .. } = sizes;
    let mut node = Node::new(pass);
    let ((qkv, qkv_port), (positions, positions_port)) = (node.input(qkv), node.input(positions));
    let (memory, memory_port) = memory.map(|memory| node.input(memory)).unzip();
    let (qkv, positions, memory) =
        (Matrix::from(qkv), Matrix::from(positions), memory.map(Matrix::from));
    let biases = [content_bias, position_bias].map(|bias| Parameter::new(&mut node, bias));
    let (gpu, dtype, element) = (qkv.gpu.clone(), qkv.dtype, qkv.element());
    let (width, pairs, depth) = (positions.columns, lanes * heads, forward.depth);
    assert!(biases.iter().all(|bias| bias.rows == width), "queries and biases differ in width");
    let pitches =
        move || PitchesLaunch::new(pitch_of(width), pitch_of(2 * width), pitch_of(3 * width));

    let lines = heads * (padded_queries + padded_keys);
    let split = gpu.empty((2 * lanes + 1) * lines * depth, dtype);
    let output = Matrix::empty(&gpu, lanes * queries, width, dtype);
    let log_sums = gpu.empty(pairs * queries, DType::F32);
    let vectors = depth / qkv.vector_size();
    // SAFETY: `RelativeAttention::apply` has checked the shapes, and the plan covers whole tiles.
    unsafe {
        heads::split_heads::launch_unchecked(
            &gpu.client,
            gpu.units((lanes + 1) * lines * vectors),
            cube(),
            qkv.vector_size(),
            qkv.arg(),
            memory.as_ref().unwrap_or(&qkv).arg(),
            positions.arg(),
            biases[0].arg(),
            biases[1].arg(),
            split.arg(),
            plan.sizes(),
            pitches(),
            forward.head,
            vectors,
            element,
        );
        forward::attend::launch_unchecked(
            &gpu.client,
            gpu.cubes(pairs * queries.div_ceil(forward.queries())),
            CubeDim::new_1d(forward.units() as u32),
            split.arg(),
            mask(&dropout, &gpu),
            output.arg(),
            log_sums.arg(),
            plan.sizes(),
            pitches(),
            forward,
            element,
        );
    }

    node.finish(output.clone().into_tensor(), move |upstream, outgoing| {
        let upstream = Matrix::from(upstream);
        let (remembered, turns) = (keys - queries, queries.div_ceil(backward.queries()));
        let qkv = Matrix::empty(&gpu, lanes * queries, 3 * width, dtype);
        let memory = Matrix::empty(&gpu, (lanes * remembered).max(1), 2 * width, dtype);
        let carried =
            gpu.empty(if turns > 1 { 2 * pairs * padded_keys * depth } else { 1 }, DType::F32);
        let of_lane = heads * (padded_queries + remembered).next_multiple_of(SIDE) * depth;
        let tiles = gpu.empty(lanes * of_lane, DType::F32);
        let terms = Terms::empty(&gpu, 2, lanes * turns * backward.warps, width);
        let positions = Matrix::empty(&gpu, keys, width, dtype);
        // SAFETY: as above, with the sizes that `Gradients` states.
        unsafe {
            for top in (0..queries).step_by(backward.queries()) {
                attend_backward::launch_unchecked(
                    &gpu.client,
                    gpu.cubes(pairs),
                    CubeDim::new_1d(backward.units() as u32),
                    split.arg(),
                    upstream.arg(),
                    output.arg(),
                    log_sums.arg(),
                    mask(&dropout, &gpu),
                    GradientsLaunch::new(
                        qkv.arg(),
                        memory.arg(),
                        carried.arg(),
                        tiles.arg(),
                        terms.matrix.arg(),
                    ),
                    plan.sizes(),
                    pitches(),
                    top,
                    backward,
                    element,
                );
            }
            sum_positions::launch_unchecked(
                &gpu.client,
                gpu.units(of_lane),
                cube(),
                tiles.arg(),
                positions.arg(),
                plan.sizes(),
                positions.pitch(),
                backward,
                element,
            );
        }
        terms.add_to(biases.map(|bias| bias.gradient(outgoing)));
        outgoing.give(qkv_port, qkv.into_shape([lanes, queries, 3 * width]));
        outgoing.give(positions_port, positions.into_tensor());
        if let Some(port) = memory_port {
            outgoing.give(port, memory.into_shape([lanes, remembered, 2 * width]));
        }
    })
}
