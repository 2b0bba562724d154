//! GPT-2.

mod documents;
mod generation;
mod peer;
mod training;

use serde_json::{Map, Value, json};

use crate::support::{ON_THE_CPU, Sandbox};

/// The id of `<|endoftext|>`.
const END: u32 = 0;
const SONG: &str = "the cat sat on a mat\n";

/// Has an untrained model of odd sizes in `base/`. Each character is a token, but for two spaces or two
/// line ends together, and `é`, which is two.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    let letters = ('a'..='z').chain('0'..='9').chain("ĠĊÃ©=".chars()).map(String::from);
    let tokens = ["<|endoftext|>", "ĠĠ", "ĊĊ"].map(String::from).into_iter().chain(letters);
    let ids: Map<_, _> = tokens.zip((0..).map(|id: u32| json!(id))).collect();
    sandbox.write("letters/vocab.json", Value::from(ids).to_string());
    sandbox.write("letters/merges.txt", "Ġ Ġ\nĊ Ċ\n");
    sandbox.write("song.txt", SONG.repeat(40));
    sandbox.run(&format!(
        "train gpt2 data=song.txt tokenizer=letters out=base steps=0 eval_every=0 arch.n_layer=2 \
         arch.n_embd=30 arch.n_head=3 arch.n_inner=37 arch.n_positions=40 arch.initializer_range=0.1 {ON_THE_CPU}"
    ));
    sandbox
}

/// Trains `base/` in the folder `run`.
fn tune(sandbox: &Sandbox, run: &str, changes: &str) -> Value {
    sandbox.run(&format!("train gpt2 model=base out={run} lr=4e-3 {ON_THE_CPU} {changes}"))
}

fn generate(sandbox: &Sandbox, model: &str, prompt: &str, changes: &str) -> Value {
    let mut command = sandbox.command(&format!("generate {model}"));
    crate::support::result_of(
        command.arg(prompt).args(ON_THE_CPU.split(' ').chain(changes.split_whitespace())),
    )
}
