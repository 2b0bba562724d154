//! GPT-2 learns all of its text, on any devices and through any interruption.

use serde_json::json;

use super::{SONG, sandbox, tune};
use crate::support::{ON_THE_CPU, assert_close, number, text};

#[test]
fn failure_5_last_batches_of_11_3_and_1_on_four_devices_give_the_weights_of_one() {
    let sandbox = sandbox();
    for last in [11, 3, 1] {
        // Two full batches of 12 blocks. The last block is 3 tokens short.
        let targets = (24 + last) * 8 - 3;
        sandbox.write("cut.txt", &SONG.repeat(40)[..=targets]);
        let [one, four] = ["cpu", "cpu,cpu,cpu,cpu"].map(|devices| {
            let run = format!("{last}-{}", devices.len());
            // Adam would blow up the rounding in gradients that are 0, such as the keys' bias has.
            let changes =
                "data=cut.txt seq_len=8 batch=12 epochs=2 eval_every=0 optimizer=sgd lr=0.3";
            tune(&sandbox, &run, &format!("{changes} devices={devices}"));
            let tokens = sandbox.metric(&run, "train", "tokens");
            let epochs: Vec<f64> = tokens.chunks(3).map(|epoch| epoch.iter().sum()).collect();
            assert_eq!(epochs, [targets as f64; 2]);
            [sandbox.metric(&run, "train", "loss"), sandbox.weight_values(&run)].concat()
        });
        assert_close(&four, &one, 1e-5, &format!("a last batch of {last}"));
    }
}

#[test]
fn blocks_of_10_and_40_targets_are_averaged_over_all_50() {
    let sandbox = sandbox();
    sandbox.write("cut.txt", &SONG.repeat(3)[..=50]);
    let whole = sandbox.run(&format!("eval gpt2 model=base data=cut.txt {ON_THE_CPU}"));
    let [together, apart, spread] =
        ["micro_batch=2", "micro_batch=1", "devices=cpu,cpu"].map(|cut| {
            let run = cut.replace('=', "-");
            tune(&sandbox, &run, &format!("data=cut.txt steps=1 dropout=0 eval_every=0 {cut}"));
            ["loss", "grad_norm", "tokens"].map(|field| sandbox.metric(&run, "train", field)[0])
        });
    for actual in [together, apart, spread] {
        assert_close(&actual, &[number(&whole["loss"]), together[1], 50.0], 1e-5, "the step");
    }
}

#[test]
fn a_run_resumes_inside_an_epoch_without_the_model_that_it_started_from() {
    let sandbox = sandbox();
    for (run, steps) in [("whole", 20), ("cut", 10)] {
        tune(
            &sandbox,
            run,
            &format!("data=song.txt seq_len=16 schedule=constant eval_every=10 steps={steps}"),
        );
    }
    std::fs::remove_dir_all(sandbox.path("base")).unwrap();
    sandbox.run("resume cut steps=20");
    assert_eq!(sandbox.metric("cut", "train", "loss"), sandbox.metric("whole", "train", "loss"));
    assert!(sandbox.weights("cut") == sandbox.weights("whole"));
    sandbox.write("song.txt", SONG.repeat(39) + "the dog sat on a mat\n");
    sandbox.fails("resume cut steps=30", 2, &["training data is not what"]);
    sandbox.fails("eval cut", 2, &["not what cut was trained on"]);
}

#[test]
fn the_tied_head_is_not_stored_and_scores_the_same_once_saved() {
    let sandbox = sandbox();
    let result = tune(&sandbox, "run", "data=song.txt steps=30 devices=cpu,cpu");
    assert!(!String::from_utf8_lossy(&sandbox.weights("run")).contains("lm_head"));
    let again = sandbox.run("eval run devices=cpu");
    assert_close(&[number(&again["loss"])], &[number(&result["valid"]["loss"])], 1e-6, "loss");
    assert!(number(&again["loss"]) < sandbox.metric("run", "train", "loss")[0] - 1.0);
}

