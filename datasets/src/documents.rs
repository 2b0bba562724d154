//! Documents as one stream of GPT-2's ids, with the end token between each two.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;
use indicatif::ProgressBar;
use kiln_hub::{Error, Result, Tokenizer, files, refuse};
use rayon::prelude::*;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_128;

use crate::read::{extension, parquet_texts, read_exactly, with_plain_line_ends};
use crate::text::Ids;
use crate::{Cache, Columns, Examples};

/// Of JSON Lines, in which a line is held and parsed whole.
const LONGEST_LINE: u64 = 256 << 20;

/// The text of one task, and of all that wait for threads.
const TASK_BYTES: usize = 256 << 10;
const WAITING_BYTES: usize = 16 << 20;
/// All threads together remember this many words, each of at most this many bytes.
const MOST_KNOWN: usize = 4 << 20;
const LONGEST_KNOWN: usize = 64;

/// The ids of some documents.
#[derive(Clone)]
pub struct Documents {
    /// Their files, for messages.
    pub name: String,
    ids: Arc<Ids>,
    /// A hash of the ids.
    pub fingerprint: String,
}

impl Documents {
    /// The documents in `files`, from the cache if they and the tokenizer are unchanged. A text file
    /// is one document. A table has one in each row, in its `column` or else in `text`.
    pub fn read(
        files: &[PathBuf],
        column: Option<&str>,
        tokenizer: &Tokenizer,
        cache: &Cache,
    ) -> Result<Self> {
        let (end, description) =
            (tokenizer.end_of_text()?, tokenizer.description_if_cut_at_spaces()?);
        let subject = format!("documents {:x} {end} {column:?}", xxh3_128(description.as_bytes()));
        let entry = cache.entry(files, &subject, &|bar, write| {
            let known = (0..rayon::current_num_threads()).map(|_| Mutex::default()).collect();
            let mut stream = Stream {
                tokenizer,
                end,
                write,
                known,
                waiting: Vec::new(),
                bytes: 0,
                has_document: false,
                has_lines: false,
            };
            files.iter().try_for_each(|file| stream.add_file(file, column, bar))?;
            stream.flush()
        })?;
        let name = match files {
            [file] => file.display().to_string(),
            _ => format!("{} and {} more files", files[0].display(), files.len() - 1),
        };
        let len = entry.body().len() / size_of::<u32>();
        if len < 2 {
            refuse!("{name} has fewer than two tokens. Name a file or folder that holds text.");
        }
        let fingerprint = format!("{:032x}", entry.checksum);
        Ok(Self { name, ids: Arc::new(Ids::Mapped { map: entry.map, len }), fingerprint })
    }

    /// All ids, in order.
    pub fn ids(&self) -> &[u32] {
        self.ids.slice()
    }
}

type Known = HashMap<Box<str>, Box<[u32]>>;

struct Stream<'a> {
    tokenizer: &'a Tokenizer,
    end: u32,
    write: &'a mut dyn FnMut(&[u8]) -> Result<()>,
    /// Each thread's ids of the words that it has met.
    known: Vec<Mutex<Known>>,
    /// Parts of documents, each with whether the end token comes before it.
    waiting: Vec<(bool, String)>,
    bytes: usize,
    has_document: bool,
    /// Whether the rows of parquet files are WikiText's lines.
    has_lines: bool,
}

