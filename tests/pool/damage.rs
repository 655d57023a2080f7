//! A damaged file in the store is detected, and can be repaired.

use crate::params::{REPORT_X, project_with_x};
use crate::project::assert_has;

#[test]
fn a_store_works_again_once_its_damaged_format_file_is_deleted() {
    let project = project_with_x("params.x = 1", REPORT_X);
    project.run("sweep r.toml", 0);
    project.write(".orch/format.json", "");
    assert_has(&project.start("sweep r.toml").end().stderr, &["delete it"]);
    std::fs::remove_file(project.path(".orch/format.json")).unwrap();
    project.run("sweep r.toml", 0);
    assert_eq!(project.events("ran").len(), 1);
    assert_has(&project.read(".orch/format.json"), &["format"]);
}

#[test]
fn a_changed_digit_in_a_stored_plan_is_detected_and_repaired_by_the_sweep() {
    let project = project_with_x("matrix.x = [0.125, 0.5]", REPORT_X);
    let table = project.run("sweep r.toml", 0).stdout;
    let mut sweeps = std::fs::read_dir(project.path(".orch/sweeps")).unwrap();
    let plan = sweeps.next().unwrap().unwrap().path().join("plan.json");
    let changed = std::fs::read_to_string(&plan)
        .unwrap()
        .replace("0.125", "0.135");
    std::fs::write(&plan, changed).unwrap();
    let results = project.start("results").end();
    assert_has(&results.stderr, &["plan.json is damaged"]);
    assert_eq!(results.stdout, "");
    assert_eq!(project.run("sweep r.toml", 0).stdout, table);
    assert_eq!(project.run("results", 0).stdout, table);
    assert_eq!(project.events("ran").len(), 2);
}
