//! The report's charts of the paper's metrics and parameters.

use crate::masks::RATES;
use crate::modality::{Modality, ModalityMask};
use indexmap::IndexMap;
use results::report::{
    Chart, ChartSection, MAX_SERIES, Panel, PanelRow, Point, Series, truncation_note,
};
use results::{Cell, Metric, Table, hash_key};
use store::{Store, read_json};
use sweeps::{Run, Value};

use super::tables;
use crate::settings::role;

const TAU_TEST: &str = "tau_test";

/// The paper's sections of a report. `runs` are the runs that the table's cells index.
pub fn sections(
    table: &Table,
    panels: &[Panel<'_>],
    runs: &[&Run],
    store: &Store,
) -> anyhow::Result<Vec<ChartSection>> {
    Ok(vec![
        missing_modalities(panels),
        trade_off(panels),
        heat_maps(table, panels),
        reliance(panels, runs, store)?,
    ])
}

fn styled_metric(name: &str) -> Metric {
    tables::metric(name, &[])
}

/// Accuracy by the pattern of present modalities, and by the rate of missing ones.
fn missing_modalities(panels: &[Panel<'_>]) -> ChartSection {
    let patterns = ModalityMask::PATTERNS.map(ModalityMask::name);
    let by_pattern: Vec<_> = (1..)
        .zip(patterns)
        .map(|(x, name)| (f64::from(x), name.to_owned()))
        .collect();
    let by_rate = RATES.map(|rate| (rate, format!("rate_{rate}"))).to_vec();
    let mut charts = Vec::new();
    for panel in panels {
        for (axis, groups, categories) in [
            ("pattern", &by_pattern, &patterns[..]),
            ("missing rate", &by_rate, &[]),
        ] {
            let line = |row: &PanelRow<'_>| {
                let point = |(x, group): &(f64, String)| {
                    Point::from_values(
                        *x,
                        &[row.scaled_mean(&styled_metric(&format!("{group}.Acc2")))?],
                    )
                };
                row.series(groups.iter().filter_map(point))
            };
            let labels = panel.labels(&format!("Accuracy by {axis}"), axis, "Acc2 (%)");
            charts.extend(Chart::lines(
                &labels,
                &Vec::from_iter(panel.rows.iter().map(line)),
                categories,
            ));
        }
    }
    let text = "Means over seeds on the test split. A pattern names the modalities that are present: text, audio and visual.";
    ChartSection::new(
        "Missing modalities",
        &(text.to_owned() + &truncation_note(panels, MAX_SERIES)),
        charts,
    )
}

fn numeric_param(cell: &Cell, key: &str) -> Option<f64> {
    cell.params.get(key)?.as_f64()
}

/// Groups the rows that have a number for each of the `varying` parameters, so that the rows of a
/// group differ only in those and in the `ignored` ones. Returns each group with a name for it.
fn group_rows<'a>(
    panel: &'a Panel<'a>,
    varying: &[&str],
    ignored: &[&str],
) -> Vec<(String, Vec<&'a PanelRow<'a>>)> {
    let is_fixed = |key: &str| !varying.contains(&key) && !ignored.contains(&key);
    let mut groups: IndexMap<_, Vec<&PanelRow<'_>>> = IndexMap::new();
    for row in panel.rows.iter().filter(|row| {
        varying
            .iter()
            .all(|key| numeric_param(row.cell, key).is_some())
    }) {
        let fixed: Vec<_> = row
            .cell
            .params
            .iter()
            .filter(|(key, _)| is_fixed(key))
            .collect();
        groups.entry(hash_key(&fixed)).or_default().push(row);
    }
    let named = |rows: Vec<&'a PanelRow<'a>>| {
        let cell = rows[0].cell;
        let differs = |key: &sweeps::Name, value: &Value| {
            panel
                .rows
                .iter()
                .any(|row| row.cell.coords.get(key).is_some_and(|other| other != value))
        };
        let coords = cell
            .coords
            .iter()
            .filter(|(key, value)| is_fixed(key) && differs(key, value));
        let coords: String = coords
            .map(|(key, value)| format!(" {key}={value}"))
            .collect();
        (format!("{}{coords}", cell.label), rows)
    };
    groups.into_values().map(named).collect()
}

/// Conflict accuracy against consensus accuracy, with a line through the values of `tau_test`.
fn trade_off(panels: &[Panel<'_>]) -> ChartSection {
    let point = |row: &&PanelRow<'_>| {
        Some(Point {
            x: row.scaled_mean(&styled_metric("Cons"))?,
            y: row.scaled_mean(&styled_metric("Conf"))?,
            spread: 0.0,
            note: Some(numeric_param(row.cell, TAU_TEST)?.to_string()),
        })
    };
    let mut charts = Vec::new();
    for panel in panels {
        let mut lines = Vec::new();
        for (name, mut rows) in group_rows(panel, &[TAU_TEST], &[]) {
            let tau = |row: &PanelRow<'_>| numeric_param(row.cell, TAU_TEST).unwrap_or_default();
            rows.sort_by(|a, b| tau(a).total_cmp(&tau(b)));
            if tau(rows[0]) < tau(rows[rows.len() - 1]) {
                let points = rows.iter().filter_map(point).collect();
                lines.push(Series {
                    name,
                    colour: lines.len(),
                    dashed: false,
                    points,
                });
            }
        }
        let labels = panel.labels(
            "Trade-off over τ_test",
            "consensus accuracy (%)",
            "conflict accuracy (%)",
        );
        charts.extend(Chart::lines(&labels, &lines, &[]));
    }
    ChartSection::new(
        "Consensus against conflict",
        "Means over seeds. Each point is marked with its τ_test.",
        charts,
    )
}

