//! Cells as a table for people.

use indexmap::{IndexMap, IndexSet};
use sweeps::{Key, Value};
use unicode_width::UnicodeWidthStr;

use crate::summary::identity;
use crate::{Cell, Statistic, printable};

/// Stands where there is no figure.
const NOTHING: &str = "-";

/// How a metric is customarily shown.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Style {
    /// 100 for a percentage.
    pub scale: f64,
    /// The digits after the point.
    pub decimals: usize,
}

/// What a table shows, and where.
pub struct Layout<'a> {
    /// The keys that tell cells of one label apart.
    pub axes: &'a [Key],
    /// The parameters whose values become groups of columns.
    pub columns: &'a [String],
    /// The metrics of each group; all of them if this is empty.
    pub metrics: &'a [String],
    /// A metric without a style gets four significant digits.
    pub style: &'a dyn Fn(&str) -> Option<Style>,
    /// Groups that do not fit side by side in this many characters go one below the other.
    pub width: Option<usize>,
}

impl Layout<'_> {
    /// The table, ending in a newline.
    pub fn render(&self, cells: &[Cell]) -> String {
        let metrics: IndexSet<&str> = match self.metrics {
            [] => cells
                .iter()
                .flat_map(|cell| cell.metrics.keys())
                .map(String::as_str)
                .collect(),
            named => named.iter().map(String::as_str).collect(),
        };
        let mut groups: IndexMap<Vec<u8>, Vec<&Cell>> = IndexMap::new();
        for cell in cells {
            groups
                .entry(identity(&self.group_of(cell)))
                .or_default()
                .push(cell);
        }
        let groups: Vec<_> = groups.into_values().collect();
        let whole = self.side_by_side(&groups, &metrics);
        if self
            .width
            .is_none_or(|width| whole.lines().all(|line| line.width() <= width))
        {
            return whole;
        }
        let blocks: Vec<_> = groups
            .chunks(1)
            .map(|one| self.side_by_side(one, &metrics))
            .collect();
        blocks.join("\n")
    }

    fn group_of<'c>(&self, cell: &'c Cell) -> Vec<Option<&'c Value>> {
        let value = |key: &String| {
            cell.place
                .get(key.as_str())
                .or(cell.params.get(key.as_str()))
        };
        self.columns.iter().map(value).collect()
    }

    fn side_by_side(&self, groups: &[Vec<&Cell>], metrics: &IndexSet<&str>) -> String {
        let cells = || groups.iter().flatten();
        let is_column = |key: &Key| self.columns.iter().any(|column| **column == **key);
        let in_use = |key: &Key| cells().any(|cell| cell.place.contains_key(key));
        let axes: Vec<&Key> = self
            .axes
            .iter()
            .filter(|key| !is_column(key) && in_use(key))
            .collect();

        let mut names = vec!["label".to_owned()];
        names.extend(axes.iter().map(|key| key.to_string()));
        let width = names.len() + groups.len() * (metrics.len() + 1);
        let mut titles = vec![String::new(); width];
        let mut rows: IndexMap<_, Vec<String>> = IndexMap::new();
        for group in groups {
            let start = names.len();
            names.push("n".to_owned());
            names.extend(metrics.iter().map(ToString::to_string));
            titles[start] = self
                .group_of(group[0])
                .into_iter()
                .map(shown)
                .collect::<Vec<_>>()
                .join(", ");
            for cell in group {
                let place: Vec<_> = axes.iter().map(|key| cell.place.get(*key)).collect();
                let row = rows
                    .entry((&cell.label, identity(&place)))
                    .or_insert_with(|| {
                        let mut row = vec![cell.label.to_string()];
                        row.extend(place.iter().copied().map(shown));
                        row.resize(width, NOTHING.to_owned());
                        row
                    });
                row[start] = count(cell);
                for (text, name) in row[start + 1..].iter_mut().zip(metrics) {
                    if let Some(statistic) = cell.metrics.get(*name) {
                        *text = figure(statistic, cell.n, (self.style)(name));
                    }
                }
            }
        }
        let titles = (!self.columns.is_empty()).then_some(titles);
        grid(titles.into_iter().chain([names]).chain(rows.into_values()))
    }
}

fn shown(value: Option<&Value>) -> String {
    value.map_or_else(|| NOTHING.to_owned(), ToString::to_string)
}