#[test]
fn twenty_tokens_have_19_targets_whose_losses_are_added() {
    let sandbox = sandbox();
    let total = |text: &str, protocol: &str| {
        sandbox.write("part.txt", text);
        let result =
            sandbox.run(&format!("eval gpt2 model=base data=part.txt {protocol} {ON_THE_CPU}"));
        assert_eq!(result["tokens"], text.len() - 1);
        let loss = number(&result["loss"]);
        assert_close(&[number(&result["perplexity"])], &[loss.exp()], 1e-9, "perplexity");
        loss * (text.len() - 1) as f64
    };
    let window = |start: usize, end: usize| total(&SONG[start..=end], "");
    let apart = window(0, 8) + window(8, 16) + window(16, 19);
    let later = [(4, 12), (8, 16), (12, 19)]
        .map(|(start, end)| window(start, end) - window(start, start + 4));
    let expected = [apart, window(0, 8) + later.iter().sum::<f64>()];
    let actual =
        [8, 4].map(|stride| total(&SONG[..20], &format!("eval.seq_len=8 eval.stride={stride}")));
    assert_close(&actual, &expected, 1e-4, "total loss");
    assert!((actual[0] - actual[1]).abs() > 0.01);
}

#[test]
fn recomputation_changes_no_loss() {
    let sandbox = sandbox();
    sandbox
        .write("words/vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\ncat\nsat\non\na\nmat");
    sandbox.write("more.txt", text(1, 20));
    let runs = [
        "tiny.toml",
        "gpt2 model=base data=more.txt seq_len=13 lr=3e-3",
        "mlm data=song.txt tokenizer=words seq_len=13 lr=3e-3 arch.num_hidden_layers=3 arch.hidden_size=12 \
         arch.num_attention_heads=3 arch.intermediate_size=17",
    ];
    for (index, recipe) in runs.into_iter().enumerate() {
        let [kept, recomputed] = [false, true].map(|recompute| {
            let run = format!("{index}-{recompute}");
            sandbox.run(&format!(
                "train {recipe} out={run} steps=10 micro_batch=3 recompute={recompute} {ON_THE_CPU}"
            ));
            ["loss", "grad_norm"].map(|field| sandbox.metric(&run, "train", field)).concat()
        });
        assert_close(&recomputed, &kept, 1e-5, recipe);
    }
}

#[test]
fn mistakes_are_refused_before_the_first_step() {
    let sandbox = sandbox();
    sandbox.write("one.txt", "a");
    sandbox.write("rows.jsonl", "{\"text\": \"a b\"}\n{\"body\": \"c\"}\n");
    let cases: [(&str, &[&str]); 6] = [
        ("seq_len=41", &["seq_len", "41", "40"]),
        ("eval.seq_len=8 eval.stride=9 valid=song.txt", &["eval.stride is 9"]),
        ("data=one.txt", &["one.txt", "fewer than two tokens"]),
        ("data=rows.jsonl", &["rows.jsonl, line 2", "body", "text=NAME"]),
        ("arch.n_layer=1", &["n_layer"]),
        ("mem_len=3", &["mem_len"]),
    ];
    for (changes, parts) in cases {
        sandbox.fails(
            &format!("train gpt2 model=base data=song.txt out=run {ON_THE_CPU} {changes}"),
            2,
            parts,
        );
    }
    sandbox.write("letters/added_tokens.json", json!({ "<pad>": 44 }).to_string());
    sandbox.fails(
        &format!("train gpt2 model=base data=song.txt tokenizer=letters out=run {ON_THE_CPU}"),
        2,
        &["45 tokens", "vocab_size is 44"],
    );
    assert!(!sandbox.path("run").exists());
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs a GPU, or a software Vulkan driver such as lavapipe"]
fn wgpu_gives_the_losses_and_the_text_of_the_cpu() {
    let sandbox = sandbox();
    let [cpu, wgpu, recomputed] = ["cpu", "wgpu", "wgpu recompute=true"].map(|device| {
        let run = device.len().to_string();
        tune(&sandbox, &run, &format!("data=song.txt seq_len=23 steps=8 devices={device}"));
        [sandbox.metric(&run, "train", "loss"), sandbox.metric(&run, "valid", "loss")].concat()
    });
    assert_close(&wgpu, &cpu, 1e-4, "wgpu");
    assert_close(&recomputed, &cpu, 1e-4, "with recomputation");
    let [cpu, wgpu] = ["cpu", "wgpu"].map(|device| {
        super::generate(&sandbox, "3", "the", &format!("tokens=20 temperature=1 devices={device}"))
            ["text"]
            .clone()
    });
    assert_eq!(wgpu, cpu);
}
