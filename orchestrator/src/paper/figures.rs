//! The report's charts of the paper's metrics and parameters.

use cover_protocol::masks::RATES;
use cover_protocol::pattern::{Key, Modality};
use indexmap::IndexMap;
use results::report::{
    Chart, ChartSection, MAX_SERIES, Panel, PanelRow, Point, Series, truncation_note,
};
use results::{Cell, Metric, Table, hash_key};
use store::{Store, read_json};
use sweeps::{Run, Value};

use super::tables;

/// The metrics of a training's history that get a curve.
pub const CURVES: [&str; 2] = ["train.total", "valid.Avg.Corr"];
const TAU_TEST: &str = "tau_test";

/// Every section but the seeds and the curves. `runs` are those that the table was made of.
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

fn metric(name: &str) -> Metric {
    tables::metric(name, &[])
}

fn missing_modalities(panels: &[Panel<'_>]) -> ChartSection {
    let patterns = Key::PATTERNS.map(Key::name);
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
                    Point::from_values(*x, &[row.scaled_mean(&metric(&format!("{group}.Acc2")))?])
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

fn number(cell: &Cell, key: &str) -> Option<f64> {
    cell.params.get(key)?.as_f64()
}

/// The rows that have all of `keys`, by everything else but `also`, each family with its name.
fn families<'a>(
    panel: &'a Panel<'a>,
    keys: &[&str],
    also: &[&str],
) -> Vec<(String, Vec<&'a PanelRow<'a>>)> {
    let is_fixed = |key: &str| !keys.contains(&key) && !also.contains(&key);
    let mut families: IndexMap<_, Vec<&PanelRow<'_>>> = IndexMap::new();
    for row in panel
        .rows
        .iter()
        .filter(|row| keys.iter().all(|key| number(row.cell, key).is_some()))
    {
        let fixed: Vec<_> = row
            .cell
            .params
            .iter()
            .filter(|(key, _)| is_fixed(key))
            .collect();
        families.entry(hash_key(&fixed)).or_default().push(row);
    }
    let named = |rows: Vec<&'a PanelRow<'a>>| {
        let cell = rows[0].cell;
        let differs = |key: &sweeps::Key, value: &Value| {
            panel
                .rows
                .iter()
                .any(|row| row.cell.coords.get(key).is_some_and(|other| other != value))
        };
        let place = cell
            .coords
            .iter()
            .filter(|(key, value)| is_fixed(key) && differs(key, value));
        let place: String = place
            .map(|(key, value)| format!(" {key}={value}"))
            .collect();
        (format!("{}{place}", cell.label), rows)
    };
    families.into_values().map(named).collect()
}

fn trade_off(panels: &[Panel<'_>]) -> ChartSection {
    let point = |row: &&PanelRow<'_>| {
        Some(Point {
            x: row.scaled_mean(&metric("Cons"))?,
            y: row.scaled_mean(&metric("Conf"))?,
            spread: 0.0,
            note: Some(number(row.cell, TAU_TEST)?.to_string()),
        })
    };
    let mut charts = Vec::new();
    for panel in panels {
        let mut lines = Vec::new();
        for (name, mut rows) in families(panel, &[TAU_TEST], &[]) {
            let tau = |row: &PanelRow<'_>| number(row.cell, TAU_TEST).unwrap_or_default();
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
        for (name, rows) in families(panel, &["tau", "lambda_uni"], &[TAU_TEST]) {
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

fn heat_map(
    panel: &Panel<'_>,
    name: &str,
    rows: &[&PanelRow<'_>],
    metric: &Metric,
) -> Option<Chart> {
    let [taus, lambdas] = ["tau", "lambda_uni"].map(|key| {
        let mut values: Vec<f64> = rows
            .iter()
            .filter_map(|row| number(row.cell, key))
            .collect();
        values.sort_by(f64::total_cmp);
        values.dedup();
        values
    });
    let value = |lambda: usize, tau: usize| {
        let is_there = |row: &&&PanelRow<'_>| {
            number(row.cell, "tau") == Some(taus[tau])
                && number(row.cell, "lambda_uni") == Some(lambdas[lambda])
        };
        let mut found = rows.iter().filter(is_there);
        // Rows that differ in a given `tau_test` have no one figure.
        let cell = found
            .next()
            .filter(|first| found.all(|other| other.cell.params == first.cell.params))?
            .cell;
        let statistic = cell.metrics.get(&metric.name)?;
        let gap =
            (statistic.n < cell.expected).then(|| format!(" ({}/{})", statistic.n, cell.expected));
        Some((
            statistic.mean?,
            metric.format(statistic.mean?) + &gap.unwrap_or_default(),
        ))
    };
    let has_any =
        (0..lambdas.len()).any(|lambda| (0..taus.len()).any(|tau| value(lambda, tau).is_some()));
    let names = |values: &[f64]| Vec::from_iter(values.iter().map(f64::to_string));
    let labels = panel.labels(&format!("{} · {name}", metric.name), "τ", "λ_uni");
    (has_any && taus.len() > 1 && lambdas.len() > 1)
        .then(|| Chart::heat_map(&labels, &names(&lambdas), &names(&taus), value))
}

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
            .filter_map(|member| diagnosis(runs[member.index], store).transpose());
        let diagnoses = diagnoses.collect::<anyhow::Result<Vec<_>>>()?;
        let mut lines = Vec::new();
        for modality in Modality::ALL {
            for group in ["consensus", "conflict"] {
                let at = |layer: usize| {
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
                    // It is 0 by definition before the first layer.
                    points: (1..).map_while(at).collect(),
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

fn diagnosis(run: &Run, store: &Store) -> anyhow::Result<Option<serde_json::Value>> {
    if let Some(job) = run.jobs.get("diagnosis").map(|id| store.job(*id))
        && let Some(done) = job.success()?
    {
        return Ok(read_json(&job.output_file(&done, "diagnosis.json")?)?);
    }
    Ok(None)
}
