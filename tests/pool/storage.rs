//! The store's index, format versions, a full disk, and `orch gc`.

use std::fs;
use std::process::Command;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use crate::project::{ORCH, Project, assert_has, fixture, read_tree};

#[test]
fn a_lost_or_damaged_index_is_rebuilt_from_the_files() {
    let project = Project::new(20, "metric x $seed");
    project.run("sweep r.toml", 0);
    fs::remove_file(project.path("r.toml")).unwrap();
    let index = project.path(".orch/index");
    let expected = project.json("results r");
    let mut random = StdRng::seed_from_u64(0);
    for round in 0..16 {
        for (path, mut bytes) in read_tree(&index) {
            let used = bytes.iter().rposition(|&byte| byte != 0).unwrap_or(0);
            match round % 4 {
                0 => bytes.fill_with(|| random.random()),
                1 => bytes.truncate(random.random_range(0..=used)),
                2 if path.ends_with("db") => bytes[random.random_range(0..=used)] ^= 0x10,
                _ => {}
            }
            fs::write(path, bytes).unwrap();
        }
        if round % 4 == 3 {
            fs::remove_dir_all(&index).unwrap();
        }
        let results = project.run("results r --format json", 0);
        assert_eq!(
            (results.stdout.parse().ok(), &*results.stderr),
            (Some(expected.clone()), ""),
            "round {round}"
        );
    }
    project.run("resume r", 0);
    assert_eq!(project.started().len(), 20);
    let rebuilt = fs::read(index.join("db")).unwrap();
    assert!(
        String::from_utf8_lossy(&rebuilt).contains("\"metrics\"") && !index.join("in-use").exists()
    );
}

#[test]
fn a_deleted_job_runs_again_although_the_index_has_its_result() {
    let project = Project::new(2, "metric process $$");
    project.run("sweep r.toml", 0);
    let before = project.values("process");
    fs::remove_dir_all(project.path(&format!(".orch/jobs/{}", project.job(2)))).unwrap();
    project.run("sweep r.toml", 0);
    let after = project.values("process");
    assert!(after["1"] == before["1"] && after["2"] != before["2"]);
}

