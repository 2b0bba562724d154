//! The word list of a word-level model.

use std::path::Path;

use foldhash::HashMap;

use crate::{Error, Folder, Result, files, pickle, refuse};

/// The word that ends every line.
pub const END_OF_LINE: &str = "<eos>";
/// The word that stands for any other.
pub const UNKNOWN: &str = "<unk>";

/// Words and their ids.
#[derive(Clone, Debug, PartialEq)]
pub struct Vocabulary {
    words: Vec<String>,
    ids: HashMap<String, u32>,
}

impl Vocabulary {
    /// The file that a model's folder keeps its words in.
    pub const FILE: &str = "vocab.txt";

    /// `words` in the order of their ids. They are distinct, and include [`END_OF_LINE`].
    pub fn new(words: Vec<String>) -> Result<Self> {
        let mut ids = HashMap::default();
        ids.reserve(words.len());
        for (id, word) in (0..).zip(&words) {
            if let Some(first) = ids.insert(word.clone(), id) {
                refuse!(
                    "{word:?} is both word {} and word {}. Remove one of them.",
                    first + 1,
                    id + 1
                );
            }
        }
        if !ids.contains_key(END_OF_LINE) {
            refuse!("the word list has no {END_OF_LINE}. Add it as the first line.");
        }
        Ok(Self { words, ids })
    }

    /// A text file with a word on each line. Blank lines, and a count after a word, are passed over.
    pub fn read(path: &Path) -> Result<Self> {
        let mut words = Vec::new();
        for (index, line) in
            files::read_text(path)?.replace("\r\n", "\n").split(['\n', '\r']).enumerate()
        {
            let mut fields = line.split_ascii_whitespace();
            words.extend(fields.next().map(str::to_owned));
            if fields.any(|field| field.parse::<u64>().is_err()) {
                let start: String = line.trim().chars().take(40).collect();
                refuse!(
                    "{}, line {}: {start:?} is several words. Put one on each line.",
                    path.display(),
                    index + 1
                );
            }
        }
        Self::from_file(words, path)
    }

    fn from_file(words: Vec<String>, path: &Path) -> Result<Self> {
        Self::new(words)
            .map_err(|error| error.reworded(|cause| format!("{}: {cause}", path.display())))
    }

    /// The folder's `vocab.txt`, `vocab.pkl` or `vocab.bin`, if it has one.
    pub fn of(folder: &Folder) -> Result<Option<Self>> {
        if let Some(path) = folder.file(Self::FILE)? {
            return Self::read(&path).map(Some);
        }
        for name in ["vocab.pkl", "vocab.bin"] {
            if let Some(path) = folder.file(name)? {
                return Self::from_pickle(&path).map(Some);
            }
        }
        Ok(None)
    }

    /// The `idx2sym` list of a pickled `TransfoXLTokenizer`. The pickle is parsed, never run.
    fn from_pickle(path: &Path) -> Result<Self> {
        let file = files::map(path)?;
        files::check_whole(path, file.len() as u64)?;
        let words = pickle::strings(&file, "idx2sym")
            .ok_or_else(|| Error::damaged(path, "it has no idx2sym list of words"))?;
        // transformers converted Python 2's UTF-8 bytes as if they were Latin-1. Real Latin-1 text
        // is all but never valid UTF-8, so if every word is, that is what happened.
        let restore = |word: &String| {
            String::from_utf8(word.chars().map(|c| u8::try_from(c).ok()).collect::<Option<_>>()?)
                .ok()
        };
        let restored: Option<Vec<_>> = words.iter().map(restore).collect();
        Self::from_file(restored.unwrap_or(words), path)
    }

    /// Writes [`Self::FILE`] in `folder`.
    pub fn save(&self, folder: &Path) -> Result<()> {
        files::write_text(&folder.join(Self::FILE), &(self.words.join("\n") + "\n"))
    }

    /// The words in the order of their ids.
    pub fn words(&self) -> &[String] {
        &self.words
    }

    /// The id of `word`, if it is listed.
    pub fn id(&self, word: &str) -> Option<u32> {
        self.ids.get(word).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<Vocabulary> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("vocab.txt"), bytes).unwrap();
        Vocabulary::read(&folder.path().join("vocab.txt"))
    }

    #[test]
    fn a_list_reads_the_same_however_it_was_saved() {
        let utf16: Vec<u8> =
            "\u{feff}<eos>\r\ncafé\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        let forms = [
            "<eos>\ncafé",
            "\u{feff}<eos>\r\ncafé\r\n\r\n",
            "<eos> 9\n\n café\t7\n",
            "<eos>\rcafé\r",
        ];
        for bytes in forms.map(str::as_bytes).into_iter().chain([&utf16[..]]) {
            assert_eq!(read(bytes).unwrap().words(), ["<eos>", "café"]);
        }
    }

    #[test]
    fn a_bad_list_is_refused_with_its_place() {
        let cases: [(&[u8], &str); 4] = [
            (b"<eos>\na\na\n", "\"a\" is both word 2 and word 3"),
            (b"a\nb\n", "has no <eos>"),
            (b"<eos>\ntwo words\n", "line 2"),
            (b"<eos>\na\ncaf\xe9\n", "line 3: byte 0xE9"),
        ];
        for (bytes, expected) in cases {
            let message = read(bytes).unwrap_err().to_string();
            assert!(message.contains(expected) && message.contains("vocab.txt"), "{message}");
        }
    }
}
