//! `kiln recipes` and `kiln devices`.

use kiln_hub::Result;
use kiln_train::{Backend, Hardware};
use serde_json::json;

use crate::report::Report;
use crate::settings::{Layer, RECIPES, Settings};

pub fn recipes(recipe: Option<&str>) -> Result<Report> {
    let mut report = Report::default();
    let settings = |name| Settings::with_model(Layer::recipe(name)?, Layer::default());
    if let Some(name) = recipe {
        let settings = settings(name)?;
        report.say(settings.to_toml()?.trim_end());
        report.set("recipe", json!(settings));
        return Ok(report);
    }
    for (name, _) in RECIPES {
        let description = settings(name)?.description.unwrap_or_default();
        report.say(format!("{name:<12} {description}"));
        report.set(name, description);
    }
    Ok(report)
}

pub fn devices() -> Result<Report> {
    let (mut report, mut found, mut unavailable) = (Report::default(), Vec::new(), json!({}));
    for backend in Backend::ALL {
        match backend.devices() {
            Ok(devices) => {
                for device in devices {
                    report.say(format!("{:<7} {}", device.name, device.description()));
                    found.push(json!({ "name": device.name, "description": device.description() }));
                }
            }
            Err(reason) => {
                report.say(format!("{:<7} none: {reason}", backend.name()));
                unavailable[backend.name()] = json!(reason);
            }
        }
    }
    let auto: Vec<_> = Hardware::select("auto")?.into_iter().map(|device| device.name).collect();
    report.say(format!(
        "auto    {} (it tries cuda, then a real GPU through wgpu, then cpu)",
        auto.join(",")
    ));
    report.set("devices", found);
    report.set("unavailable", unavailable);
    report.set("auto", auto);
    Ok(report)
}
