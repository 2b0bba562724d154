//! A run is the same on any devices.

use crate::support::{Sandbox, assert_close, number};

/// Trains on one CPU and with `placement`, and compares all that both runs measured.
fn assert_same_run(settings: &str, placement: &str) {
    let sandbox = Sandbox::new();
    sandbox.train_tiny("one", settings);
    sandbox.train_tiny("many", &format!("{settings} {placement}"));
    for (split, field) in
        [("train", "loss"), ("train", "tokens"), ("valid", "loss"), ("test", "loss")]
    {
        let [one, many] = ["one", "many"].map(|run| sandbox.metric(run, split, field));
        assert_close(&many, &one, 1e-4, &format!("{settings} {placement}: {split} {field}"));
    }
}

#[test]
fn three_devices_give_the_losses_of_one_with_every_optimizer() {
    for optimizer in ["adam", "adamw", "lamb", "sgd"] {
        assert_same_run(&format!("optimizer={optimizer} weight_decay=0.1"), "devices=cpu,cpu,cpu");
    }
}

#[test]
fn threads_do_not_change_a_bit() {
    let sandbox = Sandbox::new();
    for threads in ["1", "3"] {
        let mut train = sandbox.command(&format!("train tiny.toml out={threads}"));
        assert!(train.env("RAYON_NUM_THREADS", threads).output().unwrap().status.success());
    }
    assert!(sandbox.weights("1") == sandbox.weights("3"));
}

#[test]
fn the_list_of_devices_accounts_for_every_backend() {
    let listing = Sandbox::new().run("devices");
    let found = listing["devices"].as_array().unwrap();
    for backend in ["cuda", "wgpu", "cpu"] {
        let is_found = found.iter().any(|one| one["name"].as_str().unwrap().starts_with(backend));
        assert_ne!(is_found, listing["unavailable"][backend].is_string(), "{listing}");
    }
    let is_left_out = listing["unavailable"]["cuda"].to_string().contains("built without");
    assert_eq!(is_left_out, !cfg!(feature = "cuda"));
}

#[test]
fn evaluation_counts_each_token_once_on_more_devices_than_lanes() {
    let sandbox = Sandbox::new();
    sandbox.train_tiny("run", "");
    let [one, five] =
        ["cpu", "cpu,cpu,cpu,cpu,cpu"].map(|list| sandbox.run(&format!("eval run devices={list}")));
    assert_eq!(one["tokens"], five["tokens"]);
    assert_close(&[number(&five["loss"])], &[number(&one["loss"])], 1e-6, "loss");
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs a GPU, or a software Vulkan driver such as lavapipe"]
fn wgpu_gives_the_losses_of_the_cpu_alone_and_beside_it() {
    let sandbox = Sandbox::new();
    let [cpu, wgpu, mixed] = ["cpu", "wgpu", "wgpu,cpu"].map(|devices| {
        // Both lists give the GPU four lanes at a time, so its kernels are compiled once.
        sandbox.run(&format!(
            "train demo devices={devices} precision=f32 batch=8 micro_batch=4 steps=20 warmup=0 \
             eval_every=0 out={devices}"
        ));
        sandbox.metric(devices, "train", "loss")
    });
    assert_close(&wgpu, &cpu, 1e-4, "wgpu");
    assert_close(&mixed, &cpu, 1e-4, "wgpu,cpu");
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs a GPU, or a software Vulkan driver such as lavapipe"]
fn a_run_moves_between_wgpu_and_the_cpu() {
    let sandbox = Sandbox::new();
    let settings = "schedule=constant eval_every=4 optimizer=lamb arch.dropatt=0.1";
    sandbox.train_tiny("cpu", &format!("{settings} steps=12"));
    sandbox.train_tiny("moved", &format!("{settings} steps=4"));
    sandbox.run("resume moved steps=8 devices=wgpu");
    sandbox.run("resume moved steps=12 devices=cpu");
    for split in ["train", "valid"] {
        let [cpu, moved] = ["cpu", "moved"].map(|run| sandbox.metric(run, split, "loss"));
        assert_close(&moved, &cpu, 1e-4, split);
    }
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs a GPU, or a software Vulkan driver such as lavapipe"]
fn wgpu_passes_the_check_of_its_kernels() {
    let checked = Sandbox::new().run("devices --check wgpu")["checked"].take();
    for (one, precision) in checked.as_array().unwrap().iter().rev().zip(["f32", "f16"]) {
        assert_eq!([&one["device"], &one["precision"]], ["wgpu:0", precision]);
        assert!(number(&one["error"]) > 0.0, "kernels ran, and not the references");
    }
}
