//! What the commands ask of each kind of model and its data.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use burn::module::Module;
use kiln_hub::{Folder, Result, note, refuse};
use kiln_train::{Backend, Batches, Outcome, Placement, Run, Task, Team, Totals};

use crate::progress::counting;
use crate::record::FINGERPRINTS;
use crate::report::Report;
use crate::settings::{Architecture, Layer, Settings};

pub trait Workload: Task + Sized {
    type Arch: Architecture;

    /// Reads and checks the data, and completes `settings` with what follows from it. `changes` are
    /// the command line's, and `resumed` is the folder of a run that continues.
    fn prepare(
        settings: &mut Settings<Self::Arch>,
        changes: &Layer,
        placement: &Placement,
        resumed: Option<&Path>,
    ) -> Result<Self>;

    /// The model to train, in main memory. If a checkpoint will replace its weights, they `are_moot`:
    /// the model that the run started from may be gone.
    fn model(&self, settings: &Settings<Self::Arch>, are_moot: bool) -> Result<Self::Model>;

    /// The model's name, and what its batches are made of.
    fn names(&self, settings: &Settings<Self::Arch>) -> [&'static str; 2];

    /// Writes what a resumed run needs beside its settings and checkpoints.
    fn store(&self, folder: &Path) -> Result<()>;

    /// Adds the last scores of a finished run to its report.
    fn conclude(
        &self,
        settings: &Settings<Self::Arch>,
        placement: &Placement,
        run: &Run,
        outcome: &Outcome,
        report: &mut Report,
    ) -> Result<()>;

    /// `kiln eval`, of the model that `settings` name.
    fn evaluate(settings: Settings<Self::Arch>, changes: &Layer, model: &str) -> Result<Report>;
}

/// Calls `function::<W>(arguments)` with the workload of `family`.
macro_rules! for_family {
    ($family:expr, $function:ident($($argument:expr),*)) => {
        match $family {
            $crate::settings::Family::Words => $function::<$crate::language_model::LanguageModelling>($($argument),*),
            $crate::settings::Family::Decoder => $function::<$crate::decoder::Decoding>($($argument),*),
            $crate::settings::Family::Encoder => $function::<$crate::encoder::Encoding>($($argument),*),
        }
    };
}
pub(crate) use for_family;

/// Puts `model` on the devices. `names` are those of its parameters.
pub fn team<M: Module>(names: Vec<String>, model: M, placement: &Placement) -> Result<Team<M>> {
    for (name, (_, values)) in names.iter().zip(kiln_ops::flat_values(&model)) {
        placement.check_parameter(name, values.dims()[0])?;
    }
    crate::commands::check_once(placement)?;
    Team::new(model, placement.clone())
}

pub fn describe(placement: &Placement) -> Vec<String> {
    let devices = placement.devices().iter();
    devices.map(|device| format!("{} ({})", device.name, device.description())).collect()
}

pub fn announce(placement: &Placement) {
    let ranks = placement.cluster().world.size;
    let others = match ranks {
        1 => String::new(),
        _ => format!(", of {} in {ranks} processes", placement.first_and_count().1),
    };
    note!("devices: {}{others}; {}", describe(placement).join(", "), placement.precision().name());
    if has_gpu(placement) {
        note!("devices: GPU kernels are compiled as they are first needed");
    }
}

pub fn has_gpu(placement: &Placement) -> bool {
    placement.devices().iter().any(|device| device.backend != Backend::Cpu)
}

/// Scores `batches`, which are called `name` on the progress bar.
pub fn with_progress<M: Module>(
    team: &mut Team<M>,
    batches: &dyn Batches<M>,
    name: &str,
) -> Totals {
    let bar = counting(&format!("scoring {name}"), batches.count());
    let (is_plain, mut last_line) = (!std::io::stderr().is_terminal(), Instant::now());
    let totals = team.evaluate(batches, |done| {
        bar.inc(1);
        if is_plain && last_line.elapsed() >= Duration::from_secs(5) {
            note!("scoring {name}: batch {done}/{}", batches.count());
            last_line = Instant::now();
        }
        ControlFlow::Continue(())
    });
    totals.expect("nothing breaks this evaluation off")
}

/// The result of [`Task::fingerprints`].
pub fn fingerprints(training: String, validation: Option<String>) -> BTreeMap<String, String> {
    [("training".into(), training)]
        .into_iter()
        .chain(validation.map(|hash| ("validation".into(), hash)))
        .collect()
}

/// Divides `len` of a `unit` into what is trained on, and what is held out for validation.
pub fn hold_out(len: usize, unit: &str, seed: u64) -> Result<[Vec<u32>; 2]> {
    if len < 2 {
        refuse!(
            "the data is one {unit}, so none can be held out for validation. Use more, or add valid=FILE or eval_every=0."
        );
    }
    let parts = kiln_datasets::hold_out(len, seed);
    note!(
        "data: {} of {len} {unit}s are held out for validation; valid=FILE replaces them",
        parts[1].len()
    );
    Ok(parts)
}

/// Refuses a change to one of the `keys` that decide what a run held out.
pub fn check_held_out(changes: &Layer, keys: &[&str]) -> Result<()> {
    match keys.iter().find(|key| changes.get(key).is_some()) {
        Some(key) => refuse!(
            "{key} would change the part of the data that was held out. To score other data, pass data=FILE."
        ),
        None => Ok(()),
    }
}

/// Refuses to score a held-out part with this `fingerprint` if the run of `model` held out another,
/// since it may then have been trained on.
pub fn check_unchanged(model: Option<&str>, changes: &Layer, fingerprint: &str) -> Result<()> {
    let keys =
        ["model", "data", "tokenizer", "vocab", "text", "text_pair", "label", "labels", "problem"];
    let is_own = keys.iter().all(|key| changes.get(key).is_none());
    let Some(run) = model.filter(|_| is_own).and_then(|model| Path::new(model).parent()) else {
        return Ok(());
    };
    let stored = Folder::Local(run.into()).json(FINGERPRINTS)?.unwrap_or_default();
    if stored.get("validation").is_some_and(|own| own != fingerprint) {
        refuse!(
            "the data is not what {} was trained on, so its held-out part cannot be found. Restore the data, or score a whole file with data=FILE.",
            run.display()
        );
    }
    Ok(())
}
