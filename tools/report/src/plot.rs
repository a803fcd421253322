//! Figures against message size, as one SVG file.

use std::path::Path;
use std::{fs, io};

use halyard_config::format_size;
use plotters::coord::Shift;
use plotters::prelude::*;

/// One chart. Its first curve is drawn boldest.
#[derive(Debug)]
pub struct Panel {
    /// What is shown, with its unit.
    pub title: String,
    /// What the horizontal axis counts. It is logarithmic.
    pub axis: &'static str,
    /// Whether the vertical axis is logarithmic.
    pub logarithmic: bool,
    /// Each curve's name, and its value at each size.
    pub curves: Vec<(String, Vec<(usize, f64)>)>,
}

/// Okabe and Ito's colours, which readers with any colour vision can tell apart.
const COLOURS: [RGBColor; 8] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(230, 159, 0),
    RGBColor(0, 0, 0),
    RGBColor(150, 150, 150),
];

/// Writes `panels` to `path`, three to a row.
pub fn plot(path: &Path, panels: &[Panel]) -> io::Result<()> {
    let (rows, columns) = (panels.len().div_ceil(3).max(1), panels.len().clamp(1, 3));
    let mut svg = String::new();
    {
        let size = (480 * columns as u32, 380 * rows as u32);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE).map_err(io::Error::other)?;
        for (panel, area) in panels.iter().zip(page.split_evenly((rows, columns))) {
            draw(panel, &area).map_err(io::Error::other)?;
        }
    }
    fs::write(path, svg)
}

fn draw(
    panel: &Panel,
    area: &DrawingArea<SVGBackend, Shift>,
) -> Result<(), DrawingAreaErrorKind<io::Error>> {
    let place = |&(size, value): &(usize, f64)| {
        ((size as f64).log2(), if panel.logarithmic { value.log10() } else { value })
    };
    let points = || panel.curves.iter().flat_map(|(_, curve)| curve).map(place);
    let span = |values: Vec<f64>| {
        let extreme = |pick| values.iter().copied().reduce(pick).unwrap_or(0.0);
        (extreme(f64::min as fn(_, _) -> _), extreme(f64::max))
    };
    let (left, right) = span(points().map(|point| point.0).collect());
    let (low, high) = span(points().map(|point| point.1).collect());
    let vertical = match panel.logarithmic {
        true => low.floor()..high.floor() + 1.0,
        false => 0.0..high * 1.1,
    };
    let decades = (vertical.end - vertical.start) as usize;
    let mut chart = ChartBuilder::on(area)
        .caption(&panel.title, ("sans-serif", 18))
        .margin(14)
        .x_label_area_size(36)
        .y_label_area_size(44)
        .build_cartesian_2d(left.floor()..right.floor() + 1.0, vertical)?;
    let value = |y: &f64| format!("{}", if panel.logarithmic { 10f64.powf(*y) } else { *y } as f32);
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 14))
        .x_desc(panel.axis)
        .x_labels(((right - left) as usize + 2).min(14))
        .x_label_formatter(&|x| format_size(x.exp2().round() as usize))
        .y_labels(if panel.logarithmic { decades + 1 } else { 8 })
        .y_label_formatter(&value)
        .draw()?;
    for (index, (name, curve)) in panel.curves.iter().enumerate() {
        let style = COLOURS[index % COLOURS.len()].stroke_width(if index == 0 { 3 } else { 1 });
        let line = LineSeries::new(curve.iter().map(place), style);
        chart
            .draw_series(line.point_size((curve.len() == 1).into()))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    if panel.curves.len() > 1 {
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 13));
        legend.background_style(WHITE.mix(0.8)).draw()?;
    }
    Ok(())
}
