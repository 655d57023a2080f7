//! Draws line charts, dot plots and heat maps as SVG. No other file uses the plotting library.

use std::sync::Arc;

use diagnostic::printable;
use kuva::prelude::{
    BandPlot, ColorMap, Heatmap, Layout, LegendEntry, LegendShape, LinePlot, MarkerShape, Plot,
    ScatterPlot, TextAnnotation, Theme, TickFormat,
};
use unicode_width::UnicodeWidthStr;

use crate::aggregate::mean_and_std;

/// Okabe and Ito's colours without their yellow, then five of Paul Tol's.
const COLOURS: [&str; 12] = [
    "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999933",
    "#882255", "#332288", "#888888", "#44aa99",
];
/// The maximum number of series in a chart, which is one for each colour.
pub const MAX_SERIES: usize = COLOURS.len();
/// Longer labels are shortened to this many characters.
const MAX_LABEL_CHARS: usize = 44;
/// The number of characters in one line of a title.
const TITLE_LINE_CHARS: usize = 56;
const GRID_COLOUR: &str = "#e6e9ed";
const WIDTH: f64 = 600.0;
const HEIGHT: f64 = 340.0;

/// A chart's title and axis labels.
#[derive(Clone, Debug, Default)]
pub struct ChartLabels {
    pub title: String,
    pub x: String,
    pub y: String,
}

/// A point of a line: a mean over seeds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Point {
    /// On a categorical axis, the category's number, counted from 1.
    pub x: f64,
    pub y: f64,
    /// The half-height of the band around the line.
    pub spread: f64,
    /// A label to draw above the point.
    pub note: Option<String>,
}

impl Point {
    /// The point at the mean of `values`, with their standard deviation. `None` if there are none.
    pub fn from_values(x: f64, values: &[f64]) -> Option<Self> {
        let (mean, std) = mean_and_std(values);
        Some(Self {
            x,
            y: mean?,
            spread: std.unwrap_or(0.0),
            note: None,
        })
    }
}

/// One line of a line chart.
#[derive(Clone, Debug, Default)]
pub struct Series {
    /// The name in the legend.
    pub name: String,
    /// An index into the palette, which all charts share.
    pub colour: usize,
    pub dashed: bool,
    /// The points, in drawing order.
    pub points: Vec<Point>,
}

/// One row of a dot plot.
pub(super) struct DotRow {
    pub name: String,
    pub colour: usize,
    pub values: Vec<f64>,
}

/// A rendered chart.
#[derive(Clone, Debug)]
pub struct Chart {
    pub(super) title: String,
    pub(super) svg: String,
}

impl Chart {
    /// A line chart with bands. The x axis is numeric if `categories` is empty. Returns `None` if
    /// there is no point.
    pub fn lines(labels: &ChartLabels, series: &[Series], categories: &[&str]) -> Option<Self> {
        let series: Vec<&Series> = series
            .iter()
            .filter(|line| !line.points.is_empty())
            .take(MAX_SERIES)
            .collect();
        let points = || series.iter().flat_map(|line| &line.points);
        let x = range(points().map(|point| point.x))?;
        let y = range(points().flat_map(|point| [point.y - point.spread, point.y + point.spread]))?;
        let plots: Vec<Plot> = series
            .iter()
            .map(|line| band(line))
            .chain(series.iter().flat_map(|line| strokes(line)))
            .collect();
        let x_is_integer = points().all(|point| point.x.fract() == 0.0);
        let has_notes = points().any(|point| point.note.is_some());
        let mut layout = match categories.len() {
            0 if x_is_integer && x.1 > x.0 => {
                base_layout(labels, &plots, padded(x, 0.03), padded(y, 0.06))
            }
            0 => base_layout(
                labels,
                &plots,
                padded(x, 0.08),
                padded(y, if has_notes { 0.12 } else { 0.06 }),
            ),
            count => base_layout(labels, &plots, (0.5, count as f64 + 0.5), padded(y, 0.06))
                .with_x_categories(categories.iter().map(|name| label(name)).collect()),
        };
        if x_is_integer && categories.is_empty() && x.1 - x.0 < 10.0 && x.1.abs() < 100.0 {
            layout = layout.with_x_tick_step(1.0);
        }
        for point in points() {
            if let Some(note) = &point.note {
                let above = point.y + (y.1 - y.0) * 0.04;
                layout = layout.with_annotation(
                    TextAnnotation::new(label(note), point.x, above).with_font_size(11),
                );
            }
        }
        let entry = |line: &&Series| LegendEntry {
            label: label(&line.name),
            color: colour(line.colour).to_owned(),
            shape: LegendShape::Line,
            dasharray: line.dashed.then(|| "5 3".to_owned()),
        };
        let layout = layout
            .with_legend_entries(series.iter().map(entry).collect())
            .with_width(width(series.iter().map(|line| &line.name)))
            .with_legend_box(false);
        Some(Self::draw(labels, plots, layout))
    }

