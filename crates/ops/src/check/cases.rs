//! Each operation on seeded inputs, forward and backward.

use burn::module::{Module, Param};
use burn::tensor::{DType, Device, Tensor, TensorData};

use crate::optimizer::{Rule, Update, add_into};
use crate::{
    Activation, Attention, Classes, Dropout, HostValues, LayerNorm, Linear, Pass,
    RelativeAttention, Weight, WeightStore, add, embedding, flat_values, linear_cross_entropy,
    map_flat, newest_rows, random, regroup, scale_and_drop, select_rows,
};

/// An operation, with the sizes and options that its own documentation explains.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Case {
    Linear {
        rows: usize,
        from: usize,
        to: usize,
        input_major: bool,
        biased: bool,
        relu: bool,
        dropped: bool,
    },
    /// With scaling, dropout, a sum and picked rows around it.
    Norm {
        rows: usize,
        width: usize,
        dropped: bool,
    },
    Embedding {
        words: usize,
        width: usize,
        count: usize,
    },
    Newest {
        lanes: usize,
        old: usize,
        new: usize,
        width: usize,
        keep: usize,
    },
    CrossEntropy {
        rows: usize,
        width: usize,
        first: usize,
        second: usize,
    },
    Attention {
        lanes: usize,
        heads: usize,
        head: usize,
        queries: usize,
        remembered: usize,
        window: Option<usize>,
        dropped: bool,
    },
    /// Sequences of 1 to `longest` tokens, the first of them that long.
    Packed {
        sequences: usize,
        heads: usize,
        head: usize,
        longest: usize,
        remembered: usize,
        is_causal: bool,
        dropped: bool,
    },
    Activation {
        rows: usize,
        width: usize,
        function: Activation,
    },
    /// Three steps from weights of this deviation.
    Optimizer {
        rule: Rule,
        len: usize,
        deviation: f32,
    },
}

/// Matrices and vectors. Activations are among them, so that they get gradients too.
type Inputs = (Vec<Param<Tensor<2>>>, Vec<Param<Tensor<1>>>);

struct Trial<'a> {
    device: &'a Device,
    pass: Pass,
    uses_store: bool,
}

