//! What kiln promises of every model: any devices, any interruption, and any later version.

use std::process::Stdio;
use std::time::Duration;

use kiln_ops::random::draw;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::support::{Sandbox, assert_close, repository};

/// Each has a recipe in `tests/stored`, and there a run of it that an earlier kiln stopped at step 3.
const MODELS: [&str; 4] = ["xl", "classify", "mlm", "gpt2"];

/// Has a copy of `tests/stored`.
fn sandbox() -> Sandbox {
    let (sandbox, stored) = (Sandbox::new(), repository().join("tests/stored"));
    for entry in walkdir::WalkDir::new(&stored)
        .into_iter()
        .map(Result::unwrap)
        .filter(|entry| entry.file_type().is_file())
    {
        let name = entry.path().strip_prefix(&stored).unwrap().to_str().unwrap();
        sandbox.write(name, std::fs::read(entry.path()).unwrap());
    }
    sandbox
}

fn losses(sandbox: &Sandbox, run: &str) -> Vec<f64> {
    ["train", "valid"].map(|split| sandbox.metric(run, split, "loss")).concat()
}

#[test]
fn a_run_in_format_1_goes_on_as_the_version_that_stored_it_did() {
    let sandbox = sandbox();
    for model in MODELS {
        let run = format!("format-1/{model}");
        let result = sandbox.command(&format!("resume {run} steps=6")).output().unwrap();
        let messages = crate::support::stderr(&result);
        assert!(result.status.success() && messages.contains("after step 3"), "{messages}");
        assert_close(
            &losses(&sandbox, &run),
            &losses(&sandbox, &format!("{run}/unbroken")),
            1e-5,
            model,
        );
    }
}

proptest! {
    #![proptest_config(Config { cases: 8, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_cut_of_the_batch_gives_the_same_run(
        shares in proptest::collection::vec(0..5u8, 0..8),
        batch in 1..12,
        micro_batch in 1..5,
    ) {
        let (sandbox, devices) = (sandbox(), ",cpu".repeat(shares.len()));
        let shares: String = shares.iter().map(|share| format!(",{share}")).collect();
        let placement = format!("devices=cpu{devices} shares=1{shares} micro_batch={micro_batch}");
        for model in MODELS {
            let [one, many] = [("one", ""), ("many", &placement)].map(|(name, placement)| {
                sandbox.run(&format!("train {model}.toml out={model}-{name} steps=20 eval_every=10 batch={batch} {placement}"));
                losses(&sandbox, &format!("{model}-{name}"))
            });
            assert_close(&many, &one, 1e-4, &format!("{model} batch={batch} {placement}"));
        }
    }
}

/// `KILN_KILLS` sets how many.
#[test]
fn a_run_that_is_killed_at_any_moment_ends_as_an_unbroken_one() {
    const LONG: &str = "steps=120 eval_every=7 save_every=1";
    let wanted: u32 = std::env::var("KILN_KILLS").map_or(12, |count| count.parse().unwrap());
    let (sandbox, mut kills, mut while_saving, mut tries) = (sandbox(), 0, 0, 0);
    for model in MODELS {
        sandbox.run(&format!("train {model}.toml out={model} {LONG}"));
    }
    for (round, model) in (0..).zip(MODELS.into_iter().cycle()) {
        if kills >= wanted && round >= MODELS.len() {
            break;
        }
        let run = format!("killed-{round}");
        let logged = || {
            sandbox.path(&format!("{run}/metrics.jsonl")).metadata().map_or(0, |file| file.len())
        };
        for line in [
            format!("train {model}.toml out={run} {LONG}"),
            format!("resume {run}"),
            format!("resume {run}"),
        ] {
            tries += 1;
            let enough = logged() + 1 + u64::from(draw(1, tries) % 4000);
            let mut process =
                sandbox.command(&line).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            while logged() < enough && process.try_wait().unwrap().is_none() {
                std::thread::sleep(Duration::from_micros(200));
            }
            std::thread::sleep(Duration::from_micros((draw(2, tries) % 2000).into()));
            let ended = process.try_wait().unwrap();
            assert!(ended.is_none_or(|status| status.success()), "{line}");
            process.kill().and_then(|()| process.wait()).unwrap();
            kills += u32::from(ended.is_none());
            let saved = std::fs::read_dir(sandbox.path(&format!("{run}/checkpoints")))
                .into_iter()
                .flatten();
            while_saving +=
                u32::from(saved.flatten().any(|entry| kiln_hub::files::is_fragment(&entry.path())));
        }
        sandbox.run(&format!("resume {run}"));
        assert_eq!(losses(&sandbox, &run), losses(&sandbox, model), "{run} of {model}");
        assert!(sandbox.weights(&run) == sandbox.weights(model), "{run} of {model}");
    }
    println!("{kills} kills, {while_saving} of them while a checkpoint was half written");
}
