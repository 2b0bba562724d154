//! Flash attention, packed or with relative positions. No pass stores more than a tile of scores.
//!
//! For positions, a warp scores its 16 queries against the *band* of distances that a tile of keys spans, writes
//! that to shared memory, and reads each row back one place further left than the row below.

mod backward;
mod forward;
mod heads;
mod plan;
mod positions;
mod tile;

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use self::backward::{GradientsLaunch, attend_backward};
use self::heads::RelativeLaunch;
pub(crate) use self::plan::Plan;
use self::plan::{PitchesLaunch, Sizes};
use self::tile::SIDE;
use super::device::{Buffer, cube};
use super::dropout::mask;
use super::matrix::{Matrix, pitch_of};
use super::node::Node;
use super::parameter::Parameter;
use super::sums::Terms;
use crate::node::Port;
use crate::{Attention, Dropout, Pass, RelativeAttention};

/// The inputs of either kind of attention.
struct Inputs {
    qkv: (Matrix, Port),
    memory: Option<(Matrix, Port)>,
    /// The positions, and the content and position biases.
    relative: Option<((Matrix, Port), [Parameter; 2])>,
    starts: Option<Buffer>,
    dropout: Option<Dropout>,
}

fn input<const D: usize>(node: &mut Node, tensor: Tensor<D>) -> (Matrix, Port) {
    let (values, port) = node.input(tensor);
    (values.into(), port)
}

pub(crate) fn relative_attention(
    qkv: Tensor<3>,
    attention: RelativeAttention,
    plan: Plan,
    pass: &Pass,
) -> Tensor<2> {
    let RelativeAttention { memory, positions, content_bias, position_bias, dropout, .. } =
        attention;
    let mut node = Node::new(pass);
    let (qkv, positions) = (input(&mut node, qkv), input(&mut node, positions));
    let memory = memory.map(|memory| input(&mut node, memory));
    let biases = [content_bias, position_bias].map(|bias| Parameter::new(&mut node, bias));
    assert!(
        biases.iter().all(|bias| bias.rows == positions.0.columns),
        "queries and biases differ in width"
    );
    attend(
        node,
        Inputs { qkv, memory, relative: Some((positions, biases)), starts: None, dropout },
        plan,
    )
}

pub(crate) fn packed_attention(
    qkv: Tensor<2>,
    attention: Attention,
    plan: Plan,
    pass: &Pass,
) -> Tensor<2> {
    let mut node = Node::new(pass);
    let qkv = input(&mut node, qkv);
    let memory = attention.memory.map(|memory| input(&mut node, memory));
    let starts = Some(qkv.0.gpu.upload(attention.starts));
    attend(node, Inputs { qkv, memory, relative: None, starts, dropout: attention.dropout }, plan)
}

fn attend(node: Node, inputs: Inputs, plan: Plan) -> Tensor<2> {
    let Inputs { qkv: (qkv, qkv_port), memory, relative, starts, dropout } = inputs;
    let Plan { forward, backward, sizes } = plan;
    let Sizes { lanes, heads, queries, keys, query_rows, padded_queries, padded_keys, .. } = sizes;
    let (gpu, dtype, element) = (qkv.gpu.clone(), qkv.dtype, qkv.element());
    let (rows, width, pairs, depth) = (qkv.rows, qkv.columns / 3, lanes * heads, forward.depth);
    let pitches =
        move || PitchesLaunch::new(pitch_of(width), pitch_of(2 * width), pitch_of(3 * width));
    let starts = move || starts.as_ref().map(Buffer::arg).into();

    let lines = heads * (padded_queries + padded_keys);
    let split = gpu.empty((pairs * (query_rows + 2 * padded_keys) + lines) * depth, dtype);
    let output = Matrix::empty(&gpu, rows, width, dtype);
    let log_sums = gpu.empty(pairs * padded_queries, DType::F32);
    let vectors = depth / qkv.vector_size();
    let to_split = relative.as_ref().map(|((positions, _), [content, position])| {
        RelativeLaunch::new(positions.arg(), content.arg(), position.arg())
    });
    // SAFETY: the operations have checked the shapes, and the plan covers whole tiles.
    unsafe {
        heads::split_heads::launch_unchecked(
            &gpu.client,
            gpu.units((lanes + 1) * lines * vectors),
            cube(),
            qkv.vector_size(),
            qkv.arg(),
            memory.as_ref().map_or(&qkv, |memory| &memory.0).arg(),
            to_split.into(),
            starts(),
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
            starts(),
            mask(&dropout, &gpu),
            output.arg(),
            log_sums.arg(),
            plan.sizes(),
            pitches(),
            forward,
            element,
        );
    }

    let memory_port = memory.map(|(_, port)| port);
    let relative = relative.map(|((_, port), biases)| (port, biases));
    node.finish(output.clone().into_tensor(), move |upstream, outgoing| {
        let upstream = Matrix::from(upstream);
        let (remembered, turns) = (keys - queries, queries.div_ceil(backward.queries()));
        // What is not needed still has to be a buffer.
        let qkv = Matrix::empty(&gpu, rows, 3 * width, dtype);
        let memory = Matrix::empty(&gpu, (lanes * remembered).max(1), 2 * width, dtype);
        let carried =
            gpu.empty(if turns > 1 { 2 * pairs * padded_keys * depth } else { 1 }, DType::F32);
        let of_lane = heads * (padded_queries + remembered).next_multiple_of(SIDE) * depth;
        let tiles = gpu.empty(backward.if_relative(lanes * of_lane).max(1), DType::F32);
        let terms = Terms::empty(
            &gpu,
            2,
            backward.if_relative(lanes * turns * backward.warps).max(1),
            width,
        );
        for top in (0..queries).step_by(backward.queries()) {
            let gradients = GradientsLaunch::new(
                qkv.arg(),
                memory.arg(),
                carried.arg(),
                tiles.arg(),
                terms.matrix.arg(),
            );
            // SAFETY: as above, with the sizes that `Gradients` states.
            unsafe {
                attend_backward::launch_unchecked(
                    &gpu.client,
                    gpu.cubes(pairs),
                    CubeDim::new_1d(backward.units() as u32),
                    split.arg(),
                    upstream.arg(),
                    output.arg(),
                    log_sums.arg(),
                    starts(),
                    mask(&dropout, &gpu),
                    gradients,
                    plan.sizes(),
                    pitches(),
                    top,
                    backward,
                    element,
                );
            }
        }
        if let Some(port) = memory_port {
            outgoing.give(port, memory.into_shape([lanes, remembered, 2 * width]));
        }
        let Some((positions_port, biases)) = relative else {
            return outgoing.give(qkv_port, qkv.into_tensor());
        };
        let positions = Matrix::empty(&gpu, keys, width, dtype);
        // SAFETY: as above.
        unsafe {
            positions::sum_positions::launch_unchecked(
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
    })
}
