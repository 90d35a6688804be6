//! The picture for the README: message rates as bars, and bandwidth against size.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::plan::{SIZES, bandwidth_id};
use crate::results::{Metric, Results};
use crate::statistics::figure;

/// A colour for each route. Colour-blind readers can tell them apart too.
const COLOURS: [(&str, RGBColor); 3] = [
    ("native", RGBColor(0x8c, 0x95, 0x9f)),
    ("ring", RGBColor(0x00, 0x72, 0xb2)),
    ("exit", RGBColor(0xd5, 0x5e, 0x00)),
];
const INK: RGBColor = RGBColor(0x24, 0x29, 0x2f);
const GRID: RGBColor = RGBColor(0xe4, 0xe7, 0xeb);
const RATE_ROWS: [&str; 4] = ["write-single", "write-chained", "send-receive", "two-vms-rate"];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

fn font(size: u32) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&INK)
}

fn beside(size: u32, side: HPos) -> TextStyle<'static> {
    font(size).pos(Pos::new(side, VPos::Center))
}

pub fn draw(results: &Results) -> Result<String> {
    let mut svg = String::new();
    let root = SVGBackend::with_string(&mut svg, (960, 420)).into_drawing_area();
    root.fill(&WHITE)?;
    let (charts, foot) = root.split_vertically(390);
    let (left, right) = charts.split_horizontally(520);
    rates(&left, results)?;
    bandwidth(&right, results)?;
    let debug = if results.machine.debug_build { " Debug build." } else { "" };
    let caption = format!("{}. Medians of {} rounds.{debug}", results.machine, results.rounds);
    foot.draw_text(&caption, &beside(14, HPos::Center), (480, 12))?;
    root.present()?;
    drop((root, charts, foot, left, right));
    Ok(svg)
}

fn rates(area: &Area, results: &Results) -> Result<()> {
    let rows = Vec::from_iter(RATE_ROWS.iter().filter_map(|id| results.row(id)));
    // Each row has a line for its title, one for each bar, and a gap.
    let height = COLOURS.len() as f64 + 1.5;
    let mut bars = Vec::new();
    for (row, place) in rows.iter().zip(0..) {
        for ((name, colour), line) in COLOURS.into_iter().zip(1..) {
            let y = -(f64::from(place) * height + f64::from(line));
            bars.extend(row.summary(name, Metric::Rate).map(|rate| (y, name, colour, rate.median)));
        }
    }
    let widest = bars.iter().map(|bar| bar.3).fold(f64::MIN_POSITIVE, f64::max);
    let bottom = 1.0 - RATE_ROWS.len() as f64 * height;
    let mut chart = ChartBuilder::on(area)
        .caption("Million operations per second", font(20))
        .margin(14)
        .build_cartesian_2d(-0.13 * widest..1.12 * widest, bottom..0.7)?;
    chart.draw_series(rows.iter().zip(0..).map(|(row, place)| {
        Text::new(row.title.clone(), (0.0, -f64::from(place) * height), beside(16, HPos::Left))
    }))?;
    let area = chart.plotting_area();
    let gap = 0.012 * widest;
    for (y, name, colour, rate) in bars {
        let corners = [(0.0, y + 0.42), (rate.max(gap / 4.0), y - 0.42)];
        area.draw(&Rectangle::new(corners, colour.filled()))?;
        area.draw(&Text::new(name, (-gap, y), beside(15, HPos::Right)))?;
        area.draw(&Text::new(figure(rate), (rate + gap, y), beside(15, HPos::Left)))?;
    }
    Ok(())
}

fn bandwidth(area: &Area, results: &Results) -> Result<()> {
    let lines = COLOURS.map(|(name, colour)| {
        let points = SIZES.iter().filter_map(|&(size, label)| {
            let row = results.row(&bandwidth_id(label))?;
            Some((size.ilog2(), row.summary(name, Metric::Bandwidth(size))?.median))
        });
        (name, colour, Vec::from_iter(points))
    });
    let highest = lines.iter().flat_map(|line| &line.2).map(|point| point.1).fold(1.0, f64::max);
    let sizes = (2..21u32).with_key_points(SIZES.map(|(size, _)| size.ilog2()).into());
    let mut chart = ChartBuilder::on(area)
        .caption("Write bandwidth, GB/s", font(20))
        .margin(14)
        .x_label_area_size(26)
        .y_label_area_size(34)
        .build_cartesian_2d(sizes, 0.0..1.1 * highest)?;
    let label = |power: &u32| {
        SIZES.iter().find(|(size, _)| size.ilog2() == *power).map_or("", |size| size.1).to_owned()
    };
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .axis_style(GRID)
        .label_style(font(15))
        .y_labels(7)
        .x_label_formatter(&label)
        .y_label_formatter(&|value| value.to_string())
        .draw()?;
    for (name, colour, points) in lines.into_iter().filter(|line| !line.2.is_empty()) {
        let stroke = colour.stroke_width(3);
        chart
            .draw_series(LineSeries::new(points, stroke.filled()).point_size(3))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], stroke));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).background_style(WHITE);
    Ok(legend.label_font(font(15)).draw()?)
}
