//! Sharing GPUs, cores and memory among jobs and sweeps, with a fake NVML.

use std::collections::BTreeSet;

use crate::project::{Project, assert_has};

/// The distinct values of `CUDA_VISIBLE_DEVICES` that jobs have started with.
fn gpus_used(project: &Project) -> BTreeSet<String> {
    project
        .events("start")
        .iter()
        .map(|line| line.split_once(' ').unwrap_or_default().1.to_owned())
        .collect()
}

fn set(gpus: &[&str]) -> BTreeSet<String> {
    gpus.iter().map(ToString::to_string).collect()
}

#[test]
fn jobs_get_the_inherited_gpus_only() {
    let project = Project::new(4, "note uuid $CUDA_VISIBLE_DEVICES $ORCH_GPU_UUIDS").gpus(4);
    let sweep = |flags: &str, visible: &str| {
        project.spawn(
            project
                .command(&format!("sweep r.toml {flags}"))
                .env("CUDA_VISIBLE_DEVICES", visible),
        )
    };
    assert_has(
        &sweep("--devices 0", "3,1").ends_with(2).stderr,
        &["`0`", "CUDA_VISIBLE_DEVICES=3,1"],
    );
    sweep("", "3,GPU-fake-1").ends_with(0);
    assert_eq!(
        BTreeSet::from_iter(project.events("uuid")),
        set(&["1 GPU-fake-1", "3 GPU-fake-3"])
    );
    sweep("--set seed=5", "").ends_with(0);
    project.run("sweep r.toml --set seed=6 --devices cpu", 0);
    assert_eq!(project.events("uuid")[4..], ["", ""]);
}

#[test]
fn a_program_gets_numbers_in_the_order_of_the_bus_or_else_uuids() {
    for (buses, expected) in [
        (["1", "2"], "1 PCI_BUS_ID"),
        (["2", "1"], "GPU-fake-1 FASTEST_FIRST"),
    ] {
        let script = "note given $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER";
        let project = Project::new(1, script).gpus(2);
        project.write("nvml/bus-0", buses[0]);
        project.write("nvml/bus-1", buses[1]);
        let mut sweep = project.command("sweep r.toml --devices 1");
        sweep.env("CUDA_DEVICE_ORDER", "FASTEST_FIRST");
        project.spawn(&mut sweep).ends_with(0);
        assert_eq!(project.events("given"), [expected]);
    }
}

#[test]
fn resume_keeps_to_the_gpus_that_were_chosen() {
    let project = Project::new(3, "test -e mended").gpus(3);
    project.run("sweep r.toml --devices 2", 1);
    project.write("mended", "");
    project.run("resume", 0);
    assert_eq!(
        (project.started().len(), gpus_used(&project)),
        (6, set(&["2"]))
    );
}

#[test]
fn a_job_can_have_several_gpus_but_not_more_than_there_are() {
    let project = Project::with(2, "[resources]\ngpus = 2", "note end").gpus(3);
    assert_has(
        &project.run("sweep r.toml --devices 1", 2).stderr,
        &["needs 2 GPUs"],
    );
    project.run("sweep r.toml", 0);
    assert_eq!(
        (gpus_used(&project), project.max_concurrency()),
        (set(&["0,1"]), 1)
    );
    let greedy = Project::with(1, "[resources]\ngpu_memory = \"40GiB\"", "").gpus(1);
    assert_has(&greedy.run("sweep r.toml", 2).stderr, &["40.0 GiB"]);
}

#[test]
fn a_gpu_that_another_program_fills_is_waited_for() {
    let project = Project::new(1, "").gpus(1);
    project.write("nvml/GPU-fake-0.0", "20480");
    let sweep = project.start("sweep r.toml");
    project.await_status("1 waiting for a GPU with room");
    assert_has(
        &project.run("status", 0).stdout,
        &["other processes use 20.0 GiB"],
    );
    assert!(project.started().is_empty());
    // As much as a desktop uses does not block the job.
    project.write("nvml/GPU-fake-0.0", "600");
    sweep.ends_with(0);
}

