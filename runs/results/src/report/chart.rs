//! The three kinds of chart, as SVG. Only this file knows the plotting library.

use std::sync::Arc;

use kuva::prelude::{
    BandPlot, ColorMap, Heatmap, Layout, LegendEntry, LegendShape, LinePlot, MarkerShape, Plot,
    ScatterPlot, TextAnnotation, Theme, TickFormat,
};
use unicode_width::UnicodeWidthStr;

use crate::summary::moments;
use store::printable;

/// Okabe and Ito's colours without their yellow, then five of Paul Tol's.
const COLOURS: [&str; 12] = [
    "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999933",
    "#882255", "#332288", "#888888", "#44aa99",
];
/// The most series that one chart can tell apart.
pub const MOST_SERIES: usize = COLOURS.len();
/// The most characters of a name that are drawn.
const LONGEST_NAME: usize = 44;
/// The characters in one line of a title.
const TITLE_LINE: usize = 56;
const GRID: &str = "#e6e9ed";
const WIDTH: f64 = 600.0;
const HEIGHT: f64 = 340.0;

/// A chart's words.
#[derive(Clone, Debug, Default)]
pub struct Captions {
    /// Above it.
    pub title: String,
    /// Along its horizontal axis.
    pub x: String,
    /// Along its vertical axis.
    pub y: String,
}

/// A mean over seeds, somewhere on a line.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Point {
    /// With categories, 1 for the first.
    pub x: f64,
    /// The mean.
    pub y: f64,
    /// Half the height of the band around it.
    pub spread: f64,
    /// What is written beside it.
    pub note: Option<String>,
}

impl Point {
    /// The mean and the sample deviation of some values, if there are any.
    pub fn of(x: f64, values: &[f64]) -> Option<Self> {
        let (mean, std) = moments(values);
        Some(Self {
            x,
            y: mean?,
            spread: std.unwrap_or(0.0),
            note: None,
        })
    }
}

/// One line.
#[derive(Clone, Debug, Default)]
pub struct Series {
    /// Its entry in the legend.
    pub name: String,
    /// The same number gives the same colour in every chart.
    pub colour: usize,
    /// Whether it is drawn in dashes.
    pub dashed: bool,
    /// From left to right.
    pub points: Vec<Point>,
}

/// A drawn chart.
#[derive(Clone, Debug)]
pub struct Chart {
    pub(super) title: String,
    pub(super) svg: String,
}

impl Chart {
    /// Lines with their bands, over numbers or over `categories`. `None` if there is no point.
    pub fn lines(captions: &Captions, series: &[Series], categories: &[&str]) -> Option<Self> {
        let series: Vec<&Series> = series
            .iter()
            .filter(|line| !line.points.is_empty())
            .take(MOST_SERIES)
            .collect();
        let points = || series.iter().flat_map(|line| &line.points);
        let x = range(points().map(|point| point.x))?;
        let y = range(points().flat_map(|point| [point.y - point.spread, point.y + point.spread]))?;
        let plots: Vec<Plot> = (series.iter().map(|line| band(line)))
            .chain(series.iter().flat_map(|line| strokes(line)))
            .collect();
        let is_whole = points().all(|point| point.x.fract() == 0.0);
        let has_notes = points().any(|point| point.note.is_some());
        let mut layout = match categories.len() {
            0 if is_whole && x.1 > x.0 => frame(captions, &plots, padded(x, 0.03), padded(y, 0.06)),
            0 => frame(
                captions,
                &plots,
                padded(x, 0.08),
                padded(y, if has_notes { 0.12 } else { 0.06 }),
            ),
            count => frame(captions, &plots, (0.5, count as f64 + 0.5), padded(y, 0.06))
                .with_x_categories(categories.iter().map(|name| plain(name)).collect()),
        };
        if is_whole && categories.is_empty() && x.1 - x.0 < 10.0 && x.1.abs() < 100.0 {
            layout = layout.with_x_tick_step(1.0);
        }
        for point in points() {
            if let Some(note) = &point.note {
                let above = point.y + (y.1 - y.0) * 0.04;
                layout = layout.with_annotation(
                    TextAnnotation::new(plain(note), point.x, above).with_font_size(11),
                );
            }
        }
        let entry = |line: &&Series| LegendEntry {
            label: plain(&line.name),
            color: colour(line.colour).to_owned(),
            shape: LegendShape::Line,
            dasharray: line.dashed.then(|| "5 3".to_owned()),
        };
        let layout = layout
            .with_legend_entries(series.iter().map(entry).collect())
            .with_width(width(series.iter().map(|line| &line.name)))
            .with_legend_box(false);
        Some(Self::draw(captions, plots, layout))
    }

