//! Holds every CPU kernel to its reference, forward and backward, on odd shapes.

use burn::module::Param;
use burn::tensor::{DType, Device, Tensor, TensorData};
use kiln_ops::optimizer::{Rule, Update, add_into, sum_of_squares};
use kiln_ops::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

fn normal<const D: usize>(seed: u64, shape: [usize; D], deviation: f32) -> Tensor<D> {
    let values = random::normal(&[seed], shape.iter().product(), 0.0, deviation);
    Tensor::from_data(TensorData::new(values, shape), &Device::flex())
}

fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.without_autodiff().try_into_vec_as().unwrap()
}

fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32, what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|x| x * x).sum::<f32>().sqrt();
    let error = norm(&mut actual.iter().zip(expected).map(|(a, b)| a - b));
    let size = norm(&mut expected.iter().copied()).max(0.1 * (expected.len() as f32).sqrt());
    assert!(error <= tolerance * size, "{what}: error {error} against a norm of {size}");
}

/// Matrices and vectors. Activations are among them, so that they get gradients too.
type Inputs = (Vec<Param<Tensor<2>>>, Vec<Param<Tensor<1>>>);

/// Normal values that bf16 holds exactly, so that no rounding of an input flips a ReLU.
fn inputs(matrices: &[([usize; 2], f32)], vectors: &[usize]) -> Inputs {
    fn leaf<const D: usize>(seed: u64, shape: [usize; D], deviation: f32) -> Param<Tensor<D>> {
        let rounded = normal(seed, shape, deviation).cast(DType::BF16).cast(DType::F32);
        Param::from_tensor(rounded.autodiff())
    }
    (
        (0..)
            .zip(matrices)
            .map(|(seed, &(shape, deviation))| leaf(seed, shape, deviation))
            .collect(),
        (100..).zip(vectors).map(|(seed, &len)| leaf(seed, [len], 0.5)).collect(),
    )
}

/// The output, then the gradient of each input. With `direct`, kernels add into the store.
fn run(
    inputs: &Inputs,
    pass: Pass,
    direct: bool,
    operation: &dyn Fn(&Pass) -> Tensor<2>,
) -> Vec<Vec<f32>> {
    let store = WeightStore::new(inputs);
    let output = operation(&if direct { pass.with_store(&store) } else { pass }).cast(DType::F32);
    let weighted = output.clone() * normal(999, output.dims(), 1.0).autodiff();
    store.collect(inputs, weighted.sum().backward());
    let gradients = store.slots().iter().map(|slot| slot.with_gradient(|sum| values(sum.clone())));
    [values(output)].into_iter().chain(gradients).collect()
}

fn check(inputs: &Inputs, operation: impl Fn(&Pass) -> Tensor<2> + Sync) {
    let pass = || Pass::training(7, 3);
    let expected = run(inputs, pass().with_references(), false, &operation);
    for (precision, tolerance) in [(Precision::F32, 2e-5), (Precision::Bf16, 3e-2)] {
        let on_threads = |threads, direct| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| run(inputs, pass().with_precision(precision), direct, &operation))
        };
        let actual = on_threads(1, false);
        for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
            assert_close(actual, expected, tolerance, &format!("{precision:?}, tensor {index}"));
        }
        assert!(actual == on_threads(3, true), "threads and a store must not change a bit");
    }
}

fn dropout(pass: &Pass, rows: usize, on: bool) -> Option<Dropout> {
    pass.rows((0..rows as u64).map(|row| (row / 3, row % 3))).dropout(5, if on { 0.3 } else { 0.0 })
}

fn picks(count: usize, below: usize) -> Vec<u32> {
    (0..count as u32).map(|i| random::draw(11, i) % below as u32).collect()
}

