//! Line charts, written to `docs/` as SVG.

use anyhow::{Result, ensure};
use connshed_lab::programs::get_repository_root;
use plotters::prelude::*;

pub type Point = (f64, f64);

/// The Okabe-Ito palette, which is distinguishable with color blindness.
const COLORS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(230, 159, 0),
    RGBColor(204, 121, 167),
    RGBColor(0, 0, 0),
    RGBColor(153, 153, 153),
];
const FONT: &str = "sans-serif";

/// A chart with goodput on the y axis.
pub struct Plot<'a> {
    pub file: &'a str,
    pub title: &'a str,
    pub x_axis: &'a str,
    pub lines: Vec<(String, Vec<Point>)>,
}

impl Plot<'_> {
    pub fn write_svg(self) -> Result<()> {
        ensure!(self.lines.len() <= COLORS.len(), "{} has more lines than colors", self.file);
        let points = self.lines.iter().flat_map(|(_, points)| points);
        let (right, top) = points.fold((0.0, 0.0), |max, (x, y)| (x.max(max.0), y.max(max.1)));
        let path = get_repository_root().join("docs").join(self.file);
        let canvas = SVGBackend::new(&path, (900, 420)).into_drawing_area();
        canvas.fill(&WHITE)?;
        let (area, legend) = canvas.split_horizontally(720);

        let mut chart = ChartBuilder::on(&area)
            .caption(self.title, (FONT, 20))
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(56)
            .build_cartesian_2d(0.0..right, 0.0..1.1 * top)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.1))
            .label_style((FONT, 16))
            .x_label_formatter(&|x| format!("{x}"))
            .y_label_formatter(&|y| format!("{y}"))
            .x_desc(self.x_axis)
            .y_desc("answered in time, a second")
            .draw()?;

        for (((name, points), color), row) in self.lines.into_iter().zip(COLORS).zip(0..) {
            let (stroke, y) = (color.stroke_width(2), 70 + 24 * row);
            chart.draw_series(LineSeries::new(points, stroke))?;
            legend.draw(&PathElement::new([(0, y), (24, y)], stroke))?;
            legend.draw(&Text::new(name, (32, y - 6), (FONT, 16)))?;
        }
        canvas.present()?;
        println!("\n![{}]({})", self.title, self.file);
        Ok(())
    }
}