    /// A dot plot, with a bar at the mean of each row. Returns `None` if there is no value.
    pub(super) fn dots(labels: &ChartLabels, rows: &[DotRow]) -> Option<Self> {
        let x = range(rows.iter().flat_map(|row| row.values.iter().copied()))?;
        let x = padded(x, 0.06);
        let mut plots = Vec::new();
        for (height, row) in (1..=rows.len()).rev().zip(rows) {
            let values = &row.values;
            let guide = LinePlot::new().with_data([x.0, x.1].map(|end| (end, height as f64)));
            plots.push(Plot::Line(
                guide.with_color(GRID_COLOUR).with_stroke_width(1.0),
            ));
            // The dots are offset vertically, so that equal values stay visible.
            let offset = |seed: usize| 0.5 * ((seed as f64 + 0.5) / values.len() as f64 - 0.5);
            let dots = values
                .iter()
                .enumerate()
                .map(|(seed, &value)| (value, height as f64 - offset(seed)));
            let dots = ScatterPlot::new()
                .with_data(dots)
                .with_color(colour(row.colour));
            plots.push(Plot::Scatter(dots.with_size(3.5).with_marker_opacity(0.75)));
            if let (Some(mean), Some(_)) = mean_and_std(values) {
                let bar = [-0.38, 0.38].map(|end| (mean, height as f64 + end));
                plots.push(Plot::Line(
                    LinePlot::new()
                        .with_data(bar)
                        .with_color("#222222")
                        .with_stroke_width(1.5),
                ));
            }
        }
        let layout = base_layout(labels, &plots, x, (0.5, rows.len() as f64 + 0.5))
            .with_y_categories(rows.iter().rev().map(|row| label(&row.name)).collect())
            .with_width(width(rows.iter().map(|row| &row.name)))
            .with_height(120.0 + 27.0 * rows.len() as f64);
        Some(Self::draw(labels, plots, layout))
    }

    /// A heat map, in which darker is higher. `value` gives the number and the label at a row and
    /// column. The first row is at the bottom.
    pub fn heat_map(
        labels: &ChartLabels,
        rows: &[String],
        columns: &[String],
        value: impl Fn(usize, usize) -> Option<(f64, String)>,
    ) -> Self {
        let number = |row, column| value(row, column).map_or(f64::NAN, |(number, _)| number);
        let data = (0..rows.len())
            .map(|row| Vec::from_iter((0..columns.len()).map(|column| number(row, column))));
        let shades = ColorMap::Custom(Arc::new(shade));
        let plots = vec![Plot::Heatmap(
            Heatmap::new().with_data(data).with_color_map(shades),
        )];
        let span = |names: &[String]| (0.5, names.len() as f64 + 0.5);
        let mut layout = base_layout(labels, &plots, span(columns), span(rows))
            .with_x_categories(columns.iter().map(|name| label(name)).collect())
            .with_y_categories(rows.iter().map(|name| label(name)).collect())
            .with_show_grid(false);
        layout.show_colorbar = false;
        for row in 0..rows.len() {
            for column in 0..columns.len() {
                if let Some((_, text)) = value(row, column) {
                    let (x, y) = (column as f64 + 1.0, row as f64 + 0.95);
                    layout = layout.with_annotation(TextAnnotation::new(label(&text), x, y));
                }
            }
        }
        Self::draw(labels, plots, layout)
    }

    fn draw(labels: &ChartLabels, plots: Vec<Plot>, layout: Layout) -> Self {
        Self {
            title: labels.title.clone(),
            svg: kuva::render_to_svg(plots, layout),
        }
    }
}

/// The layout that all charts share, for these ranges of the axes.
fn base_layout(labels: &ChartLabels, plots: &[Plot], x: (f64, f64), y: (f64, f64)) -> Layout {
    let mut layout = Layout::auto_from_plots(plots)
        .with_theme(Theme {
            grid_color: GRID_COLOUR.into(),
            ..Theme::light()
        })
        .with_title(shorten_and_escape(&labels.title, 3 * TITLE_LINE_CHARS))
        .with_title_wrap(TITLE_LINE_CHARS)
        .with_x_label(label(&labels.x))
        .with_x_axis_min(x.0)
        .with_x_axis_max(x.1)
        .with_y_axis_min(y.0)
        .with_y_axis_max(y.1)
        .with_x_tick_format(tick_format(x))
        .with_y_tick_format(tick_format(y))
        .with_ticks(5)
        .with_font_family("Helvetica, Arial, 'Liberation Sans', sans-serif")
        .with_title_size(15)
        .with_label_size(13)
        .with_width(WIDTH)
        .with_height(HEIGHT);
    layout.y_label = Some(label(&labels.y)).filter(|caption| !caption.is_empty());
    layout
}