#[test]
fn a_gpu_in_exclusive_process_mode_takes_one_job_and_a_prohibited_one_none() {
    let resources = "[resources]\ngpu_memory = \"1GiB\"";
    let project = Project::with(3, resources, "sleep 0.1; note end").gpus(2);
    project.write("nvml/mode-0", "3");
    project.write("nvml/mode-1", "2");
    project.write("nvml/GPU-fake-0.0", "300");
    let sweep = project.start("sweep r.toml");
    project.await_status("another process has it in exclusive-process mode");
    assert!(project.started().is_empty());
    std::fs::remove_file(project.path("nvml/GPU-fake-0.0")).unwrap();
    assert_has(&sweep.ends_with(0).stderr, &["GPU 1 is left out"]);
    assert_eq!(
        (gpus_used(&project), project.max_concurrency()),
        (set(&["0"]), 1)
    );
}

#[test]
fn two_sweeps_in_one_store_run_each_job_once() {
    for gpus in [0, 3] {
        let project = Project::new(12, "gate go; sleep 0.02; metric x $seed").gpus(gpus);
        let sweeps = ["", "--set seed=[1,2,3,4,5,6,13]", ""]
            .map(|set| project.start(&format!("sweep r.toml --jobs 2 {set}")));
        project.await_events("start", 3);
        project.open_gate("go");
        let tables = sweeps.map(|sweep| sweep.ends_with(0).stdout);
        assert_eq!(project.started(), Vec::from_iter(1..=13));
        assert_has(&tables[0], &["12  6.500"]);
        assert_eq!(tables[0], tables[2]);
    }
}

#[test]
fn a_failure_in_one_sweep_is_not_repeated_by_another_that_waited_for_it() {
    let project = Project::new(1, "gate go; exit 3");
    let first = project.start("sweep r.toml");
    project.await_events("start", 1);
    let second = project.start("sweep r.toml");
    second.await_text("another sweep");
    project.open_gate("go");
    for sweep in [first, second] {
        assert_has(&sweep.ends_with(1).stderr, &["exit status 3"]);
    }
    assert_eq!(project.started(), [1]);
}

#[test]
fn sweeps_in_two_stores_never_overfill_a_gpu_that_still_reads_empty() {
    for (resources, fitting) in [("gpu_memory = \"10GiB\"", 2), ("", 1)] {
        let project = Project::with(
            4,
            &format!("[resources]\n{resources}"),
            "gate go; sleep 0.05; note end",
        )
        .gpus(1);
        let sweeps =
            ["a", "b"].map(|store| project.start(&format!("sweep r.toml --store {store}")));
        project.await_events("start", fitting);
        project.open_gate("go");
        for sweep in sweeps {
            sweep.ends_with(0);
        }
        assert_eq!(
            (project.started().len(), project.max_concurrency()),
            (8, fitting)
        );
    }
}

#[test]
fn declared_memory_shares_what_another_program_leaves_and_is_not_counted_twice() {
    let project = Project::with(
        4,
        "[resources]\ngpu_memory = \"6GiB\"",
        "hold 6000; gate go$seed; note end",
    )
    .gpus(1);
    project.write("nvml/GPU-fake-0.0", "5000");
    let sweep = project.start("sweep r.toml");
    project.await_events("start", 3);
    project.await_status("18.0 GiB reserved; other processes use 4.9 GiB");
    project.open_gate("go1");
    project.await_events("start", 4);
    for gate in ["go2", "go3", "go4"] {
        project.open_gate(gate);
    }
    sweep.ends_with(0);
    assert_eq!(project.max_concurrency(), 3);
}

#[test]
fn small_jobs_share_a_gpu_once_one_has_been_measured() {
    let project = Project::new(
        6,
        "hold 5000; if [ $seed = 1 ]; then sleep 1.5; else gate go; fi; note end",
    )
    .gpus(1);
    let sweep = project.start("sweep r.toml");
    project.await_events("start", 4);
    project.open_gate("go");
    sweep.ends_with(0);
    assert!(project.read("events").starts_with("start 1 0\nend\n"));
    assert_eq!(project.max_concurrency(), 3);
    assert_has(
        &project.run(&format!("show {}", project.job(1)), 0).stdout,
        &["4.9 GiB"],
    );
}