impl Stream<'_> {
    fn add_file(&mut self, path: &Path, column: Option<&str>, bar: &ProgressBar) -> Result<()> {
        let name = column.unwrap_or("text");
        match extension(path).as_str() {
            "jsonl" | "ndjson" => self.add_objects(path, name, bar),
            "csv" | "tsv" | "json" => {
                let examples = Examples::read(
                    path,
                    &Columns { text: Some(name.into()), ..Columns::default() },
                    None,
                    false,
                )?;
                examples
                    .texts()
                    .into_iter()
                    .try_for_each(|(text, _)| self.add(with_plain_line_ends(text), true))
            }
            "parquet" => parquet_texts(path, name, bar, |text| self.add_row(text)),
            _ => {
                let mut is_new = true;
                read_exactly(path, bar, |piece| self.add(piece, std::mem::take(&mut is_new)))
            }
        }
    }

    /// On the hub, WikiText's rows are the lines of one document. It starts with a blank line and a
    /// title, and has an empty row for each blank line, which in its text files is a space.
    fn add_row(&mut self, text: &str) -> Result<()> {
        if !self.has_document && text.starts_with(" = ") && text.ends_with(" = \n") {
            self.has_lines = true;
            self.add(" \n".into(), true)?;
        }
        let text = if self.has_lines && text.is_empty() { " \n" } else { text };
        self.add(with_plain_line_ends(text), !self.has_lines)
    }

    fn add_objects(&mut self, path: &Path, key: &str, bar: &ProgressBar) -> Result<()> {
        let file = File::open(path).map_err(|cause| Error::reading(path, cause))?;
        let mut reader = BufReader::new(files::decoded(bar.wrap_read(file)));
        for before in 0.. {
            let (place, mut line) =
                (format_args!("{}, line {}", path.display(), before + 1), Vec::new());
            let read = (&mut reader).take(LONGEST_LINE + 1).read_until(b'\n', &mut line);
            match read.map_err(|cause| Error::reading(path, cause))? as u64 {
                0 => break,
                1..=LONGEST_LINE => {}
                _ => refuse!(
                    "{place} is over the limit of 256 MiB. Put one JSON object on each line."
                ),
            }
            let line = files::as_text(&line, path, before)?.trim();
            if line.is_empty() {
                continue;
            }
            let Ok(object) = serde_json::from_str::<serde_json::Map<_, _>>(line) else {
                refuse!("{place} is not a JSON object. Put one on each line.");
            };
            let in_any_case = || object.iter().find(|(name, _)| name.eq_ignore_ascii_case(key));
            match object.get(key).or_else(|| Some(in_any_case()?.1)) {
                Some(Value::String(text)) => self.add(with_plain_line_ends(text), true)?,
                Some(Value::Null) => {}
                _ => refuse!(
                    "{place} has no string {key:?}. Its keys are {:?}. Choose one with text=NAME.",
                    Vec::from_iter(object.keys())
                ),
            }
        }
        Ok(())
    }

    /// Adds a new document, or more of the last one. An empty document is left out.
    fn add(&mut self, mut text: String, is_new: bool) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        if !is_new && let Some((_, last)) = self.waiting.last_mut() {
            // The white space after the last word may be one token with the start of `text`.
            text.insert_str(0, &last.split_off(last.trim_end().len()));
        }
        if self.bytes > WAITING_BYTES {
            self.flush()?;
        }
        self.bytes += text.len() + size_of::<(bool, String)>();
        self.waiting.push((is_new && self.has_document, text));
        self.has_document = true;
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let mut tasks = Vec::new();
        for (follows_end, text) in &self.waiting {
            let (first, mut rest) = text.split_at(word_end(text, TASK_BYTES));
            tasks.push((*follows_end, first));
            while !rest.is_empty() {
                let task;
                (task, rest) = rest.split_at(word_end(rest, TASK_BYTES));
                tasks.push((false, task));
            }
        }
        let (tokenizer, known, end) = (self.tokenizer, &self.known, self.end);
        let ids = tasks.into_par_iter().map(|(follows_end, text)| {
            let own = &known[rayon::current_thread_index().unwrap_or(0) % known.len()];
            let (mut own, mut ids) = (
                own.lock().unwrap_or_else(PoisonError::into_inner),
                Vec::from_iter(follows_end.then_some(end)),
            );
            if own.len() > MOST_KNOWN / known.len() {
                own.clear();
            }
            encode(text, tokenizer, &mut own, &mut ids).map(|()| ids)
        });
        let ids = ids.collect::<Result<Vec<_>>>()?.concat();
        (self.waiting, self.bytes) = (Vec::new(), 0);
        (self.write)(bytemuck::cast_slice(&ids))
    }
}

/// The first place from `least` on where a space or line end follows a character that is not white
/// space; else the end. GPT-2 never makes one token across such a place.
fn word_end(text: &str, least: usize) -> usize {
    let is_cut = |&at: &usize| {
        matches!(text.as_bytes()[at], b' ' | b'\n')
            && text[..at].chars().next_back().is_some_and(|last| !last.is_whitespace())
    };
    (least..text.len()).find(is_cut).unwrap_or(text.len())
}

/// Most words repeat, so each is given to the tokenizer once.
fn encode(
    mut text: &str,
    tokenizer: &Tokenizer,
    known: &mut Known,
    ids: &mut Vec<u32>,
) -> Result<()> {
    while !text.is_empty() {
        let word;
        (word, text) = text.split_at(word_end(text, 1));
        if let Some(own) = known.get(word) {
            ids.extend_from_slice(own);
            continue;
        }
        let own = tokenizer.ids(word)?;
        ids.extend_from_slice(&own);
        if word.len() <= LONGEST_KNOWN {
            known.insert(word.into(), own.into());
        }
    }
    Ok(())
}