    /// A row for each name and colour, with a dot for each value and a bar at their mean.
    pub(super) fn dots(captions: &Captions, rows: &[(String, usize, Vec<f64>)]) -> Option<Self> {
        let x = range(rows.iter().flat_map(|(.., values)| values.iter().copied()))?;
        let (x, mut plots) = (padded(x, 0.06), Vec::new());
        for (height, (_, number, values)) in (1..=rows.len()).rev().zip(rows) {
            let guide = LinePlot::new().with_data([x.0, x.1].map(|end| (end, height as f64)));
            plots.push(Plot::Line(guide.with_color(GRID).with_stroke_width(1.0)));
            // Seeds are set off from each other, so that equal values stay visible.
            let offset = |seed: usize| 0.5 * ((seed as f64 + 0.5) / values.len() as f64 - 0.5);
            let dots = values
                .iter()
                .enumerate()
                .map(|(seed, &value)| (value, height as f64 - offset(seed)));
            let dots = ScatterPlot::new()
                .with_data(dots)
                .with_color(colour(*number));
            plots.push(Plot::Scatter(dots.with_size(3.5).with_marker_opacity(0.75)));
            if let (Some(mean), Some(_)) = moments(values) {
                let bar = [-0.38, 0.38].map(|end| (mean, height as f64 + end));
                plots.push(Plot::Line(
                    LinePlot::new()
                        .with_data(bar)
                        .with_color("#222222")
                        .with_stroke_width(1.5),
                ));
            }
        }
        let layout = frame(captions, &plots, x, (0.5, rows.len() as f64 + 0.5))
            .with_y_categories(rows.iter().rev().map(|(name, ..)| plain(name)).collect())
            .with_width(width(rows.iter().map(|(name, ..)| name)))
            .with_height(120.0 + 27.0 * rows.len() as f64);
        Some(Self::draw(captions, plots, layout))
    }

    /// A value and its text for each of `rows`, from the bottom, and `columns`. Darker is higher.
    pub fn heat(
        captions: &Captions,
        rows: &[String],
        columns: &[String],
        value: impl Fn(usize, usize) -> Option<(f64, String)>,
    ) -> Self {
        let number = |row, column| value(row, column).map_or(f64::NAN, |(number, _)| number);
        let data = (0..rows.len())
            .map(|row| Vec::from_iter((0..columns.len()).map(|column| number(row, column))));
        let shades = ColorMap::Custom(Arc::new(|share| match share.is_nan() {
            true => "#ffffff".to_owned(),
            false => format!(
                "rgb({:.0},{:.0},{:.0})",
                236.0 - 150.0 * share,
                244.0 - 84.0 * share,
                252.0 - 36.0 * share
            ),
        }));
        let plots = vec![Plot::Heatmap(
            Heatmap::new().with_data(data).with_color_map(shades),
        )];
        let span = |names: &[String]| (0.5, names.len() as f64 + 0.5);
        let mut layout = frame(captions, &plots, span(columns), span(rows))
            .with_x_categories(columns.iter().map(|name| plain(name)).collect())
            .with_y_categories(rows.iter().map(|name| plain(name)).collect())
            .with_show_grid(false);
        layout.show_colorbar = false;
        for (row, column) in
            (0..rows.len()).flat_map(|row| (0..columns.len()).map(move |column| (row, column)))
        {
            if let Some((_, text)) = value(row, column) {
                layout = layout.with_annotation(TextAnnotation::new(
                    plain(&text),
                    column as f64 + 1.0,
                    row as f64 + 0.95,
                ));
            }
        }
        Self::draw(captions, plots, layout)
    }

    fn draw(captions: &Captions, plots: Vec<Plot>, layout: Layout) -> Self {
        Self {
            title: captions.title.clone(),
            svg: kuva::render_to_svg(plots, layout),
        }
    }
}

