//! Snapshots of everything that a command prints, which catch changes of wording and layout.
//!
//! To accept a change, run these tests with `INSTA_UPDATE=always` and review `git diff`.

use insta::assert_snapshot;

use crate::project::Project;

/// Patterns for the parts of the output that vary between runs or machines, with their placeholders.
const FILTERS: [(&str, &str); 9] = [
    (r"/\S*orch test é \w+", "[project]"),
    (r"\b[0-9a-f]{32}\b", "[id]"),
    (r"\b[0-9a-f]{10}\b", "[short id]"),
    (r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", "[date]"),
    (r"\b(\d+m )?\d+(\.\d)?s\b", "[time]"),
    // The padding of a column of sizes depends on the sizes.
    (r"\b\d+(\.\d)? (B|KiB) {2,}", "[size]  "),
    (r"\b\d+(\.\d)? (B|KiB)\b", "[size]"),
    (r"(?m)^(  (host|threads) +).*$", "$1[varies]"),
    (r"(?m)^(  (orch version|git commit) +).*$", "$1[varies]"),
];

/// Runs `orch`, checks its exit status, and returns the command line and both output streams.
#[track_caller]
fn screen(project: &Project, arguments: &str, status: i32) -> String {
    let output = project.run(arguments, status);
    let mut text = format!("$ orch {arguments}\n");
    for (name, stream) in [("stderr", output.stderr), ("stdout", output.stdout)] {
        if !stream.is_empty() {
            text += &format!("--- {name}\n{stream}");
        }
    }
    text
}

/// Compares a screen with `snapshots/NAME.snap`.
fn assert_screen(name: &str, screen: &str) {
    insta::with_settings!({
        filters => FILTERS.to_vec(),
        omit_expression => true,
        prepend_module_to_snapshot => false,
    }, {
        assert_snapshot!(name, screen);
    });
}

/// One configuration with three seeds, of which the second fails if `fails` is set. With several
/// configurations, the order of the jobs would depend on their measured durations.
fn three_seeds(fails: bool) -> Project {
    let failure = "[ $seed = 2 ] && { echo loading; echo 'bad shape' >&2; exit 7; }";
    let failure = if fails { failure } else { "" };
    let script = format!("{failure}\nmetric acc $seed; metric loss 0.5");
    Project::with(3, "[params]\nlr = 0.1", &script)
}

/// Two variants at two sizes, with two seeds each.
fn grid() -> Project {
    let more = "size = [1, 2]\n\
                [report]\ncolumns = 'size'\n\
                [[variant]]\nlabel = 'base'\ngain = 0\n\
                [[variant]]\nlabel = 'wide_net'\ngain = 3";
    let script = "metric acc $((10 * $2 + seed + $3 * seed))";
    let project = Project::with(2, more, script);
    let arguments = r#""{{seed}}", "{{size}}", "{{gain}}""#;
    let recipe = project.read("r.toml").replace(r#""{{seed}}""#, arguments);
    project.write("r.toml", &recipe);
    project
}

#[test]
fn a_sweep() {
    let project = three_seeds(false);
    assert_screen("sweep", &screen(&project, "sweep r.toml --jobs 1", 0));
    assert_screen("sweep_again", &screen(&project, "sweep r.toml", 0));
    assert_screen("status", &screen(&project, "status --jobs", 0));
    let show = format!("show {}", project.job(1));
    assert_screen("show", &screen(&project, &show, 0));
}

#[test]
fn a_failed_sweep() {
    let project = three_seeds(true);
    let sweep = screen(&project, "sweep r.toml --jobs 1", 1);
    assert_screen("sweep_failed", &sweep);
    assert_screen("status_failed", &screen(&project, "status", 0));
    assert_screen("logs_failed", &screen(&project, "logs", 0));
}

#[test]
fn a_dry_run() {
    let project = grid();
    project.run("sweep r.toml --only base --set seed=1", 0);
    assert_screen("dry_run", &screen(&project, "sweep r.toml --dry-run", 0));
}

#[test]
fn results_in_each_format() {
    let project = grid();
    project.run("sweep r.toml", 0);
    for format in ["table", "md", "latex", "csv", "json"] {
        let results = screen(&project, &format!("results --format {format}"), 0);
        assert_screen(&format!("results_{format}"), &results);
    }
    let against = screen(&project, "results --against base", 0);
    assert_screen("results_against", &against);
}

#[test]
fn garbage_collection() {
    let project = Project::new(1, "metric acc 1");
    project.run("sweep r.toml", 0);
    let screens = ["gc", "gc --forget r", "gc --forget r --yes"];
    let screens = screens.map(|arguments| screen(&project, arguments, 0));
    assert_screen("gc", &screens.concat());
}

#[test]
fn a_search() {
    let select = "[[select]]\nsearch.size = [1, 2]\nseeds = [1]\nmetric = 'acc'";
    let project = Project::with(2, select, "metric acc $((10 * $2 + seed))");
    let recipe = project.read("r.toml");
    let arguments = r#""{{seed}}", "{{size}}""#;
    project.write("r.toml", &recipe.replace(r#""{{seed}}""#, arguments));
    let dry_run = screen(&project, "sweep r.toml --dry-run", 0);
    let sweep = screen(&project, "sweep r.toml --jobs 1", 0);
    assert_screen("search", &(dry_run + &sweep));
}

#[test]
fn a_recipe_error() {
    let project = Project::with(1, "[resources]\nretrys = 2", "");
    assert_screen("recipe_error", &screen(&project, "sweep r.toml", 2));
}
