//! A made-up corpus in which memory matters.
//!
//! It is a song: each verse is a line of random words, sung four times. A word of a repeat is the
//! word one line earlier, and a line is about as long as a segment, so a model finds most of them
//! only in its memory.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Result, Split, Text};

const WORDS_PER_LINE: usize = 19;
const REPEATS: usize = 4;

/// The `split` of the song, which is always the same. Splits share no verse.
pub fn song(split: Split) -> Result<Text> {
    let (seed, verses) = match split {
        // An odd count, so that lanes start at different places in their verses.
        Split::Train => (1, 8009),
        Split::Valid => (2, 200),
        Split::Test => (3, 200),
    };
    let word = |index: usize| {
        let bits = xxh3_64_with_seed(&(index as u64).to_le_bytes(), seed) as usize;
        let onset = ["b", "d", "f", "k", "l", "m", "s", "t"][bits % 8];
        onset.to_owned() + ["a", "e", "i", "o", "u", "ay", "ee", "oo"][bits / 8 % 8]
    };
    let verse = |verse: usize| {
        let line: Vec<_> = (verse * WORDS_PER_LINE..).take(WORDS_PER_LINE).map(word).collect();
        (line.join(" ") + "\n").repeat(REPEATS)
    };
    Text::new(&format!("the synthetic song's {split} split"), (0..verses).map(verse).collect())
}
