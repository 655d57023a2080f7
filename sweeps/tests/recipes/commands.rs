//! A user's command: its arguments, its job ids and its input files.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::time::SystemTime;

use command::CommandPlanner;
use sweeps::{Fingerprint, Overrides, Plan, PlanContext, Recipe};

use crate::{Project, Toy, ids, plan};

const RECIPE: &str =
    "[command]\nrun = ['python', 'train.py']\ninputs = ['train.py', 'src/**/*.py']";

fn project() -> Project {
    let project = Project::new();
    project.write("train.py", "1").write("src/deep/a.py", "2");
    project
}

/// Where the plan's first input is now, or why it cannot be used.
fn resolve_input(project: &Project, plan: &Plan) -> Result<std::path::PathBuf, String> {
    plan.graph.inputs[0]
        .resolve(&Toy, &project.context())
        .map_err(|error| error.to_string())
}

#[test]
fn placeholders_are_filled_and_text_stays_text() {
    let recipe = r#"
        [command]
        run = ["p", "--lr={{lr}}", "{{ n }}", "{{opt.name}}", "{{sizes}}", "{{day}}", '{"a":{"b":{{n}}}}', "{{ 1 + 1 }}", 3]
        inputs = []
        [params]
        lr = 1e-4
        n = 1e3
        opt = { name = "$(x); {{n}}" }
        sizes = [1.0, "007"]
    "#;
    let plan = plan(recipe, &["day=2024-01-02"]);
    let expected = [
        "p",
        "--lr=0.0001",
        "1000.0",
        "$(x); {{n}}",
        r#"[1.0,"007"]"#,
        "2024-01-02",
        r#"{"a":{"b":1000.0}}"#,
        "{{ 1 + 1 }}",
        "3",
    ];
    assert_eq!(plan.graph.jobs[0].argv().unwrap(), expected);
    assert_eq!(&*plan.graph.jobs[0].stage, "command");
}

/// Stores outlive releases: if this changes, every user's finished jobs run again.
#[test]
fn ids_do_not_change_between_releases() {
    let plan = project()
        .plan(RECIPE, &["lr=0.1", "seed=1", "name=a"])
        .unwrap();
    assert_eq!(
        plan.graph.jobs[0].id.to_string(),
        "bd2b37820a99412310479575df061927"
    );
}

#[test]
fn an_id_follows_arguments_parameters_and_inputs() {
    let project = project();
    let id = |recipe: &str, flags: &[&str]| project.plan(recipe, flags).unwrap().graph.jobs[0].id;
    let first = id(RECIPE, &[]);
    assert_ne!(id(RECIPE, &["unused=1"]), first);
    assert_ne!(id(&RECIPE.replace("'python'", "'python3'"), &[]), first);
    project.write("src/notes.txt", "not declared");
    assert_eq!(id(RECIPE, &[]), first);
    fs::rename(project.path("src/deep/a.py"), project.path("src/a.py")).unwrap();
    let renamed = id(RECIPE, &[]);
    project.write("src/a.py", "3");
    assert!(renamed != first && id(RECIPE, &[]) != renamed);
}

#[test]
fn a_project_can_move_but_two_folders_are_two_programs() {
    let here = project();
    let there = project();
    let planned = here.plan(RECIPE, &[]).unwrap();
    assert_eq!(ids(&planned), ids(&there.plan(RECIPE, &[]).unwrap()));
    assert_eq!(resolve_input(&there, &planned), Ok(there.path("")));

    let recipe = "[command]\nrun = ['./run']\ninputs = []";
    here.write("a [1]/r.toml", recipe).write("b/r.toml", recipe);
    assert_ne!(
        ids(&here.plan_file("a [1]/r.toml", &[]).unwrap()),
        ids(&here.plan_file("b/r.toml", &[]).unwrap())
    );
}

#[test]
fn the_error_names_the_changed_input() {
    let project = project();
    let plan = project.plan(RECIPE, &[]).unwrap();
    let assert_names = |file: &str| {
        let message = resolve_input(&project, &plan).unwrap_err();
        assert!(
            message.starts_with("input changed") && message.contains(file),
            "{message}"
        );
    };
    project.write("src/b.py", "");
    assert_names("src/b.py is new");
    project.write("train.py", "9");
    assert_names("train.py is not what it was");
    fs::remove_file(project.path("src/deep/a.py")).unwrap();
    assert_names("a.py is gone");
}

