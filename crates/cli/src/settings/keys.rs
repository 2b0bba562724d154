//! Every key: its kind of value, and what it means.

use kiln_hub::{Error, Result};

use super::kind::Kind::{self, Choice, Flag, Integer, List, Number, Path, Text};

pub struct Key {
    pub name: &'static str,
    pub kind: Kind,
    pub meaning: &'static str,
}

const fn key(name: &'static str, kind: Kind, meaning: &'static str) -> Key {
    Key { name, kind, meaning }
}

const COUNT: Kind = Integer(0, 1_000_000_000_000);
const SIZE: Kind = Integer(1, 1 << 25);
const LANES: Kind = Integer(1, 1 << 20);
const LENGTH: Kind = Integer(1, 1 << 20);
const MEMORY: Kind = Integer(0, 1 << 20);
const CLAMP: Kind = Integer(-1, 1 << 25);
const RATE: Kind = Number(0.0, 1.0);
const AMOUNT: Kind = Number(0.0, 1e12);
const EPSILON: Kind = Number(1e-15, 1.0);

/// In the order in which they are printed.
#[rustfmt::skip]
pub const KEYS: &[Key] = &[
    key("description", Text, "what `kiln recipes` says of the recipe"),
    key("model", Path, "hub name, Hugging Face folder or run to start from; unset: random weights"),
    key("dataset", Choice(&["wikitext-103", "wikitext-2", "synthetic"]), "the corpus, where data is unset"),
    key("data", Path, "a folder of splits, or one file; unset: the dataset, downloaded"),
    key("valid", Path, "a validation file; unset: the data's own split, else a seeded twentieth is held out"),
    key("vocab", Path, "a word list, one a line; unset: the model's own, else counted from the data"),
    key("out", Path, "the run's folder; unset: runs/RECIPE-TIME"),
    key("devices", Text, "auto, or a list such as cuda:3,cuda:1 or wgpu or cpu,cpu"),
    key("shares", List(&AMOUNT), "each device's weight in the batch; unset: equal"),
    key("precision", Choice(&["auto", "f32", "bf16"]), "auto, f32 or bf16; weights and sums stay f32"),
    key("batch", LANES, "lanes in a step, over all devices"),
    key("micro_batch", LANES, "lanes in one pass; unset: what fits"),
    key("seq_len", LENGTH, "tokens in a segment"),
    key("mem_len", MEMORY, "tokens of memory; unset: arch.mem_len"),
    key("steps", COUNT, "the length of the run; overrides epochs"),
    key("epochs", AMOUNT, "the length of the run in passes over the data"),
    key("seed", Integer(0, i64::MAX), "decides new weights, dropout and a held-out part"),
    key("dropout", RATE, "sets arch.dropout and arch.dropatt"),
    key("optimizer", Choice(&["adam", "adamw", "lamb", "sgd"]), "adam, adamw, lamb or sgd"),
    key("lr", AMOUNT, "the highest learning rate"),
    key("schedule", Choice(&["constant", "linear", "cosine"]), "constant, linear or cosine"),
    key("warmup", AMOUNT, "a count of steps, or below 1 a fraction of them"),
    key("weight_decay", AMOUNT, "for matrices; not for biases and norms"),
    key("clip", AMOUNT, "the limit on the global gradient norm; 0: none"),
    key("beta1", RATE, "the decay of the first moment"),
    key("beta2", RATE, "the decay of the second moment"),
    key("epsilon", EPSILON, "added to the root of the second moment; unset: 1e-8, or 1e-6 for lamb"),
    key("eval_every", COUNT, "steps between validations; 0: no evaluation, not even at the end"),
    key("save_every", COUNT, "steps between checkpoints; unset: every ten minutes; 0: only when interrupted"),
    key("keep", Integer(1, 1 << 30), "checkpoints kept"),
    key("best_by", Choice(&["loss", "perplexity"]), "the validation score that picks the weights in model/"),

    key("arch.vocab_size", SIZE, "the number of words; follows the vocabulary"),
    key("arch.cutoffs", List(&SIZE), "the first id of each tail cluster; those beyond the vocabulary are dropped"),
    key("arch.div_val", SIZE, "each cluster's embeddings are this many times narrower"),
    key("arch.n_layer", SIZE, "layers"),
    key("arch.d_model", SIZE, "the width of the hidden state"),
    key("arch.d_embed", SIZE, "the width of the first cluster's embeddings"),
    key("arch.n_head", SIZE, "attention heads"),
    key("arch.d_head", SIZE, "the width of each head"),
    key("arch.d_inner", SIZE, "the width of the feed-forward layers"),
    key("arch.untie_r", Flag, "each layer has attention biases of its own"),
    key("arch.tie_word_embeddings", Flag, "the softmax's weights are the embeddings"),
    key("arch.proj_share_all_but_first", Flag, "each tail has one projection for input and output"),
    key("arch.tie_projs", List(&Flag), "the same, cluster by cluster"),
    key("arch.mem_len", MEMORY, "the memory that config.json states; follows mem_len"),
    key("arch.clamp_len", CLAMP, "greater distances count as this one; -1: none"),
    key("arch.same_length", Flag, "every token sees at most mem_len tokens"),
    key("arch.dropout", RATE, "dropout everywhere but on attention weights"),
    key("arch.dropatt", RATE, "dropout on attention weights"),
    key("arch.layer_norm_epsilon", RATE, "added to the variance in layer normalisation"),
    key("arch.init_std", AMOUNT, "the standard deviation of new weights"),
    key("arch.proj_init_std", AMOUNT, "that of new projections of the adaptive input and softmax"),

    key("eval.split", Choice(&["valid", "test"]), "what `kiln eval` scores; unset: test, if there is one"),
    key("eval.without_memory", Flag, "also score with no memory"),
    key("eval.batch", LANES, "lanes; this and the next four override both splits' own"),
    key("eval.seq_len", LENGTH, "tokens in a segment"),
    key("eval.mem_len", MEMORY, "tokens of memory"),
    key("eval.clamp_len", CLAMP, "as arch.clamp_len"),
    key("eval.same_length", Flag, "as arch.same_length"),
    key("eval.valid.batch", LANES, "unset: 10"),
    key("eval.valid.seq_len", LENGTH, "unset: seq_len"),
    key("eval.valid.mem_len", MEMORY, "unset: what makes segment and memory as long as in training"),
    key("eval.valid.clamp_len", CLAMP, "unset: arch.clamp_len"),
    key("eval.valid.same_length", Flag, "unset: arch.same_length"),
    key("eval.test.batch", LANES, "unset: 10"),
    key("eval.test.seq_len", LENGTH, "unset: seq_len"),
    key("eval.test.mem_len", MEMORY, "unset: what makes segment and memory as long as in training"),
    key("eval.test.clamp_len", CLAMP, "unset: arch.clamp_len"),
    key("eval.test.same_length", Flag, "unset: arch.same_length"),

    key("published.perplexity", AMOUNT, "a test perplexity to print beside the run's"),
    key("published.source", Text, "who reached it, and how"),
];

/// The one of `known` that `wrong` most likely meant.
pub fn nearest<'a>(wrong: &str, known: impl Iterator<Item = &'a str>) -> &'a str {
    let last_part = |name: &str| name.rsplit('.').next().unwrap_or(name).to_owned();
    let likeness = |name: &&str| {
        strsim::jaro_winkler(wrong, name) / 2.0
            + strsim::jaro_winkler(&last_part(wrong), &last_part(name))
    };
    known.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}

pub fn find(name: &str) -> Result<&'static Key> {
    KEYS.iter().find(|key| key.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
        let suggestion = match name {
            "learning_rate" => "lr",
            "tgt_len" => "seq_len",
            "max_steps" => "steps",
            "output_dir" => "out",
            _ => nearest(name, KEYS.iter().map(|key| key.name)),
        };
        Error::Input(format!("unknown key `{name}`. Did you mean `{suggestion}`? `kiln recipes RECIPE` shows every key."))
    })
}
