//! The arithmetic of a step, in the cases that other trainers have got wrong.

use crate::support::{Sandbox, assert_close, number};

const SGD: &str = "optimizer=sgd schedule=constant eval_every=0 dropout=0";

/// Has `ten.csv`, the first ten rows of the stored table.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_stored();
    let rows = sandbox.text("rows.csv");
    sandbox.write("ten.csv", rows.lines().take(11).collect::<Vec<_>>().join("\n"));
    sandbox
}

#[test]
fn ten_examples_in_fours_are_three_updates_of_which_the_last_averages_two() {
    let sandbox = sandbox();
    let train = format!("train classify.toml data=ten.csv epochs=1 lr=0 {SGD}");
    sandbox.run(&format!("{train} batch=4 micro_batch=2 out=fours"));
    sandbox.run(&format!("{train} batch=10 out=all"));
    let [first, second, last] = sandbox.losses("fours")[..] else { panic!("not three updates") };
    assert_close(&[0.4 * (first + second) + 0.2 * last], &sandbox.losses("all"), 1e-6, "loss");
    sandbox.fails(&format!("{train} micro_batch=0"), 2, &["micro_batch", "from 1"]);
}

#[test]
fn the_schedule_moves_once_an_update_in_every_layout() {
    let sandbox = Sandbox::new();
    for (run, layout) in [("one", ""), ("four", "devices=cpu,cpu,cpu,cpu micro_batch=1")] {
        sandbox.train_tiny(
            run,
            &format!("schedule=linear lr=1e-3 warmup=10 steps=100 eval_every=0 {layout}"),
        );
        assert_close(&[sandbox.metric(run, "train", "lr")[55]], &[5e-4], 1e-12, run);
    }
}

#[test]
fn idle_devices_add_zero() {
    let sandbox = Sandbox::new();
    let spread = sandbox.train_tiny("five", "batch=3 devices=cpu,cpu,cpu,cpu,cpu");
    assert_close(&spread, &sandbox.train_tiny("one", "batch=3"), 1e-4, "losses");
}

#[test]
fn ten_examples_on_three_devices_of_which_two_are_wrong_score_0_8() {
    let sandbox = sandbox();
    let predict = |devices: &str| {
        let line = format!("predict format-1/classify ten.csv devices={devices}");
        let lines = crate::support::output_of(&mut sandbox.command(&line));
        lines.lines().map(|line| line.split('\t').take(2).map(String::from).collect()).collect()
    };
    let predicted: Vec<Vec<String>> = predict("cpu,cpu,cpu");
    assert!(predicted.len() == 10 && predicted == predict("cpu"));
    let mut table = String::from("text,label\n");
    for (row, line) in sandbox.text("ten.csv").lines().skip(1).enumerate() {
        let (text, own) = (line.split(',').next().unwrap(), &predicted[row][1][..]);
        let other = if own == "red" { "blue" } else { "red" };
        table += &format!("{text},{}\n", if row < 2 { other } else { own });
    }
    sandbox.write("known.csv", table);
    let result = sandbox.run("eval format-1/classify data=known.csv devices=cpu,cpu,cpu");
    assert_eq!([&result["accuracy"], &result["examples"]], [0.8, 10.0]);
}

#[test]
fn one_norm_of_the_sum_over_devices_is_clipped() {
    let sandbox = Sandbox::new();
    sandbox.train_tiny("before", &format!("steps=0 {SGD}"));
    sandbox.train_tiny("after", &format!("steps=1 lr=1 clip=0.01 devices=cpu,cpu {SGD}"));
    assert!(sandbox.metric("after", "train", "grad_norm")[0] > 0.1);
    // model/ repeats tied weights, so they are read back into a model.
    let flat = |run: &str| {
        let model = kiln_transformer_xl::TransformerXl::load(
            &kiln_hub::Folder::find(sandbox.path(run)).unwrap(),
            &burn::tensor::Device::flex(),
        );
        let weights = kiln_ops::flat_values(&model.unwrap()).into_iter();
        weights.flat_map(|(_, weight)| crate::support::widened(weight)).collect::<Vec<_>>()
    };
    let moved: f64 = flat("before").iter().zip(flat("after")).map(|(a, b)| (a - b).powi(2)).sum();
    assert_close(&[moved.sqrt()], &[0.01], 1e-5, "the length of the step");
}

#[test]
fn failure_4_memory_is_the_same_on_1_2_and_4_devices_that_do_not_divide_its_lanes() {
    let sandbox = Sandbox::new();
    let [one, two, four] = ["cpu", "cpu,cpu", "cpu,cpu,cpu,cpu"].map(|devices| {
        let losses =
            sandbox.train_tiny(devices, &format!("steps=4 lr=0.1 devices={devices} {SGD}"));
        let path = sandbox.path(&format!("{devices}/checkpoints/step-00000004.safetensors"));
        let saved = kiln_hub::Weights::safetensors(&path).unwrap();
        assert_eq!(saved.shape("carried.1"), Some(&[7, 13, 18][..]));
        let memory = ["carried.0", "carried.1"].map(|layer| saved.read(layer).unwrap()).concat();
        losses.into_iter().chain(memory.into_iter().map(f64::from)).collect::<Vec<_>>()
    });
    assert_close(&two, &one, 1e-5, "two devices");
    assert_close(&four, &one, 1e-5, "four devices");
}

