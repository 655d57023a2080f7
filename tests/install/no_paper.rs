//! A build without the `paper` feature.

use crate::project::{Project, assert_has};

#[test]
fn the_papers_subcommands_and_recipes_are_absent() {
    let project = Project::empty();
    let help = project.run("--help", 0).stdout;
    assert_has(&help, &["Runs sweeps of experiments", "doctor"]);
    assert!(!help.contains("bench") && !help.contains("demo"), "{help}");
    project.run("bench", 2);
    assert_has(&project.run("sweep demo", 2).stderr, &["no recipe `demo`"]);
    assert_eq!(project.run("init", 0).stdout, "recipes/schema.json\n");
}

#[test]
fn a_recipe_needs_a_command() {
    let project = Project::empty();
    project.write("r.toml", "params.dataset = 'mosi'");
    assert_has(&project.run("sweep r.toml", 2).stderr, &["[command]"]);
}
