//! Output that is meant to be published names no host, user or folder.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::project::{Project, assert_has};

/// The texts that must not appear in anonymized output.
const PRIVATE: [&str; 7] = [
    "zelda",
    "orch test",
    "hyrule",
    "node17",
    "fedcba9876543210",
    "/scratch",
    "git.test",
];

/// Runs `orch` as the user `zelda`, with an API key in the environment, and returns its stdout.
fn orch(project: &Project, arguments: &str, status: i32) -> String {
    let mut command = project.command(arguments);
    command
        .env("USER", "zelda")
        .env("WANDB_API_KEY", "fedcba9876543210");
    project.spawn(&mut command).ends_with(status).stdout
}

/// A finished sweep of two rows whose paths end in the same file name. The second seed has failed
/// on the host `node17`, and its log names the user, the host and the folders.
fn finished_sweep() -> Project {
    let project = Project::new(1, "");
    let recipe = format!(
        r#"
        [command]
        run = ["sh", "job.sh", "{{{{seed}}}}", "{{{{data}}}}", "{{{{remote}}}}", "{{{{init}}}}"]
        inputs = ["{script}"]
        [params]
        remote = "git@git.test:hyrule/code.git"
        init = "{script}"
        [matrix]
        seed = [1, 2]
        data = ["/scratch/hyrule/a/train.csv", "/scratch/hyrule/b/train.csv"]"#,
        script = project.path("job.sh").display()
    );
    project.write("r.toml", &recipe);
    project.write(
        "job.sh",
        r#"case $2 in */a/*) acc=1;; *) acc=2;; esac
        echo "{\"acc\": $acc, \"loss $2\": 1}" >> "$ORCH_METRICS"; [ $1 = 1 ] && exit
        echo "$USER on node17.hyrule.test in $PWD: $0 $* > $ORCH_OUT with $WANDB_API_KEY"; exit 1"#,
    );
    orch(&project, "sweep r.toml", 1);
    let record = format!(".orch/jobs/{}/attempt-1.json", project.job(2));
    let mut attempt: Value = serde_json::from_str(&project.read(&record)).unwrap();
    attempt["host"] = "node17".into();
    project.write(&record, &attempt.to_string());
    project
}

#[track_caller]
fn assert_anonymous(text: &str) {
    for private in PRIVATE {
        let line = text.lines().find(|line| line.contains(private));
        assert_eq!(line, None, "{private}");
    }
}

#[test]
fn tables_for_a_paper_have_short_paths_and_keep_their_rows_apart() {
    let project = finished_sweep();
    assert_has(
        &orch(&project, "results --format csv", 0),
        &["/scratch/hyrule/a/train.csv"],
    );
    for format in ["latex", "md"] {
        let table = orch(&project, &format!("results --format {format}"), 0);
        assert_anonymous(&table);
        assert_has(&table, &[".../a/train.csv", ".../b/train.csv"]);
        let whole = format!("results --format {format} --no-anonymize");
        assert_has(&orch(&project, &whole, 0), &["/scratch/hyrule/a/train.csv"]);
    }
    let against = "results --all --format latex --against data=/scratch/hyrule/a/train.csv";
    assert_anonymous(&orch(&project, against, 0));
    assert_anonymous(&orch(&project, "sweep r.toml --format latex", 1));
    assert_has(
        &orch(&project, "results --format md --metrics acc", 0),
        &[
            "a/train.csv | 1/2 (1 failed) | 1.0",
            "b/train.csv | 1/2 (1 failed) | 2.0",
        ],
    );
    assert_has(&orch(&project, "results --format json", 0), &["/scratch"]);
}

#[test]
fn the_report_and_its_figures_name_no_host_user_or_folder() {
    let project = finished_sweep();
    orch(&project, "report --out r.html", 0);
    let page = project.read("r.html");
    assert_anonymous(&page);
    assert_has(
        &page,
        &["&lt;user&gt; on &lt;host&gt; in &lt;path&gt;", ".../r.toml"],
    );
    let figures = Vec::from_iter(page.split("image/svg+xml;base64,").skip(1));
    assert!(!figures.is_empty());
    for rest in figures {
        let svg = BASE64_STANDARD.decode(rest.split('"').next().unwrap());
        assert_anonymous(&String::from_utf8(svg.unwrap()).unwrap());
    }
    orch(&project, "report --out r.html --no-anonymize", 0);
    assert_has(&project.read("r.html"), &PRIVATE);
}
