//! Tests of `orch report`.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::project::{Project, assert_has};

/// Writes the report, and returns its HTML.
fn page(project: &Project) -> String {
    project.run("report --out pages/r.html", 0);
    project.read("pages/r.html")
}

/// The headings of a page's chart sections.
fn headings(page: &str) -> Vec<&str> {
    let starts = page.split("<h3>").skip(1);
    starts
        .map(|rest| rest.split_once("</h3>").unwrap().0)
        .collect()
}

#[test]
fn users_text_is_escaped_and_every_chart_can_be_saved() {
    let label = r#"</svg><script>"&$x^2$"#;
    let script = r#"
        for step in 1 2 3; do metric step "$step, \"<i>loss\": $((seed * step))"; done
        [ $seed != 3 ] || { printf '<img src=x>\033[2J\n'; exit 4; }"#;
    let project = Project::with(3, &format!("[[variant]]\nlabel = '{label}'"), script);
    project.run("sweep r.toml", 1);
    let page = page(&project);
    assert_eq!(headings(&page), ["Each seed", "Training"]);
    assert_has(
        &page,
        &[
            "2/3 (1 failed)",
            "exit status 4",
            "&lt;img src=x&gt;",
            "GPU hours",
            "job.sh: ",
        ],
    );
    for markup in ["<script", "<img", "<i>", "\u{1b}", "href=\"http", " src=\""] {
        assert!(!page.contains(markup), "{markup}");
    }
    let links = page.split("href=\"data:image/svg+xml;base64,").skip(1);
    let saved: Vec<_> = links
        .map(|rest| {
            BASE64_STANDARD
                .decode(rest.split('"').next().unwrap())
                .unwrap()
        })
        .collect();
    assert_eq!(saved.len(), 2);
    for svg in saved
        .into_iter()
        .map(|bytes| String::from_utf8(bytes).unwrap())
    {
        assert_has(&page, &[&svg]);
        assert_has(&svg, &["&lt;/svg&gt;&lt;script&gt;", "&amp;$x^2$"]);
    }
}

#[test]
#[cfg_attr(not(feature = "paper"), ignore = "needs the feature paper")]
fn a_chart_appears_once_the_sweep_has_its_data() {
    let script = r#"gate go; metric Cons $((seed + 1)); metric Conf 1e30; metric Conf 1; metric valid.Corr 0; metric TA.Acc2 0.5; metric rate_0.3.Acc2 0.5"#;
    let rows = "[[variant]]\nlabel = 'grid'\nmatrix = { tau = [1, 2], lambda_uni = [1, 2] }\n\
                [[variant]]\nlabel = 'override'\nmatrix = { tau_test = [1, 2] }\n\
                [[when]]\nmatch = { tau = 2, lambda_uni = 2 }\nskip = true";
    let project = Project::with(1, rows, script);
    let sweep = project.start("sweep r.toml");
    project.await_events("start", 1);
    let early = page(&project);
    assert!(
        headings(&early).is_empty() && early.contains("(running)"),
        "{early}"
    );
    project.open_gate("go");
    sweep.ends_with(0);
    let whole = page(&project);
    assert_eq!(
        headings(&whole),
        [
            "Each seed",
            "Training",
            "Missing modalities",
            "Consensus against conflict",
            "τ × λ_uni"
        ]
    );
    assert_has(&whole, &["Accuracy by pattern", "Accuracy by missing rate"]);
    assert!(!whole.contains("NaN"));
}

#[test]
#[cfg_attr(not(feature = "paper"), ignore = "needs the feature paper")]
fn a_search_shows_its_trials() {
    let select =
        "[[select]]\nsearch = { tau = [1, 2], lambda_uni = [1, 2] }\nseeds = [1]\nmetric = 'acc'";
    let project = Project::with(2, select, "metric acc 0.5");
    project.run("sweep r.toml", 0);
    let page = page(&project);
    assert_eq!(headings(&page), ["Each seed", "Each seed", "τ × λ_uni"]);
    assert_has(&page, &["Results: the search", "r (trial)"]);
}

#[test]
fn the_report_overwrites_an_html_file_but_not_a_recipe() {
    let project = Project::new(1, "metric loss 1");
    project.run("sweep r.toml", 0);
    project.write("pages/r.html", "old");
    assert_has(&page(&project), &["loss"]);
    let recipe = project.read("r.toml");
    assert_has(&project.run("report --out r.toml", 2).stderr, &["r.toml"]);
    assert_eq!(project.read("r.toml"), recipe);
}
