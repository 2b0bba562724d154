//! Named tensors in `.safetensors` and PyTorch files.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use memmap2::Mmap;
use pytorch_reader::{DType, PytorchReader};
use safetensors::tensor::{Dtype, Metadata, SafeTensors, TensorView};

use crate::{Error, Folder, Result, files, refuse};

/// An open file of tensors, each read when it is asked for.
pub struct Weights {
    path: PathBuf,
    format: Format,
}

enum Format {
    Safetensors { file: Mmap, data_start: usize, header: Metadata },
    Pytorch(Box<PytorchReader>),
    Shards(Vec<Weights>),
}

impl Weights {
    /// The folder's `model.safetensors`, or else its `pytorch_model.bin`, of which no code is run.
    /// Either may be in shards.
    pub fn of(folder: &Folder) -> Result<Self> {
        for name in ["model.safetensors", "pytorch_model.bin"] {
            let open = if name.ends_with(".bin") { Self::pytorch } else { Self::safetensors };
            if let Some(path) = folder.file(name)? {
                return open(&path);
            }
            let name = format!("{name}.index.json");
            let Some((index, path)) = folder.json(&name)?.zip(folder.file(&name)?) else {
                continue;
            };
            let places = index.get("weight_map").and_then(|places| places.as_object());
            let shards: BTreeSet<_> =
                places.into_iter().flatten().filter_map(|(_, file)| file.as_str()).collect();
            let shard = |file: &str| match file.contains(['/', '\\']) {
                true => Err(Error::damaged(&path, format!("{file} is outside the folder"))),
                false => match folder.file(file)? {
                    Some(path) => open(&path),
                    None => refuse!("{folder} lacks {file}, which {name} lists. Copy it there."),
                },
            };
            let format = Format::Shards(shards.into_iter().map(shard).collect::<Result<_>>()?);
            return Ok(Self { path, format });
        }
        refuse!(
            "{folder} has neither model.safetensors nor pytorch_model.bin. Copy the weights there."
        )
    }

    fn pytorch(path: &Path) -> Result<Self> {
        let reader = PytorchReader::new(path).map_err(|cause| Error::damaged(path, cause))?;
        Ok(Self { path: path.into(), format: Format::Pytorch(Box::new(reader)) })
    }

    /// A `.safetensors` file.
    pub fn safetensors(path: &Path) -> Result<Self> {
        let file = files::map(path)?;
        let (header_len, header) =
            SafeTensors::read_metadata(&file).map_err(|cause| Error::damaged(path, cause))?;
        let data_start = size_of::<u64>() + header_len;
        Ok(Self { path: path.into(), format: Format::Safetensors { file, data_start, header } })
    }

    /// The file's path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// An entry of a `.safetensors` file's metadata.
    pub fn note(&self, key: &str) -> Option<&str> {
        let Format::Safetensors { header, .. } = &self.format else { return None };
        header.metadata().as_ref()?.get(key).map(String::as_str)
    }

