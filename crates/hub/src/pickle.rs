//! Finds a list of strings in a pickle, and builds none of its other objects.
//!
//! The reader of weights cannot do this: it copies each shared object, and WikiText-103's tokenizer,
//! which names every word three times, is past its limit on copies. Opcodes are described in Python's
//! `pickletools`.

use std::io::{Cursor, Read};

use foldhash::HashMap;

use crate::files::LARGEST_WHOLE_FILE;

enum Opcode<'a> {
    Text(&'a [u8]),
    /// Notes the last object under a number, or under the next free one.
    Remember(Option<usize>),
    Recall(usize),
    NewList,
    /// Adds the objects since the last append to the list.
    Append,
    /// Marks, frames and the like, which make no object.
    Framing,
    /// The end of one pickle. Older PyTorch files are several in a row.
    Stop,
    Other,
}

struct Opcodes<'a>(&'a [u8]);

impl<'a> Opcodes<'a> {
    fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    /// A little-endian number of `width` bytes.
    fn number(&mut self, width: usize) -> Option<usize> {
        let digits = self.bytes(width)?.iter().rev();
        digits.fold(0, |high, &low| high << 8 | u64::from(low)).try_into().ok()
    }

    /// Bytes that follow their own count.
    fn counted(&mut self, width: usize) -> Option<&'a [u8]> {
        self.number(width).and_then(|count| self.bytes(count))
    }

    fn line(&mut self) -> Option<&'a [u8]> {
        self.bytes(self.0.iter().position(|&byte| byte == b'\n')? + 1)
    }

    /// The next opcode of protocols 2 to 5; `None` at the end, or at anything else.
    fn next(&mut self) -> Option<Opcode<'a>> {
        let other = |_| Opcode::Other;
        match self.bytes(1)?[0] {
            b'U' | 0x8c => self.counted(1).map(Opcode::Text),
            b'T' | b'X' => self.counted(4).map(Opcode::Text),
            b'q' => self.number(1).map(|at| Opcode::Remember(Some(at))),
            b'r' => self.number(4).map(|at| Opcode::Remember(Some(at))),
            0x94 => Some(Opcode::Remember(None)),
            b'h' => self.number(1).map(Opcode::Recall),
            b'j' => self.number(4).map(Opcode::Recall),
            b']' => Some(Opcode::NewList),
            b'a' | b'e' => Some(Opcode::Append),
            b'(' => Some(Opcode::Framing),
            0x80 => self.bytes(1).map(|_| Opcode::Framing),
            0x95 => self.bytes(8).map(|_| Opcode::Framing),
            b'.' => Some(Opcode::Stop),
            b'K' => self.bytes(1).map(other),
            b'M' => self.bytes(2).map(other),
            b'J' => self.bytes(4).map(other),
            b'G' => self.bytes(8).map(other),
            b'C' | 0x8a => self.counted(1).map(other),
            b'B' | 0x8b => self.counted(4).map(other),
            b'c' => self.line().and(self.line()).map(other),
            b')' | b'}' | b'N' | b'R' | b'b' | b's' | b't' | b'u' => Some(Opcode::Other),
            0x81 | 0x85..=0x89 | 0x8f..=0x93 => Some(Opcode::Other),
            _ => None,
        }
    }
}

/// The list that follows the string `key`, as a dictionary's value does.
fn list_after(pickle: &[u8], key: &str) -> Option<Vec<String>> {
    let mut opcodes = Opcodes(pickle);
    // `None` stands for any object but a string.
    let (mut memo, mut last) = (HashMap::<usize, Option<&[u8]>>::default(), None);
    let (mut list, mut appended) = (None::<Vec<&[u8]>>, 0);
    loop {
        last = match opcodes.next()? {
            Opcode::Text(text) => Some(text),
            Opcode::Recall(at) => *memo.get(&at)?,
            Opcode::Remember(at) => {
                memo.insert(at.unwrap_or(memo.len()), last);
                continue;
            }
            Opcode::NewList if list.is_none() && last == Some(key.as_bytes()) => {
                (list, last) = (Some(Vec::new()), None);
                continue;
            }
            Opcode::Append => {
                appended = list.as_ref().map_or(0, Vec::len);
                continue;
            }
            Opcode::Framing => continue,
            Opcode::Stop => {
                memo.clear();
                None
            }
            Opcode::NewList | Opcode::Other => None,
        };
        match (&mut list, last) {
            (Some(list), Some(text)) => list.push(text),
            (Some(_), None) => break,
            (None, _) => {}
        }
    }
    // Strings after the last append belong to what follows the list.
    let list = &list?[..appended];
    // Only repeats could be longer than their file, and they could fill the memory.
    if list.iter().map(|text| text.len()).sum::<usize>() > pickle.len() {
        return None;
    }
    list.iter().map(|text| String::from_utf8(text.to_vec()).ok()).collect()
}

/// The distinct strings listed under `key` in a file from `pickle.dump` or `torch.save`.
pub(crate) fn strings(file: &[u8], key: &str) -> Option<Vec<String>> {
    if !file.starts_with(b"PK") {
        return list_after(file, key);
    }
    let mut archive = zip::ZipArchive::new(Cursor::new(file)).ok()?;
    // torch.save writes the pickle first.
    let mut pickle = Vec::new();
    archive.by_index(0).ok()?.take(LARGEST_WHOLE_FILE).read_to_end(&mut pickle).ok()?;
    list_after(&pickle, key)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// `{"special": ["<eos>"], "idx2sym": ["<eos>", "é"], "unk": "x"}` in protocols 2 and 4.
    const PICKLES: [&[u8]; 2] = [
        b"\x80\x02}q\0(X\x07\0\0\0specialq\x01]q\x02X\x05\0\0\0<eos>q\x03aX\x07\0\0\0idx2symq\x04]q\x05\
          (h\x03X\x02\0\0\0\xc3\xa9q\x06eX\x03\0\0\0unkq\x07X\x01\0\0\0xq\x08u.",
        b"\x80\x04\x95\x3a\0\0\0\0\0\0\0}\x94(\x8c\x07special\x94]\x94\x8c\x05<eos>\x94a\x8c\x07idx2sym\x94]\x94\
          (h\x03\x8c\x02\xc3\xa9\x94e\x8c\x03unk\x94\x8c\x01x\x94u.",
    ];

    #[test]
    fn a_list_is_found_whole_or_not_at_all() {
        for pickle in PICKLES {
            assert_eq!(strings(pickle, "idx2sym").unwrap(), ["<eos>", "é"]);
            assert_eq!(strings(pickle, "special").unwrap(), ["<eos>"]);
            assert_eq!(strings(pickle, "unk"), None);
            for cut in 0..pickle.len() - 1 {
                assert_eq!(strings(&pickle[..cut], "idx2sym"), None, "cut at {cut}");
            }
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 20_000, ..Config::default() })]

        #[test]
        fn a_damaged_pickle_gives_nothing_or_no_more_than_it_holds(
            which in 0..2usize,
            edits in proptest::collection::vec((any::<Index>(), any::<u8>(), 0..3), 1..5),
        ) {
            let mut bytes = PICKLES[which].to_vec();
            for (place, byte, removed) in edits {
                let at = place.index(bytes.len());
                bytes.splice(at..bytes.len().min(at + removed as usize), [byte]);
            }
            prop_assert!(strings(&bytes, "idx2sym").unwrap_or_default().concat().len() <= bytes.len());
        }
    }
}