fn count(cell: &Cell) -> String {
    match (cell.n, cell.expected, cell.failed) {
        (n, expected, _) if n == expected => n.to_string(),
        (n, expected, 0) => format!("{n}/{expected}"),
        (n, expected, failed) => format!("{n}/{expected} ({failed} failed)"),
    }
}

fn figure(statistic: &Statistic, runs: usize, style: Option<Style>) -> String {
    let mut text = match (statistic.mean, statistic.std) {
        (None, _) => "NaN".to_owned(),
        (Some(mean), None) => number(mean, mean.abs(), style),
        (Some(mean), Some(std)) => {
            let size = mean.abs().max(std);
            format!(
                "{} ± {}",
                number(mean, size, style),
                number(std, size, style)
            )
        }
    };
    if statistic.n < runs {
        text.push_str(&format!(" ({}/{runs})", statistic.n));
    }
    text
}

/// Without a style, `value` gets the digits that show four of `size`.
fn number(value: f64, size: f64, style: Option<Style>) -> String {
    match style {
        Some(Style { scale, decimals }) => format!("{:.decimals$}", value * scale),
        None if size == 0.0 => "0".to_owned(),
        None if (1e-3..1e9).contains(&size) => {
            format!("{value:.*}", (3.0 - size.log10().floor()).max(0.0) as usize)
        }
        None => format!("{value:.3e}"),
    }
}

/// Rows of text in aligned columns, with no control character left in them.
pub fn grid(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let clean = |row: Vec<String>| row.iter().map(|text| printable(text)).collect();
    let rows: Vec<Vec<String>> = rows.into_iter().map(clean).collect();
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for row in &rows {
        widths
            .iter_mut()
            .zip(row)
            .for_each(|(width, text)| *width = text.width().max(*width));
    }
    let mut lines = String::new();
    for row in &rows {
        for (text, width) in row.iter().zip(&widths) {
            lines.push_str(text);
            lines.extend(std::iter::repeat_n(' ', width - text.width() + 2));
        }
        lines.truncate(lines.trim_end_matches(' ').len());
        lines.push('\n');
    }
    lines
}

#[cfg(test)]
mod tests {
    use sweeps::{Params, Run};

    use super::*;
    use crate::{Metrics, RunResult, summarise};

    fn table(width: Option<usize>) -> String {
        let done = |value| RunResult::Done(Metrics::from([("acc".to_owned(), value)]));
        let runs = [
            ("中文", "x", 1, done(Some(0.5))),
            ("中文", "x", 2, done(Some(0.7))),
            ("中文", "y", 1, done(Some(0.25))),
            ("中文", "y", 2, done(None)),
            ("b\u{1b}[2J", "x", 1, RunResult::Failed),
            ("b\u{1b}[2J", "x", 2, RunResult::Missing),
        ]
        .map(|(label, data, seed, result)| {
            let cell = Params::from([("data".into(), data.into())]);
            let run = Run {
                label: label.into(),
                params: cell.clone(),
                seed: Some(Value::Int(seed)),
                cell,
                jobs: Default::default(),
                evaluation: Params::new(),
            };
            (run, result)
        });
        let cells = summarise(runs.iter().map(|(run, result)| (run, result.clone())));
        let style = |_: &str| {
            Some(Style {
                scale: 100.0,
                decimals: 1,
            })
        };
        let (axes, columns) = (&["data".into()], &["data".into()]);
        Layout {
            axes,
            columns,
            metrics: &[],
            style: &style,
            width,
        }
        .render(&cells)
    }

    #[test]
    fn gaps_are_visible_and_labels_stay_text() {
        let expected = [
            "            x                            y",
            "label       n               acc          n  acc",
            "中文        2               60.0 ± 14.1  2  25.0 (1/2)",
            "b\\u{1b}[2J  0/2 (1 failed)  -            -  -",
        ];
        assert_eq!(table(None).lines().collect::<Vec<_>>(), expected);
    }

    #[test]
    fn groups_that_do_not_fit_are_stacked() {
        let narrow = table(Some(40));
        assert!(narrow.lines().all(|line| line.width() <= 40), "{narrow}");
        assert_eq!(narrow.matches("label").count(), 2);
    }

    #[test]
    fn plain_numbers_keep_four_digits() {
        let shown = [0.5, 123.456, 54321.0, 2.5e-7, 0.0].map(|value| number(value, value, None));
        assert_eq!(shown, ["0.5000", "123.5", "54321", "2.500e-7", "0"]);
    }
}
