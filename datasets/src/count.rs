//! Splits text into words, and numbers them by first occurrence.

use foldhash::HashMap;
use kiln_hub::{END_OF_LINE, Result, refuse};
use rayon::prelude::*;

/// The most distinct words in one text: 63 times WikiText-103's.
const MOST_WORDS: usize = 1 << 24;

/// The distinct words so far, in order of first occurrence.
#[derive(Default)]
pub(crate) struct Counter {
    ids: HashMap<String, u32>,
    pub(crate) words: Vec<String>,
    pub(crate) counts: Vec<u64>,
}

/// One piece of text, numbered on its own.
#[derive(Default)]
struct Piece<'a> {
    words: Vec<(&'a str, u64)>,
    ids: Vec<u32>,
}

impl<'a> Piece<'a> {
    fn of(text: &'a str) -> Self {
        let (mut piece, mut known) = (Self::default(), HashMap::default());
        for line in text.split_inclusive('\n') {
            for word in line.split_whitespace().chain(line.ends_with('\n').then_some(END_OF_LINE)) {
                let id = *known.entry(word).or_insert_with(|| {
                    piece.words.push((word, 0));
                    piece.words.len() as u32 - 1
                });
                piece.words[id as usize].1 += 1;
                piece.ids.push(id);
            }
        }
        piece
    }
}

impl Counter {
    /// The ids of the words of `pieces`, which are split on all threads.
    pub(crate) fn number(&mut self, pieces: &[String]) -> Result<Vec<u32>> {
        let pieces: Vec<_> = pieces.par_iter().map(|text| Piece::of(text)).collect();
        let mut ids = Vec::new();
        for piece in pieces {
            let renumbered: Vec<u32> =
                piece.words.iter().map(|&(word, count)| self.add(word, count)).collect();
            ids.extend(piece.ids.iter().map(|&id| renumbered[id as usize]));
        }
        if self.words.len() > MOST_WORDS {
            refuse!(
                "the text has over {MOST_WORDS} distinct words, which is the limit. Replace the rare ones with <unk>."
            );
        }
        Ok(ids)
    }

    pub(crate) fn add(&mut self, word: &str, count: u64) -> u32 {
        let id = self.ids.get(word).copied().unwrap_or_else(|| {
            let id = self.words.len() as u32;
            self.ids.insert(word.into(), id);
            self.words.push(word.into());
            self.counts.push(0);
            id
        });
        self.counts[id as usize] += count;
        id
    }
}
