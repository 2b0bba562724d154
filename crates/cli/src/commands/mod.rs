//! One function for each command.

mod check;
mod eval;
mod generate;
mod list;
mod lr_find;
mod predict;
mod train;

use std::path::Path;

use kiln_hub::{Result, refuse};
use kiln_train::Run;

pub use self::check::{check, check_once};
pub use self::eval::eval;
pub use self::generate::generate;
pub use self::list::{devices, recipes};
pub use self::lr_find::lr_find;
pub use self::predict::predict;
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
