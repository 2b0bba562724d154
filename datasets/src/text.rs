//! A text's words, and their ids in a vocabulary.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use kiln_hub::{END_OF_LINE, Result, UNKNOWN, Vocabulary, refuse};
use memmap2::Mmap;
use xxhash_rust::xxh3::{Xxh3, xxh3_64, xxh3_128};

use crate::count::Counter;

pub(crate) enum Ids {
    Mapped { map: Mmap, len: usize },
    Owned(Vec<u32>),
}

impl Ids {
    pub(crate) fn slice(&self) -> &[u32] {
        match self {
            Self::Mapped { map, len } => bytemuck::cast_slice(&map[..4 * len]),
            Self::Owned(ids) => ids,
        }
    }
}

/// A text split on white space, with `<eos>` after every line, blank ones too.
pub struct Text {
    pub(crate) name: String,
    /// In order of first occurrence; `ids` index these.
    pub(crate) words: Vec<String>,
    pub(crate) counts: Vec<u64>,
    pub(crate) ids: Arc<Ids>,
    pub(crate) fingerprint: u128,
}

impl Text {
    /// A text in memory, whose lines end in `\n`. Messages call it `name`.
    pub fn new(name: &str, lines: String) -> Result<Self> {
        let (mut counter, fingerprint) = (Counter::default(), xxh3_128(lines.as_bytes()));
        let ids = Arc::new(Ids::Owned(counter.number(&[lines])?));
        Self { name: name.into(), words: counter.words, counts: counter.counts, ids, fingerprint }
            .unless_empty()
    }

    pub(crate) fn unless_empty(self) -> Result<Self> {
        if self.words.iter().all(|word| word == END_OF_LINE) {
            refuse!(
                "{} is empty: it has no words. Name a file or folder that holds text.",
                self.name
            );
        }
        Ok(self)
    }

    /// The text in `vocabulary`'s ids. A word that is not listed becomes `<unk>`.
    pub fn tokens(&self, vocabulary: &Vocabulary) -> Result<Tokens> {
        let mut unlisted = 0;
        let mut to_vocabulary = Vec::with_capacity(self.words.len());
        for (own_id, word) in self.words.iter().enumerate() {
            let listed = vocabulary.id(word);
            unlisted += if listed.is_none() { self.counts[own_id] } else { 0 };
            let Some(id) = listed.or_else(|| vocabulary.id(UNKNOWN)) else {
                let before = self.ids.slice().iter().take_while(|&&id| id as usize != own_id);
                let line = 1 + before.filter(|&&id| self.words[id as usize] == END_OF_LINE).count();
                refuse!(
                    "{}, line {line}: {word:?} is not in the vocabulary, which has no {UNKNOWN}. Add either to the word list.",
                    self.name
                );
            };
            to_vocabulary.push(id);
        }
        Ok(Tokens {
            name: self.name.clone(),
            ids: self.ids.clone(),
            to_vocabulary: to_vocabulary.into(),
            pieces: [0..self.ids.slice().len(), 0..0],
            text_fingerprint: self.fingerprint,
            unlisted_share: unlisted as f64 / self.ids.slice().len() as f64,
        })
    }
}

/// `<eos>`, then the words of `texts` by falling count, ties in order of first occurrence, then
/// `<unk>` if no text has it.
pub fn count_vocabulary(texts: &[&Text]) -> Vocabulary {
    let mut counter = Counter::default();
    counter.add(END_OF_LINE, 0);
    for (word, &count) in texts.iter().flat_map(|text| text.words.iter().zip(&text.counts)) {
        counter.add(word, count);
    }
    counter.add(UNKNOWN, 0);
    let mut counted: Vec<_> = counter.words.into_iter().zip(counter.counts).collect();
    counted[1..].sort_by_key(|&(_, count)| Reverse(count));
    Vocabulary::new(counted.into_iter().map(|(word, _)| word).collect())
        .expect("distinct words, and <eos>")
}

/// A stream of ids.
#[derive(Clone)]
pub struct Tokens {
    name: String,
    ids: Arc<Ids>,
    to_vocabulary: Arc<[u32]>,
    /// The stream is these parts of `ids`, joined.
    pieces: [Range<usize>; 2],
    text_fingerprint: u128,
    unlisted_share: f64,
}

impl Tokens {
    /// Where the text came from.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The number of tokens.
    pub fn count(&self) -> usize {
        self.pieces.iter().map(Range::len).sum()
    }

    /// The share of the whole text's tokens that the vocabulary does not list.
    pub fn unlisted_share(&self) -> f64 {
        self.unlisted_share
    }

    /// The ids at `positions`.
    pub fn read(&self, positions: Range<usize>) -> impl Iterator<Item = u32> {
        let ([first, second], ids) = (&self.pieces, self.ids.slice());
        let joined = ids[first.clone()].iter().chain(&ids[second.clone()]);
        joined
            .skip(positions.start)
            .take(positions.len())
            .map(|&id| self.to_vocabulary[id as usize])
    }

    /// Takes an unbroken twentieth out of a whole text, at a place that `seed` picks: the rest, then
    /// that part.
    pub fn hold_out(&self, seed: u64) -> (Self, Self) {
        assert!(self.count() == self.ids.slice().len(), "only a whole text is divided");
        let (all, held) = (self.count(), self.count().div_ceil(20));
        let start = (xxh3_64(&seed.to_le_bytes()) % (all - held + 1) as u64) as usize;
        let name = format!("the held-out part of {}", self.name);
        (
            Self { pieces: [0..start, start + held..all], ..self.clone() },
            Self { pieces: [start..start + held, 0..0], name, ..self.clone() },
        )
    }

    /// A hash of the ids, whatever the name, line ends or format of the files that they came from.
    pub fn fingerprint(&self) -> String {
        let mut hash = Xxh3::new();
        hash.update(bytemuck::cast_slice(&self.to_vocabulary));
        let bounds = self.pieces.clone().map(|piece| [piece.start as u64, piece.end as u64]);
        hash.update(bytemuck::cast_slice(&bounds));
        hash.update(&self.text_fingerprint.to_le_bytes());
        format!("{:032x}", hash.digest128())
    }
}