/// The format of an axis's ticks. The library's own stops at three decimals, which mislabels the
/// ticks of a narrow range.
fn tick_format((low, high): (f64, f64)) -> TickFormat {
    TickFormat::Custom(Arc::new(move |value| tick_label(value, high - low)))
}

/// The label of a tick on an axis of length `span`, without rounding error.
fn tick_label(value: f64, span: f64) -> String {
    if value.abs() < span * 1e-6 {
        return "0".to_owned();
    }
    let rounded: f64 = format!("{value:.11e}").parse().unwrap_or(value);
    if (1e-4..1e7).contains(&rounded.abs()) {
        rounded.to_string()
    } else {
        format!("{rounded:e}")
    }
}

/// A chart's width. Long names widen the chart, so that they do not squeeze the plot.
fn width<'a>(names: impl Iterator<Item = &'a String>) -> f64 {
    let longest = names.map(|name| label(name).width()).max().unwrap_or(0);
    WIDTH + 7.0 * longest.saturating_sub(24) as f64
}

/// The shaded band around a line.
fn band(line: &Series) -> Plot {
    let edge = |side: f64| {
        line.points
            .iter()
            .map(move |point| point.y + side * point.spread)
    };
    let band = BandPlot::new(
        line.points.iter().map(|point| point.x),
        edge(-1.0),
        edge(1.0),
    );
    Plot::Band(band.with_color(colour(line.colour)).with_opacity(0.13))
}

/// The line itself, with markers if it has few points.
fn strokes(line: &Series) -> Vec<Plot> {
    let points = || line.points.iter().map(|point| (point.x, point.y));
    let mut stroke = LinePlot::new()
        .with_data(points())
        .with_color(colour(line.colour))
        .with_stroke_width(1.8);
    if line.dashed {
        stroke = stroke.with_dashed();
    }
    let mut plots = vec![Plot::Line(stroke)];
    if line.points.len() <= 10 {
        let markers = ScatterPlot::new()
            .with_data(points())
            .with_color(colour(line.colour))
            .with_marker(MarkerShape::Circle)
            .with_size(2.8);
        plots.push(Plot::Scatter(markers));
    }
    plots
}

/// The heat map's colour for a value between 0 and 1. A missing value is white.
fn shade(fraction: f64) -> String {
    if fraction.is_nan() {
        return "#ffffff".to_owned();
    }
    let red = 236.0 - 150.0 * fraction;
    let green = 244.0 - 84.0 * fraction;
    let blue = 252.0 - 36.0 * fraction;
    format!("rgb({red:.0},{green:.0},{blue:.0})")
}

fn colour(number: usize) -> &'static str {
    COLOURS[number % COLOURS.len()]
}

/// The minimum and maximum. `None` if there is no value, or if the range is too large to draw.
fn range(values: impl Iterator<Item = f64>) -> Option<(f64, f64)> {
    let ends = values
        .map(|value| (value, value))
        .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    ends.filter(|(low, high)| (high - low).abs() < 1e300)
}

/// Widens a range at each end by a fraction of its length.
fn padded((low, high): (f64, f64), fraction: f64) -> (f64, f64) {
    // Values that differ only by rounding error count as equal, or their ticks would coincide.
    let size = low.abs().max(high.abs());
    let span = if high - low > size * 1e-9 {
        high - low
    } else if size > 0.0 {
        size
    } else {
        1.0
    };
    (low - span * fraction, high + span * fraction)
}

fn label(name: &str) -> String {
    shorten_and_escape(name, MAX_LABEL_CHARS)
}

/// Cuts out the middle of a text that is too long. Also escapes dollar signs, which the library
/// would treat as math delimiters.
fn shorten_and_escape(text: &str, longest: usize) -> String {
    let mut characters: Vec<char> = printable(text).chars().collect();
    if let Some(excess @ 1..) = characters.len().checked_sub(longest) {
        characters.splice(longest / 2..=longest / 2 + excess, ['…']);
    }
    String::from_iter(characters).replace('$', "\\$")
}

#[cfg(test)]
mod tests {
    use super::tick_label;

    #[test]
    fn tick_labels_are_exact_but_omit_rounding_error() {
        let ticks = [
            (0.9125, 0.002),
            (0.1 + 0.2, 1.0),
            (5e-17, 1.0),
            (2e20, 1e21),
            (2.5e-7, 1e-6),
        ];
        assert_eq!(
            ticks.map(|(value, span)| tick_label(value, span)),
            ["0.9125", "0.3", "0", "2e20", "2.5e-7"]
        );
    }
}
