//! `kiln devices --check`, and the same check before a GPU's first run.

use kiln_datasets::Cache;
use kiln_hub::{Error, Result, note};
use kiln_ops::check::Case;
use kiln_train::{Backend, Hardware, Placement, Precision, checks_devices};
use serde_json::json;

use crate::progress::counting;
use crate::report::Report;

pub fn check(list: Option<&str>) -> Result<Report> {
    let devices = match list {
        Some(list) => Hardware::select(list)?,
        None => Backend::ALL.into_iter().flat_map(Backend::devices).flatten().collect(),
    };
    let (mut report, mut checked, mut failures) = (Report::default(), Vec::new(), Vec::new());
    for device in &devices {
        for precision in Precision::ALL.into_iter().filter(|&precision| device.has(precision)) {
            let (name, dtype, cases) = (&device.name, precision.name(), Case::table().len());
            let Some(error) = greatest_error(device, precision) else {
                failures.push((device, precision));
                continue;
            };
            report.say(format!(
                "{name:<7} {dtype:<4} {cases} cases pass; the greatest error is {error:.1e}"
            ));
            checked.push(
                json!({ "device": name, "precision": dtype, "cases": cases, "error": error }),
            );
        }
    }
    report.set("checked", checked);
    if failures.is_empty() { Ok(report) } else { Err(failure(&failures)) }
}

/// Checks each kind of CUDA GPU the first time that this build of kiln meets it, because its kernels
/// are compiled there, for that GPU. `KILN_CHECK=off` skips this.
pub fn check_once(placement: &Placement) -> Result<()> {
    let is_on = checks_devices();
    let precision = placement.precision();
    for device in
        placement.devices().iter().filter(|device| is_on && device.backend == Backend::Cuda)
    {
        let built = std::env::current_exe().and_then(|program| program.metadata()?.modified()).ok();
        let record =
            Cache::of_user()?.record(&format!("{built:?} {} {precision:?}", device.description()));
        if !record.exists() {
            greatest_error(device, precision).ok_or_else(|| failure(&[(device, precision)]))?;
            // Several processes may do this at once, and an empty file cannot be half written.
            let made = record.parent().map_or(Ok(()), std::fs::create_dir_all);
            made.and_then(|()| std::fs::write(&record, ""))
                .map_err(|cause| Error::writing(&record, cause))?;
        }
    }
    Ok(())
}

/// `None` if a case fails.
fn greatest_error(device: &Hardware, precision: Precision) -> Option<f32> {
    note!(
        "checking the kernels of {} ({}) in {}",
        device.name,
        device.description(),
        precision.name()
    );
    let check = |case: &Case| {
        case.check(&device.device, precision)
            .inspect_err(|problem| note!("{}: {problem}", device.name))
    };
    let cases = Case::table();
    let errors: Vec<_> =
        counting("checking kernels", cases.len()).wrap_iter(cases.iter()).map(check).collect();
    errors.into_iter().try_fold(0f32, |most, error| Some(most.max(error.ok()?)))
}

fn failure(failures: &[(&Hardware, Precision)]) -> Error {
    let names: Vec<_> = failures
        .iter()
        .map(|(device, precision)| format!("{} in {}", device.name, precision.name()))
        .collect();
    Error::Failure(format!(
        "kernels give wrong results on {}. Update the driver, or train with other devices or another precision.",
        names.join(" and ")
    ))
}
