//! `kiln generate`, for GPT-2 and Transformer-XL.

use burn::tensor::Device;
use kiln_gpt2::{Folder, Gpt2, Pass, Precision, Reader};

use super::{SONG, generate, sandbox, tune};
use crate::support::{ON_THE_CPU, assert_close, widened};

#[test]
fn cached_keys_and_values_give_the_logits_of_a_whole_pass() {
    let sandbox = sandbox();
    let model = Gpt2::load(&Folder::find(sandbox.path("base")).unwrap(), &Device::flex()).unwrap();
    let (ids, pass) = (Vec::from_iter((0..40).map(|at| at * at % 44)), Pass::evaluation());
    let whole = widened(model.logits(model.forward(&[&ids], 0, &pass), &pass));
    let mut reader = model.reader(Precision::F32);
    for part in [0..5, 5..6, 6..7, 7..39, 39..40] {
        let logits: Vec<_> = reader.read(&ids[part.clone()]).into_iter().map(f64::from).collect();
        assert_close(&logits, whole.chunks(44).nth(part.end - 1).unwrap(), 1e-5, "logits");
    }
}

#[test]
fn a_learnt_song_goes_on_past_the_context_from_any_prompt() {
    let sandbox = sandbox();
    tune(&sandbox, "run", "data=song.txt steps=300 lr=1e-2 dropout=0 eval_every=0");
    for (prompt, precision) in
        [(SONG.into(), "f32"), (SONG.into(), "bf16"), (SONG.repeat(5), "f32")]
    {
        let result =
            generate(&sandbox, "run", &prompt, &format!("tokens=84 precision={precision}"));
        assert_eq!(result["text"], SONG.repeat(4));
    }
    let streamed =
        sandbox.command(&format!("generate run cat tokens=8 {ON_THE_CPU}")).output().unwrap();
    assert_eq!(String::from_utf8(streamed.stdout).unwrap(), "cat sat on \n");
}

#[test]
fn a_character_of_two_tokens_is_printed_whole_and_the_end_token_stops() {
    let sandbox = sandbox();
    sandbox.write("rows.jsonl", "{\"text\": \"café 1\"}\n".repeat(100));
    tune(&sandbox, "run", "data=rows.jsonl steps=150 lr=1e-2 seq_len=13 dropout=0 eval_every=0");
    assert_eq!(generate(&sandbox, "run", "", "")["text"], "café 1");
}

#[test]
fn the_seed_decides_what_is_drawn() {
    let sandbox = sandbox();
    let text = |changes| {
        generate(&sandbox, "base", "the", &format!("tokens=12 {changes}"))["text"].clone()
    };
    assert_eq!(text("top_p=0.9 seed=3"), text("top_p=0.9 seed=3"));
    assert_ne!(text("top_p=0.9 seed=3"), text("top_p=0.9 seed=4"));
    assert_eq!(text("top_k=1 temperature=5"), text(""));
    assert_eq!(generate(&sandbox, "base", "-a", "tokens=2")["ids"].as_array().unwrap().len(), 2);
    sandbox.fails("generate base tokens=3", 2, &["where the prompt belongs"]);
    sandbox.fails("generate base the mem_len=3", 2, &["mem_len does not apply"]);
    sandbox.fails("generate base the top_p=2", 2, &["top_p"]);
    sandbox.fails("generate base the lr=1", 2, &["lr", "temperature"]);
}

#[test]
fn transformer_xl_goes_on_with_the_words_that_it_learnt() {
    let sandbox = sandbox();
    sandbox.train_tiny("run", "data=song.txt steps=150 lr=1e-2 dropout=0 eval_every=0");
    let result = generate(&sandbox, "run", &(SONG.repeat(30) + "the cat"), "tokens=12");
    assert_eq!(result["text"], format!(" sat on a mat\n{SONG}"));
}