impl Trial<'_> {
    /// Values that bf16 holds exactly, so that no rounding of an input flips a ReLU.
    fn normal<const D: usize>(&self, seed: u64, shape: [usize; D], deviation: f32) -> Tensor<D> {
        let mut values = random::normal(&[seed], shape.iter().product(), 0.0, deviation);
        values.iter_mut().for_each(|value| *value = half::bf16::from_f32(*value).into());
        Tensor::from_data(TensorData::new(values, shape), (self.device, DType::F32))
    }

    /// The output, then the gradient of each input. A matrix is its shape and its deviation; the
    /// vectors are their lengths and one deviation.
    fn differentiate(
        &self,
        matrices: &[([usize; 2], f32)],
        (vectors, deviation): (&[usize], f32),
        operation: impl FnOnce(&Inputs, &Pass) -> Tensor<2>,
    ) -> Vec<Tensor<1>> {
        let matrix = |(seed, &(shape, deviation))| {
            Param::from_tensor(self.normal(seed, shape, deviation).autodiff())
        };
        let vector =
            |(seed, &len)| Param::from_tensor(self.normal(seed, [len], deviation).autodiff());
        let inputs =
            ((0..).zip(matrices).map(matrix).collect(), (100..).zip(vectors).map(vector).collect());
        let (store, pass) = (WeightStore::new(&inputs), self.pass.clone());
        let pass = if self.uses_store { pass.with_store(&store) } else { pass };
        let output = operation(&inputs, &pass).cast(DType::F32);
        let weighted = output.clone() * self.normal(999, output.dims(), 1.0).autodiff();
        store.collect(&inputs, weighted.sum().backward());
        let gradients = store.slots().iter().map(|slot| slot.with_gradient(|sum| sum.clone()));
        [output.reshape([-1])].into_iter().chain(gradients).collect()
    }

    fn run(&self, case: Case) -> Vec<Tensor<1>> {
        match case {
            Case::Linear { rows, from, to, input_major, biased, relu, dropped } => {
                let [used, columns] = if input_major { [from, to] } else { [to, from] };
                let matrices =
                    [([rows, from], 1.0), ([used + 3, columns], (from as f32).sqrt().recip())];
                // A GPU rounds the product before it adds the bias, which flips ReLUs in proportion to
                // the bias's size. Each flip is a large error in a gradient.
                let bias = if relu { 0.01 } else { 0.5 };
                self.differentiate(&matrices, (&[to], bias), |(matrices, vectors), pass| {
                    let weight = Weight::rows(&matrices[1], 2..used + 2);
                    let layer =
                        if input_major { Linear::input_major(weight) } else { Linear::new(weight) };
                    let layer = if biased { layer.bias(&vectors[0]) } else { layer };
                    let layer = if relu { layer.relu() } else { layer };
                    layer.dropout(dropout(pass, rows, dropped)).apply(matrices[0].val(), pass)
                })
            }
            Case::Norm { rows, width, dropped } => {
                self.differentiate(
                    &[([rows, width], 1.0); 2],
                    (&[width; 2], 0.5),
                    |(matrices, vectors), pass| {
                        let norm = LayerNorm {
                            gain: vectors[0].clone(),
                            bias: vectors[1].clone(),
                            epsilon: 1e-5,
                        };
                        let dropout = || dropout(pass, rows, dropped);
                        // Used twice, as in a residual connection.
                        let x = scale_and_drop(matrices[0].val(), 1.5, dropout(), pass);
                        let y = norm.add_and_norm(x.clone(), matrices[1].val(), dropout(), pass);
                        let y = add(y, x.clone(), pass);
                        let both = Tensor::cat(vec![y, scale_and_drop(x, 2.0, None, pass)], 0);
                        select_rows(both, &picks(2 * rows, 2 * rows), pass)
                    },
                )
            }
            Case::Embedding { words, width, count } => self.differentiate(
                &[([words + 2, width], 1.0)],
                (&[], 0.5),
                |(matrices, _), pass| {
                    embedding(Weight::rows(&matrices[0], 1..words + 1), &picks(count, words), pass)
                },
            ),
            Case::Newest { lanes, old, new, width, keep } => {
                let old = (old > 0).then(|| self.normal(1, [lanes, old, width], 1.0));
                let new = self.normal(2, [lanes, new, width + 3], 1.0);
                let kept = newest_rows(old, new, 2..width + 2, keep, &self.pass);
                kept.into_iter().map(|rows| rows.reshape([-1])).collect()
            }
            Case::CrossEntropy { rows, width, first, second } => {
                let (deviation, lens) = (2.0 / (width as f32).sqrt(), [first + 5, second.max(1)]);
                let matrices = [
                    ([rows, width], 1.0),
                    ([lens[0], width], deviation),
                    ([lens[1], width], deviation),
                ];
                let mut targets = picks(rows, first + second);
                targets[0] = (first + second - 1) as u32;
                self.differentiate(&matrices, (&lens, 0.5), |(matrices, vectors), pass| {
                    let classes = [
                        Classes {
                            weight: Weight::rows(&matrices[1], 4..first + 4),
                            bias: Weight::rows(&vectors[0], 4..first + 4),
                        },
                        Classes { weight: (&matrices[2]).into(), bias: (&vectors[1]).into() },
                    ];
                    linear_cross_entropy(
                        matrices[0].val(),
                        &classes[..1 + second.min(1)],
                        &targets,
                        pass,
                    )
                    .unsqueeze()
                })
            }
            Case::Attention { lanes, heads, head, queries, remembered, window, dropped } => {
                let width = heads * head;
                let shapes = [
                    [lanes * queries, 3 * width],
                    [lanes * remembered.max(1), 2 * width],
                    [remembered + queries, width],
                ];
                self.differentiate(
                    &shapes.map(|shape| (shape, 0.7)),
                    (&[width; 2], 0.5),
                    |(matrices, vectors), pass| {
                        let attention = RelativeAttention {
                            heads,
                            memory: (remembered > 0).then(|| {
                                regroup(matrices[1].val(), [lanes, remembered, 2 * width], pass)
                            }),
                            positions: matrices[2].val(),
                            content_bias: &vectors[0],
                            position_bias: &vectors[1],
                            window,
                            dropout: dropout(pass, lanes * queries, dropped),
                        };
                        attention.apply(
                            regroup(matrices[0].val(), [lanes, queries, 3 * width], pass),
                            pass,
                        )
                    },
                )
            }
            Case::Packed { sequences, heads, head, longest, remembered, is_causal, dropped } => {
                let mut starts = vec![0, longest as u32];
                for len in picks(sequences - 1, longest) {
                    starts.push(starts[starts.len() - 1] + len + 1);
                }
                let rows = starts[sequences] as usize;
                let shapes =
                    [[rows, 3 * heads * head], [sequences * remembered.max(1), 2 * heads * head]];
                self.differentiate(
                    &shapes.map(|shape| (shape, 0.7)),
                    (&[], 0.5),
                    |(matrices, _), pass| {
                        let dropout = dropout(pass, rows, dropped);
                        let memory = (remembered > 0).then(|| {
                            regroup(
                                matrices[1].val(),
                                [sequences, remembered, 2 * heads * head],
                                pass,
                            )
                        });
                        Attention { heads, starts: &starts, is_causal, memory, dropout }
                            .apply(matrices[0].val(), pass)
                    },
                )
            }
            Case::Activation { rows, width, function } => {
                self.differentiate(&[([rows, width], 3.0)], (&[], 0.5), |(matrices, _), pass| {
                    function.apply(matrices[0].val(), pass)
                })
            }
            Case::Optimizer { rule, len, deviation } => self.optimize(rule, len, deviation),
        }
    }

    /// The weights, gradients and moments after three steps, and each step's squared norm.
    fn optimize(&self, rule: Rule, len: usize, deviation: f32) -> Vec<Tensor<1>> {
        let matrix =
            Param::from_tensor(self.normal(0, [len.div_ceil(37), 37], deviation).autodiff());
        // More weights than one launch of a GPU takes.
        let vector = |extra| {
            Param::from_tensor(
                self.normal(extra, [len % 50 + extra as usize], deviation).autodiff(),
            )
        };
        let mut model = (matrix, (1..35).map(vector).collect::<Vec<_>>()).valid();
        let store = WeightStore::new(&model);
        let (slots, mut results) = (store.slots(), Vec::new());
        let mut moments = vec![Vec::new(); slots.len()];
        let product = |weight: &Param<Tensor<2>>, pass: &Pass| {
            Linear::new(weight)
                .apply(self.normal(5, [3, 37], 1.0), pass)
                .cast(DType::F32)
                .reshape([-1])
        };
        let stored = self.pass.clone().with_store(&store);
        for step in 1..4 {
            // The store's copy of a weight must follow each update.
            results.push(product(&model.0, &stored) - product(&model.0, &self.pass));
            for (seed, slot) in (100 * step..).zip(slots) {
                slot.with_gradient(|sum| add_into(sum, self.normal(seed, sum.dims(), 3.0)));
            }
            let update = Update {
                rule,
                step,
                rate: 0.1,
                betas: [0.9, 0.99],
                epsilon: 1e-3,
                weight_decay: 0.2,
                gradient_scale: 0.5,
            };
            let mut squares = Vec::new();
            if self.pass.references_only {
                model = map_flat(model, |index, weight| {
                    let update =
                        Update { weight_decay: if index == 0 { 0.2 } else { 0.0 }, ..update };
                    moments[index].resize_with(rule.moments(), || weight.zeros_like());
                    slots[index].with_gradient(|gradient| {
                        squares.push(gradient.clone().square());
                        update.apply_reference(weight, gradient, &mut moments[index]);
                    });
                });
            } else {
                squares.push(store.gradient_squares());
                model = store.update(model, &mut moments, &update);
            }
            let sum: f64 =
                HostValues::of(Tensor::cat(squares, 0)).iter().map(|&term| f64::from(term)).sum();
            results.push(HostValues::from(vec![sum as f32]).to_tensor(self.device));
        }
        results.extend(flat_values(&model).into_iter().map(|(_, weight)| weight));
        results.extend(slots.iter().map(|slot| slot.with_gradient(|sum| sum.clone())));
        results.into_iter().chain(moments.into_iter().flatten()).collect()
    }
}

fn dropout(pass: &Pass, rows: usize, is_on: bool) -> Option<Dropout> {
    pass.rows((0..rows as u64).map(|row| (row / 3, row % 3)))
        .dropout(5, if is_on { 0.3 } else { 0.0 })
}

fn picks(count: usize, below: usize) -> Vec<u32> {
    (0..count as u32).map(|i| random::draw(11, i) % below as u32).collect()
}

impl Case {
    /// The output and every gradient. With `uses_store`, kernels add gradients into a [`WeightStore`].
    pub fn results(&self, device: &Device, pass: Pass, uses_store: bool) -> Vec<Vec<f32>> {
        let tensors = Trial { device, pass, uses_store }.run(*self);
        tensors.into_iter().map(|tensor| HostValues::of(tensor).to_vec()).collect()
    }
}
