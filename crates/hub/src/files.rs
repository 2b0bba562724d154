//! Reading text as people save it, and writing files that are never seen half written.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::{Error, Result, refuse};

/// The largest file that is read whole: a configuration, a recipe or a word list.
pub(crate) const LARGEST_WHOLE_FILE: u64 = 256 << 20;

/// The suffix of a file that is still being written.
const PARTIAL: &str = "partial";

/// `bytes` as UTF-8: a byte-order mark is dropped, and UTF-16 that has one is converted.
pub fn decoded(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// `bytes` as text. They are part of the file at `path`, and start after `lines_before` of its lines.
pub fn as_text<'a>(bytes: &'a [u8], path: &Path, lines_before: u64) -> Result<&'a str> {
    let bad = match str::from_utf8(bytes) {
        Ok(text) => match text.find('\0') {
            Some(at) => at,
            None => return Ok(text),
        },
        Err(error) => error.valid_up_to(),
    };
    let line = lines_before + 1 + bytes[..bad].iter().filter(|&&byte| byte == b'\n').count() as u64;
    refuse!(
        "{}, line {line}: byte 0x{:02X} is not UTF-8 text. Save the file as UTF-8, or unpack it if it is an archive.",
        path.display(),
        bytes[bad]
    )
}

/// The whole of a small text file.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| decoded(file).take(LARGEST_WHOLE_FILE + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::reading(path, cause))?;
    check_whole(path, bytes.len() as u64)?;
    as_text(&bytes, path, 0).map(str::to_owned)
}

pub(crate) fn check_whole(path: &Path, bytes: u64) -> Result<()> {
    if bytes > LARGEST_WHOLE_FILE {
        refuse!(
            "{} is over the limit of 256 MiB for this kind of file. Check the path.",
            path.display()
        );
    }
    Ok(())
}

/// The whole of a text file of any size, with plain line ends.
pub fn read_long_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| decoded(file).read_to_end(&mut bytes))
        .map_err(|cause| Error::reading(path, cause))?;
    let text = as_text(&bytes, path, 0)?;
    // A lone carriage return ends a line only where nothing else does.
    Ok(text.replace(if text.contains('\n') { "\r\n" } else { "\r" }, "\n"))
}

/// Lets `fill` write a file beside `path`, syncs it and renames it into place.
pub fn replace_with(path: &Path, fill: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let partial: PathBuf = path.with_added_extension(PARTIAL);
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let attempt = || {
        fs::create_dir_all(folder)?;
        fill(&partial)?;
        File::options().write(true).open(&partial)?.sync_all()?;
        fs::rename(&partial, path)?;
        // The rename lasts only once the folder is synced, which Windows has no call for.
        if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
    };
    attempt().map_err(|cause| {
        // On a full disk the fragment is in the way. If it cannot be removed, the cause matters more.
        let _ = fs::remove_file(&partial);
        Error::writing(path, cause)
    })
}

/// Whether `path` is what a process left that was killed inside [`replace_with`].
pub fn is_fragment(path: &Path) -> bool {
    // safetensors fills a `.tmpXXXXXX` of its own first.
    let is_temporary = |name: &str| name.starts_with(".tmp") && name.len() == ".tmpXXXXXX".len();
    path.extension().is_some_and(|extension| extension == PARTIAL)
        || path.file_name().and_then(|name| name.to_str()).is_some_and(is_temporary)
}

/// Writes `text` to `path` through [`replace_with`].
pub fn write_text(path: &Path, text: &str) -> Result<()> {
    replace_with(path, |partial| fs::write(partial, text))
}

/// Maps a file for reading.
#[allow(unsafe_code)]
pub fn map(path: &Path) -> Result<memmap2::Mmap> {
    // SAFETY: mapped files are weights, checkpoints and caches, which are replaced by renaming a new
    // file over them and never changed in place.
    File::open(path)
        .and_then(|file| unsafe { memmap2::Mmap::map(&file) })
        .map_err(|cause| Error::reading(path, cause))
}
