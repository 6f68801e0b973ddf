//! Draws one service. Each series has its own marker, so the plot is readable without color.

use ratatui::{
    Frame,
    layout::{
        Constraint::{Fill, Length},
        Layout, Rect,
    },
    style::{Color, Stylize},
    symbols::Marker,
    text::{Line, Span},
    widgets::{Axis, Block, Borders, Chart, Dataset, GraphType, Paragraph},
};

use super::history::{HISTORY_SECONDS, History, Point};
use crate::{
    api::{ServiceReport, State},
    cli::status::{describe_action, describe_limits, describe_signal},
    units::format_seconds,
};

/// Wide enough for any label, so that the two charts share one timeline.
const AXIS_WIDTH: usize = 7;

pub struct Screen {
    pub history: History,
    pub selected: usize,
    pub error: Option<String>,
}

struct Series {
    name: &'static str,
    mark: char,
    color: Color,
    points: Vec<(f64, f64)>,
}

impl Screen {
    pub fn draw_frame(&self, frame: &mut Frame) {
        let services = &self.history.latest.services;
        let Some(service) = services.get(self.selected).or(services.last()) else {
            return frame.render_widget("No service is configured. Press q to quit.", frame.area());
        };
        let [head, rates, waits, details] =
            Layout::vertical([Length(2), Fill(2), Fill(1), Length(5)]).areas(frame.area());
        frame.render_widget(Paragraph::new(self.format_heading(service)), head);

        let build_series = |name, mark, color, value: fn(&Point) -> Option<f64>| Series {
            name,
            mark,
            color,
            points: self.history.build_series(service, value),
        };
        let lines = [
            build_series(
                if service.dry_run { "would shed" } else { "shed" },
                'x',
                Color::Red,
                |point| Some(point.shed),
            ),
            build_series("offered", 'o', Color::Blue, |point| Some(point.offered)),
            build_series("admitted", '#', Color::Cyan, |point| Some(point.admitted)),
            build_series("abandoned", '!', Color::Magenta, |point| point.abandoned),
            build_series("completed", '+', Color::Green, |point| point.completed),
        ];
        draw_chart(frame, rates, &lines, |rate| format!("{rate:.0}/s"), false);
        let budget = service.signals.first().map_or(0.0, |signal| signal.wait_threshold_seconds);
        let lines = [
            Series {
                name: "budget",
                mark: '-',
                color: Color::Reset,
                points: vec![(-HISTORY_SECONDS, budget), (0.0, budget)],
            },
            build_series("wait", '*', Color::Yellow, |point| point.wait),
            build_series("latency", '~', Color::Cyan, |point| point.latency),
        ];
        draw_chart(frame, waits, &lines, format_seconds, true);

        let [signals, sources] =
            Layout::horizontal([Fill(1), Length(28)]).spacing(1).areas(details);
        let signal_lines = service.signals.iter().map(|signal| {
            format!("{:<13}{}", signal.name.to_string(), describe_signal(signal, false))
        });
        let source_lines = service
            .shed_sources
            .iter()
            .map(|source| format!("{:>3.0}% {}", 100.0 * source.share, source.source));
        frame.render_widget(
            Paragraph::new(signal_lines.map(Line::from).collect::<Vec<_>>())
                .block(build_titled_block("signals ".into())),
            signals,
        );
        frame.render_widget(
            Paragraph::new(source_lines.map(Line::from).collect::<Vec<_>>())
                .block(build_titled_block("top shed sources ".into())),
            sources,
        );
    }

    fn format_heading(&self, service: &ServiceReport) -> Vec<Line<'_>> {
        let ServiceReport { name, state, hook, .. } = service;
        let (action, limits) = (describe_action(service), describe_limits(service));
        let color = if *state == State::Open { Color::Green } else { Color::Red };
        let services = self.history.latest.services.len();
        let keys = if services > 1 {
            format!("  ←→ {}/{services}", self.selected.min(services - 1) + 1)
        } else {
            String::new()
        };
        let condition = service.conditions.first().map(|condition| condition.message.clone());
        vec![
            Line::from(vec![
                format!("{name}  ").bold(),
                state.to_string().to_uppercase().fg(color).bold(),
                format!("  {hook}, {action}  limits: {limits}{keys}  q quits").into(),
            ]),
            self.error.clone().or(condition).or(service.reason.clone()).unwrap_or_default().into(),
        ]
    }
}

fn build_titled_block(title: Line<'_>) -> Block<'_> {
    Block::new().borders(Borders::TOP).title(title)
}

/// The title is the legend, with each line's latest value. Later lines are drawn over earlier ones.
fn draw_chart(
    frame: &mut Frame,
    area: Rect,
    lines: &[Series],
    format_value: fn(f64) -> String,
    has_time_labels: bool,
) {
    let build_legend_entry = |line: &Series| {
        Some(
            Span::from(format!(
                "{} {} {} ",
                line.mark,
                line.name,
                format_value(line.points.last()?.1)
            ))
            .fg(line.color),
        )
    };
    let legend: Vec<_> = lines.iter().rev().filter_map(build_legend_entry).collect();
    let max_value =
        lines.iter().flat_map(|line| &line.points).map(|&(_, value)| value).fold(1e-3, f64::max);
    let datasets = lines.iter().map(|line| {
        Dataset::default()
            .data(&line.points)
            .marker(Marker::Custom(line.mark))
            .graph_type(GraphType::Line)
            .fg(line.color)
    });
    let times = Axis::default().bounds([-HISTORY_SECONDS, 0.0]).labels(if has_time_labels {
        vec!["-60s", "-30s", "now"]
    } else {
        Vec::new()
    });
    let values = Axis::default()
        .bounds([0.0, max_value])
        .labels([0.0, max_value].map(|value| format!("{:>AXIS_WIDTH$}", format_value(value))));
    frame.render_widget(
        Chart::new(datasets.collect())
            .block(build_titled_block(legend.into()))
            .x_axis(times)
            .y_axis(values),
        area,
    );
}
