//! The built-in recipes, and `orch init`.

use std::fs;

use serde_json::Value;

use crate::project::{Project, assert_has, fixture, read_tree};

const TINY: &str = "--set frames=2 --set epochs=1 --set seed=42 --set backbone_layers=1";

/// The number of runs that a recipe plans.
fn runs(project: &Project, recipe: &str) -> Value {
    project.json(&format!("sweep {recipe} --dry-run"))["runs"].take()
}

#[test]
fn every_shipped_file_is_built_in_and_plans_as_it_does_from_the_disk() {
    let project = Project::empty();
    let shipped = read_tree(&fixture("../../recipes"));
    let names = shipped
        .iter()
        .filter(|(path, _)| path.extension().is_some_and(|end| end == "toml"));
    let names = Vec::from_iter(names.map(|(path, _)| path.file_stem().unwrap().to_str().unwrap()));
    let plan = |recipe: &str| project.json(&format!("sweep {recipe} --dry-run"));
    let built_in = Vec::from_iter(names.iter().map(|name| plan(name)));
    assert!(!project.path("recipes").exists() && !project.path(".orch").exists());

    project.run("init", 0);
    for (path, text) in &shipped {
        let written = project.path("recipes").join(path.file_name().unwrap());
        assert!(fs::read(written).unwrap().ends_with(text), "{path:?}");
    }
    for (name, wanted) in names.iter().zip(built_in) {
        assert_eq!(plan(&format!("recipes/{name}.toml")), wanted, "{name}");
    }
}

#[test]
fn a_built_in_sweep_is_found_by_name_and_continued_by_its_written_recipe() {
    let project = Project::empty();
    let flags = format!("{TINY} --only LLM-Fusion");
    let cells = project.json(&format!("sweep demo {flags}"));
    assert_eq!(project.json("results demo"), cells);
    assert_eq!(project.json("resume demo"), cells);
    assert_eq!(project.json("status demo")["state"], "done");

    project.write("demo.toml", "extends = 'demo'\nparams.lr = 0.1");
    for command in ["results", "gc --yes --forget"] {
        let stderr = project.run(&format!("{command} demo.toml"), 2).stderr;
        assert_has(&stderr, &["no sweep is called `demo.toml`"]);
    }

    project.run("init", 0);
    let again = project.run(&format!("sweep recipes/demo.toml {flags}"), 0);
    assert_has(&again.stderr, &["nothing to run"]);
    assert_eq!(
        fs::read_dir(project.path(".orch/sweeps")).unwrap().count(),
        1
    );
}

#[test]
fn a_built_in_script_is_written_out_when_it_must_run() {
    let project = Project::empty();
    // The script fails without NumPy, so only the job's id is compared, not the exit status.
    let sweep = |recipe| {
        let output = project
            .start(&format!("sweep {recipe} --only Ridge --set seed=42"))
            .end();
        (output.stderr, project.job(42))
    };
    let (printed, id) = sweep("own-method");
    assert_has(&printed, &["wrote", "recipes/ridge.py"]);
    project.run("init", 0);
    assert_eq!(sweep("recipes/own-method.toml").1, id);

    fs::remove_file(project.path("recipes/ridge.py")).unwrap();
    assert_has(
        &project.run("sweep own-method", 2).stderr,
        &["missing", "ridge.py"],
    );
}

#[test]
fn a_users_file_comes_before_the_built_in_one() {
    let project = Project::empty();
    fs::create_dir(project.path("table3")).unwrap();
    assert_eq!(runs(&project, "table3"), 13);

    project.write("table1.toml", "extends = 'table1'\nparams.seed = 1");
    assert_eq!(runs(&project, "table1"), 16);

    project.write(
        "recipes/table1.toml",
        "params.dataset = 'mosi'\nmatrix.seed = [1, 2]",
    );
    project.write("deep/mine.toml", "include = ['table1', 'table3']");
    assert_eq!(runs(&project, "demo"), 2);
    assert_eq!(runs(&project, "deep/mine.toml"), 2 + 13);
    let stderr = project.run("sweep table1", 2).stderr;
    assert_has(&stderr, &["table1.toml or recipes/table1.toml"]);
}

#[test]
fn a_path_never_means_a_built_in_recipe_and_a_wrong_name_lists_them() {
    let project = Project::empty();
    project.write("recipes/mine.toml", "extends = 'table1.toml'");
    for recipe in ["recipes/table1.toml", "table1.toml", "mine"] {
        let stderr = project.run(&format!("sweep {recipe}"), 2).stderr;
        assert_has(&stderr, &["table1.toml", "called just `table1`"]);
    }
    for command in ["sweep", "doctor"] {
        let stderr = project.run(&format!("{command} tabel1"), 2).stderr;
        assert_has(&stderr, &["`tabel1`", "demo, table1", "own-method"]);
    }
}

#[test]
fn init_writes_what_is_missing_and_keeps_edits() {
    let project = Project::empty();
    project.run("init", 0);
    project.write("recipes/table1.toml", "# mine");
    fs::remove_file(project.path("recipes/norm.toml")).unwrap();
    let output = project.run("init", 0);
    assert_eq!(output.stdout, "recipes/norm.toml\n");
    assert_has(&output.stderr, &["kept recipes/table1.toml"]);
    assert_eq!(output.stderr.lines().count(), 1);
    assert_eq!(project.read("recipes/table1.toml"), "# mine");

    let blocked = Project::empty();
    blocked.write("recipes", "");
    assert_has(&blocked.run("init", 1).stderr, &["cannot write recipes/"]);
}
