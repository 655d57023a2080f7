//! The paper's workload on the cluster.

use std::fs;

use nix::sys::signal::{Signal, kill};

use crate::project::{Project, assert_has, eventually};
use crate::site::Site;

fn demo() -> Project {
    let project = Project::empty();
    project.write("table1.toml", include_str!("../../recipes/table1.toml"));
    project.write("demo.toml", include_str!("../../recipes/demo.toml"));
    project
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn the_demo_gives_the_results_of_a_local_run() {
    let site = Site::new(demo(), "");
    let sweep = "sweep demo.toml --set seed=42 --set frames=2 --set epochs=1 --format json";
    let there = site.orch(&format!("{sweep} --on slurm")).ends_with(0);
    assert_has(&there.stdout, &["CoVeR, robust", "Avg.Corr"]);
    assert_eq!(there.stdout, demo().run(sweep, 0).stdout);
}

/// The content of the one file of this name in the jobs' folders.
fn stored(project: &Project, name: &str) -> Option<Vec<u8>> {
    let mut jobs = fs::read_dir(project.path(".orch/jobs")).ok()?.flatten();
    jobs.find_map(|job| fs::read(job.path().join(name)).ok())
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_preempted_training_ends_as_an_unbroken_one() {
    let project = || {
        let project = Project::empty();
        let params =
            "method = 'cover'\ndataset = 'demo'\nbackbone = 'demo'\nframes = 2\nepochs = 4";
        project.write("r.toml", &format!("[params]\n{params}\n"));
        project
    };
    // Only this test's jobs hold the resource that the urgent job wants.
    let site = Site::new(project(), "flags = ['--gres=scarce:1']");
    let sweep = site.sweep();
    eventually("there is a checkpoint", || {
        stored(&site, "checkpoints/training.safetensors").is_some()
    });
    // A suspended worker cannot finish before it is preempted. Slurm wakes a process that it is about to stop.
    for (pid, line) in site.processes() {
        if line.contains(" worker ") {
            kill(pid, Signal::SIGSTOP).unwrap();
        }
    }
    site.slurm("sbatch --partition=urgent --gres=scarce:1 --output=/dev/null --wrap=true");
    sweep.ends_with(0);
    assert!(
        stored(&site, "attempt-2.json").is_some(),
        "it was never preempted"
    );

    let unbroken = project();
    unbroken.run("sweep r.toml --devices cpu", 0);
    for name in ["best.safetensors", "predictions.safetensors"] {
        let wanted = stored(&unbroken, &format!("attempt-1/{name}")).unwrap();
        assert!(
            stored(&site, &format!("attempt-2/{name}")) == Some(wanted),
            "{name} differs"
        );
    }
    assert_eq!(site.json("results"), unbroken.json("results"));
}
