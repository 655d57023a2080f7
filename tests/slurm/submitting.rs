//! What `sbatch` is given, and its limits.

use crate::project::{Project, assert_has};
use crate::site::Site;

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_limit_with_nothing_queued_is_a_refusal() {
    let site = Site::new(Project::new(3, ""), "");
    site.wrap(
        "sbatch",
        "echo sbatch >> events; echo 'sbatch: error: AssocMaxSubmitJobLimit' >&2; exit 1",
    );
    // The other tests' jobs are this user's too, so the test says what is queued.
    site.wrap("squeue", "cat queued");
    site.write("queued", "9|9|RUNNING|other|None\n");
    let mut sweep = site.sweep();
    site.await_events("sbatch", 5);
    assert!(!sweep.has_ended());
    site.write("queued", "9|9|COMPLETED|other|None\n");
    assert_has(
        &sweep.ends_with(1).stderr,
        &["Slurm refuses", "AssocMaxSubmitJobLimit", "`account`"],
    );
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn flags_about_gpus_do_not_reach_a_job_without_one() {
    let script = "note threads $ORCH_THREADS gpus ${CUDA_VISIBLE_DEVICES:+some}";
    let flags = "memory = '100M'\nflags = ['--mem-per-gpu=100M', '--cpus-per-gpu=3']";
    let site = Site::new(Project::new(1, script), flags);
    let mut command = site.on_cluster(site.command("sweep r.toml --on slurm --devices cpu"));
    site.spawn(command.env("SBATCH_GPUS_PER_NODE", "99"))
        .ends_with(0);
    site.orch("sweep r.toml --on slurm --set seed=2")
        .ends_with(0);
    assert_eq!(site.events("threads"), ["1 gpus", "3 gpus some"]);
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn what_slurmstepd_prints_is_in_each_jobs_log() {
    let site = Site::new(Project::new(2, "gate never"), "");
    // Slurm would expand a `%j` in the path of the output.
    let sweep = site.orch("sweep r.toml --on slurm --devices cpu --store 100%j");
    site.await_events("start", 2);
    site.slurm(&format!("scancel {}", site.alive().join(" ")));
    sweep.ends_with(1);
    let jobs = std::fs::read_dir(site.path("100%j/jobs")).unwrap();
    let logs = jobs.map(|job| std::fs::read_to_string(job.unwrap().path().join("slurm.log")));
    let counts = logs.map(|log| log.unwrap().matches("CANCELLED AT").count());
    assert_eq!(Vec::from_iter(counts), [1, 1]);
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_jobs_cpus_and_memory_are_requested_in_place_of_the_defaults() {
    let resources = "[[when]]\nmatch = { seed = 2 }\nresources = { cpus = 3, memory = '200MiB' }";
    let script = "note got $seed $ORCH_THREADS $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE";
    let site = Site::new(Project::with(2, resources, script), "memory = '100M'");
    site.sweep().ends_with(0);
    let mut got = site.events("got");
    got.sort();
    assert_eq!(got, ["1 1 1 100", "2 3 3 200"]);
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_job_that_is_killed_on_request_has_not_reached_its_time_limit() {
    let site = Site::new(Project::new(1, "note ready; gate never"), "");
    let sweep = site.sweep();
    site.await_events("ready", 1);
    // The runner reads the request from the job's folder, so Slurm is not involved.
    site.wrap("scancel", "");
    site.orch("cancel --now").ends_with(0);
    sweep.ends_with(130);
    assert_has(
        &site.orch("status").ends_with(0).stdout,
        &["stopped", "1 pending"],
    );
}