#[test]
fn files_that_a_run_creates_do_not_change_its_inputs() {
    for pattern in ["**/*", ".", "src/**", "src"] {
        let project = project();
        let plan = project
            .plan(
                &format!("[command]\nrun = ['x']\ninputs = '{pattern}'"),
                &[],
            )
            .unwrap();
        project
            .write("store/jobs/out.py", "")
            .write("src/__pycache__/a.pyc", "")
            .write("src/.a.swp", "");
        assert_eq!(
            resolve_input(&project, &plan),
            Ok(project.path("")),
            "{pattern}"
        );
        project.write("src/deep/a.py", "edited");
        assert!(resolve_input(&project, &plan).is_err(), "{pattern}");
    }
}

#[test]
fn patterns_cope_with_links_and_odd_names() {
    let project = project();
    project
        .write("lib/b.py", "")
        .write(".env", "")
        .write("app/a[1].py", "");
    fs::write(
        project.path("src").join(OsStr::from_bytes(b"caf\xe9.txt")),
        "",
    )
    .unwrap();
    symlink("..", project.path("src/deep/up")).unwrap();
    symlink("../lib", project.path("src/lib")).unwrap();
    let inputs = "inputs = ['../src/**/*.py', './../.env', 'a[1].py', '../t*.py']";
    project.write("app/r.toml", format!("[command]\nrun = ['x']\n{inputs}"));
    let plan = project.plan_file("app/r.toml", &[]).unwrap();
    let Fingerprint::Folder { files, .. } = &plan.graph.inputs[0].content else {
        panic!("{:?}", plan.preview.missing)
    };
    let expected = [
        "../.env",
        "../src/deep/a.py",
        "../src/lib/b.py",
        "../train.py",
        "a[1].py",
    ];
    assert_eq!(Vec::from_iter(files.keys()), expected);
}

#[test]
fn a_pattern_that_matches_nothing_is_missing() {
    let project = Project::new();
    let plan = project
        .write("train.py", "")
        .plan(RECIPE, &["seed=[1, 2]"])
        .unwrap();
    assert_eq!(
        Vec::from_iter(plan.preview.missing.iter().map(|file| &file.path)),
        [&project.path("src/**/*.py")]
    );
}

#[test]
fn a_large_files_digest_is_cached_but_not_by_a_dry_run() {
    let project = project();
    let write_old = |byte: u8| {
        project.write("train.py", vec![byte; 2 << 20]);
        let file = File::options().write(true).open(project.path("train.py"));
        file.unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    };
    write_old(1);
    let recipe = Recipe::load(&project.write("r.toml", RECIPE).path("r.toml")).unwrap();
    let dry = PlanContext {
        dry_run: true,
        ..project.context()
    };
    let first = ids(&sweeps::plan(
        &recipe,
        &Overrides::default(),
        &mut CommandPlanner::new(Toy),
        &dry,
    )
    .unwrap());
    assert!(!project.path("store").exists());

    let now = || ids(&project.plan(RECIPE, &[]).unwrap());
    assert_eq!(now(), first);
    let cache_entry = fs::read_dir(project.context().digests)
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    fs::write(&cache_entry, "torn").unwrap();
    assert_eq!(now(), first);
    fs::write(&cache_entry, "0".repeat(32)).unwrap();
    assert_ne!(now(), first, "the cache was not consulted");
    fs::rename(project.path("train.py"), project.path("old.py")).unwrap();
    write_old(1);
    assert_eq!(now(), first, "another file's cache entry was consulted");
}

#[test]
fn a_build_without_a_built_in_workload_plans_only_commands() {
    let project = project();
    let plan = |text: &str| {
        let recipe = Recipe::load(&project.write("r.toml", text).path("r.toml"))?;
        let mut planner = CommandPlanner::without_built_in();
        sweeps::plan(
            &recipe,
            &Overrides::default(),
            &mut planner,
            &project.context(),
        )
    };
    let recipe = format!("params.lr = 1.0\nreport.metrics = 'acc'\n{RECIPE}");
    assert_eq!(plan(&recipe).unwrap(), project.plan(&recipe, &[]).unwrap());
    for (recipe, expected) in [
        ("params.lr = 1", "r.toml:1: the row `r` has no `[command]`"),
        ("\n[[variant]]\nlabel = 'a'", "r.toml:3: the row `a` has no"),
        (&format!("{RECIPE}\nscored = true"), "`scored = true`"),
    ] {
        let message = plan(recipe).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
        assert!(message.contains("built without the built-in methods"));
    }
}
