//! `kiln lr-find`: the range test of Smith (2017), which trains a copy of the model at rising rates.

use std::error::Error as StandardError;

use kiln_hub::{Error, Result, files, note, refuse};
use kiln_train::{Cluster, Run};
use plotters::prelude::*;
use serde_json::json;

use super::job::Job;
use super::train::new_folder;
use crate::report::Report;
use crate::settings::{Family, Layer, Settings};
use crate::workload::{Workload, for_family};

const STEPS: usize = 100;
const FEWEST_STEPS: usize = 10;
/// The weight of the earlier losses in the smoothed one.
const SMOOTHING: f64 = 0.9;
/// The search ends when the smoothed loss is this many times its lowest.
const DIVERGED: f64 = 4.0;

pub fn lr_find(recipe: &str, changes: &[String]) -> Result<Report> {
    let (layer, changes) = (Layer::recipe(recipe)?, Layer::changes(changes)?);
    for_family!(Family::of(&[&layer, &changes]), search(recipe, layer, changes))
}

fn search<W: Workload>(recipe: &str, layer: Layer, changes: Layer) -> Result<Report> {
    let steps = changes
        .get("steps")
        .and_then(|steps| steps.as_integer())
        .map_or(STEPS, |steps| steps as usize);
    let settings = Settings::with_model(layer, changes.clone())?;
    let (from, to) = (settings.find.from, settings.find.to);
    if steps < FEWEST_STEPS || from >= to {
        refuse!(
            "the search would take {steps} steps from {from:e} to {to:e}. Give it {FEWEST_STEPS} steps or more, and a find.to above find.from."
        );
    }
    settings.out.as_deref().map_or(Ok(()), Run::check_free)?;
    let Job { settings, plan, task, mut team, .. } =
        Job::<W>::prepare(settings, &changes, Cluster::ALONE, None, None)?;

    // Each step's rate, loss and smoothed loss.
    let (mut curve, mut average, mut lowest) = (Vec::new(), 0.0, (f64::INFINITY, from));
    for step in 0..steps {
        let rate = from * (to / from).powf(step as f64 / (steps - 1) as f64);
        let done = team.step(task.training(), step, plan.seed, &plan.optimizer, rate);
        if !done.is_applied {
            break;
        }
        let loss = done.totals.mean_loss();
        average = SMOOTHING * average + (1.0 - SMOOTHING) * loss;
        let smoothed = average / (1.0 - SMOOTHING.powi(step as i32 + 1));
        curve.push([rate, loss, smoothed]);
        if step % (steps / FEWEST_STEPS) == 0 {
            note!("step {}/{steps}  lr {rate:.2e}  loss {smoothed:.4}", step + 1);
        }
        // The first few are averages of too little.
        if step >= steps / FEWEST_STEPS && smoothed < lowest.0 {
            lowest = (smoothed, rate);
        }
        if smoothed > DIVERGED * lowest.0 {
            break;
        }
    }
    if lowest.0.is_infinite() {
        return Err(Error::Failure(format!(
            "the loss was not finite at step {}. Search again with a lower find.from.",
            curve.len() + 1
        )));
    }

    let suggested = lowest.1 / 10.0;
    let path = settings.out.unwrap_or_else(|| new_folder(recipe, "-lr")).join("lr-find.svg");
    files::write_text(
        &path,
        &plot(&curve, suggested).map_err(|cause| Error::writing(&path, cause))?,
    )?;
    let mut report = Report::default();
    report.say(format!("suggested: lr={suggested:.1e}, a tenth of the rate at the lowest loss"));
    let has_diverged = curve.len() < steps;
    if !has_diverged && curve.last().is_some_and(|last| last[2] < 1.1 * lowest.0) {
        report.say(
            "no rate was high enough to raise the loss, so search again with a higher find.to",
        );
    }
    report.say(format!("plot: {}", path.display()));
    report.set("lr", suggested);
    report.set("plot", path.display().to_string());
    report.set(
        "curve",
        curve
            .iter()
            .map(|[lr, loss, smoothed]| json!({ "lr": lr, "loss": loss, "smoothed": smoothed }))
            .collect::<Vec<_>>(),
    );
    Ok(report)
}

fn plot(curve: &[[f64; 3]], suggested: f64) -> Result<String, Box<dyn StandardError>> {
    let smoothed = || curve.iter().map(|point| point[2]);
    let lowest = smoothed().fold(f64::INFINITY, f64::min);
    let highest = smoothed().fold(0.0, f64::max).min(DIVERGED * lowest.max(curve[0][2]));
    let (bottom, top) = (0.97 * lowest, 1.03 * highest + 1e-9);
    let rates = curve[0][0].min(suggested)..curve[curve.len() - 1][0];

    let mut svg = String::new();
    let page = SVGBackend::with_string(&mut svg, (720, 420)).into_drawing_area();
    page.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&page)
        .margin(20)
        .x_label_area_size(40)
        .y_label_area_size(60)
        .build_cartesian_2d(rates.log_scale(), bottom..top)?;
    let title = format!("learning rate (red: {suggested:.1e}, the suggestion)");
    chart
        .configure_mesh()
        .x_desc(title)
        .y_desc("smoothed loss")
        .x_label_formatter(&|rate| format!("{rate:.0e}"))
        .max_light_lines(0)
        .draw()?;
    chart.draw_series(LineSeries::new(
        curve.iter().map(|point| (point[0], point[2].min(top))),
        BLUE.stroke_width(2),
    ))?;
    chart.draw_series(LineSeries::new([(suggested, bottom), (suggested, top)], RED))?;
    page.present()?;
    drop((chart, page));
    Ok(svg)
}
