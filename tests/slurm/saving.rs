//! Programs that are told to stop get their time to save, and continue from what they saved.

use crate::project::{Project, assert_has};
use crate::site::Site;

/// Sends every task the warning that Slurm would send before its time limit.
fn warn_of_time_limit(site: &Site) {
    for task in site.alive() {
        site.slurm(&format!("scancel --batch --signal=TERM {task}"));
    }
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_program_under_srun_saves_before_the_time_limit() {
    let step = r#"
        [ -e "$ORCH_CHECKPOINTS/state" ] && exit
        trap 'sleep 1; touch "$ORCH_CHECKPOINTS/state"; exit 0' TERM
        echo ready >> events; while [ -e job.sh ]; do sleep 0.1; done"#;
    // `srun` is the job's first process for one seed, and a shell's child for the other.
    let script = "[ $seed = 1 ] && exec srun sh step.sh; srun sh step.sh; exit";
    let project = Project::new(2, script);
    project.write("step.sh", step);
    let site = Site::new(project, "time = 60");
    let sweep = site.sweep();
    site.await_events("ready", 2);
    warn_of_time_limit(&site);
    sweep.ends_with(0);
    assert_eq!(site.started(), [1, 1, 2, 2]);
    assert_eq!(site.events("ready").len(), 2);
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_resumable_program_continues_from_its_output_after_the_time_limit() {
    let script = r#"[ -e "$ORCH_OUT/state" ] && exit
        trap 'touch "$ORCH_OUT/state"; exit 0' TERM; note ready; gate never"#;
    let project = Project::new(1, script);
    let recipe = project.read("r.toml");
    project.write(
        "r.toml",
        &recipe.replace("[command]", "[command]\nresumable = true"),
    );
    let site = Site::new(project, "time = 60");
    let sweep = site.sweep();
    site.await_events("ready", 1);
    warn_of_time_limit(&site);
    assert_has(&sweep.ends_with(0).stderr, &["goes back to the queue"]);
    assert_eq!(site.started(), [1, 1]);
}
