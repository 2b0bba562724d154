//! One function for each command.

mod check;
mod eval;
mod list;
mod train;

use std::path::Path;

use kiln_hub::{Result, note, refuse};
use kiln_train::{Backend, Placement, Run};

pub use self::check::check;
pub use self::eval::eval;
pub use self::list::{devices, recipes};
pub use self::train::{resume, train};
use crate::settings::Layer;

/// The stored settings of the run in `folder`.
fn settings_of_run(folder: &Path) -> Result<Layer> {
    let path = folder.join(Run::SETTINGS);
    if !path.is_file() && folder.join("config.json").is_file() {
        refuse!(
            "{0} is a model, not a run. Score it with `kiln eval RECIPE model={0}`, or train on from it with `kiln train RECIPE model={0}`.",
            folder.display()
        );
    }
    if !path.is_file() {
        refuse!(
            "{} is not a run: it has no {}. Name a folder that `kiln train` made.",
            folder.display(),
            Run::SETTINGS
        );
    }
    Layer::file(&path)
}

fn announce(placement: &Placement) {
    let devices: Vec<_> = placement
        .devices()
        .iter()
        .map(|device| format!("{} ({})", device.name, device.description()))
        .collect();
    note!("devices: {}; {}", devices.join(", "), placement.precision().dtype().name());
    if placement.devices().iter().any(|device| device.backend != Backend::Cpu) {
        note!("devices: the first batches compile GPU kernels, which later runs find in the cache");
    }
}