fn check_linear(
    rows: usize,
    from: usize,
    to: usize,
    [input_major, biased, relu, dropped]: [bool; 4],
) {
    let [used, columns] = if input_major { [from, to] } else { [to, from] };
    let deviation = (from as f32).sqrt().recip();
    let all = inputs(&[([rows, from], 1.0), ([used + 3, columns], deviation)], &[to]);
    check(&all, |pass| {
        let weight = Weight::rows(&all.0[1], 2..used + 2);
        let mut layer = if input_major { Linear::input_major(weight) } else { Linear::new(weight) };
        if biased {
            layer = layer.bias(&all.1[0]);
        }
        if relu {
            layer = layer.relu();
        }
        layer.dropout(dropout(pass, rows, dropped)).apply(all.0[0].val(), pass)
    });
}

fn check_cross_entropy(rows: usize, width: usize, first: usize, second: usize) {
    let deviation = 2.0 / (width as f32).sqrt();
    let matrices = [
        ([rows, width], 1.0),
        ([first + 5, width], deviation),
        ([second.max(1), width], deviation),
    ];
    let all = inputs(&matrices, &[first + 5, second.max(1)]);
    let mut targets = picks(rows, first + second);
    targets[0] = (first + second - 1) as u32;
    check(&all, |pass| {
        let classes = [
            Classes {
                weight: Weight::rows(&all.0[1], 4..first + 4),
                bias: Weight::rows(&all.1[0], 4..first + 4),
            },
            Classes { weight: (&all.0[2]).into(), bias: (&all.1[1]).into() },
        ];
        linear_cross_entropy(all.0[0].val(), &classes[..1 + second.min(1)], &targets, pass)
            .unsqueeze()
    });
}

proptest! {
    #![proptest_config(Config { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn linear(rows in 1..110usize, from in 1..100usize, to in 1..150usize, options: [bool; 4]) {
        check_linear(rows, from, to, options);
    }

    #[test]
    fn add_and_norm(rows in 1..80usize, width in 3..90usize, dropped: bool) {
        let all = inputs(&[([rows, width], 1.0); 2], &[width; 2]);
        let norm = LayerNorm { gain: all.1[0].clone(), bias: all.1[1].clone(), epsilon: 1e-5 };
        check(&all, |pass| {
            // Used twice, as in a residual connection.
            let x = scale_and_drop(all.0[0].val(), 1.5, dropout(pass, rows, dropped), pass);
            let y = norm.add_and_norm(x.clone(), all.0[1].val(), dropout(pass, rows, dropped), pass);
            select_rows(Tensor::cat(vec![y, scale_and_drop(x, 2.0, None, pass)], 0), &picks(2 * rows, 2 * rows), pass)
        });
    }

    #[test]
    fn embedding_rows(words in 1..40usize, width in 1..70usize, count in 1..90usize) {
        let all = inputs(&[([words + 2, width], 1.0)], &[]);
        check(&all, |pass| embedding(Weight::rows(&all.0[0], 1..words + 1), &picks(count, words), pass));
    }

    #[test]
    fn newest(lanes in 1..4usize, old in 0..40usize, new in 1..40usize, width in 1..20usize, keep in 0..90usize) {
        let [kernel, reference] = [Pass::evaluation(), Pass::evaluation().with_references()].map(|pass| {
            let old = (old > 0).then(|| normal(1, [lanes, old, width], 1.0));
            let kept = newest_rows(old, normal(2, [lanes, new, width + 3], 1.0), 2..width + 2, keep, &pass);
            kept.map(|rows| (rows.dims(), values(rows)))
        });
        prop_assert_eq!(kernel, reference);
    }

    #[test]
    fn cross_entropy(rows in 1..60usize, width in 1..50usize, first in 1..900usize, second in 0..4usize) {
        check_cross_entropy(rows, width, first, second);
    }

    #[test]
    fn relative_attention(
        lanes in 1..4usize,
        heads in 1..4usize,
        h in 1..45usize,
        queries in prop_oneof![1..4usize, 1..110usize],
        remembered in prop_oneof![Just(0), 1..70usize],
        window in proptest::option::of(1..60usize),
        dropped: bool,
    ) {
        let width = heads * h;
        let matrices = [
            ([lanes * queries, 3 * width], 0.7),
            ([lanes * remembered.max(1), 2 * width], 0.7),
            ([remembered + queries, width], 0.7),
        ];
        let all = inputs(&matrices, &[width; 2]);
        check(&all, |pass| {
            let attention = RelativeAttention {
                heads,
                memory: (remembered > 0).then(|| all.0[1].val().reshape([lanes, remembered, 2 * width])),
                positions: all.0[2].val(),
                content_bias: &all.1[0],
                position_bias: &all.1[1],
                window,
                dropout: dropout(pass, lanes * queries, dropped),
            };
            attention.apply(all.0[0].val().reshape([lanes, queries, 3 * width]), pass)
        });
    }

    #[test]
    fn optimizer_steps(
        len in prop_oneof![1..50usize, 30_000..70_000usize],
        rule in proptest::sample::select(vec![Rule::Adam, Rule::AdamW, Rule::Lamb, Rule::Sgd]),
        deviation in proptest::sample::select(vec![0.0, 1.0]),
    ) {
        let [kernel, reference] = [Update::apply, Update::apply_reference].map(|apply| {
            let mut weight = normal(0, [len], deviation);
            let mut moments = vec![weight.zeros_like(); rule.moments()];
            let mut gradient = weight.zeros_like();
            for step in 1..4 {
                add_into(&mut gradient, normal(step, [len], 3.0));
                let update = Update {
                    rule, step, rate: 0.1, betas: [0.9, 0.99], epsilon: 1e-3, weight_decay: 0.2, gradient_scale: 0.5,
                };
                apply(&update, &mut weight, &mut gradient, &mut moments);
            }
            [weight, gradient].into_iter().chain(moments).map(values).collect::<Vec<_>>()
        });
        for (actual, expected) in kernel.iter().zip(&reference) {
            assert_close(actual, expected, 1e-5, &format!("{rule:?}"));
        }
    }
}

