//! Writes a large safetensors file beside training, at little cost to it.
//!
//! The library's own writer holds every tensor to its end, so the next update has to copy them all. It
//! also fills the page cache with the whole file, and clearing those pages takes the cores for seconds.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use kiln_ops::HostValues;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

/// The bytes that may wait in the page cache.
const PIECE: usize = 32 << 20;

/// A tensor's name, shape and values.
pub(crate) type Held = (String, Vec<usize>, HostValues);

/// Lets go of each tensor once it is written.
pub(crate) fn stream(
    path: &Path,
    tensors: Vec<Held>,
    notes: HashMap<String, String>,
) -> io::Result<()> {
    let mut end = 0;
    let entries = tensors.iter().map(|(name, shape, values)| {
        let start = end;
        end += size_of_val(&values[..]);
        (
            name.clone(),
            TensorInfo { dtype: Dtype::F32, shape: shape.clone(), data_offsets: (start, end) },
        )
    });
    let header = Metadata::new(Some(notes), entries.collect()).map_err(io::Error::other)?;
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let (mut file, mut waiting) = (File::create(path)?, 0);
    file.write_all(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat())?;
    for (.., values) in tensors {
        for piece in bytemuck::cast_slice(&values).chunks(PIECE) {
            file.write_all(piece)?;
            waiting += piece.len();
            if waiting >= PIECE {
                file.sync_data()?;
                // Only advice: if it is not taken, the file is as good.
                #[cfg(target_os = "linux")]
                let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed);
                waiting = 0;
            }
        }
    }
    Ok(())
}