#[test]
fn failure_2_a_batch_that_cannot_fit_is_refused_at_the_start_with_the_setting_to_lower() {
    let sandbox = Sandbox::with_stored();
    sandbox.write("long.txt", sandbox.text("text.txt").repeat(400));
    let huge =
        "data=long.txt seq_len=100000 arch.n_positions=100000 arch.n_inner=30000000 arch.n_embd=2";
    let parts = ["cpu has", "would need about", "a lower micro_batch"];
    sandbox.fails(&format!("train gpt2.toml out=run micro_batch=4 {huge}"), 2, &parts);
    assert!(!sandbox.path("run").exists());
}

#[test]
fn a_batch_that_overflows_in_f16_is_run_again_at_a_lower_scale() {
    let sandbox = sandbox();
    // Errors of hundreds, times the first scale, are beyond f16.
    let rows =
        (0..20).map(|row| format!("{},{}.5\n", ["red cat", "blue dog"][row % 2], 900 * (row % 2)));
    sandbox.write("far.csv", String::from_iter(["text,score\n".into()].into_iter().chain(rows)));
    let train = "train classify.toml data=far.csv eval_every=0";
    sandbox.run(&format!("{train} steps=6 out=f32"));
    sandbox.run(&format!("{train} steps=6 out=f16 precision=f16 devices=cpu,cpu"));
    let ratios: Vec<_> =
        sandbox.losses("f16").iter().zip(sandbox.losses("f32")).map(|(a, b)| a / b).collect();
    assert_close(&ratios, &[1.0; 6], 1e-4, "f16 over f32");
    let scales = sandbox.metric("f16", "train", "loss_scale");
    assert!(
        scales[0] < 1024.0 && !sandbox.text("f16/metrics.jsonl").contains("skipped"),
        "{scales:?}"
    );

    sandbox.run(&format!("{train} steps=3 out=cut precision=f16 devices=cpu,cpu"));
    sandbox.run("resume cut steps=6");
    assert_eq!(sandbox.metric("cut", "train", "loss_scale"), scales);
    assert!(sandbox.weights("cut") == sandbox.weights("f16"));
}

#[test]
fn a_run_that_overflows_at_every_scale_stops_and_keeps_its_checkpoint() {
    let sandbox = Sandbox::new();
    let line = "train tiny.toml out=run precision=f16 optimizer=sgd lr=1e7 clip=0 save_every=1";
    sandbox.fails(line, 1, &["not been finite since step 2", "precision=f32"]);
    assert_eq!(sandbox.list("run/checkpoints"), ["step-00000001.safetensors"]);
}

#[test]
fn a_classifier_on_references_gives_the_losses_of_the_kernels() {
    let sandbox = Sandbox::with_stored();
    let [kernels, references] = ["on", "off"].map(|switch| {
        let mut train =
            sandbox.command(&format!("train classify.toml steps=6 devices=cpu,cpu out={switch}"));
        crate::support::output_of(train.env("KILN_KERNELS", switch));
        sandbox.losses(switch)
    });
    assert_close(&references, &kernels, 1e-4, "losses");
    assert!(references != kernels);
}

#[cfg(target_os = "linux")]
#[test]
fn evaluation_takes_no_more_memory_for_ten_times_the_text() {
    let sandbox = Sandbox::with_stored();
    // Kept logits would take 2,000 bytes a token, and 200 MB for the longer text.
    sandbox.run("train gpt2.toml out=run steps=0 arch.vocab_size=500");
    let [short, long] = [5, 50].map(|copies| {
        sandbox.write("long.txt", sandbox.text("text.txt").repeat(copies));
        let mut command = sandbox.command("eval run data=long.txt eval.batch=50 devices=cpu");
        let mut process = command.stdout(std::process::Stdio::null()).spawn().unwrap();
        let mut peak = 0;
        crate::support::wait_until("it ends", || {
            let status = std::fs::read_to_string(format!("/proc/{}/status", process.id()))
                .unwrap_or_default();
            let kilobytes =
                status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
            peak = kilobytes.map_or(peak, |number| number.parse::<u64>().unwrap());
            process.try_wait().unwrap().is_some()
        });
        assert!(process.wait().unwrap().success());
        peak
    });
    assert!(long > 0 && long < short + 100_000, "{short} and {long} kB");
}

#[test]
fn patience_ends_a_run_that_has_stopped_improving_and_more_lets_it_go_on() {
    let sandbox = Sandbox::new();
    let result = sandbox.run("train tiny.toml out=run lr=0 steps=100 patience=2");
    assert_eq!((number(&result["steps"]), &result["ended_early"]), (30.0, &true.into()));
    assert_eq!(sandbox.run("resume run")["steps"], 30);
    assert_eq!(sandbox.run("resume run patience=4")["steps"], 50);
    assert_eq!(sandbox.run("train tiny.toml out=learns steps=40 patience=1")["steps"], 40);
    sandbox.fails("train tiny.toml patience=1 eval_every=0", 2, &["patience counts validations"]);
}