#[test]
fn shapes_beyond_one_cache_block() {
    check_linear(7, 3301, 133, [false, true, true, true]);
    check_linear(3203, 19, 70, [true, true, false, false]);
    check_linear(13, 35, 2309, [false, true, false, true]);
    check_cross_entropy(9, 7, 7001, 2);
}

#[test]
fn squares_are_summed_over_all_tasks() {
    let tensor = normal(4, [100_003], 1.0);
    let exact: f64 = values(tensor.clone()).iter().map(|&x| f64::from(x).powi(2)).sum();
    assert_close(&values(sum_of_squares(tensor)), &[exact as f32], 1e-6, "sum of squares");
}

#[test]
fn dropout_depends_on_the_place_and_not_on_the_batch() {
    let mask = |seed, step, site, examples: std::ops::Range<u64>| {
        let pass = Pass::training(seed, step);
        let rows = pass.rows(
            examples.clone().flat_map(|example| (0..10).map(move |position| (example, position))),
        );
        let ones = Tensor::ones([examples.count() * 10, 500], &Device::flex());
        values(scale_and_drop(ones, 1.0, rows.dropout(site, 0.25), &pass))
    };
    let whole = mask(1, 2, 3, 0..20);
    assert_eq!(whole[7 * 5000..9 * 5000], mask(1, 2, 3, 7..9));
    let share = |count: usize| count as f64 / whole.len() as f64;
    assert!((share(whole.iter().filter(|&&x| x == 0.0).count()) - 0.25).abs() < 0.005);
    for other in
        [mask(2, 2, 3, 0..20), mask(1, 3, 3, 0..20), mask(1, 2, 4, 0..20), mask(1, 2, 3, 1..21)]
    {
        let both = whole.iter().zip(&other).filter(|&(&a, &b)| a == 0.0 && b == 0.0).count();
        assert!((share(both) - 0.0625).abs() < 0.003, "masks are independent");
    }
}

/// The instruction set is fixed for a process, so the narrower ones run in processes of their own.
#[test]
fn narrower_instruction_sets_pass_too() {
    if std::env::var_os("KILN_CPU").is_some() {
        return;
    }
    for set in ["avx512", "avx2", "baseline"] {
        let mut tests = std::process::Command::new(std::env::current_exe().unwrap());
        let output = tests.env("KILN_CPU", set).output().unwrap();
        assert!(output.status.success(), "{set}: {}", String::from_utf8_lossy(&output.stdout));
    }
}
