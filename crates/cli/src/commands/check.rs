//! `kiln devices --check`, and the same check before a GPU's first run.

use kiln_datasets::Cache;
use kiln_hub::{Error, Result, files, note};
use kiln_ops::check::Case;
use kiln_train::{Backend, Hardware, Placement, Precision, choose_precision};
use serde_json::json;

use crate::report::Report;

pub fn check(list: Option<&str>) -> Result<Report> {
    let devices = match list {
        Some(list) => Hardware::select(list)?,
        None => Backend::ALL.into_iter().flat_map(Backend::devices).flatten().collect(),
    };
    let (mut report, mut checked, mut failures) = (Report::default(), Vec::new(), Vec::new());
    for device in &devices {
        let has = |&precision: &Precision| {
            choose_precision(Some(precision), std::slice::from_ref(device)).is_ok()
        };
        for precision in [Precision::Bf16, Precision::F32].into_iter().filter(has) {
            let (name, dtype, cases) =
                (&device.name, precision.dtype().name(), Case::table().len());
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
    let is_on = std::env::var_os("KILN_CHECK").is_none_or(|value| value != "off");
    let precision = placement.precision();
    for device in
        placement.devices().iter().filter(|device| is_on && device.backend == Backend::Cuda)
    {
        let built = std::env::current_exe().and_then(|program| program.metadata()?.modified()).ok();
        let record =
            Cache::of_user()?.record(&format!("{built:?} {} {precision:?}", device.description()));
        if !record.exists() {
            greatest_error(device, precision).ok_or_else(|| failure(&[(device, precision)]))?;
            files::write_text(&record, "passed\n")?;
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
        precision.dtype().name()
    );
    let check = |case: &Case| {
        case.check(&device.device, precision)
            .inspect_err(|problem| note!("{}: {problem}", device.name))
    };
    let errors: Vec<_> = Case::table().iter().map(check).collect();
    errors.into_iter().try_fold(0f32, |most, error| Some(most.max(error.ok()?)))
}

fn failure(failures: &[(&Hardware, Precision)]) -> Error {
    let names: Vec<_> = failures
        .iter()
        .map(|(device, precision)| format!("{} in {}", device.name, precision.dtype().name()))
        .collect();
    Error::Failure(format!(
        "kernels give wrong results on {}. Update the driver, or train with other devices or another precision.",
        names.join(" and ")
    ))
}
