//! Every key: its kind of value, and what it means.

use kiln_hub::{Error, Result};

use super::Family;
use super::kind::Kind::{self, Choice, Flag, Integer, List, Number, Path, Text};

pub struct Key {
    pub name: &'static str,
    pub kind: Kind,
    pub meaning: &'static str,
    /// The only kind of model that has it.
    pub family: Option<Family>,
}

const fn key(name: &'static str, kind: Kind, meaning: &'static str) -> Key {
    Key { name, kind, meaning, family: None }
}

const fn xl(name: &'static str, kind: Kind, meaning: &'static str) -> Key {
    Key { name, kind, meaning, family: Some(Family::Words) }
}

const fn bert(name: &'static str, kind: Kind, meaning: &'static str) -> Key {
    Key { name, kind, meaning, family: Some(Family::Encoder) }
}

impl Key {
    pub fn is_of(&self, family: Family) -> bool {
        self.family.is_none_or(|own| own == family)
    }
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
    key("task", Choice(&["lm", "classify", "mlm", "cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte", "wnli"]), "lm (Transformer-XL); or for BERT classify, mlm or a task of GLUE"),
    key("model", Path, "hub name, Hugging Face folder or run to start from; unset: random weights"),
    xl("dataset", Choice(&["wikitext-103", "wikitext-2", "synthetic"]), "the corpus, where data is unset"),
    key("data", Path, "a folder of splits, or one file; unset: the dataset, downloaded"),
    key("valid", Path, "a validation file; unset: the data's own split, else a seeded twentieth is held out"),
    xl("vocab", Path, "a word list, one a line; unset: the model's own, else counted from the data"),
    bert("tokenizer", Path, "a hub name or folder to take the tokenizer from; unset: the model's own"),
    bert("text", Text, "the column of texts; unset: found by its name"),
    bert("text_pair", Text, "the column of second texts, for pairs"),
    bert("label", List(&Text), "the column of labels, or a column of 0 and 1 for each label; unset: found by its name"),
    bert("labels", List(&Text), "the labels, in the order of the model's outputs; unset: the model's own, else the data's"),
    bert("problem", Choice(&["single", "multi", "regression"]), "single or multi for labels a row, or regression; unset: what the labels look like"),
    bert("mask_rate", RATE, "the share of tokens that mlm predicts"),
    key("out", Path, "the run's folder; unset: runs/RECIPE-TIME"),
    key("devices", Text, "auto, or a list such as cuda:3,cuda:1 or wgpu or cpu,cpu"),
    key("shares", List(&AMOUNT), "each device's weight in the batch; unset: equal"),
    key("precision", Choice(&["auto", "f32", "bf16"]), "auto, f32 or bf16; weights and sums stay f32"),
    key("batch", LANES, "examples or lanes in a step, over all devices"),
    key("micro_batch", LANES, "examples or lanes in one pass; unset: what fits"),
    key("seq_len", LENGTH, "tokens in a segment, or at most in an example"),
    xl("mem_len", MEMORY, "tokens of memory; unset: arch.mem_len"),
    key("steps", COUNT, "the length of the run; overrides epochs"),
    key("epochs", AMOUNT, "the length of the run in passes over the data"),
    key("seed", Integer(0, i64::MAX), "decides new weights, dropout, the order of examples and a held-out part"),
    key("dropout", RATE, "sets every dropout rate in arch"),
    key("optimizer", Choice(&["adam", "adamw", "lamb", "sgd"]), "adam, adamw, lamb or sgd"),
    key("lr", AMOUNT, "the highest learning rate"),
    key("schedule", Choice(&["constant", "linear", "cosine"]), "constant, linear or cosine"),
    key("warmup", AMOUNT, "a count of steps, or below 1 a fraction of them"),
    key("weight_decay", AMOUNT, "for matrices; not for biases and norms"),
    key("clip", AMOUNT, "the limit on the global gradient norm; 0: none"),
    key("beta1", RATE, "the decay of the first moment"),
    key("beta2", RATE, "the decay of the second moment"),
    key("epsilon", EPSILON, "added to the root of the second moment; unset: 1e-8, or 1e-6 for lamb"),
    key("eval_every", COUNT, "steps between validations; unset: an epoch; 0: no evaluation, not even at the end"),
    key("save_every", COUNT, "steps between checkpoints; unset: every ten minutes; 0: only when interrupted"),
    key("keep", Integer(1, 1 << 30), "checkpoints kept"),
    key("best_by", Choice(&["loss", "perplexity", "accuracy", "f1", "matthews", "pearson", "spearman"]), "the validation score that picks the weights in model/; unset: the task's main one"),

