use sweeps::{Params, Run, Value};
use unicode_width::UnicodeWidthStr;

use super::*;
use crate::aggregate::aggregate_by;
use crate::compare::compare;
use crate::{RunResult, aggregate};
use store::Metrics;

fn run(label: &str, dataset: &str, seed: i64) -> Run {
    let cell = Params::from([("dataset".into(), dataset.into())]);
    Run {
        label: label.into(),
        params: cell.clone(),
        seed: Some(Value::Int(seed)),
        cell,
        jobs: Default::default(),
        evaluation: Params::new(),
    }
}

/// Each row is a label, a data set and one value per seed. A negative value is a failed run.
fn table_by(rows: &[(&str, &str, &[f64])], by: &[Name]) -> Table {
    let mut runs = Vec::new();
    for (label, dataset, values) in rows {
        for (seed, &value) in (1..).zip(*values) {
            let metrics =
                Metrics::from([("acc".into(), Some(value)), ("loss".into(), Some(value))]);
            let result = if value < 0.0 {
                RunResult::Failed
            } else {
                RunResult::Done(metrics)
            };
            runs.push((run(label, dataset, seed), result));
        }
    }
    let runs: Vec<_> = runs
        .iter()
        .map(|(run, result)| (run, result.clone()))
        .collect();
    let percent = |name| Metric {
        scale: 100.0,
        decimals: Some(1),
        ..Metric::named(name)
    };
    Table {
        cells: if by.is_empty() {
            aggregate(&runs)
        } else {
            aggregate_by(&runs, by)
        },
        columns: vec!["dataset".into()],
        facets: &["dataset"],
        metrics: vec![percent("acc"), percent("loss")],
        ..Table::default()
    }
}

fn table(rows: &[(&str, &str, &[f64])]) -> Table {
    table_by(rows, &[])
}

fn incomplete_table() -> Table {
    table(&[
        ("中文", "x", &[0.5, 0.7]),
        ("中文", "y", &[0.25, f64::NAN]),
        ("b\u{1b}[2J", "x", &[-1.0, 0.9]),
    ])
}

#[test]
fn missing_values_are_marked_and_control_characters_are_escaped() {
    let mut table = incomplete_table();
    table.metrics.pop();
    let expected = [
        "            x                            y",
        "label       n               acc          n  acc",
        "中文        2               60.0 ± 14.1  2  25.0 (1/2)",
        "b\\u{1b}[2J  1/2 (1 failed)  90.0         -  -",
    ];
    assert_eq!(table.terminal(None).lines().collect::<Vec<_>>(), expected);
    for text in [table.markdown(), table.latex()] {
        assert!(
            text.contains("25.0 (1/2)") && text.contains("1/2 (1 failed)"),
            "{text}"
        );
    }
    assert!(
        table
            .csv()
            .ends_with("中文,y,2,2,0,0.25,,1\nb\\u{1b}[2J,x,1,2,1,0.9,,1\n")
    );
}

#[test]
fn the_table_fits_any_width_without_losing_a_value() {
    let mut table = incomplete_table();
    table.cells[2].label =
        "a label that is far longer than any terminal would like it to be".into();
    table.notes.push("a long note ".repeat(20));
    for width in 45..130 {
        let text = table.terminal(Some(width));
        assert!(text.lines().all(|line| line.width() <= width), "{text}");
        assert_eq!(text.matches("60.0 ± 14.1").count(), 2, "{text}");
    }
}

#[test]
fn the_best_complete_cell_of_each_facet_is_bold() {
    let mut table = table(&[
        ("a", "x", &[0.5]),
        ("b", "x", &[0.7]),
        ("c", "x", &[0.7001]),
        ("d", "x", &[0.9, -1.0]),
        ("a", "y", &[0.2]),
        ("b", "y", &[0.1]),
    ]);
    table.columns.clear();
    let expected = "\
| label | dataset | n | acc ↑ | loss ↓ |
| :-- | :-- | --: | --: | --: |
| a | x | 1 | 50.0 | **50.0** |
| b | x | 1 | **70.0** | 70.0 |
| c | x | 1 | **70.0** | 70.0 |
| d | x | 1/2 (1 failed) | 90.0 | 90.0 |
| a | y | 1 | **20.0** | 20.0 |
| b | y | 1 | 10.0 | **10.0** |
";
    assert_eq!(table.markdown(), expected);
    assert!(
        table
            .latex()
            .contains(r"a & y & 1 & \textbf{20.0} & 20.0 \\")
    );
}

