//! A finished job's files that have been damaged are never computed from.

use std::fs;

use nix::sys::signal::Signal;

use crate::project::{Project, assert_has, eventually};
use crate::support::stored;

const RECIPE: &str = r#"
params = { dataset = "demo", backbone = "demo", backbone_layers = 1, frames = 2, epochs = 1, method = "llm_fusion" }
matrix = { seed = [1] }
"#;

#[test]
fn a_zeroed_output_is_not_scored_trained_on_or_exported() {
    let project = Project::empty();
    project.write("r.toml", RECIPE);
    let expected = project.json("sweep r.toml");
    for (name, commands) in [
        ("predictions.safetensors", &["sweep r.toml", "results"][..]),
        ("best.safetensors", &["export r --out exported"]),
        (
            "corpus.safetensors",
            &["results", "sweep r.toml --set seed=2"],
        ),
    ] {
        let path = &stored(&project, name)[0];
        let intact = fs::read(path).unwrap();
        let mut damaged = intact.clone();
        damaged[intact.len() / 2..].fill(0);
        fs::write(path, damaged).unwrap();
        fs::remove_dir_all(project.path(".orch/index")).unwrap();
        for command in commands {
            let refused = project.run(command, 1);
            assert_has(&refused.stderr, &[name, "has been damaged or changed"]);
        }
        fs::write(path, intact).unwrap();
        assert_eq!(project.json("results r"), expected);
    }
}

#[test]
fn a_zeroed_checkpoint_is_not_continued() {
    let project = Project::empty();
    project.write("r.toml", &RECIPE.replace("epochs = 1", "epochs = 1000"));
    let sweep = project.start("sweep r.toml");
    eventually("an epoch has ended", || {
        !stored(&project, "history.json").is_empty()
    });
    sweep.signal(Signal::SIGINT);
    sweep.ends_with(130);
    let path = &stored(&project, "training.safetensors")[0];
    let mut bytes = fs::read(path).unwrap();
    let half = bytes.len() / 2;
    bytes[half..].fill(0);
    fs::write(path, bytes).unwrap();
    assert_has(
        &project.run("resume", 1).stderr,
        &["delete it to start afresh", "its tensors are damaged"],
    );
}
