//! Sweeps on a cluster that works.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::project::{Project, assert_has, eventually};
use crate::site::Site;
use crate::wandb_server::{Run, Server};

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_sweep_larger_than_an_array_keeps_to_its_window() {
    let project = Project::new(11, "metric score $seed");
    let site = Site::new(project, "max_queued = 6");
    assert_has(
        &site.slurm("scontrol show config").replace(' ', ""),
        &["MaxArraySize=4\n"],
    );
    site.configure("max_queued = 6\nflags = ['--hold']");
    let sweep = site.sweep();
    site.await_status("6 pending in Slurm: JobHeld");
    assert_eq!(site.alive().len(), 6);
    site.orch("cancel").ends_with(0);
    assert_has(
        &sweep.ends_with(130).stderr,
        &["submitted 4 jobs", "submitted 2 jobs", "JobHeld"],
    );

    site.configure("max_queued = 6");
    site.sweep().ends_with(0);
    assert_eq!(site.started(), (1..=11).collect::<Vec<_>>());
    assert_eq!(
        site.json("results")[0]["metrics"]["score"]["mean"],
        json!(6.0)
    );
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_job_gets_its_words_its_setup_and_its_gpu() {
    let project = Project::empty();
    let text = r#"a b 'c' "d" %j %% $(touch x) `id` \n"#;
    let run =
        r#"["sh", "-c", 'printf "%s|%s|%s" "$0" "$SITE" "$CUDA_VISIBLE_DEVICES"', "{{text}}"]"#;
    project.write(
        "r.toml",
        &format!("[command]\nrun = {run}\ninputs = []\n[params]\ntext = '''{text}'''\n"),
    );
    let settings = "gpu_type = 'fake'\ntime = '1:00:00'\nsetup = ['export SITE=north', 'cd /']";
    let site = Site::new(project, settings);
    let orch = |arguments| {
        let mut command = site.on_cluster(site.command(arguments));
        site.spawn(command.arg("--store").arg(text)).ends_with(0)
    };
    orch("sweep r.toml --on slurm");
    let log = orch("logs").stdout;
    assert!(
        [0, 1]
            .map(|gpu| format!("{text}|north|{gpu}"))
            .contains(&log),
        "{log}"
    );
    assert!(!site.path("x").exists());
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn jobs_outlive_their_coordinator_and_none_runs_twice() {
    let project = Project::new(4, "gate go$seed; metric score $seed");
    let site = Site::new(project, "max_queued = 3");
    let sweep = site.sweep();
    site.await_events("start", 3);
    sweep.kill();
    site.open_gate("go1");
    site.await_status("1 done, 2 running");
    assert_has(
        &site.orch("status").ends_with(0).stdout,
        &["finishing", "Slurm job"],
    );
    assert_has(
        &site.orch("sweep r.toml").ends_with(2).stderr,
        &["Slurm has 2 jobs", "--on slurm"],
    );

    // Logging out leaves the jobs running, too.
    let sweep = site.orch("resume");
    site.await_events("start", 4);
    sweep.signal(Signal::SIGHUP);
    assert_has(&sweep.ends_with(130).stderr, &["go on"]);
    assert_eq!(site.tasks("R").len(), 3);

    let sweep = site.sweep();
    sweep.await_text("3 jobs to run");
    for gate in ["go2", "go3", "go4"] {
        site.open_gate(gate);
    }
    sweep.ends_with(0);
    assert_eq!(site.started(), [1, 2, 3, 4]);
    assert_eq!(site.tasks("all").len(), 4);
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_cancelled_job_is_no_success_though_it_exits_with_0() {
    let project = Project::new(4, "trap 'note saved; exit 0' TERM; note ready; gate go");
    let site = Site::new(project, "");
    let sweep = site.sweep();
    site.await_events("ready", 4);
    site.slurm(&format!("scancel {}", site.alive()[0]));
    sweep.await_text("stopped");
    let status = site.json("status");
    let running = status["jobs"]
        .as_array()
        .unwrap()
        .iter()
        .find(|job| job["state"] == "running");
    site.orch(&format!(
        "cancel {}",
        running.unwrap()["id"].as_str().unwrap()
    ))
    .ends_with(0);
    assert_eq!(site.alive().len(), 2);
    sweep.kill();
    assert_has(&site.orch("cancel").ends_with(0).stderr, &["is cancelled"]);
    assert!(site.alive().is_empty());
    assert_eq!((site.events("saved").len(), site.started().len()), (4, 4));
    assert_has(
        &site.orch("status").ends_with(0).stdout,
        &["stopped", "4 pending"],
    );
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_copy_of_the_store_continues_elsewhere() {
    let project = Project::new(3, "[ $seed = 1 ] || gate go$seed; metric score $seed");
    let site = Site::new(project, "");
    let sweep = site.start("sweep r.toml --jobs 1");
    site.await_status("1 done");
    sweep.signal(Signal::SIGINT);
    sweep.ends_with(130);
    let copy = |to: &str| {
        assert!(
            site.program("cp")
                .args(["-a", ".orch", to])
                .status()
                .unwrap()
                .success()
        )
    };

    site.open_gate("go2");
    let sweep = site.sweep();
    sweep.await_text("[2/3] done");
    eventually("the last job runs", || site.tasks("R").len() == 1);
    copy("copy");
    sweep.signal(Signal::SIGINT);
    sweep.ends_with(130);
    assert!(site.alive().is_empty());

    // The copy was taken while Slurm had a job, and is continued where there is no Slurm.
    site.open_gate("go3");
    assert_has(
        &site.run("sweep r.toml --store copy", 0).stderr,
        &["1 job to run, 2 done before"],
    );
}

#[test]
#[ignore = "needs tests/slurm/cluster"]
fn a_search_runs_its_rounds_and_reaches_wandb_while_it_does() {
    let project = Project::new(1, "metric score $2; gate go");
    let recipe = r#"
        command = { run = ["sh", "job.sh", "{{seed}}", "{{x}}"], inputs = ["job.sh"] }
        matrix = { seed = [1, 2] }
        select = [{ search = { x = [5, 3] }, seeds = [1], metric = "score" }]"#;
    project.write("r.toml", recipe);
    let site = Site::new(project, "");
    let server = Server::start();
    let mut command =
        site.on_cluster(site.command("sweep r.toml --on slurm --devices cpu --wandb p"));
    let sweep = site.spawn(server.direct(&mut command));
    eventually("both trials' first rows have arrived", || {
        server
            .runs()
            .iter()
            .filter(|run| run.history.len() == 1)
            .count()
            == 2
    });
    site.open_gate("go");
    assert_has(&sweep.ends_with(0).stdout, &["chose x=5"]);
    assert_eq!(
        (site.started(), site.tasks("all").len()),
        (vec![1, 1, 2], 3)
    );
    let sent = |run: &Run| json!([run.summary["score"], run.history.len(), run.exit_code]);
    assert_eq!(
        Value::from_iter(server.runs().iter().map(sent)),
        json!([[3.0, 1, 0], [5.0, 1, 0], [5.0, 1, 0], [5.0, 1, 0]])
    );
}
