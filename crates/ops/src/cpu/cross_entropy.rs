//! An output layer and its loss, one tile of classes at a time.
//!
//! Logits live in cache only. A training pass keeps their exponentials, in the type of activations:
//! making them again would be a fourth product beside the three that are needed. A tile of weights
//! is packed from the f32 master where it is used, so a large table has no second copy.

use std::ops::Range;

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::buffer::Buffer;
use super::matmul::{Left, Right, Source, Word, Write, multiply};
use super::matrix::{Matrix, MatrixMut, ranges};
use super::node::{Node, Outgoing};
use super::parameter::Parameter;
use super::rows::{add_all, sum_of};
use super::simd::{Element, Vector, steps, vectorized};
use crate::{Classes, Pass};

const TILE_CLASSES: usize = 384;
const BLOCK_ROWS: usize = 24;
/// Each task of the backward pass sums a gradient of the input of its own.
const BACKWARD_TASKS: usize = 16;

/// One run of classes, and what the forward pass found in its tiles.
struct Run<T> {
    weight: Parameter,
    bias: Parameter,
    tiles: Vec<Tile<T>>,
}

struct Tile<T> {
    /// Rows of the run's weight.
    rows: Range<usize>,
    /// The first class, counted over all runs.
    first_class: usize,
    /// Each row's largest logit in the tile.
    peaks: Vec<f32>,
    /// Each row's sum of `exp(logit − peak)`.
    sums: Vec<f32>,
    /// Each row whose target is in the tile, and that logit.
    target_logits: Vec<(usize, f32)>,
    /// `exp(logit − peak)`, `[rows, classes]`; one row of scratch if no backward pass follows.
    exponentials: Buffer<T>,
}

pub(crate) fn cross_entropy<T: Element>(
    x: Tensor<2>,
    classes: &[Classes],
    targets: &[u32],
    pass: &Pass,
) -> Tensor<1> {
    let mut node = Node::new(pass);
    let (x, x_port) = node.input(x);
    let mut runs: Vec<Run<T>> = (classes.iter().cloned())
        .map(|Classes { weight, bias }| Run {
            weight: Parameter::new(&mut node, weight),
            bias: Parameter::new(&mut node, bias),
            tiles: Vec::new(),
        })
        .collect();

    let left = Left::new(Source::Rows(x.matrix::<T>()), Word::of::<T>());
    let (mut first_class, keep) = (0, node.is_tracked());
    for run in &mut runs {
        let (weight, bias) = (run.weight.matrix(), run.bias.slice());
        assert!(weight.columns == x.shape()[1] && weight.rows == bias.len());
        run.tiles = (ranges(weight.rows, TILE_CLASSES).collect::<Vec<_>>().into_par_iter())
            .map(|rows| {
                let mut tile = Tile::new(rows.clone(), first_class, targets.len(), keep);
                tile.forward(&left, weight.row_range(rows.clone()), &bias[rows], targets);
                tile
            })
            .collect();
        first_class += weight.rows;
    }

    let tiles: Vec<_> = runs.iter().flat_map(|run| &run.tiles).collect();
    let log_sums = log_sums(&tiles, targets.len());
    let mut losses = Buffer::<f32>::dirty(targets.len());
    for &(row, logit) in tiles.iter().flat_map(|tile| &tile.target_logits) {
        losses[row] = log_sums[row] - logit;
    }

    let targets = targets.to_vec();
    node.finish(losses.into_tensor([targets.len()]), move |upstream, outgoing| {
        let backward = Backward {
            x: Right::new_parallel(Source::Columns(x.matrix::<T>()), Word::of::<T>()),
            upstream: upstream.slice(),
            log_sums: &log_sums,
            targets: &targets,
        };
        let terms: Vec<_> = runs.into_iter().flat_map(|run| backward.run(run, outgoing)).collect();
        let terms: Vec<&[f32]> = terms.iter().map(|term| &**term).collect();
        outgoing.set(x_port, sum_of::<f32, T>(&terms), x.shape());
    })
}

/// The log of each row's sum of exponentials over all tiles.
fn log_sums<T>(tiles: &[&Tile<T>], rows: usize) -> Vec<f32> {
    let (mut peaks, mut sums) = (vec![f32::NEG_INFINITY; rows], vec![0.0; rows]);
    vectorized!(|V| for i in steps(rows) {
        let (mut peak, mut sum) = (V::splat(f32::NEG_INFINITY), V::zero());
        for tile in tiles {
            peak = peak.max(V::load(&tile.peaks[i..]));
        }
        for tile in tiles {
            sum = (V::load(&tile.peaks[i..]) - peak).exp().mul_add(V::load(&tile.sums[i..]), sum);
        }
        peak.store(&mut peaks[i..]);
        sum.store_f32(&mut sums[i..]);
    });
    peaks.iter().zip(&sums).map(|(peak, sum)| peak + sum.ln()).collect()
}

impl<T: Element> Tile<T> {
    fn new(rows: Range<usize>, run_start: usize, inputs: usize, keep: bool) -> Self {
        Self {
            first_class: run_start + rows.start,
            peaks: vec![0.0; inputs],
            sums: vec![0.0; inputs],
            target_logits: Vec::new(),
            exponentials: Buffer::dirty(if keep { inputs } else { 1 } * rows.len()),
            rows,
        }
    }