    /// The shape of the tensor `name`, if there is one.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        match &self.format {
            Format::Safetensors { header, .. } => header.info(name).map(|info| &info.shape[..]),
            Format::Pytorch(reader) => reader.get(name).map(|tensor| tensor.shape()),
            Format::Shards(shards) => shards.iter().find_map(|shard| shard.shape(name)),
        }
    }

    /// Refuses weights that have a tensor of one of these `names`, which are of the layer after the
    /// last. `key` is the setting that says there are so many `layers`.
    pub fn check_depth(&self, names: &[String], key: &str, layers: usize) -> Result<()> {
        if names.iter().any(|name| self.shape(name).is_some()) {
            refuse!(
                "{} has more layers than {key}, which is {layers}. Use the architecture that it was saved with.",
                self.path.display()
            );
        }
        Ok(())
    }

    /// A model's parameter, which has `shape` and is stored under the first of `names` that is there.
    /// Returns that name too.
    pub fn parameter<'a>(
        &self,
        names: &'a [String],
        shape: &[usize],
    ) -> Result<(&'a str, Vec<f32>)> {
        let path = self.path.display();
        let Some((name, stored)) = names.iter().find_map(|name| Some((name, self.shape(name)?)))
        else {
            refuse!(
                "{path} has no tensor {}. Use the architecture that it was saved with.",
                names[0]
            );
        };
        if stored != shape {
            refuse!(
                "{path}: {name} is {stored:?}, but the architecture makes it {shape:?}. Use the sizes that it was saved with."
            );
        }
        let values = self.read(name)?;
        if !values.iter().fold(true, |all, value| all & value.is_finite()) {
            refuse!(
                "{path}: {name} holds NaN or infinity. Use weights from before the model diverged."
            );
        }
        Ok((name, values))
    }

    /// The values of the tensor `name`, widened to f32.
    pub fn read(&self, name: &str) -> Result<Vec<f32>> {
        let missing = || Error::damaged(&self.path, format!("it has no tensor {name}"));
        let values = match &self.format {
            Format::Shards(shards) => {
                return shards
                    .iter()
                    .find(|shard| shard.shape(name).is_some())
                    .ok_or_else(missing)?
                    .read(name);
            }
            Format::Safetensors { file, data_start, header } => {
                let info = header.info(name).ok_or_else(missing)?;
                widened(&file[*data_start..][info.data_offsets.0..info.data_offsets.1], info.dtype)
            }
            Format::Pytorch(reader) => {
                let tensor = reader.get(name).ok_or_else(missing)?;
                let bytes = tensor.read().map_err(|cause| Error::damaged(&self.path, cause))?;
                match tensor.dtype() {
                    DType::F32 => widened(&bytes, Dtype::F32),
                    DType::F16 => widened(&bytes, Dtype::F16),
                    DType::BF16 => widened(&bytes, Dtype::BF16),
                    _ => None,
                }
            }
        };
        let Some(values) = values else {
            refuse!(
                "{}: {name} is not f32, f16 or bf16. Save the model in one of those.",
                self.path.display()
            );
        };
        Ok(values)
    }
}

fn widened(bytes: &[u8], dtype: Dtype) -> Option<Vec<f32>> {
    fn each<const N: usize>(bytes: &[u8], widen: impl Fn([u8; N]) -> f32) -> Option<Vec<f32>> {
        Some(bytes.as_chunks().0.iter().map(|&value| widen(value)).collect())
    }
    match dtype {
        Dtype::F32 => each(bytes, f32::from_le_bytes),
        Dtype::F16 => each(bytes, |value| f16::from_le_bytes(value).to_f32()),
        Dtype::BF16 => each(bytes, |value| bf16::from_le_bytes(value).to_f32()),
        _ => None,
    }
}

/// A tensor to be written.
pub struct NamedTensor<'a> {
    /// Its name in the file.
    pub name: String,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its values in row-major order.
    pub values: &'a [f32],
}

/// Writes `tensors`, and `notes` as metadata, through [`files::replace_with`].
pub fn write_safetensors(
    path: &Path,
    tensors: &[NamedTensor],
    notes: HashMap<String, String>,
) -> Result<()> {
    let views = tensors.iter().map(|tensor| {
        let view =
            TensorView::new(Dtype::F32, tensor.shape.clone(), bytemuck::cast_slice(tensor.values));
        (&tensor.name, view.expect("a tensor's shape matches its values"))
    });
    files::replace_with(path, |partial| {
        // safetensors leaves a file that only its owner can read; it should be like any other.
        let permissions = File::create(partial)?.metadata()?.permissions();
        safetensors::serialize_to_file(views, Some(notes), partial).map_err(io::Error::other)?;
        fs::set_permissions(partial, permissions)
    })
}

/// Writes `model.safetensors` and then `config.json`, as transformers reads them.
pub fn write_model(
    folder: &Path,
    tensors: &[NamedTensor],
    config: &serde_json::Value,
) -> Result<()> {
    // transformers refuses a file that does not name its framework.
    let notes = HashMap::from([("format".into(), "pt".into())]);
    write_safetensors(&folder.join("model.safetensors"), tensors, notes)?;
    files::write_text(&folder.join("config.json"), &format!("{config:#}\n"))
}