#[test]
fn a_job_that_runs_out_of_memory_gets_the_gpu_to_itself() {
    let script = r#"
        touch running.$seed; gate go; sleep 0.1
        others=$(ls running.* | wc -l); rm running.$seed
        if [ $seed = 1 ] && [ ! -e tried ]; then touch tried; echo "RuntimeError: CUDA out of memory."; exit 1; fi
        metric beside $((others - 1))"#;
    let project = Project::with(6, "[resources]\ngpu_memory = \"8GiB\"", script).gpus(1);
    let sweep = project.start("sweep r.toml");
    project.await_events("start", 3);
    project.open_gate("go");
    assert_has(
        &sweep.ends_with(0).stderr,
        &["out of memory", "with a GPU to itself"],
    );
    assert_eq!(project.started(), [1, 1, 2, 3, 4, 5, 6]);
    assert_eq!(project.values("beside")["1"], 0.0);

    let too_large = Project::with(
        1,
        "[resources]\ngpu_memory = \"8GiB\"",
        "echo out of memory; exit 1",
    )
    .gpus(1);
    too_large.run("sweep r.toml", 1);
    assert_eq!(too_large.started(), [1, 1]);
}

#[test]
fn a_gpu_on_which_every_job_dies_is_quarantined() {
    let project = Project::new(12, "[ $gpu = 0 ] && exit 1; gate go; metric x $seed").gpus(2);
    let sweep = project.start("sweep r.toml");
    project.await_status("set aside");
    project.open_gate("go");
    assert_has(&sweep.ends_with(0).stderr, &["GPU 0 is set aside"]);
    assert_eq!(project.json("results")[0]["n"], 12);
    assert_eq!(
        project
            .events("start")
            .iter()
            .filter(|line| line.ends_with(" 0"))
            .count(),
        3
    );
}

#[test]
fn a_recipe_that_fails_everywhere_stops_early() {
    for gpus in [0, 2] {
        let project = Project::new(500, "echo no module named torch; exit 1").gpus(gpus);
        assert_has(
            &project.run("sweep r.toml --jobs 2", 1).stderr,
            &["stopped early", "no module named torch"],
        );
        assert!(project.started().len() <= 16, "{:?}", project.started());
    }
}

#[test]
fn gpus_are_added_and_taken_out_during_a_sweep() {
    let project = Project::new(4, "gate go; note finished $seed $gpu").gpus(3);
    let sweep = project.start("sweep r.toml --devices 0");
    project.await_events("start", 1);
    project.run("devices add 1,2", 0);
    project.await_events("start", 3);
    assert_has(&project.run("devices add 7", 2).stderr, &["`7`"]);
    project.run("devices remove 0", 0);
    assert_has(
        &project.run("devices remove 1 --now", 0).stdout,
        &["not in the pool"],
    );
    sweep.await_text("stopped");
    project.open_gate("go");
    sweep.ends_with(0);
    assert_eq!(
        BTreeSet::from_iter(project.events("finished")),
        set(&["1 0", "2 2", "3 2", "4 2"])
    );
}

#[test]
fn long_jobs_start_first_and_their_times_give_the_time_left() {
    let script = r#"
        size=$(grep -o 'short\|long' "$ORCH_PARAMS"); note size $size
        if [ $seed != 1 ]; then gate go; elif [ $size = long ]; then sleep 1; fi"#;
    let project = Project::with(1, "size = [\"short\", \"long\"]", script).gpus(1);
    project.run("sweep r.toml", 0);
    let sweep = project.start("sweep r.toml --set seed+=[2,3,4]");
    project.await_status(" left");
    project.open_gate("go");
    sweep.ends_with(0);
    assert_eq!(
        project.events("size")[2..],
        ["long", "long", "long", "short", "short", "short"]
    );
}

