//! `kiln devices --check`.

use kiln_hub::{Error, Result, note};
use kiln_ops::check::Case;
use kiln_train::{Backend, Hardware, Precision, choose_precision};
use serde_json::json;

use crate::report::Report;

pub fn check(list: Option<&str>) -> Result<Report> {
    let devices = match list {
        Some(list) => Hardware::select(list)?,
        None => Backend::ALL.into_iter().flat_map(Backend::devices).flatten().collect(),
    };
    let (mut report, mut checked, mut failed) = (Report::default(), Vec::new(), Vec::new());
    for device in &devices {
        for precision in [Precision::Bf16, Precision::F32] {
            if choose_precision(Some(precision), std::slice::from_ref(device)).is_err() {
                continue;
            }
            let (name, dtype, cases) = (&device.name, precision.dtype().name(), Case::table());
            note!("checking {name} ({}) in {dtype}", device.description());
            let mut worst = 0f32;
            for case in &cases {
                match case.check(&device.device, precision) {
                    Ok(error) => worst = worst.max(error),
                    Err(problem) => {
                        note!("{name}: {problem}");
                        failed.push(format!("{name} in {dtype}"));
                    }
                }
            }
            report.say(format!(
                "{name:<7} {dtype:<4} {} cases pass; the greatest error is {worst:.1e}",
                cases.len()
            ));
            checked.push(
                json!({ "device": name, "precision": dtype, "cases": cases.len(), "error": worst }),
            );
        }
    }
    failed.dedup();
    if !failed.is_empty() {
        return Err(Error::Failure(format!(
            "kernels give wrong results on {}. Update the driver, or train with other devices or another precision.",
            failed.join(" and ")
        )));
    }
    report.set("checked", checked);
    Ok(report)
}