#[test]
fn a_store_from_a_newer_release_is_refused_untouched() {
    let project = Project::new(1, "");
    project.run("sweep r.toml", 0);
    project.write(".orch/format.json", r#"{"format": 2, "more": true}"#);
    let before = read_tree(&project.path(".orch"));
    for arguments in [
        "sweep r.toml --set seed=2",
        "resume",
        "status",
        "results",
        "gc --yes",
        "cancel",
    ] {
        assert_has(
            &project.run(arguments, 2).stderr,
            &["format 2", "newer release"],
        );
    }
    assert_eq!(read_tree(&project.path(".orch")), before);
}

#[test]
fn a_users_own_folder_is_not_mistaken_for_a_store() {
    let project = Project::new(1, "");
    project.write("site/live/page.html", "mine");
    for arguments in ["sweep r.toml --store site", "gc --yes --store site"] {
        assert_has(&project.run(arguments, 2).stderr, &["is not a store"]);
    }
    assert_eq!(read_tree(&project.path("site")).len(), 1);
}

/// The fixture `format-1` was written by the release that introduced format 1. Never regenerate it.
#[test]
fn a_store_of_format_1_is_read_and_continued_in_another_place() {
    let project = Project::empty();
    assert!(
        project
            .program("cp")
            .arg("-r")
            .arg(fixture("format-1/."))
            .arg(".")
            .status()
            .unwrap()
            .success()
    );
    let results = project.json("results kept --store store");
    assert_eq!(
        results[0]["metrics"]["score"]["values"],
        json!({"1": 10.0, "2": 20.0})
    );
    assert_has(
        &project.run("status --store store", 0).stdout,
        &["2 done, 1 failed", "seed 3 needs mending"],
    );
    let plan = project.json("sweep kept.toml --dry-run --store store");
    assert_eq!(plan["jobs"]["command"], json!({"total": 3, "done": 2}));
    project.write("mended", "");
    assert_eq!(
        project.json("resume --store store")[0]["metrics"]["score"]["mean"],
        20.0
    );
    assert_eq!(project.read("ran"), "3\n");
}

#[test]
#[ignore = "needs user namespaces"]
fn a_full_disk_stops_launches_and_damages_nothing() {
    let private_disk = "mkdir -p disk && mount -t tmpfs -o size=8m tmpfs disk";
    // The third job fills the disk and cannot write its metric, but still exits with 0.
    let script = "[ $seed = 3 ] && [ ! -e filled ] && touch filled && cat /dev/zero > disk/filler; metric x $seed; true";
    let project = Project::new(6, script);
    let in_namespace = |steps: &str| -> Command {
        let mut shell = project.program("unshare");
        shell.args([
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            &format!("{private_disk} && {steps}"),
            ORCH,
        ]);
        shell.env("ORCH_STORE", "disk/store");
        shell
    };
    let probe = in_namespace("true").output();
    assert!(
        probe.is_ok_and(|probe| probe.status.success()),
        "this test needs `unshare --map-root-user --mount`, to mount a small disk"
    );
    let steps = r#"{
        "$0" sweep r.toml --jobs 1 2> filling; echo $? > statuses
        "$0" sweep r.toml --jobs 1 2> full; echo $? >> statuses
        "$0" results --format json > meanwhile
        rm disk/filler; "$0" sweep r.toml --format json; }"#;
    let last = project.spawn(&mut in_namespace(steps)).ends_with(0);
    assert_eq!(project.read("statuses"), "1\n1\n");
    assert_has(
        &project.read("filling"),
        &[
            "no more jobs are started",
            "is full",
            "free some disk space",
        ],
    );
    assert_has(&project.read("full"), &["free some disk space"]);
    assert_has(
        &project.read("meanwhile"),
        &[r#""values":{"1":1.0,"2":2.0}"#],
    );
    assert_has(&last.stdout, &[r#""mean":3.5"#, r#""n":6"#]);
    assert_eq!(project.started(), [1, 2, 3, 3, 4, 5, 6]);
}

#[test]
fn gc_says_what_it_will_delete_and_keeps_results_unless_asked() {
    let script = r#"
        echo weights > "$ORCH_OUT/best"; [ $seed = 2 ] && [ ! -e tried ] && touch tried && exit 1
        echo state > "$ORCH_CHECKPOINTS/last"; metric x $seed"#;
    let project = Project::with(2, "[resources]\nretries = 1", script);
    project.run("sweep r.toml", 0);
    project.run("sweep r.toml --set seed=[2,3]", 0);
    let count = |name: &str| {
        read_tree(&project.path(".orch/jobs"))
            .iter()
            .filter(|(path, _)| path.ends_with(name))
            .count()
    };
    let kept = || [count("result.json"), count("best"), count("last")];

    let listing = project.run("gc", 0);
    assert_has(
        &listing.stdout,
        &[&format!("{}/attempt-1", project.job(2)), "8 B"],
    );
    assert_has(&listing.stderr, &["would delete 1 item"]);
    assert_eq!(kept(), [3, 4, 3]);
    project.run("gc --yes", 0);
    assert_eq!(kept(), [3, 3, 3]);
    project.run("gc --checkpoints --yes", 0);
    assert_eq!(kept(), [3, 3, 0]);
    project.run("gc --forget r --yes", 0);
    assert_eq!(kept(), [2, 2, 0]);
    assert_eq!(project.values("x"), json!({"2": 2.0, "3": 3.0}));
}

#[test]
fn gc_leaves_a_running_sweep_alone() {
    let project = Project::new(
        1,
        r#"touch "$ORCH_CHECKPOINTS/last"; note ready; gate go; test -e "$ORCH_CHECKPOINTS/last""#,
    );
    let sweep = project.start("sweep r.toml");
    project.await_events("ready", 1);
    assert_has(
        &project.run("gc --checkpoints --yes", 0).stderr,
        &["nothing to delete"],
    );
    project.run("gc --forget r --yes", 2);
    project.open_gate("go");
    sweep.ends_with(0);
}