#[test]
fn a_faulty_gpu_is_found_under_jobs_with_two_gpus() {
    let script = "case $gpu in *3*) exit 1;; esac; sleep 0.3; metric x $seed";
    let project = Project::with(12, "[resources]\ngpus = 2", script).gpus(4);
    let stderr = project.run("sweep r.toml", 0).stderr;
    assert_has(&stderr, &["GPU 3 is set aside"]);
    assert_eq!(stderr.matches("is set aside").count(), 1, "{stderr}");
    assert_eq!(project.json("results")[0]["n"], 12);
}

#[test]
fn a_large_job_gets_its_turn_against_another_sweep() {
    let script = "[ $seed = 0 ] && touch done; [ -e done ] || sleep 0.$((5 + seed % 5))";
    let project = Project::new(100, script).gpus(3);
    let small = project.start("sweep r.toml");
    project.await_events("start", 3);
    let recipe = project.read("r.toml") + "\n[resources]\ngpus = 3\n";
    project.write("large.toml", &recipe);
    project.run("sweep large.toml --set seed=0 --store other", 0);
    small.ends_with(0);
    let starts = project.events("start");
    let position = starts.iter().position(|line| line == "0 0,1,2").unwrap();
    assert!(position < 50, "the large job started as number {position}");
}

#[test]
fn a_gpu_that_stops_answering_is_named_and_used_again_when_it_recovers() {
    let script = "if [ $seed = 1 ]; then echo 1 > nvml/lost-0; fi";
    let project = Project::new(3, script).gpus(1);
    let sweep = project.start("sweep r.toml");
    sweep.await_text("cannot start: it needs 1 GPU, and the pool has 0; GPU 0 does not answer");
    project.write("nvml/lost-0", "0");
    assert_has(&sweep.ends_with(0).stderr, &["GPU 0 answers again"]);
}

#[test]
fn a_gpu_that_hangs_does_not_stop_the_jobs_on_another() {
    let project = Project::new(2, "echo 2 > nvml/lost-1").gpus(2);
    let output = project.run("sweep r.toml --devices 0", 0);
    assert!(!output.stderr.contains("GPU 0 does not answer"));
}

#[test]
fn a_sweep_can_be_cancelled_while_nvml_hangs() {
    let script = "echo 2 > nvml/lost-0; sleep 1; note hung; gate never";
    let project = Project::new(2, script).gpus(1);
    let sweep = project.start("sweep r.toml");
    project.await_events("hung", 1);
    project.run("cancel", 0);
    assert_has(&sweep.end().stderr, &["stopped"]);
}

#[test]
fn declared_cores_and_memory_are_never_exceeded() {
    let cores = std::thread::available_parallelism().unwrap().get();
    let script = "note threads $ORCH_THREADS $OMP_NUM_THREADS; sleep 0.1; note end";
    let project = Project::with(3, &format!("[resources]\ncpus = {cores}"), script);
    project.run("sweep r.toml --jobs 3", 0);
    assert_eq!(project.max_concurrency(), 1);
    assert_eq!(
        project.events("threads"),
        vec![format!("{cores} {cores}"); 3]
    );

    for (resources, message) in [
        ("cpus = 100000", "needs 100000 cores"),
        ("memory = \"1000TiB\"", "of `memory`"),
    ] {
        let project = Project::with(1, &format!("[resources]\n{resources}"), "");
        assert_has(&project.run("sweep r.toml", 2).stderr, &[message]);
        assert!(project.started().is_empty());
    }
}

#[test]
fn a_job_that_is_killed_beside_others_is_tried_alone() {
    let script = "mkdir ram 2>/dev/null || { touch killed; kill -9 $$; }; gate killed; rmdir ram";
    let project = Project::new(4, script);
    assert_has(
        &project.run("sweep r.toml --jobs 2", 0).stderr,
        &["again alone"],
    );
}

#[test]
fn a_program_on_a_gpu_that_it_was_not_given_is_named() {
    for status in [0, 1] {
        let script = format!("echo 900 > nvml/GPU-fake-0.$$; sleep 2; metric x 1; exit {status}");
        let project = Project::new(1, &script).gpus(2);
        let output = project.run("sweep r.toml --devices 1", status);
        let expected = ["used GPU 0, which it was not given"];
        assert_has(&(output.stderr + &output.stdout), &expected);
    }
}
