//! Store maintenance: checksums, `orch gc`, git, a clock that is set back, and the limits of NFS,
//! quotas and gVisor.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::project::{Project, assert_has, fixture, read_tree};

fn job_folder(project: &Project, seed: usize) -> PathBuf {
    project.path(&format!(".orch/jobs/{}", project.job(seed)))
}

/// An `orch` command whose system calls are altered by `fake_system.c` to behave as on `system`.
fn on_fake_system(project: &Project, system: &str, arguments: &str) -> Command {
    // LD_PRELOAD splits at spaces, which the project's path has.
    let library = "./fake_system.so";
    if !project.path(library).exists() {
        let mut compiler = project.program("cc");
        compiler.args(["-shared", "-fPIC", "-o", library]);
        compiler.arg(fixture("fake_system.c")).arg("-ldl");
        project.spawn(&mut compiler).ends_with(0);
    }
    let mut command = project.command(arguments);
    command
        .env("LD_PRELOAD", library)
        .env("FAKE_SYSTEM", system);
    command
}

#[test]
fn show_names_a_changed_or_deleted_output_file_whatever_its_name() {
    let script = r#"cd "$ORCH_OUT"; for name in 'caf\350' 'caf\351' 'caf%%E8'; do echo 1 > "$(printf $name)"; done"#;
    let project = Project::new(1, script);
    project.run("sweep r.toml", 0);
    let show = format!("show {}", project.job(1));
    for name in [&b"caf\xe8"[..], b"caf\xe9", b"caf%E8"] {
        let path = job_folder(&project, 1).join("attempt-1");
        let path = path.join(OsStr::from_bytes(name));
        assert_eq!(project.run(&show, 0).stderr, "");
        fs::write(&path, "2\n").unwrap();
        assert_has(&project.run(&show, 0).stderr, &["damaged or changed"]);
        fs::remove_file(&path).unwrap();
        assert_has(&project.run(&show, 0).stderr, &["has been deleted"]);
        fs::write(&path, "1\n").unwrap();
    }
}

#[test]
fn a_changed_digit_in_a_result_is_noticed() {
    let project = Project::new(1, "metric x 0.125");
    project.run("sweep r.toml", 0);
    let file = format!(".orch/jobs/{}/result.json", project.job(1));
    project.write(&file, &project.read(&file).replace("0.125", "0.925"));
    assert_has(
        &project.run("results", 1).stderr,
        &["result.json is damaged: its metrics have changed"],
    );
}

#[test]
fn gc_frees_large_logs_and_replaced_output() {
    let script = r#"
        [ $seed = 2 ] && touch "$ORCH_CHECKPOINTS/last"
        [ -e mended ] && [ $seed != 3 ] && exit
        echo junk > "$ORCH_OUT/junk"; yes warning | head -c 100000; exit 1"#;
    let project = Project::new(3, script);
    project.run("sweep r.toml", 1);
    project.write("mended", "");
    project.run("sweep r.toml", 1);
    let exists_by_seed =
        |name: &str| [1, 2, 3].map(|seed| job_folder(&project, seed).join(name).exists());
    project.run("gc --yes", 0);
    // Seed 2's first attempt is part of its result, and seed 3 has no result yet.
    assert_eq!(exists_by_seed("attempt-1.log"), [false, true, true]);
    project.run("gc --checkpoints --yes", 0);
    assert_eq!(exists_by_seed("attempt-1.log"), [false; 3]);
    assert_eq!(exists_by_seed("attempt-1/junk"), [false, true, true]);
}

