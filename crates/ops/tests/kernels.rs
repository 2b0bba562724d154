//! Holds every CPU kernel to its reference, forward and backward, on odd shapes.

mod strategies;

use burn::tensor::{Device, Tensor};
use kiln_ops::check::{Case, pass};
use kiln_ops::{HostValues, Pass, Precision, scale_and_drop};
use proptest::prelude::*;

fn check(case: Case) {
    let cpu = Device::flex();
    for precision in Precision::ALL {
        case.check(&cpu, precision).unwrap();
        let on_threads = |threads, uses_store| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| case.results(&cpu, pass().with_precision(precision), uses_store))
        };
        assert!(
            on_threads(1, false) == on_threads(3, true),
            "threads and a store must not change a bit"
        );
    }
}

proptest! {
    #![proptest_config(strategies::seeded(360))]

    #[test]
    fn every_operation(case in strategies::case()) {
        check(case);
    }
}

#[test]
fn the_table_that_checks_devices() {
    Case::table().into_iter().for_each(check);
}

#[test]
fn shapes_beyond_one_cache_block() {
    for (rows, from, to, [input_major, relu, dropped]) in [
        (7, 3301, 133, [false, true, true]),
        (3203, 19, 70, [true, false, false]),
        (13, 35, 2309, [false, false, true]),
    ] {
        check(Case::Linear { rows, from, to, input_major, biased: true, relu, dropped });
    }
    check(Case::CrossEntropy { rows: 9, width: 7, first: 7001, second: 2 });
    check(Case::Optimizer { rule: kiln_ops::optimizer::Rule::Lamb, len: 100_003, deviation: 1.0 });
}

#[test]
fn dropout_depends_on_the_place_and_not_on_the_batch() {
    let mask = |seed, step, site, examples: std::ops::Range<u64>| {
        let pass = Pass::training(seed, step);
        let rows = pass.rows(
            examples.clone().flat_map(|example| (0..10).map(move |position| (example, position))),
        );
        let ones = Tensor::ones([examples.count() * 10, 500], &Device::flex());
        HostValues::of(scale_and_drop(ones, 1.0, rows.dropout(site, 0.25), &pass)).to_vec()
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
