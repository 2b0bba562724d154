//! Line charts as SVG. They hold numbers only: plotters does not escape text, so names stand beside them.

use std::error::Error;

use plotters::prelude::*;

/// Okabe and Ito's colours, which stay apart under colour blindness.
const COLOURS: [(u8, u8, u8); 7] = [
    (0, 114, 178),
    (213, 94, 0),
    (0, 158, 115),
    (204, 121, 167),
    (230, 159, 0),
    (86, 180, 233),
    (0, 0, 0),
];

pub(super) fn colour(index: usize) -> RGBColor {
    let (red, green, blue) = COLOURS[index % COLOURS.len()];
    RGBColor(red, green, blue)
}

/// A diverged run's figures are drawn as this at most, so that an axis's range stays finite.
const LARGEST: f64 = 1e30;

/// A line for each run, of steps and values. At least one has a point.
pub(super) fn lines(runs: &[Vec<(f64, f64)>]) -> Result<String, Box<dyn Error>> {
    let bounded = |&(step, value): &(f64, f64)| (step, value.clamp(-LARGEST, LARGEST));
    let points = || runs.iter().flatten().map(bounded);
    let last = points().map(|point| point.0).fold(1.0, f64::max);
    let lowest = points().map(|point| point.1).fold(f64::INFINITY, f64::min);
    let highest = points().map(|point| point.1).fold(lowest, f64::max);
    let margin = (0.04 * (highest - lowest)).max(1e-3 * highest.abs()).max(1e-12);
    let is_plain = (0.01..1e7).contains(&highest.abs().max(lowest.abs()));
    let decimals = (-margin.log10()).ceil().clamp(0.0, 6.0) as usize;

    let label = |&y: &f64| match is_plain {
        // The tick at zero is a sum that has been rounded.
        _ if y.abs() < 1e-6 * margin => "0".into(),
        true => format!("{y:.decimals$}"),
        false => format!("{y:.1e}"),
    };

    let mut svg = String::new();
    let page = SVGBackend::with_string(&mut svg, (460, 250)).into_drawing_area();
    let mut chart = ChartBuilder::on(&page)
        .margin(8)
        .margin_right(24)
        .x_label_area_size(36)
        .y_label_area_size(62)
        .build_cartesian_2d(0.0..1.01 * last, lowest - margin..highest + margin)?;
    chart
        .configure_mesh()
        .x_desc("step")
        .label_style(("sans-serif", 15))
        .x_labels(7.min(last as usize + 1))
        .y_labels(7)
        .x_label_formatter(&|step| format!("{step:.0}"))
        .y_label_formatter(&label)
        .bold_line_style(BLACK.mix(0.1))
        .max_light_lines(0)
        .draw()?;
    for (index, points) in runs.iter().enumerate() {
        let line =
            LineSeries::new(points.iter().map(bounded), colour(index).filled().stroke_width(2));
        chart.draw_series(line.point_size(if points.len() <= 30 { 3 } else { 0 }))?;
    }
    page.present()?;
    drop((chart, page));
    Ok(svg)
}