    key("arch.vocab_size", SIZE, "the number of words; follows the vocabulary"),
    xl("arch.cutoffs", List(&SIZE), "the first id of each tail cluster; those beyond the vocabulary are dropped"),
    xl("arch.div_val", SIZE, "each cluster's embeddings are this many times narrower"),
    xl("arch.n_layer", SIZE, "layers"),
    xl("arch.d_model", SIZE, "the width of the hidden state"),
    xl("arch.d_embed", SIZE, "the width of the first cluster's embeddings"),
    xl("arch.n_head", SIZE, "attention heads"),
    xl("arch.d_head", SIZE, "the width of each head"),
    xl("arch.d_inner", SIZE, "the width of the feed-forward layers"),
    xl("arch.untie_r", Flag, "each layer has attention biases of its own"),
    key("arch.tie_word_embeddings", Flag, "the softmax's weights are the embeddings"),
    xl("arch.proj_share_all_but_first", Flag, "each tail has one projection for input and output"),
    xl("arch.tie_projs", List(&Flag), "the same, cluster by cluster"),
    xl("arch.mem_len", MEMORY, "the memory that config.json states; follows mem_len"),
    xl("arch.clamp_len", CLAMP, "greater distances count as this one; -1: none"),
    xl("arch.same_length", Flag, "every token sees at most mem_len tokens"),
    xl("arch.dropout", RATE, "dropout everywhere but on attention weights"),
    xl("arch.dropatt", RATE, "dropout on attention weights"),
    xl("arch.layer_norm_epsilon", RATE, "added to the variance in layer normalisation"),
    xl("arch.init_std", AMOUNT, "the standard deviation of new weights"),
    xl("arch.proj_init_std", AMOUNT, "that of new projections of the adaptive input and softmax"),
    bert("arch.model_type", Choice(&["bert", "roberta", "xlm-roberta"]), "bert, roberta or xlm-roberta"),
    bert("arch.num_hidden_layers", SIZE, "layers"),
    bert("arch.hidden_size", SIZE, "the width of the hidden state"),
    bert("arch.num_attention_heads", SIZE, "attention heads; they divide hidden_size"),
    bert("arch.intermediate_size", SIZE, "the width of the feed-forward layers"),
    bert("arch.hidden_act", Choice(&["gelu", "gelu_new", "relu"]), "gelu, gelu_new or relu"),
    bert("arch.max_position_embeddings", SIZE, "rows of positions; RoBERTa leaves pad_token_id + 1 of them unused"),
    bert("arch.type_vocab_size", SIZE, "token types"),
    bert("arch.pad_token_id", Integer(0, 1 << 25), "follows the tokenizer"),
    bert("arch.hidden_dropout_prob", RATE, "dropout everywhere but on attention weights"),
    bert("arch.attention_probs_dropout_prob", RATE, "dropout on attention weights"),
    bert("arch.classifier_dropout", RATE, "dropout in a classifier; unset: hidden_dropout_prob"),
    bert("arch.layer_norm_eps", RATE, "added to the variance in layer normalisation"),
    bert("arch.initializer_range", AMOUNT, "the standard deviation of new weights"),

    key("eval.split", Choice(&["valid", "test"]), "what `kiln eval` scores; unset: valid, but for lm test if there is one"),
    bert("eval.predictions", Path, "a folder for `kiln eval` to write GLUE's submission to"),
    xl("eval.without_memory", Flag, "also score with no memory"),
    key("eval.batch", LANES, "lanes, or examples (unset: 64); keys here override those of eval.valid and eval.test"),
    key("eval.seq_len", LENGTH, "as seq_len"),
    xl("eval.mem_len", MEMORY, "tokens of memory"),
    xl("eval.clamp_len", CLAMP, "as arch.clamp_len"),
    xl("eval.same_length", Flag, "as arch.same_length"),
    xl("eval.valid.batch", LANES, "unset: 10"),
    xl("eval.valid.seq_len", LENGTH, "unset: seq_len"),
    xl("eval.valid.mem_len", MEMORY, "unset: what makes segment and memory as long as in training"),
    xl("eval.valid.clamp_len", CLAMP, "unset: arch.clamp_len"),
    xl("eval.valid.same_length", Flag, "unset: arch.same_length"),
    xl("eval.test.batch", LANES, "unset: 10"),
    xl("eval.test.seq_len", LENGTH, "unset: seq_len"),
    xl("eval.test.mem_len", MEMORY, "unset: what makes segment and memory as long as in training"),
    xl("eval.test.clamp_len", CLAMP, "unset: arch.clamp_len"),
    xl("eval.test.same_length", Flag, "unset: arch.same_length"),

    key("find.from", EPSILON, "the first rate of `kiln lr-find`"),
    key("find.to", AMOUNT, "its last rate"),

    xl("published.perplexity", AMOUNT, "a test perplexity to print beside the run's"),
    key("published.source", Text, "a published result: who reached it, and how"),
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
            "max_length" | "max_seq_length" => "seq_len",
            "tgt_len" => "seq_len",
            "max_steps" => "steps",
            "output_dir" => "out",
            _ => nearest(name, KEYS.iter().map(|key| key.name)),
        };
        Error::Input(format!("unknown key `{name}`. Did you mean `{suggestion}`? `kiln recipes RECIPE` shows every key."))
    })
}
