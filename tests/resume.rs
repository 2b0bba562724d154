//! A run that is stopped, in whatever way, goes on as if it had not been.

use std::process::Stdio;
use std::time::Duration;

use crate::support::{Sandbox, assert_close, stderr};

const LAST: &str = "checkpoints/step-00000040.safetensors";

/// The run `whole`, and the run `cut` as it was when it had saved step 23, which is in epoch 2.
fn whole_and_cut(changes: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    for run in ["whole", "cut"] {
        sandbox.train_tiny(run, &format!("steps=40 save_every=23 {changes}"));
    }
    std::fs::remove_file(sandbox.path(&format!("cut/{LAST}"))).unwrap();
    sandbox
}

fn assert_identical(sandbox: &Sandbox) {
    for (split, field) in
        [("train", "step"), ("train", "loss"), ("train", "lr"), ("valid", "loss"), ("test", "loss")]
    {
        let [whole, cut] = ["whole", "cut"].map(|run| sandbox.metric(run, split, field));
        assert!(whole == cut, "{split} {field} differs");
    }
    assert!(sandbox.weights("whole") == sandbox.weights("cut"));
}

#[test]
fn a_resumed_run_is_identical_bit_for_bit() {
    for changes in ["", "precision=bf16 optimizer=lamb", "devices=cpu,cpu micro_batch=3"] {
        let sandbox = whole_and_cut(changes);
        sandbox.run("resume cut");
        assert_identical(&sandbox);
    }
}

#[test]
fn a_run_that_stops_at_the_very_end_of_an_epoch_resumes_bit_for_bit() {
    let sandbox = Sandbox::with_stored();
    for model in crate::support::MODELS {
        let [whole, cut] = ["whole", "cut"].map(|run| format!("{model}-{run}"));
        sandbox.run(&format!("train {model}.toml out={whole} epochs=2 eval_every=0"));
        sandbox.run(&format!("train {model}.toml out={cut} epochs=1 eval_every=0"));
        sandbox.run(&format!("resume {cut} epochs=2"));
        assert_eq!(sandbox.losses(&cut), sandbox.losses(&whole));
        assert!(sandbox.weights(&cut) == sandbox.weights(&whole));
    }
}

#[test]
fn a_run_resumes_on_other_devices() {
    let sandbox = whole_and_cut("devices=cpu,cpu,cpu,cpu shares=1,2,3,1");
    sandbox.run("resume cut devices=cpu,cpu");
    let [whole, cut] = ["whole", "cut"].map(|run| sandbox.metric(run, "train", "loss"));
    assert_close(&cut, &whole, 1e-4, "losses");
}

#[test]
fn a_damaged_checkpoint_is_reported_and_the_one_before_used() {
    let damages: [fn(&mut Vec<u8>); 2] =
        [|bytes| bytes.truncate(bytes.len() / 2), |bytes| *bytes.last_mut().unwrap() ^= 1];
    for damage in damages {
        let sandbox = whole_and_cut("");
        let mut bytes = sandbox.read(&format!("whole/{LAST}"));
        damage(&mut bytes);
        sandbox.write(&format!("cut/{LAST}"), bytes);
        let messages = stderr(&sandbox.command("resume cut").output().unwrap());
        assert!(messages.contains("damaged") && messages.contains("after step 23"), "{messages}");
        assert_identical(&sandbox);
    }
}

#[test]
fn a_run_with_no_checkpoint_starts_again_and_keeps_its_model() {
    let sandbox = whole_and_cut("");
    std::fs::remove_dir_all(sandbox.path("cut/checkpoints")).unwrap();
    let results = |folder: &str| {
        ["model/model.safetensors", "metrics.jsonl"]
            .map(|name| sandbox.read(&format!("{folder}/{name}")))
    };
    let before = results("cut");
    sandbox.run("resume cut");
    assert_identical(&sandbox);
    assert!(results("cut/before-restart-1") == before);
}

#[test]
fn a_run_resumed_without_evaluation_ends_with_its_last_weights() {
    let sandbox = whole_and_cut("");
    sandbox.run("resume cut eval_every=0");
    sandbox.train_tiny("never", "steps=40 eval_every=0");
    assert!(sandbox.weights("cut") == sandbox.weights("never"));
}

