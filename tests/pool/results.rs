//! Tests of `orch results`.

use serde_json::{Value, json};

use crate::project::{Project, assert_has, require_program};

/// A finished sweep of three variants at two sizes. `acc` depends on the gain, size and seed.
fn three_rows() -> Project {
    let project = Project::empty();
    let recipe = r#"
        command = { run = ["sh", "job.sh", "{{gain}}", "{{size}}", "{{seed}}"], inputs = ["job.sh"] }
        matrix = { size = [1, 2], seed = [1, 2, 3] }
        variant = [{ label = "base", gain = 0 }, { label = "a", gain = 1 }, { label = "b", gain = 3 }]
    "#;
    project.write("r.toml", recipe);
    let script = r#"echo "{\"acc\": $(( 10 * $2 + $3 + $1 * $2 + $1 * $1 * $3 * $3 )), \"t\": $1}" >> "$ORCH_METRICS""#;
    project.write("job.sh", script);
    project.run("sweep r.toml", 0);
    project
}

/// The value at a JSON pointer in each cell.
fn column(cells: &Value, pointer: &str) -> Value {
    let at = |cell: &Value| cell.pointer(pointer).cloned().unwrap_or_default();
    cells.as_array().unwrap().iter().map(at).collect()
}

#[test]
fn where_filters_runs_and_by_groups_them() {
    let project = three_rows();
    let filtered =
        project.json("results --where size=2.0 --where label=a --where label=b --metrics t");
    assert_eq!(column(&filtered, "/label"), json!(["a", "b"]));
    assert_eq!(column(&filtered, "/metrics/acc"), json!([null, null]));
    assert_eq!(
        column(&project.json("results --where seed=[1,3]"), "/n"),
        json!([2, 2, 2, 2, 2, 2])
    );

    let grouped = project.json("results --by label");
    assert_eq!(grouped[0]["metrics"]["acc"]["mean"], 17.0);
    assert_eq!(
        (&grouped[0]["n"], &grouped[0]["averaged_over"]),
        (&json!(6), &json!(["size"]))
    );
    assert_has(
        &project.run("results --by size", 0).stdout,
        &["Averaged over label, gain, as well as over seeds"],
    );
    assert_has(
        &project.run("results --by label,seed", 0).stdout,
        &["Averaged over size: "],
    );
    let best = project
        .run("results --format md --minimize t --where size=1", 0)
        .stdout;
    assert_has(&best, &["acc ↑ | t ↓", "| **0 ± 0** |", "| **57.00 ± "]);

    for (flags, cause) in [
        ("--where sise=1", "did you mean `size`?"),
        ("--where size=7", "expected one of `1`, `2`"),
        ("--where size", "expected KEY=VALUE"),
        ("--by gian", "did you mean `gain`?"),
        ("--metrics ac", "did you mean `acc`?"),
        ("--against bsae", "did you mean `base`?"),
        ("--against size=7", "no row has `size=7`"),
        ("--paper", "a program of your own"),
        ("--by size --against base", "add `label` to --by"),
    ] {
        assert_has(
            &project.run(&format!("results {flags}"), 2).stderr,
            &[cause],
        );
    }
}

#[test]
fn differences_agree_with_scipy() {
    let project = three_rows();
    let cells = project.json("results --against base");
    // `scipy.stats.ttest_rel`, and Holm's correction of its four p-values.
    let expected = [
        [
            5.666666666667,
            -4.372856369415,
            15.706189702749,
            0.135841434782,
            0.415114280414,
        ],
        [
            6.666666666667,
            -3.372856369415,
            16.706189702749,
            0.103778570104,
            0.415114280414,
        ],
        [
            45.0,
            -45.355707324739,
            135.355707324739,
            0.165377673888,
            0.415114280414,
        ],
        [
            48.0,
            -42.355707324739,
            138.355707324739,
            0.149609594476,
            0.415114280414,
        ],
    ];
    assert_eq!(cells[0]["metrics"]["acc"].get("p"), Some(&Value::Null));
    for (cell, expected) in cells.as_array().unwrap()[2..].iter().zip(expected) {
        let fields = ["delta", "interval/0", "interval/1", "p", "p_holm"];
        for (field, expected) in fields.into_iter().zip(expected) {
            let found = cell.pointer(&format!("/metrics/acc/{field}")).unwrap();
            assert!(
                (found.as_f64().unwrap() - expected).abs() < 1e-9,
                "{field}: {found}"
            );
        }
    }
    let by_value = project.json("results --against size=1");
    assert_eq!(
        column(&by_value, "/metrics/acc/delta"),
        json!([null, 10.0, null, 11.0, null, 13.0])
    );
    assert_has(
        &project.run("results --against base", 0).stdout,
        &["95% interval", "Holm", "+5.67"],
    );
}

