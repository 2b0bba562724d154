//! A model's subword tokenizer, set up as transformers would.

use std::path::Path;

use serde_json::{Map, Value, json};
use tokenizers::{AddedToken, EncodeInput, Encoding, TruncationParams, truncate_encodings};

use crate::{Error, Folder, Result, files, refuse};

/// Texts that are tokenized at once. The library's own results are ten times the size of ours.
const CHUNK: usize = 4096;

/// The keys of `tokenizer_config.json` for special tokens, each with its usual two spellings.
const SPECIAL: [(&str, &str, &str); 6] = [
    ("eos_token", "<|endoftext|>", "</s>"),
    ("cls_token", "[CLS]", "<s>"),
    ("sep_token", "[SEP]", "</s>"),
    ("mask_token", "[MASK]", "<mask>"),
    ("pad_token", "[PAD]", "<pad>"),
    ("unk_token", "[UNK]", "<unk>"),
];

/// One text or pair of texts, with its special tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Encoded {
    /// Token ids.
    pub ids: Vec<u32>,
    /// Each token's type: 1 in the second text of a BERT pair, else 0.
    pub types: Vec<u8>,
    /// Whether tokens were cut off.
    pub is_truncated: bool,
}

/// Turns text into ids. It neither pads nor truncates by itself, whatever its files say.
#[derive(Clone)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// `tokenizer_config.json`.
    settings: Map<String, Value>,
}

impl Tokenizer {
    /// From `tokenizer.json`, or `vocab.txt`, or `vocab.json` with `merges.txt`.
    pub fn of(folder: &Folder) -> Result<Self> {
        let mut settings = folder.json("tokenizer_config.json")?.unwrap_or_default();
        settings.extend(folder.json("special_tokens_map.json")?.unwrap_or_default());
        let (mut description, added) = match folder.json("tokenizer.json")? {
            Some(description) => (description.into(), None),
            None => (describe(folder, &settings)?, folder.json("added_tokens.json")?),
        };
        let mut added = Vec::from_iter(added.unwrap_or_default());
        added.sort_by_key(|(_, id)| id.as_u64());
        let unusable = |cause: &dyn std::fmt::Display| {
            Error::Input(format!(
                "the tokenizer of {folder} cannot be read: {cause}. Save it again with transformers."
            ))
        };
        apply(&mut settings, &mut description);
        let mut inner: tokenizers::Tokenizer =
            description.to_string().parse().map_err(|cause| unusable(&cause))?;
        inner.with_padding(None).with_truncation(None).map_err(|cause| unusable(&cause))?;

        let mut tokenizer = Self { inner, settings };
        let known = tokenizer.inner.get_added_vocabulary().get_vocab();
        let special =
            SPECIAL.iter().filter_map(|&(key, ..)| Some((key, tokenizer.special(key)?.0)));
        let option =
            |key, name| tokenizer.settings.get(key).is_some_and(|token| token[name] == true);
        let special: Vec<_> = special
            .filter(|(_, token)| !known.contains_key(token))
            .map(|(key, token)| {
                AddedToken::from(&token, true)
                    .lstrip(option(key, "lstrip"))
                    .rstrip(option(key, "rstrip"))
            })
            .collect();
        let inner = &mut tokenizer.inner;
        inner.add_special_tokens(special).map_err(|cause| unusable(&cause))?;
        inner
            .add_tokens(added.into_iter().map(|(token, _)| AddedToken::from(token, false)))
            .map_err(|cause| unusable(&cause))?;
        Ok(tokenizer)
    }

    fn special(&self, key: &str) -> Option<(String, u32)> {
        let &(_, bert, roberta) = SPECIAL.iter().find(|(known, ..)| *known == key)?;
        let mut names = name_of(&self.settings, key).into_iter().chain([bert, roberta]);
        names.find_map(|name| Some((name.into(), self.inner.token_to_id(name)?)))
    }

    /// The ids that start, end and mask a text.
    pub fn start_end_and_mask(&self) -> Result<[u32; 3]> {
        let [start, end, mask] =
            ["cls_token", "sep_token", "mask_token"].map(|key| match self.special(key) {
                Some((_, id)) => Ok(id),
                None => {
                    refuse!("the tokenizer has no {key}. Name one in its tokenizer_config.json.")
                }
            });
        Ok([start?, end?, mask?])
    }