#[test]
fn a_closed_pipe_does_not_end_a_run() {
    let (sandbox, (reader, writer)) = (Sandbox::new(), std::io::pipe().unwrap());
    drop(reader);
    let mut command = sandbox.command("train tiny.toml out=run steps=40");
    assert!(command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap().success());
    assert!(sandbox.path(&format!("run/{LAST}")).exists());
}

#[test]
fn resuming_a_finished_run_changes_nothing() {
    let sandbox = whole_and_cut("");
    sandbox.run("resume cut");
    sandbox.run("resume cut");
    assert_identical(&sandbox);
}

#[test]
fn what_would_make_another_run_is_refused() {
    let sandbox = whole_and_cut("");
    let metrics = sandbox.read("cut/metrics.jsonl");
    sandbox.fails("resume cut lr=0.1", 2, &["lr cannot change", "model=cut"]);
    sandbox.fails("resume cut steps=5", 2, &["has done 23"]);
    sandbox.fails("train tiny.toml out=cut", 2, &["kiln resume cut"]);
    sandbox.write("corpus/wiki.train.tokens", crate::support::text(9, 150));
    sandbox.fails("resume cut", 2, &["training data is not", "original files"]);
    assert!(sandbox.read("cut/metrics.jsonl") == metrics);
}

#[cfg(unix)]
#[test]
fn a_save_that_fails_names_its_file_and_leaves_the_checkpoint_before() {
    let sandbox = whole_and_cut("");
    // A limit on the size of a file stands in for a full disk. Only a checkpoint reaches it.
    let blocks = (sandbox.read(&format!("whole/{LAST}")).len() / 512 - 1).to_string();
    let mut shell = sandbox.program("sh");
    shell.args([
        "-c",
        "trap '' XFSZ; ulimit -f $1; exec \"$2\" resume cut",
        "sh",
        &blocks,
        env!("CARGO_BIN_EXE_kiln"),
    ]);
    let output = shell.output().unwrap();
    assert!(
        output.status.code() == Some(1) && stderr(&output).contains(LAST),
        "{}",
        stderr(&output)
    );
    assert_eq!(sandbox.list("cut/checkpoints"), ["step-00000023.safetensors"]);
    sandbox.run("resume cut");
    assert_identical(&sandbox);
}

#[cfg(unix)]
#[test]
fn a_signal_stops_a_run_and_one_command_continues_it() {
    const LONG: &str = "steps=1500 eval_every=100";
    // Under nohup a child would inherit an ignored SIGHUP; a handled one reaches it as the default.
    let unread = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
    signal_hook::flag::register(signal_hook::consts::SIGHUP, unread).unwrap();
    let sandbox = Sandbox::new();
    sandbox.train_tiny("whole", LONG);
    let logged = || sandbox.logged("cut");
    let start = format!("train tiny.toml out=cut save_every=50 {LONG}");
    for (line, name, status) in [
        (&*start, "INT", Some(130)),
        ("resume cut", "TERM", Some(130)),
        ("resume cut", "HUP", Some(130)),
        ("resume cut", "KILL", None),
    ] {
        let (enough, mut command) = (logged() + 10_000, sandbox.command(line));
        let mut process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        while logged() < enough {
            assert!(process.try_wait().unwrap().is_none(), "{line} ended by itself");
            std::thread::sleep(Duration::from_millis(1));
        }
        // Held still, so that it cannot finish while another process tries its folder.
        crate::support::signal(process.id(), "STOP");
        sandbox.fails("resume cut", 2, &["another process is writing"]);
        crate::support::signal(process.id(), name);
        crate::support::signal(process.id(), "CONT");
        assert_eq!(process.wait().unwrap().code(), status, "{name}");
        if status.is_some() {
            let newest = format!("step-{:08}.", sandbox.metric("cut", "train", "step").len());
            assert!(sandbox.list("cut/checkpoints").last().unwrap().starts_with(&newest));
        }
    }
    sandbox.run("resume cut");
    assert_identical(&sandbox);
    assert_eq!(sandbox.list("cut/checkpoints").len(), 2);
}