    fn forward(&mut self, x: &Left, weight: Matrix<f32>, bias: &[f32], targets: &[u32]) {
        let width = weight.rows;
        let weight = Right::new(Source::Rows(weight), Word::of::<T>());
        let mut block = Buffer::<f32>::dirty(BLOCK_ROWS * width);
        let kept_rows = self.exponentials.len() / width;
        for rows in ranges(targets.len(), BLOCK_ROWS) {
            let block = &mut block[..rows.len() * width];
            multiply(
                &x.line_range(rows.clone()),
                weight.whole(),
                &mut MatrixMut::new(block, width),
                Write::Replace,
            );
            for (row, logits) in rows.zip(block.chunks_exact_mut(width)) {
                let exponentials =
                    &mut self.exponentials[row.min(kept_rows - 1) * width..][..width];
                (self.peaks[row], self.sums[row]) = vectorized!(|V| {
                    let mut peak = V::splat(f32::NEG_INFINITY);
                    for i in steps(width) {
                        let logit = V::load(&logits[i..]) + V::load(&bias[i..]);
                        logit.store(&mut logits[i..]);
                        peak = peak.max(logit.first(width - i, f32::NEG_INFINITY));
                    }
                    let (peak, mut sum) = (peak.largest(), V::zero());
                    for i in steps(width) {
                        let term =
                            (V::load(&logits[i..]) - V::splat(peak)).exp().first(width - i, 0.0);
                        term.store(&mut exponentials[i..]);
                        sum = sum + term;
                    }
                    (peak, sum.sum())
                });
                if let Some(&logit) =
                    logits.get((targets[row] as usize).wrapping_sub(self.first_class))
                {
                    self.target_logits.push((row, logit));
                }
            }
        }
    }
}

struct Backward<'a> {
    x: Right,
    upstream: &'a [f32],
    log_sums: &'a [f32],
    targets: &'a [u32],
}

impl Backward<'_> {
    /// Adds to the gradients of the run's weight and bias, and returns terms of the input's.
    fn run<T: Element>(&self, mut run: Run<T>, outgoing: &mut Outgoing) -> Vec<Buffer<f32>> {
        let weight = run.weight.matrix();
        let mut for_bias = Buffer::zeroed(weight.rows);
        let mut for_x = Vec::new();
        let mut run_tiles = |for_weight: Option<&mut [f32]>| {
            let mut for_weight = for_weight
                .into_iter()
                .flat_map(|all| all.chunks_mut(TILE_CLASSES * weight.columns));
            let mut jobs: Vec<_> = (run.tiles.drain(..).zip(for_bias.chunks_mut(TILE_CLASSES)))
                .map(|(tile, for_bias)| (tile, for_bias, for_weight.next()))
                .collect();
            let mut rest = &mut jobs[..];
            let tasks: Vec<_> = (1..=rest.len().min(BACKWARD_TASKS))
                .rev()
                .filter_map(|left| rest.split_off_mut(..rest.len() / left))
                .collect();
            let terms = tasks.into_par_iter().map(|jobs| {
                let mut term = Buffer::dirty(self.targets.len() * weight.columns);
                for (index, (tile, for_bias, for_weight)) in jobs.iter_mut().enumerate() {
                    let word = Word::of::<T>();
                    self.to_logit_gradients(tile, for_bias);
                    let gradients = Matrix::new(&tile.exponentials, tile.rows.len());
                    multiply(
                        &Left::new(Source::Rows(gradients), word),
                        Right::new(Source::Columns(weight.row_range(tile.rows.clone())), word)
                            .whole(),
                        &mut MatrixMut::new(&mut term, weight.columns),
                        if index == 0 { Write::Replace } else { Write::Add },
                    );
                    if let Some(sum) = for_weight {
                        let left = Left::new(Source::Columns(gradients), word);
                        multiply(
                            &left,
                            self.x.whole(),
                            &mut MatrixMut::new(sum, weight.columns),
                            Write::Add,
                        );
                    }
                }
                term
            });
            for_x = terms.collect();
        };
        if run.weight.is_tracked() {
            run.weight.add_gradient(outgoing, |sum| run_tiles(Some(sum)));
        } else {
            run_tiles(None);
        }
        run.bias.add_gradient(outgoing, |sum| add_all([&*for_bias], sum));
        for_x
    }

    /// Turns the tile's exponentials into `upstream · (probability − is_target)`, and sums its columns.
    fn to_logit_gradients<T: Element>(&self, tile: &mut Tile<T>, column_sums: &mut [f32]) {
        let width = tile.rows.len();
        let target_column = |row: usize| self.targets[row] as usize - tile.first_class;
        // A target's entry is made from its logit: near 1, its rounded probability has lost the rest.
        for &(row, _) in &tile.target_logits {
            tile.exponentials[row * width + target_column(row)] = T::narrow(0.0);
        }
        vectorized!(
            |V| for (row, values) in tile.exponentials.chunks_exact_mut(width).enumerate() {
                let factor = V::splat(tile.peaks[row] - self.log_sums[row]).exp()
                    * V::splat(self.upstream[row]);
                for i in steps(width) {
                    let gradient = V::load(&values[i..]) * factor;
                    gradient.store(&mut values[i..]);
                    gradient.add_to(&mut column_sums[i..]);
                }
            }
        );
        for &(row, logit) in &tile.target_logits {
            let gradient = self.upstream[row] * (logit - self.log_sums[row]).exp_m1();
            tile.exponentials[row * width + target_column(row)] = T::narrow(gradient);
            column_sums[target_column(row)] += gradient;
        }
    }
}