#[test]
fn a_label_is_never_markup_or_a_formula() {
    let table = table(&[("=1|<b>*a*_b_ c_d", "-x", &[0.5])]);
    assert!(
        table
            .markdown()
            .contains(r"| =1\|&lt;b&gt;\*a\*\_b\_ c_d |")
    );
    assert!(table.csv().contains("\n'=1|<b>*a*_b_ c_d,'-x,1,"));
}

#[test]
fn holm_steps_down_within_each_metric() {
    let mut table = table(&[
        ("base", "x", &[0.1, 0.2, 0.3]),
        ("a", "x", &[0.2, 0.31, 0.42]),
        ("b", "x", &[0.15, 0.3, 0.5]),
        ("c", "x", &[0.2, 0.25, 0.51]),
        ("a", "y", &[0.2, 0.3, 0.4]),
    ]);
    let skipped = compare(&mut table.cells, "base").unwrap();
    assert_eq!(
        Vec::from_iter(skipped),
        ["`a dataset=y` has no counterpart"]
    );
    let found = |row: usize| table.cells[row].metrics["acc"].difference.clone().unwrap();
    let [a, b, c] = [1, 2, 3].map(found);
    assert_eq!(a.p_holm, a.p.map(|p| 3.0 * p));
    assert_eq!(b.p_holm, b.p.map(|p| 2.0 * p));
    assert!(b.p < c.p && c.p < b.p_holm);
    assert_eq!(c.p_holm, b.p_holm);
    assert_eq!(
        [found(0), found(4)],
        [Default::default(), Default::default()]
    );
}

#[test]
fn runs_grouped_with_by_get_a_note_and_count_once_per_seed_in_a_test() {
    let rows: [(&str, &str, &[f64]); 4] = [
        ("base", "x", &[0.0, 0.0, 0.0]),
        ("base", "y", &[0.5, 0.5, 0.5]),
        ("a", "x", &[0.25, 0.5, -1.0]),
        ("a", "y", &[0.75, 1.0, 1.0]),
    ];
    let mut table = table_by(&rows, &["label".into()]);
    compare(&mut table.cells, "base").unwrap();
    let cell = &table.cells[1];
    let statistic = &cell.metrics["acc"];
    assert_eq!(
        (cell.n, cell.expected, statistic.values["2 dataset=y"]),
        (5, 6, Some(1.0))
    );
    let difference = statistic.difference.as_ref().unwrap();
    assert_eq!((difference.pairs, difference.delta), (2, Some(0.375)));
    for text in [table.terminal(None), table.markdown(), table.latex()] {
        assert!(text.contains("Averaged over dataset"), "{text}");
    }
    assert!(table.csv().contains("averaged_over"));
}

#[test]
fn a_published_value_stays_next_to_its_metric() {
    let mut table = table(&[("a", "x", &[0.25, 0.25]), ("b", "x", &[0.5, 0.5])]);
    let statistic = &mut table.cells[0].metrics["loss"];
    statistic.cases = Some(35);
    statistic.published = Some(crate::Published {
        value: 0.217,
        distance: Some(0.033),
        source: String::new(),
        cases: Some(36),
    });
    let expected = [
        "label       loss        published",
        "a           25.0 ± 0.0  21.7 (+3.3)",
        "b           50.0 ± 0.0  -",
        "test cases  35          36",
    ];
    assert!(
        table
            .terminal(Some(45))
            .ends_with(&(expected.join("\n") + "\n")),
        "{}",
        table.terminal(Some(45))
    );
    assert!(
        table
            .csv()
            .contains("loss_cases,loss_published,loss_distance\n")
    );
}

#[test]
fn without_a_facet_all_rows_compete_for_bold() {
    let mut table = table(&[("a", "x", &[0.5]), ("a", "y", &[0.2])]);
    table.columns.clear();
    table.facets = &[];
    let markdown = table.markdown();
    assert!(
        markdown.contains("| a | x | 1 | **50.0** | 50.0 |"),
        "{markdown}"
    );
    assert!(
        markdown.contains("| a | y | 1 | 20.0 | **20.0** |"),
        "{markdown}"
    );
}