#[test]
fn gc_keeps_a_model_that_an_earlier_release_left_behind() {
    let script = r#"[ -e tried ] && exit; touch tried; echo weights > "$ORCH_OUT/best"; exit 1"#;
    let project = Project::with(1, "[resources]\nretries = 1", script);
    project.run("sweep r.toml", 0);
    // Imitate release 0.1.0, which did not record whether an attempt resumed, and gave each attempt
    // an empty folder.
    let job = job_folder(&project, 1);
    for record in ["attempt-1.json", "attempt-2.json", "result.json"] {
        let text = fs::read_to_string(job.join(record)).unwrap();
        fs::write(job.join(record), text.replace(r#","start":"fresh""#, "")).unwrap();
    }
    project.run("gc --checkpoints --yes", 0);
    assert!(job.join("attempt-1/best").exists());
    fs::write(job.join("attempt-2/best"), "better").unwrap();
    project.run("gc --yes", 0);
    assert!(!job.join("attempt-1").exists());
}

#[test]
fn forgetting_a_search_deletes_the_jobs_of_a_former_winner() {
    let project = Project::new(
        1,
        "[ $2 = 5 ] && [ ! -e mended ] && exit 1; metric score $2",
    );
    let recipe = r#"
        command = { run = ["sh", "job.sh", "{{seed}}", "{{x}}"], inputs = ["job.sh"] }
        matrix = { seed = [1, 2] }
        select = [{ search = { x = [5, 3] }, seeds = [1], metric = "score" }]"#;
    project.write("r.toml", recipe);
    assert_has(&project.start("sweep r.toml").end().stdout, &["chose x=3"]);
    project.write("mended", "");
    assert_has(&project.run("sweep r.toml", 0).stdout, &["chose x=5"]);
    let jobs = || fs::read_dir(project.path(".orch/jobs")).unwrap().count();
    project.run("gc --yes", 0);
    assert_eq!(jobs(), 4);
    project.run("gc --forget r --yes", 0);
    assert_eq!(jobs(), 0);
}

#[test]
fn unreadable_output_neither_stops_a_sweep_nor_blocks_gc() {
    let script = r#"
        mkdir "$ORCH_OUT/private"; touch "$ORCH_OUT/private/model" "$ORCH_OUT/key"
        chmod 0 "$ORCH_OUT/private" "$ORCH_OUT/key"; [ $seed = 2 ] && chmod 0 "$ORCH_OUT"; metric x $seed"#;
    let project = Project::new(2, script);
    let run = |arguments: &str| {
        let mut command = project.command(arguments);
        let drop_privileges = || {
            // Without CAP_DAC_OVERRIDE (1) and CAP_DAC_READ_SEARCH (2), root obeys permissions too.
            for capability in [1, 2] {
                // SAFETY: the call takes no pointer. It fails for other users, who lack them anyway.
                unsafe { nix::libc::prctl(nix::libc::PR_CAPBSET_DROP, capability, 0, 0, 0) };
            }
            Ok(())
        };
        // SAFETY: `prctl` may be called between fork and exec.
        unsafe { command.pre_exec(drop_privileges) };
        project.spawn(&mut command).ends_with(0)
    };
    run("sweep r.toml");
    assert_eq!(project.values("x"), json!({"1": 1.0, "2": 2.0}));
    run("gc --forget r --yes");
    assert_eq!(read_tree(&project.path(".orch/jobs")), []);
}

#[test]
fn git_leaves_out_a_new_store_and_an_old_one() {
    let project = Project::new(1, "metric x 1");
    let git = |arguments: &str| {
        let mut git = project.program("git");
        project
            .spawn(git.args(arguments.split(' ')))
            .ends_with(0)
            .stdout
    };
    git("init");
    project.write("shared/notes.txt", "mine");
    project.run("sweep r.toml", 0);
    project.run("sweep r.toml --store shared", 0);
    let untracked = || git("ls-files --others --exclude-standard .orch shared");
    assert_eq!(untracked(), "shared/notes.txt\n");
    fs::remove_file(project.path(".orch/.gitignore")).unwrap();
    project.run("status", 0);
    assert_eq!(untracked(), "shared/notes.txt\n");
}

#[test]
fn the_latest_sweep_is_found_after_the_clock_is_set_back() {
    let project = Project::new(1, "metric x 1");
    project.run("sweep r.toml", 0);
    let sweeps = read_tree(&project.path(".orch/sweeps"));
    let is_record = |(path, _): &&(PathBuf, _)| path.ends_with("sweep.json");
    let (path, bytes) = sweeps.iter().find(is_record).unwrap();
    let mut record: Value = serde_json::from_slice(bytes).unwrap();
    record["started"] = json!(record["started"].as_f64().unwrap() + 3600.0);
    fs::write(path, record.to_string()).unwrap();
    project.write("job.sh", &project.read("job.sh").replace("x 1", "x 2"));
    project.run("sweep r.toml", 0);
    for command in ["results", "results r", "results r.toml"] {
        assert_eq!(project.json(command)[0]["metrics"]["x"]["mean"], 2.0);
    }
}

#[test]
fn many_output_files_are_synced_at_once() {
    let project = Project::new(1, r#"cd "$ORCH_OUT"; seq 300 | split -l1 -a3"#);
    let mut sweep = on_fake_system(&project, "counting", "sweep r.toml");
    project.spawn(&mut sweep).ends_with(0);
    let syncs = project.read("syncs");
    assert_eq!(syncs.matches("syncfs").count(), 1);
    assert!(syncs.lines().count() < 50, "{syncs}");
}

#[test]
fn jobs_run_where_their_processes_cannot_be_tagged() {
    let project = Project::new(1, "metric x 1");
    let mut sweep = on_fake_system(&project, "gvisor", "sweep r.toml");
    project.spawn(&mut sweep).ends_with(0);
    assert_eq!(project.values("x"), json!({"1": 1.0}));
}

#[test]
fn the_index_is_used_under_the_locking_rules_of_nfs() {
    let project = Project::new(1, "metric x 1");
    project.run("sweep r.toml", 0);
    let mut sweep = on_fake_system(&project, "nfs", "sweep r.toml --set seed=2");
    project.spawn(&mut sweep).ends_with(0);
    let index = fs::read(project.path(".orch/index/db")).unwrap();
    // `project.job` runs orch without the NFS rules, so it is called only after the index has been
    // read.
    assert!(String::from_utf8_lossy(&index).contains(&project.job(2)));
}

#[test]
fn an_exhausted_quota_counts_as_a_full_disk() {
    let script =
        "[ $seed = 2 ] && [ ! -e filled ] && touch filled over-quota && exit; metric x $seed";
    let project = Project::new(3, script);
    let sweep = |status| {
        let mut sweep = on_fake_system(&project, "quota", "sweep r.toml --jobs 1");
        project.spawn(&mut sweep).ends_with(status).stderr
    };
    for _ in 0..2 {
        assert_has(&sweep(1), &["quota exceeded", "free some disk space"]);
        assert_eq!(project.started(), [1, 2]);
    }
    fs::remove_file(project.path("over-quota")).unwrap();
    sweep(0);
    assert_eq!(project.values("x"), json!({"1": 1.0, "2": 2.0, "3": 3.0}));
}

#[test]
fn a_failure_that_only_mentions_memory_is_not_out_of_memory() {
    let script = "echo 'CUDA out of memory, halving the batch'; echo 'KeyError: lr'; exit 1";
    let project = Project::with(1, "[resources]\ngpu_memory = \"8GiB\"", script).gpus(1);
    assert_has(
        &project.run("sweep r.toml", 1).stderr,
        &["seed=1: exit status 1"],
    );
    assert_eq!(project.started(), [1]);
}