    /// The id that parts documents.
    pub fn end_of_text(&self) -> Result<u32> {
        match self.special("eos_token") {
            Some((_, id)) => Ok(id),
            None => refuse!(
                "the tokenizer has no eos_token. Use GPT-2's, or name one in tokenizer_config.json."
            ),
        }
    }

    /// All that decides the ids, if no token spans a word's end and the white space after it. A text
    /// can then be cut there, and tokenized in parts.
    pub fn description_if_cut_at_spaces(&self) -> Result<String> {
        let splitter = json!(self.inner.get_pre_tokenizer());
        let is_plain = splitter["type"] == "ByteLevel"
            && splitter["add_prefix_space"] == false
            && splitter["use_regex"] == true;
        let added = self.inner.get_added_tokens_decoder();
        let spans = added
            .values()
            .any(|token| token.rstrip || token.content.trim_start().contains(char::is_whitespace));
        if !is_plain || spans || self.inner.get_normalizer().is_some() {
            refuse!(
                "the tokenizer is not byte-level BPE as GPT-2 has it: with no normaliser, no add_prefix_space and no added token that takes in spaces. Use one that is."
            );
        }
        self.inner.to_string(false).map_err(failed)
    }

    /// The ids of `text`, with no special tokens.
    pub fn ids(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false).map_err(failed)?.get_ids().into())
    }

    /// The text of `ids`.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(failed)
    }

    /// The id that stands for padding.
    pub fn padding(&self) -> Option<u32> {
        self.special("pad_token").map(|(_, id)| id)
    }

    /// One more than the greatest id.
    pub fn size(&self) -> usize {
        self.inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1)
    }

    /// Each text, or pair of texts, in at most `limit` tokens. The longer of a pair is cut first.
    pub fn encode(&self, texts: &[(&str, Option<&str>)], limit: usize) -> Result<Vec<Encoded>> {
        let is_paired = texts.iter().any(|(_, second)| second.is_some());
        let own = self
            .inner
            .get_post_processor()
            .map_or(0, |own| tokenizers::PostProcessor::added_tokens(own, is_paired));
        if limit <= own + usize::from(is_paired) {
            refuse!(
                "seq_len is {limit}, and the tokenizer adds {own} tokens of its own. Raise it."
            );
        }
        let mut inner = self.inner.clone();
        inner
            .with_truncation(Some(TruncationParams { max_length: limit, ..Default::default() }))
            .map_err(failed)?;
        let mut all = Vec::with_capacity(texts.len());
        for chunk in texts.chunks(CHUNK) {
            let inputs = chunk.iter().map(|&(first, second)| match second {
                Some(second) => EncodeInput::from((first, second)),
                None => first.into(),
            });
            let encodings = inner.encode_batch_fast(inputs.collect(), true).map_err(failed)?;
            for (mut encoding, &(first, second)) in encodings.into_iter().zip(chunk) {
                let is_truncated = !encoding.get_overflowing().is_empty();
                // An odd token goes to the longer text. The library stops reading each at the limit,
                // and so cannot tell which of two long ones that is.
                let is_odd = is_truncated && (limit - own) % 2 == 1;
                if let Some(second) =
                    second.filter(|text| is_odd && text.len().min(first.len()) >= limit)
                {
                    encoding = self.cut_whole_pair(first, second, limit - own).map_err(failed)?;
                }
                let types =
                    encoding.get_type_ids().iter().map(|&kind| kind.min(255) as u8).collect();
                all.push(Encoded { ids: encoding.get_ids().into(), types, is_truncated });
            }
        }
        Ok(all)
    }

    /// `tokens` of the two texts, and the special tokens.
    fn cut_whole_pair(
        &self,
        first: &str,
        second: &str,
        tokens: usize,
    ) -> tokenizers::Result<Encoding> {
        let (first, mut second) =
            (self.inner.encode_fast(first, false)?, self.inner.encode_fast(second, false)?);
        second.set_type_ids(vec![1; second.len()]);
        let cut = TruncationParams { max_length: tokens, ..Default::default() };
        let (mut first, mut second) = truncate_encodings(first, Some(second), &cut)?;
        // The library would pair each piece that was cut off with each other one.
        second.iter_mut().chain([&mut first]).for_each(|text| text.set_overflowing(Vec::new()));
        self.inner.post_process(first, second, true)
    }

    /// Appends the ids of `lines` to `ids`, with no special tokens.
    pub fn extend(&self, ids: &mut Vec<u32>, lines: &[&str]) -> Result<()> {
        for chunk in lines.chunks(CHUNK) {
            let encodings = self.inner.encode_batch_fast(chunk.to_vec(), false).map_err(failed)?;
            encodings.iter().for_each(|encoding| ids.extend(encoding.get_ids()));
        }
        Ok(())
    }

    /// Writes `tokenizer.json` and `tokenizer_config.json`.
    pub fn save(&self, folder: &Path) -> Result<()> {
        files::write_text(
            &folder.join("tokenizer.json"),
            &self.inner.to_string(false).map_err(failed)?,
        )?;
        files::write_text(
            &folder.join("tokenizer_config.json"),
            &format!("{:#}\n", json!(self.settings)),
        )
    }
}

