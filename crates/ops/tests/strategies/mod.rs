//! Cases of odd sizes.

use kiln_ops::Activation;
use kiln_ops::check::Case;
use kiln_ops::optimizer::Rule;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn case() -> impl Strategy<Value = Case> {
    let linear = (1..110usize, 1..100usize, 1..150usize, any::<[bool; 4]>()).prop_map(
        |(rows, from, to, [input_major, biased, relu, dropped])| Case::Linear {
            rows,
            from,
            to,
            input_major,
            biased,
            relu,
            dropped,
        },
    );
    let norm = (1..80usize, 3..90usize, any::<bool>())
        .prop_map(|(rows, width, dropped)| Case::Norm { rows, width, dropped });
    let embedding = (1..40usize, 1..70usize, 1..90usize)
        .prop_map(|(words, width, count)| Case::Embedding { words, width, count });
    let newest = (1..4usize, 0..40usize, 1..40usize, 1..20usize, 0..90usize)
        .prop_map(|(lanes, old, new, width, keep)| Case::Newest { lanes, old, new, width, keep });
    let cross_entropy = (1..60usize, 1..50usize, 1..900usize, 0..4usize)
        .prop_map(|(rows, width, first, second)| Case::CrossEntropy { rows, width, first, second });
    let lengths = (prop_oneof![1..4usize, 1..110usize], prop_oneof![Just(0), 1..70usize]);
    let attention = (
        1..4usize,
        1..4usize,
        1..45usize,
        lengths,
        proptest::option::of(1..60usize),
        any::<bool>(),
    )
        .prop_map(|(lanes, heads, head, (queries, remembered), window, dropped)| {
            Case::Attention { lanes, heads, head, queries, remembered, window, dropped }
        });
    let packed = (
        1..6usize,
        1..4usize,
        1..45usize,
        prop_oneof![1..4usize, 1..110usize],
        prop_oneof![Just(0), 1..70usize],
        any::<[bool; 2]>(),
    )
        .prop_map(|(sequences, heads, head, longest, remembered, [is_causal, dropped])| {
            Case::Packed { sequences, heads, head, longest, remembered, is_causal, dropped }
        });
    let function = select(vec![Activation::Gelu, Activation::GeluTanh, Activation::Tanh]);
    let activation = (1..400usize, 1..150usize, function)
        .prop_map(|(rows, width, function)| Case::Activation { rows, width, function });
    let rule = select(vec![Rule::Adam, Rule::AdamW, Rule::Lamb, Rule::Sgd]);
    let optimizer = (rule, prop_oneof![1..50usize, 30_000..70_000usize], select(vec![0.0, 1.0]))
        .prop_map(|(rule, len, deviation)| Case::Optimizer { rule, len, deviation });
    prop_oneof![
        linear,
        norm,
        embedding,
        newest,
        cross_entropy,
        attention,
        packed,
        activation,
        optimizer
    ]
}
