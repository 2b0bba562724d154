//! `kiln recipes` and `kiln devices`.

use kiln_hub::Result;
use kiln_train::{Backend, Hardware};
use serde_json::json;

use crate::report::Report;
use crate::settings::{Family, Layer, RECIPES, Settings};
use crate::workload::{Workload, for_family};

pub fn recipes(recipe: Option<&str>) -> Result<Report> {
    if let Some(name) = recipe {
        let layer = Layer::recipe(name)?;
        return for_family!(Family::of(&[&layer]), print(layer));
    }
    let mut report = Report::default();
    for (name, _) in RECIPES {
        let layer = Layer::recipe(name)?;
        let description =
            layer.get("description").and_then(|text| text.as_str()).unwrap_or_default();
        report.say(format!("{name:<12} {description}"));
        report.set(name, description);
    }
    Ok(report)
}

fn print<W: Workload>(recipe: Layer) -> Result<Report> {
    let (settings, mut report) =
        (Settings::<W::Arch>::layered([recipe.clone()])?, Report::default());
    // A recipe's `model` decides the rest of the architecture, and is not downloaded for this.
    let is_known = |key: &str| {
        settings.model.is_none() || !key.starts_with("arch.") || recipe.get(key).is_some()
    };
    let text = settings.to_toml(is_known)?;
    report.set("recipe", json!(text.parse::<toml::Table>().ok()));
    report.say(text.trim_end());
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
    let auto: Vec<_> = Hardware::auto().into_iter().map(|device| device.name).collect();
    report.say(format!(
        "auto    {} (it tries cuda, then a real GPU through wgpu, then cpu)",
        auto.join(",")
    ));
    report.set("devices", found);
    report.set("unavailable", unavailable);
    report.set("auto", auto);
    Ok(report)
}