fn frame(captions: &Captions, plots: &[Plot], x: (f64, f64), y: (f64, f64)) -> Layout {
    let mut layout = Layout::auto_from_plots(plots)
        .with_theme(Theme {
            grid_color: GRID.into(),
            ..Theme::light()
        })
        .with_title(shortened(&captions.title, 3 * TITLE_LINE))
        .with_title_wrap(TITLE_LINE)
        .with_x_label(plain(&captions.x))
        .with_x_axis_min(x.0)
        .with_x_axis_max(x.1)
        .with_y_axis_min(y.0)
        .with_y_axis_max(y.1)
        .with_x_tick_format(ticks(x))
        .with_y_tick_format(ticks(y))
        .with_ticks(5)
        .with_font_family("Helvetica, Arial, 'Liberation Sans', sans-serif")
        .with_title_size(15)
        .with_label_size(13)
        .with_width(WIDTH)
        .with_height(HEIGHT);
    layout.y_label = Some(plain(&captions.y)).filter(|caption| !caption.is_empty());
    layout
}

/// The library's own labels stop at three decimals, and would misname the ticks of a narrow range.
fn ticks((low, high): (f64, f64)) -> TickFormat {
    TickFormat::Custom(Arc::new(move |value| tick(value, high - low)))
}

fn tick(value: f64, span: f64) -> String {
    if value.abs() < span * 1e-6 {
        return "0".to_owned();
    }
    let rounded: f64 = format!("{value:.11e}").parse().unwrap_or(value);
    match (1e-4..1e7).contains(&rounded.abs()) {
        true => rounded.to_string(),
        false => format!("{rounded:e}"),
    }
}

/// Long names widen a chart, and do not squeeze its figures.
fn width<'a>(names: impl Iterator<Item = &'a String>) -> f64 {
    let longest = names.map(|name| plain(name).width()).max().unwrap_or(0);
    WIDTH + 7.0 * longest.saturating_sub(24) as f64
}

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

/// The line, and its points if they are few.
fn strokes(line: &Series) -> impl Iterator<Item = Plot> {
    let places = || line.points.iter().map(|point| (point.x, point.y));
    let stroke = LinePlot::new()
        .with_data(places())
        .with_color(colour(line.colour))
        .with_stroke_width(1.8);
    let marks = ScatterPlot::new()
        .with_data(places())
        .with_color(colour(line.colour))
        .with_marker(MarkerShape::Circle)
        .with_size(2.8);
    let stroke = Plot::Line(if line.dashed {
        stroke.with_dashed()
    } else {
        stroke
    });
    [stroke]
        .into_iter()
        .chain((line.points.len() <= 10).then_some(Plot::Scatter(marks)))
}

fn colour(number: usize) -> &'static str {
    COLOURS[number % COLOURS.len()]
}

/// `None` if there is no value, or they lie too far apart to be drawn.
fn range(values: impl Iterator<Item = f64>) -> Option<(f64, f64)> {
    let ends = values
        .map(|value| (value, value))
        .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    ends.filter(|(low, high)| (high - low).abs() < 1e300)
}

fn padded((low, high): (f64, f64), share: f64) -> (f64, f64) {
    // Values that differ only by rounding would ask for ticks that no number can tell apart.
    let size = low.abs().max(high.abs());
    let span = if high - low > size * 1e-9 {
        high - low
    } else if size > 0.0 {
        size
    } else {
        1.0
    };
    (low - span * share, high + span * share)
}

fn plain(name: &str) -> String {
    shortened(name, LONGEST_NAME)
}

/// The text without its middle if it is too long, and with its dollar signs escaped: the library
/// would take what stands between two for mathematics.
fn shortened(text: &str, longest: usize) -> String {
    let mut characters: Vec<char> = printable(text).chars().collect();
    if let Some(excess @ 1..) = characters.len().checked_sub(longest) {
        characters.splice(longest / 2..=longest / 2 + excess, ['…']);
    }
    String::from_iter(characters).replace('$', "\\$")
}

#[cfg(test)]
mod tests {
    use super::tick;

    #[test]
    fn a_tick_is_named_exactly_but_without_rounding_noise() {
        let ticks = [
            (0.9125, 0.002),
            (0.1 + 0.2, 1.0),
            (5e-17, 1.0),
            (2e20, 1e21),
            (2.5e-7, 1e-6),
        ];
        assert_eq!(
            ticks.map(|(value, span)| tick(value, span)),
            ["0.9125", "0.3", "0", "2e20", "2.5e-7"]
        );
    }
}
