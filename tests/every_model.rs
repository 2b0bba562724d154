//! What kiln promises of every model: any devices, any interruption, and any later version.

use std::process::Stdio;
use std::time::Duration;

use kiln_ops::random::draw;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::support::{MODELS, Sandbox, assert_close, mean, number};

#[test]
fn a_run_in_format_1_goes_on_as_the_version_that_stored_it_did() {
    let sandbox = Sandbox::with_stored();
    for model in MODELS {
        let run = format!("format-1/{model}");
        let result = sandbox.command(&format!("resume {run} steps=6")).output().unwrap();
        let messages = crate::support::stderr(&result);
        assert!(result.status.success() && messages.contains("after step 3"), "{messages}");
        assert_close(
            &sandbox.losses(&run),
            &sandbox.losses(&format!("{run}/unbroken")),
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
        let (sandbox, devices) = (Sandbox::with_stored(), ",cpu".repeat(shares.len()));
        let shares: String = shares.iter().map(|share| format!(",{share}")).collect();
        let placement = format!("devices=cpu{devices} shares=1{shares} micro_batch={micro_batch}");
        for model in MODELS {
            let [one, many] = [("one", ""), ("many", &placement)].map(|(name, placement)| {
                sandbox.run(&format!("train {model}.toml out={model}-{name} steps=20 eval_every=10 batch={batch} {placement}"));
                sandbox.losses(&format!("{model}-{name}"))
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
    let (sandbox, mut kills, mut while_saving, mut tries) = (Sandbox::with_stored(), 0, 0, 0);
    for model in MODELS {
        sandbox.run(&format!("train {model}.toml out={model} {LONG}"));
    }
    for (round, model) in (0..).zip(MODELS.into_iter().cycle()) {
        if kills >= wanted && round >= MODELS.len() {
            break;
        }
        let run = format!("killed-{round}");
        let logged = || sandbox.logged(&run);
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
        assert_eq!(sandbox.losses(&run), sandbox.losses(model), "{run} of {model}");
        assert!(sandbox.weights(&run) == sandbox.weights(model), "{run} of {model}");
    }
    println!("{kills} kills, {while_saving} of them while a checkpoint was half written");
}

#[test]
fn f16_follows_f32_and_resumes_with_its_loss_scale() {
    let sandbox = Sandbox::with_stored();
    for model in MODELS {
        let train = |name: &str, changes: &str| {
            sandbox.run(&format!("train {model}.toml out={model}-{name} eval_every=10 {changes}"));
            sandbox.losses(&format!("{model}-{name}"))
        };
        let (exact, rounded) = (train("f32", "steps=20"), train("f16", "steps=20 precision=f16"));
        assert_close(&rounded, &exact, 5e-3, model);
        assert!(rounded != exact);
        train("cut", "steps=10 precision=f16");
        sandbox.run(&format!("resume {model}-cut steps=20"));
        assert_eq!(sandbox.losses(&format!("{model}-cut")), rounded);
    }
}

#[test]
fn shares_by_speed_are_stored_and_change_no_loss() {
    let sandbox = Sandbox::with_stored();
    for model in MODELS {
        let [one, many] =
            [("one", ""), ("many", "devices=cpu,cpu shares=auto")].map(|(name, changes)| {
                sandbox.run(&format!("train {model}.toml out={model}-{name} steps=6 {changes}"));
                sandbox.losses(&format!("{model}-{name}"))
            });
        assert_close(&many, &one, 1e-4, model);
        let stored: toml::Table =
            sandbox.text(&format!("{model}-many/config.toml")).parse().unwrap();
        let shares = stored["shares"].as_array().unwrap();
        assert!(shares.len() == 2 && shares.contains(&100.0.into()), "{shares:?}");
    }
}

#[test]
fn a_profile_accounts_for_the_whole_step_and_changes_no_loss() {
    let sandbox = Sandbox::with_stored();
    for model in ["xl", "gpt2"] {
        sandbox.run(&format!("train {model}.toml out={model} steps=3"));
        let result =
            sandbox.run(&format!("train {model}.toml out={model}-timed steps=3 profile=true"));
        assert_eq!(sandbox.losses(&format!("{model}-timed")), sandbox.losses(model));
        let rows = result["profile"]["operations"].as_array().unwrap();
        let row = |name: &str| rows.iter().find(|row| row["name"] == name).unwrap();
        let shares: f64 = rows.iter().map(|row| number(&row["share"])).sum();
        assert_close(&[shares], &[2.0], 1e-9, "the parts, and the whole");
        assert!(number(&row("outside kernels")["share"]) >= 0.0);
        assert_eq!([&row("attention")["calls"], &row("optimizer")["calls"]], [2.0, 1.0]);
        if model == "gpt2" {
            // Two layers of 6 × 18, 6 × 6, 6 × 7 and 7 × 6.
            let tokens = mean(&sandbox.metric(model, "train", "tokens")[1..]);
            assert_eq!(row("linear")["flops"], tokens * 2.0 * 2.0 * 228.0);
        }
    }
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs a GPU, or a software Vulkan driver such as lavapipe"]
fn f16_on_wgpu_follows_f32_on_the_cpu() {
    let sandbox = Sandbox::with_stored();
    for model in ["xl", "classify", "gpt2"] {
        let [cpu, wgpu] = [("cpu", "f32"), ("wgpu", "f16")].map(|(device, precision)| {
            let run = format!("{model}-{device}");
            sandbox.run(&format!("train {model}.toml out={run} steps=6 eval_every=0 devices={device} precision={precision}"));
            sandbox.losses(&run)
        });
        assert_close(&wgpu, &cpu, 5e-3, model);
    }
}