#[test]
fn all_sweeps_share_their_runs_but_never_mix_two_scripts() {
    let project = Project::with(2, "[params]\nlr = 1", "metric acc $seed");
    for flags in ["", "--set seed=[2,3]", "--set lr=2"] {
        project.run(&format!("sweep r.toml {flags}"), 0);
    }
    project.write(
        "job.sh",
        &project.read("job.sh").replace("acc $seed", "acc 100"),
    );
    project.run("sweep r.toml --set seed=4", 0);
    let cells = project.json("results --all");
    assert_eq!(
        column(&cells, "/metrics/acc/mean"),
        json!([2.0, 100.0, 1.5])
    );
    assert_eq!(column(&cells, "/n"), json!([3, 1, 2]));
    assert_has(
        &project.run("results --all", 0).stdout,
        &["  sweep_id  ", "  lr  "],
    );
}

#[test]
fn a_rule_for_one_seed_takes_it_out_of_the_mean() {
    let rule = "[params]\nlr = 1\n[[when]]\nmatch = { seed = 3 }\nset = { lr = 2 }";
    let project = Project::with(3, rule, "metric acc $seed");
    let table = project.run("sweep r.toml --format csv", 0).stdout;
    assert_has(
        &table,
        &["label,lr,n,", "\nr,1,2,2,0,1.5,", "\nr,2,1,1,0,3,"],
    );
}

#[test]
#[ignore = "needs pdflatex"]
fn the_latex_compiles_with_any_characters_in_the_labels() {
    require_program("pdflatex");
    let characters: String = (' '..='\u{17f}').chain("τ≤中😀\u{1b}–“".chars()).collect();
    let variant = |(index, label): (usize, &str)| {
        format!(
            "[[variant]]\nlabel = {}\nrow = {index}\n",
            json!(label).to_string().replace('\u{7f}', "")
        )
    };
    let labels = [
        "base",
        "[1em] x",
        "*",
        r"\input{absent} 100% a_b & $x^2$ #1",
        &characters,
    ];
    let variants: String = labels.into_iter().enumerate().map(variant).collect();
    let more = format!("data_set = ['a&b']\n[report]\ncolumns = 'data_set'\n{variants}");
    let project = Project::with(2, &more, "metric 'val_%loss' -$seed");
    project.run("sweep r.toml", 0);
    project.write(
        "table.tex",
        &project
            .run("results --against base --format latex", 0)
            .stdout,
    );
    let document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\begin{table}\input{table}\end{table}\end{document}";
    project.write("paper.tex", document);
    let mut latex = project.program("pdflatex");
    latex.args([
        "-halt-on-error",
        "-no-shell-escape",
        "-draftmode",
        "paper.tex",
    ]);
    project.spawn(&mut latex).ends_with(0);
    assert_has(
        &project.read("table.tex"),
        &[r"\textbf{$-$1.500 $\pm$ 0.707}", r"100\% a\_b \&"],
    );
}

#[test]
#[cfg_attr(not(feature = "paper"), ignore = "needs the feature paper")]
fn a_method_that_reads_hidden_features_is_marked_in_every_format() {
    let project = Project::empty();
    let recipe = r#"
        params = { dataset = "demo", method = "mmin" }
        variant = [{ label = "sees", hidden_features = "targets" }, { label = "blind", hidden_features = "never" }]"#;
    project.write("r.toml", recipe);
    // The mark appears before there is any result.
    let sweep = project.start("sweep r.toml --jobs 1");
    sweep.await_text("to run");
    sweep.kill();
    let caveat = "Reads the features of hidden modalities in training.";
    for (format, mark) in [("table", "†"), ("md", "†"), ("latex", r"$\dagger$")] {
        let text = project.run(&format!("results --format {format}"), 0).stdout;
        assert_has(
            &text,
            &[&format!("sees {mark}"), &format!("{mark} {caveat}")],
        );
        assert_eq!(text.matches(mark).count(), 2, "{text}");
    }
    assert_eq!(
        project
            .run("results --format csv", 0)
            .stdout
            .matches(caveat)
            .count(),
        1
    );
    assert_eq!(
        column(&project.json("results"), "/caveat"),
        json!([caveat, null])
    );
}

#[test]
fn a_mistyped_metric_of_the_recipe_is_named() {
    let project = Project::with(1, "[report]\nmetrics = ['acuracy']", "metric accuracy 1");
    assert_has(
        &project.run("sweep r.toml", 0).stdout,
        &["No finished run reports `acuracy` (hint: did you mean `accuracy`?)."],
    );
}

#[test]
fn runs_whose_values_print_the_same_all_count() {
    let project = Project::with(1, "size = [1, '1']", "metric acc $(wc -l < events)");
    project.run("sweep r.toml --jobs 1", 0);
    let acc = &project.json("results --by label")[0]["metrics"]["acc"];
    assert_eq!((&acc["n"], &acc["mean"]), (&json!(2), &json!(1.5)));
}
