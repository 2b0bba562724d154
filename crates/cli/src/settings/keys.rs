//! Every key: its kind of value, and what it means.

use kiln_hub::{Error, Result};

use super::Family::{self, Decoder, Encoder, Words};
use super::kind::Kind::{self, AutoOr, Choice, Flag, Integer, List, Number, Path, Text};

pub struct Key {
    pub name: &'static str,
    pub kind: Kind,
    pub meaning: &'static str,
    /// The kinds of model whose recipes have it.
    pub families: &'static [Family],
}

const fn key(
    families: &'static [Family],
    name: &'static str,
    kind: Kind,
    meaning: &'static str,
) -> Key {
    Key { name, kind, meaning, families }
}

const ALL: &[Family] = &[Words, Encoder, Decoder];
const XL: &[Family] = &[Words];
const BERT: &[Family] = &[Encoder];
const GPT2: &[Family] = &[Decoder];
const CAUSAL: &[Family] = &[Words, Decoder];
const SUBWORDS: &[Family] = &[Encoder, Decoder];
/// Of `kiln generate`.
const NO_RECIPE: &[Family] = &[];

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
    key(ALL, "description", Text, "what `kiln recipes` says of the recipe"),
    key(ALL, "task", Choice(&["lm", "gpt2", "classify", "mlm", "cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte", "wnli"]), "lm (Transformer-XL), gpt2, or for BERT classify, mlm or a task of GLUE"),
    key(ALL, "model", Path, "hub name, Hugging Face folder or run to start from; unset: random weights"),
    key(CAUSAL, "dataset", Choice(&["wikitext-103", "wikitext-2", "synthetic"]), "the corpus, where data is unset; GPT-2 reads WikiText raw"),
    key(ALL, "data", Path, "a folder of splits, or one file; unset: the dataset, downloaded"),
    key(ALL, "valid", Path, "a validation file; unset: the data's own split, else a seeded twentieth is held out"),
    key(XL, "vocab", Path, "a word list, one a line; unset: the model's own, else counted from the data"),
    key(SUBWORDS, "tokenizer", Path, "a hub name or folder to take the tokenizer from; unset: the model's own"),
    key(SUBWORDS, "text", Text, "the column of texts; unset: found by its name"),
    key(BERT, "text_pair", Text, "the column of second texts, for pairs"),
    key(BERT, "label", List(&Text), "the column of labels, or a column of 0 and 1 for each label; unset: found by its name"),
    key(BERT, "labels", List(&Text), "the labels, in the order of the model's outputs; unset: the model's own, else the data's"),
    key(BERT, "problem", Choice(&["single", "multi", "regression"]), "single or multi for labels a row, or regression; unset: what the labels look like"),
    key(BERT, "mask_rate", RATE, "the share of tokens that mlm predicts"),
    key(ALL, "out", Path, "the run's folder; unset: runs/RECIPE-TIME"),
    key(ALL, "devices", Text, "auto, or a list such as cuda:3,cuda:1 or wgpu or cpu,cpu"),
    key(ALL, "shares", AutoOr(&List(&AMOUNT)), "each device's weight in the batch; auto: by measured speed; unset: equal"),
    key(ALL, "precision", Choice(&["auto", "f32", "bf16", "f16"]), "auto, f32, bf16 or f16; weights and sums stay f32"),
    key(ALL, "batch", LANES, "examples or lanes in a step, over all devices"),
    key(ALL, "micro_batch", LANES, "examples or lanes in one pass; unset: what fits"),
    key(ALL, "recompute", Flag, "keep one layer's activations at a time, for a third more work"),
    key(ALL, "profile", Flag, "time each operation, and print a table at the end"),
    key(ALL, "seq_len", LENGTH, "tokens in a segment, or at most in an example"),
    key(XL, "mem_len", MEMORY, "tokens of memory; unset: arch.mem_len"),
    key(ALL, "steps", COUNT, "the length of the run; overrides epochs"),
    key(ALL, "epochs", AMOUNT, "the length of the run in passes over the data"),
    key(ALL, "seed", Integer(0, i64::MAX), "decides new weights, dropout, the order of examples and a held-out part"),
    key(ALL, "dropout", RATE, "sets every dropout rate in arch"),
    key(ALL, "optimizer", Choice(&["adam", "adamw", "lamb", "sgd"]), "adam, adamw, lamb or sgd"),
    key(ALL, "lr", AMOUNT, "the highest learning rate"),
    key(ALL, "schedule", Choice(&["constant", "linear", "cosine"]), "constant, linear or cosine"),
    key(ALL, "warmup", AMOUNT, "a count of steps, or below 1 a fraction of them"),
    key(ALL, "weight_decay", AMOUNT, "for matrices; not for biases and norms"),
    key(ALL, "clip", AMOUNT, "the limit on the global gradient norm; 0: none"),
    key(ALL, "beta1", RATE, "the decay of the first moment"),
    key(ALL, "beta2", RATE, "the decay of the second moment"),
    key(ALL, "epsilon", EPSILON, "added to the root of the second moment; unset: 1e-8, or 1e-6 for lamb"),
    key(ALL, "eval_every", COUNT, "steps between validations; unset: an epoch; 0: no evaluation, not even at the end"),
    key(ALL, "save_every", COUNT, "steps between checkpoints; unset: every ten minutes; 0: only when interrupted"),
    key(ALL, "keep", Integer(1, 1 << 30), "checkpoints kept"),
    key(ALL, "best_by", Choice(&["loss", "perplexity", "accuracy", "f1", "matthews", "pearson", "spearman"]), "the validation score that picks the weights in model/; unset: the task's main one"),
    key(ALL, "patience", Integer(1, 1 << 30), "end after this many validations in a row with no new best; unset: never"),

    key(ALL, "arch.vocab_size", SIZE, "the number of words; follows the vocabulary"),
    key(XL, "arch.cutoffs", List(&SIZE), "the first id of each tail cluster; those beyond the vocabulary are dropped"),
    key(XL, "arch.div_val", SIZE, "each cluster's embeddings are this many times narrower"),
    key(CAUSAL, "arch.n_layer", SIZE, "layers"),
    key(XL, "arch.d_model", SIZE, "the width of the hidden state"),
    key(XL, "arch.d_embed", SIZE, "the width of the first cluster's embeddings"),
    key(CAUSAL, "arch.n_head", SIZE, "attention heads"),
    key(XL, "arch.d_head", SIZE, "the width of each head"),
    key(XL, "arch.d_inner", SIZE, "the width of the feed-forward layers"),
    key(XL, "arch.untie_r", Flag, "each layer has attention biases of its own"),
    key(&[Words, Encoder], "arch.tie_word_embeddings", Flag, "the softmax's weights are the embeddings"),
    key(XL, "arch.proj_share_all_but_first", Flag, "each tail has one projection for input and output"),
    key(XL, "arch.tie_projs", List(&Flag), "the same, cluster by cluster"),
    key(XL, "arch.mem_len", MEMORY, "the memory that config.json states; follows mem_len"),
    key(XL, "arch.clamp_len", CLAMP, "greater distances count as this one; -1: none"),
    key(XL, "arch.same_length", Flag, "every token sees at most mem_len tokens"),
    key(XL, "arch.dropout", RATE, "dropout everywhere but on attention weights"),
    key(XL, "arch.dropatt", RATE, "dropout on attention weights"),
    key(CAUSAL, "arch.layer_norm_epsilon", RATE, "added to the variance in layer normalisation"),
    key(XL, "arch.init_std", AMOUNT, "the standard deviation of new weights"),
    key(XL, "arch.proj_init_std", AMOUNT, "that of new projections of the adaptive input and softmax"),
    key(BERT, "arch.model_type", Choice(&["bert", "roberta", "xlm-roberta"]), "bert, roberta or xlm-roberta"),
    key(BERT, "arch.num_hidden_layers", SIZE, "layers"),
    key(BERT, "arch.hidden_size", SIZE, "the width of the hidden state"),
    key(BERT, "arch.num_attention_heads", SIZE, "attention heads; they divide hidden_size"),
    key(BERT, "arch.intermediate_size", SIZE, "the width of the feed-forward layers"),
    key(BERT, "arch.hidden_act", Choice(&["gelu", "gelu_new", "relu"]), "gelu, gelu_new or relu"),
    key(BERT, "arch.max_position_embeddings", SIZE, "rows of positions; RoBERTa leaves pad_token_id + 1 of them unused"),
    key(BERT, "arch.type_vocab_size", SIZE, "token types"),
    key(BERT, "arch.pad_token_id", Integer(0, 1 << 25), "follows the tokenizer"),
    key(BERT, "arch.hidden_dropout_prob", RATE, "dropout everywhere but on attention weights"),
    key(BERT, "arch.attention_probs_dropout_prob", RATE, "dropout on attention weights"),
    key(BERT, "arch.classifier_dropout", RATE, "dropout in a classifier; unset: hidden_dropout_prob"),
    key(BERT, "arch.layer_norm_eps", RATE, "added to the variance in layer normalisation"),
    key(GPT2, "arch.n_embd", SIZE, "the width of the hidden state"),
    key(GPT2, "arch.n_inner", SIZE, "the width of the feed-forward layers; unset: four times n_embd"),
    key(GPT2, "arch.n_positions", SIZE, "the most tokens in a context"),
    key(GPT2, "arch.activation_function", Choice(&["gelu", "gelu_new"]), "gelu or gelu_new"),
    key(GPT2, "arch.embd_pdrop", RATE, "dropout on the embeddings"),
    key(GPT2, "arch.attn_pdrop", RATE, "dropout on attention weights"),
    key(GPT2, "arch.resid_pdrop", RATE, "dropout on what each layer adds"),
    key(SUBWORDS, "arch.initializer_range", AMOUNT, "the standard deviation of new weights"),

    key(ALL, "eval.split", Choice(&["valid", "test"]), "what `kiln eval` scores; unset: test if there is one, but for BERT valid"),
    key(BERT, "eval.predictions", Path, "a folder for `kiln eval` to write GLUE's submission to"),
    key(XL, "eval.without_memory", Flag, "also score with no memory"),
    key(ALL, "eval.batch", LANES, "lanes, examples (unset: 64) or windows (unset: batch); keys here override those of eval.valid and eval.test"),
    key(ALL, "eval.seq_len", LENGTH, "as seq_len"),
    key(GPT2, "eval.stride", LENGTH, "tokens from one window to the next; unset: a whole window"),
    key(XL, "eval.mem_len", MEMORY, "tokens of memory"),
    key(XL, "eval.clamp_len", CLAMP, "as arch.clamp_len"),
    key(XL, "eval.same_length", Flag, "as arch.same_length"),
    key(XL, "eval.valid.batch", LANES, "unset: 10"),
    key(XL, "eval.valid.seq_len", LENGTH, "unset: seq_len"),
    key(XL, "eval.valid.mem_len", MEMORY, "unset: what makes segment and memory as long as in training"),
    key(XL, "eval.valid.clamp_len", CLAMP, "unset: arch.clamp_len"),
    key(XL, "eval.valid.same_length", Flag, "unset: arch.same_length"),
    key(XL, "eval.test.batch", LANES, "unset: 10"),
    key(XL, "eval.test.seq_len", LENGTH, "unset: seq_len"),
    key(XL, "eval.test.mem_len", MEMORY, "unset: what makes segment and memory as long as in training"),
    key(XL, "eval.test.clamp_len", CLAMP, "unset: arch.clamp_len"),
    key(XL, "eval.test.same_length", Flag, "unset: arch.same_length"),

    key(ALL, "find.from", EPSILON, "the first rate of `kiln lr-find`"),
    key(ALL, "find.to", AMOUNT, "its last rate"),

    key(XL, "published.perplexity", AMOUNT, "a test perplexity to print beside the run's"),
    key(BERT, "published.accuracy", RATE, "a validation score to report beside the run's"),
    key(BERT, "published.f1", RATE, "a validation score to report beside the run's"),
    key(BERT, "published.matthews", RATE, "a validation score to report beside the run's"),
    key(BERT, "published.pearson", RATE, "a validation score to report beside the run's"),
    key(BERT, "published.spearman", RATE, "a validation score to report beside the run's"),
    key(&[Words, Encoder], "published.source", Text, "a published result: who reached it, and how"),

    key(NO_RECIPE, "tokens", COUNT, "the most tokens to generate"),
    key(NO_RECIPE, "temperature", AMOUNT, "divides the logits; 0: the likeliest token"),
    key(NO_RECIPE, "top_k", SIZE, "choose among this many tokens"),
    key(NO_RECIPE, "top_p", Number(0.0, 1f64.next_up()), "choose among the fewest tokens that have this probability"),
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
            "max_new_tokens" => "tokens",
            "tgt_len" => "seq_len",
            "max_steps" => "steps",
            "output_dir" => "out",
            _ => nearest(name, KEYS.iter().map(|key| key.name)),
        };
        Error::Input(format!("unknown key `{name}`. Did you mean `{suggestion}`? `kiln recipes RECIPE` shows every key."))
    })
}