fn failed(cause: tokenizers::Error) -> Error {
    Error::Input(format!("the tokenizer failed: {cause}. Check that its files belong together."))
}

/// A special token is a string, or an object with options.
fn name_of<'a>(settings: &'a Map<String, Value>, key: &str) -> Option<&'a str> {
    settings.get(key).and_then(|token| token.as_str().or(token["content"].as_str()))
}

/// transformers lets `tokenizer_config.json`, or its defaults, overrule `tokenizer.json`.
fn apply(settings: &mut Map<String, Value>, description: &mut Value) {
    // These name files that an export does not have.
    settings.retain(|key, _| !key.ends_with("_file") && key != "name_or_path");
    if settings
        .get("tokenizer_class")
        .and_then(Value::as_str)
        .is_some_and(|class| !class.contains("ert"))
    {
        return;
    }
    let options = [
        ("normalizer", "BertNormalizer", "lowercase", "do_lower_case", json!(true)),
        ("normalizer", "BertNormalizer", "strip_accents", "strip_accents", Value::Null),
        (
            "normalizer",
            "BertNormalizer",
            "handle_chinese_chars",
            "tokenize_chinese_chars",
            json!(true),
        ),
        ("pre_tokenizer", "ByteLevel", "add_prefix_space", "add_prefix_space", json!(false)),
    ];
    for (part, kind, field, key, default) in options {
        if description[part]["type"] == kind {
            description[part][field] = settings.entry(key).or_insert(default).clone();
        }
    }
}

/// What `tokenizer.json` would say of the older files.
fn describe(folder: &Folder, settings: &Map<String, Value>) -> Result<Value> {
    let special = |vocabulary: &Map<String, Value>, key: &str, default: &str| {
        let name = name_of(settings, key).unwrap_or(default);
        match vocabulary.get(name) {
            Some(id) => Ok(json!([name, id])),
            None => refuse!(
                "the vocabulary of {folder} has no {name}. Use the model's own tokenizer files."
            ),
        }
    };
    if let Some(path) = folder.file("vocab.txt")? {
        let text = files::read_text(&path)?;
        let words: Map<_, _> =
            text.lines().zip(0u32..).map(|(word, id)| (word.into(), id.into())).collect();
        let (cls, sep) =
            (special(&words, "cls_token", "[CLS]")?, special(&words, "sep_token", "[SEP]")?);
        let unknown = special(&words, "unk_token", "[UNK]")?;
        return Ok(json!({
            "normalizer": { "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true },
            "pre_tokenizer": { "type": "BertPreTokenizer" },
            "post_processor": { "type": "BertProcessing", "cls": cls, "sep": sep },
            "decoder": { "type": "WordPiece", "prefix": "##", "cleanup": true },
            "model": { "type": "WordPiece", "vocab": words, "unk_token": unknown[0], "continuing_subword_prefix": "##", "max_input_chars_per_word": 100 },
        }));
    }
    let (Some(words), Some(merges)) = (folder.json("vocab.json")?, folder.file("merges.txt")?)
    else {
        refuse!(
            "{folder} has no tokenizer.json, vocab.txt, or vocab.json with merges.txt. Copy them there, or name a model that has them as tokenizer=."
        );
    };
    let merges = files::read_text(&merges)?;
    let merges: Vec<_> =
        merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    // GPT-2 has the same files, and neither of these.
    let ends =
        special(&words, "cls_token", "<s>").ok().zip(special(&words, "sep_token", "</s>").ok());
    let ends = ends.map(|(cls, sep)| json!({ "type": "RobertaProcessing", "cls": cls, "sep": sep, "trim_offsets": true, "add_prefix_space": false }));
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true });
    Ok(json!({
        "pre_tokenizer": bytes,
        "post_processor": ends,
        "decoder": bytes,
        "model": { "type": "BPE", "vocab": words, "merges": merges },
    }))
}