/// The validation score and the table's first metric over the grid of `tau` and `lambda_uni`.
fn heat_maps(table: &Table, panels: &[Panel<'_>]) -> ChartSection {
    let shown: Vec<String> = table
        .metrics
        .iter()
        .map(|metric| metric.name.clone())
        .collect();
    let validation = tables::metric("valid.Corr", &shown);
    let first = table
        .metrics
        .first()
        .filter(|first| first.name != validation.name);
    let mut charts = Vec::new();
    for panel in panels {
        // A run's `tau_test` follows its `tau` unless it is given.
        for (name, rows) in group_rows(panel, &["tau", "lambda_uni"], &[TAU_TEST]) {
            for metric in [&validation].into_iter().chain(first) {
                charts.extend(heat_map(panel, &name, &rows, metric));
            }
        }
    }
    ChartSection::new(
        "τ × λ_uni",
        "Means over seeds; darker is higher. Choose settings by the validation score only.",
        charts,
    )
}

/// One metric of a group of rows. Returns `None` unless both parameters have several values.
fn heat_map(
    panel: &Panel<'_>,
    name: &str,
    rows: &[&PanelRow<'_>],
    metric: &Metric,
) -> Option<Chart> {
    let [taus, lambdas] = ["tau", "lambda_uni"].map(|key| {
        let mut values: Vec<f64> = rows
            .iter()
            .filter_map(|row| numeric_param(row.cell, key))
            .collect();
        values.sort_by(f64::total_cmp);
        values.dedup();
        values
    });
    let value = |lambda: usize, tau: usize| {
        let is_at_point = |row: &&&PanelRow<'_>| {
            numeric_param(row.cell, "tau") == Some(taus[tau])
                && numeric_param(row.cell, "lambda_uni") == Some(lambdas[lambda])
        };
        let mut found = rows.iter().filter(is_at_point);
        // A point stays empty if several rows with different `tau_test` fall on it.
        let cell = found
            .next()
            .filter(|first| found.all(|other| other.cell.params == first.cell.params))?
            .cell;
        let statistic = cell.metrics.get(&metric.name)?;
        let seed_count =
            (statistic.n < cell.expected).then(|| format!(" ({}/{})", statistic.n, cell.expected));
        Some((
            statistic.mean?,
            metric.format(statistic.mean?) + &seed_count.unwrap_or_default(),
        ))
    };
    let has_values =
        (0..lambdas.len()).any(|lambda| (0..taus.len()).any(|tau| value(lambda, tau).is_some()));
    let names = |values: &[f64]| Vec::from_iter(values.iter().map(f64::to_string));
    let labels = panel.labels(&format!("{} · {name}", metric.name), "τ", "λ_uni");
    (has_values && taus.len() > 1 && lambdas.len() > 1)
        .then(|| Chart::heat_map(&labels, &names(&lambdas), &names(&taus), value))
}

/// For each diagnosed row, each modality's reliance by layer, on consensus and on conflict cases.
fn reliance(panels: &[Panel<'_>], runs: &[&Run], store: &Store) -> anyhow::Result<ChartSection> {
    let mut charts = Vec::new();
    for (panel, row) in panels
        .iter()
        .flat_map(|panel| panel.rows.iter().map(move |row| (panel, row)))
    {
        let diagnoses = row
            .cell
            .runs
            .iter()
            .filter_map(|member| read_diagnosis(runs[member.index], store).transpose());
        let diagnoses = diagnoses.collect::<anyhow::Result<Vec<_>>>()?;
        let mut lines = Vec::new();
        for modality in Modality::ALL {
            for group in ["consensus", "conflict"] {
                let point = |layer: usize| {
                    let value = |found: &serde_json::Value| {
                        found["reliance"][group][modality.letter()][layer].as_f64()
                    };
                    Point::from_values(
                        layer as f64,
                        &Vec::from_iter(diagnoses.iter().filter_map(value)),
                    )
                };
                lines.push(Series {
                    name: format!("{}, {group}", modality.name()),
                    colour: modality.index(),
                    dashed: group == "conflict",
                    // Index 0 is the input of the first layer, where reliance is 0 by definition.
                    points: (1..).map_while(point).collect(),
                });
            }
        }
        charts.extend(Chart::lines(
            &panel.labels(&row.name, "layer", "reliance"),
            &lines,
            &[],
        ));
    }
    let text = "How closely the fused state follows each modality's own, as a cosine: the mean ± the sample deviation over seeds.";
    Ok(ChartSection::new("Reliance by layer", text, charts))
}

/// The content of a run's `diagnosis.json`, if the run has a finished diagnosis job.
fn read_diagnosis(run: &Run, store: &Store) -> anyhow::Result<Option<serde_json::Value>> {
    if let Some(&job) = run.jobs.get(role::DIAGNOSIS)
        && let Some(file) = store.job(job).finished_file("diagnosis.json")?
    {
        return Ok(read_json(&file)?);
    }
    Ok(None)
}
