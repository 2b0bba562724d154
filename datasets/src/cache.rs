//! Numbered text on disk, found by the content of its files.
//!
//! An entry ends with an XXH3-128 of everything before it. That of a word-level text holds its ids
//! (u32), each word's count (u64) and the words (one a line), then the number of ids and of words (u64
//! each). Its ids are the text's own, so one entry serves every vocabulary.

use std::fs::{self, File};
use std::io::{self, BufRead, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use kiln_hub::{Error, Result, files, refuse};
use memmap2::Mmap;
use xxhash_rust::xxh3::Xxh3;

use crate::count::Counter;
use crate::read::{extension, read_pieces};
use crate::text::{Ids, Text};

/// Changes whenever the format or the splitting of words does.
const ENTRIES: &str = "words-1";
const CHECKSUM_BYTES: usize = 16;

/// A folder of numbered texts. Deleting it loses nothing.
pub struct Cache {
    folder: PathBuf,
}

/// A whole entry.
pub(crate) struct Entry {
    pub(crate) map: Mmap,
    pub(crate) checksum: u128,
}

/// Writes an entry's body, and moves the bar by the bytes that it reads.
type Fill<'a> = &'a dyn Fn(&ProgressBar, &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>;

impl Entry {
    fn open(path: &Path) -> Option<Self> {
        let map = files::map(path).ok()?;
        let (body, stored) = map.split_last_chunk::<CHECKSUM_BYTES>()?;
        let (mut hash, checksum) = (Xxh3::new(), u128::from_le_bytes(*stored));
        hash_all(File::open(path).ok()?.take(body.len() as u64), &mut hash).ok()?;
        (hash.digest128() == checksum).then_some(Self { map, checksum })
    }

    pub(crate) fn body(&self) -> &[u8] {
        &self.map[..self.map.len() - CHECKSUM_BYTES]
    }
}

impl Cache {
    /// Where a file goes that records something about `subject`.
    pub fn record(&self, subject: &str) -> PathBuf {
        self.folder.join(format!("record-{:016x}", xxhash_rust::xxh3::xxh3_64(subject.as_bytes())))
    }

    /// The cache in `folder`.
    pub fn new(folder: impl AsRef<Path>) -> Self {
        Self { folder: folder.as_ref().join(ENTRIES) }
    }

    /// The cache in `KILN_CACHE`, or else in `kiln` under the user's cache folder.
    pub fn of_user() -> Result<Self> {
        let chosen =
            std::env::var_os("KILN_CACHE").filter(|folder| !folder.is_empty()).map(PathBuf::from);
        match chosen.or_else(|| Some(dirs::cache_dir()?.join("kiln"))) {
            Some(folder) => Ok(Self::new(folder)),
            None => refuse!("this user has no cache folder. Set KILN_CACHE to one."),
        }
    }

    /// The text of `files`, one after another.
    pub fn text(&self, files: &[PathBuf]) -> Result<Text> {
        let name =
            files.iter().map(|file| file.display().to_string()).collect::<Vec<_>>().join(" and ");
        let entry = self.entry(files, "words", &|bar, write| number_words(files, bar, write))?;
        as_text(entry, name)
            .ok_or_else(|| self.unwritable("an entry did not read back"))?
            .unless_empty()
    }

    /// What `fill` makes of `files`. `subject` is all else that it depends on. A missing or damaged
    /// entry is made anew.
    pub(crate) fn entry(&self, files: &[PathBuf], subject: &str, fill: Fill) -> Result<Entry> {
        let (mut hash, mut total_bytes) = (Xxh3::new(), 0);
        for path in files {
            let reading = |cause| Error::reading(path, cause);
            // Each file is read twice, which a pipe cannot be.
            if !fs::metadata(path).map_err(reading)?.is_file() {
                refuse!("{} is not an ordinary file. Save the text to one.", path.display());
            }
            let bytes =
                File::open(path).and_then(|file| hash_all(file, &mut hash)).map_err(reading)?;
            hash.update(format!("{bytes} {} {subject}", extension(path)).as_bytes());
            total_bytes += bytes;
        }
        let path = self.folder.join(format!("{:032x}", hash.digest128()));
        if let Some(entry) = Entry::open(&path) {
            return Ok(entry);
        }
        self.fill(&path, total_bytes, fill)?;
        Entry::open(&path).ok_or_else(|| self.unwritable("an entry did not read back"))
    }

    fn unwritable(&self, cause: impl std::fmt::Display) -> Error {
        Error::writing(&self.folder, cause)
            .reworded(|message| message + " KILN_CACHE moves the cache.")
    }

    fn fill(&self, entry: &Path, total_bytes: u64, fill: Fill) -> Result<()> {
        let style =
            ProgressStyle::with_template("tokenizing {wide_bar} {bytes}/{total_bytes} {eta}");
        let bar = ProgressBar::new(total_bytes).with_style(style.expect("a valid template"));
        let bar = bar.with_finish(ProgressFinish::AndClear);

        // A file with a name of its own, because several processes may fill one entry at once.
        let file = fs::create_dir_all(&self.folder)
            .and_then(|()| tempfile::NamedTempFile::new_in(&self.folder));
        let file = file.map_err(|cause| self.unwritable(cause))?;
        let mut hash = Xxh3::new();
        let mut write = |bytes: &[u8]| {
            hash.update(bytes);
            file.as_file().write_all(bytes).map_err(|cause| self.unwritable(cause))
        };

        fill(&bar, &mut write)?;
        file.as_file()
            .write_all(&hash.digest128().to_le_bytes())
            .map_err(|cause| self.unwritable(cause))?;
        file.persist(entry).map(drop).map_err(|cause| self.unwritable(cause))
    }
}

fn number_words(
    files: &[PathBuf],
    bar: &ProgressBar,
    write: &mut dyn FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let (mut counter, mut pending) = (Counter::default(), Vec::new());
    for path in files {
        read_pieces(path, bar, |piece| {
            pending.push(piece);
            if pending.len() >= (2 * rayon::current_num_threads()).min(32) {
                write(bytemuck::cast_slice(&counter.number(&std::mem::take(&mut pending))?))?;
            }
            Ok(())
        })?;
    }
    write(bytemuck::cast_slice(&counter.number(&pending)?))?;
    write(bytemuck::cast_slice(&counter.counts))?;
    write(counter.words.join("\n").as_bytes())?;
    write(bytemuck::cast_slice(&[counter.counts.iter().sum(), counter.words.len() as u64]))
}

/// Streams, so that a large file does not count as this process's memory.
fn hash_all(reader: impl Read, hash: &mut Xxh3) -> io::Result<u64> {
    let (mut reader, mut total) = (io::BufReader::with_capacity(1 << 18, reader), 0);
    while let bytes @ [_, ..] = reader.fill_buf()? {
        let len = bytes.len();
        hash.update(bytes);
        reader.consume(len);
        total += len as u64;
    }
    Ok(total)
}

fn as_text(entry: Entry, name: String) -> Option<Text> {
    let (body, sizes) = entry.body().split_last_chunk::<16>()?;
    let [len, distinct] = bytemuck::pod_read_unaligned::<[u64; 2]>(sizes).map(|size| size as usize);
    let (counts, words) = body.get(4 * len..)?.split_at_checked(8 * distinct)?;
    let counts = counts.chunks(8).map(bytemuck::pod_read_unaligned).collect();
    let words = str::from_utf8(words).ok()?.lines().map(str::to_owned).collect();
    Some(Text {
        name,
        words,
        counts,
        ids: Arc::new(Ids::Mapped { map: entry.map, len }),
        fingerprint: entry.checksum,
    })
}
