//! The official W&B client's settings, and users' programs that call that client themselves.

use crate::project::{Project, assert_has, require_program};
use crate::wandb::{THREE_STEPS, run, start};
use crate::wandb_server::Server;

const DISABLED: &str = "[default]\nmode = disabled\n";

#[test]
fn every_way_of_turning_wandb_off_stops_the_upload() {
    let no_file = ("none", "");
    let no_variable = ("X", "");
    for ((file, text), variable) in [
        (("wandb/settings", DISABLED), no_variable),
        ((".wandb/settings", DISABLED), no_variable),
        (("home/.config/wandb/settings", DISABLED), no_variable),
        (("c/settings", DISABLED), ("WANDB_CONFIG_DIR", "c")),
        (("home/d/wandb/settings", DISABLED), ("WANDB_DIR", "~/d")),
        (("wandb/settings", DISABLED), ("WANDB_DIR", "d")),
        (("wandb/settings", "[default]\nmode = offline"), no_variable),
        (
            ("wandb/settings", "[default]\ndisabled = true"),
            no_variable,
        ),
        (
            ("wandb/settings", "\u{feff}[default]\r\nMode: disabled\r\n"),
            ("WANDB_MODE", ""),
        ),
        (no_file, ("WANDB_DISABLED", "true")),
        (no_file, ("WANDB_MODE", "dryrun")),
    ] {
        let project = Project::new(1, "note mode $WANDB_MODE");
        let server = Server::start();
        project.write(file, text);
        let sweep = start(&project, &server, "sweep r.toml --wandb p", &[variable]).ends_with(0);
        assert_has(&sweep.stderr, &["nothing is uploaded"]);
        assert_eq!(server.state().requests, 0, "{file} with {variable:?}");
        assert!(["disabled", "offline"].contains(&&*project.events("mode")[0]));
    }
}

#[test]
#[ignore = "needs wandb"]
fn the_official_commands_turn_the_upload_off_and_on() {
    require_program("wandb");
    let project = Project::new(1, THREE_STEPS);
    let server = Server::start();
    let official = |subcommand| {
        let mut command = project.program("wandb");
        project
            .spawn(server.direct(command.arg(subcommand)))
            .ends_with(0);
    };
    official("disabled");
    // The recipe's folder counts, wherever orch is started.
    project.write("other/empty", "");
    let mut sweep = project.command("sweep ../r.toml --store ../.orch --wandb p");
    let sweep = server.direct(&mut sweep).current_dir(project.path("other"));
    project.spawn(sweep).ends_with(0);
    let sync = start(&project, &server, "wandb sync", &[]).ends_with(2);
    assert_has(&sync.stderr, &["wandb/settings", "`disabled`"]);
    assert!(server.runs().is_empty());
    official("enabled");
    run(&project, &server, "wandb sync");
    assert_eq!(server.runs().len(), 1);
}

#[test]
fn a_variable_overrides_a_file_and_a_wrong_mode_is_refused() {
    let project = Project::new(1, THREE_STEPS);
    let server = Server::start();
    project.write("wandb/settings", "[default]\nmode = of");
    let error = start(&project, &server, "sweep r.toml --wandb p", &[]).ends_with(2);
    assert_has(&error.stderr, &["wandb/settings", "not `of`"]);
    project.write("wandb/settings", DISABLED);
    let online = [("WANDB_MODE", "online")];
    start(&project, &server, "sweep r.toml --wandb p", &online).ends_with(0);
    assert_eq!(server.runs().len(), 1);
}

#[test]
fn the_saved_entity_is_used_without_duplicating_its_runs() {
    let project = Project::new(1, THREE_STEPS);
    let server = Server::start();
    run(&project, &server, "sweep r.toml --wandb p");
    project.write("wandb/settings", "[default]\nentity = lab");
    run(&project, &server, "wandb sync");
    assert_eq!(server.runs().len(), 1);
    project.write("wandb/settings", "[default]\nentity = team");
    run(&project, &server, "wandb sync");
    assert!(
        server
            .runs()
            .iter()
            .any(|run| run.metadata["entity"] == "team")
    );
}

#[test]
fn a_programs_own_run_joins_the_group_and_continues_with_its_checkpoint() {
    let script = r#"
        note run "$WANDB_RUN_ID|$WANDB_RESUME|$WANDB_PROJECT|$WANDB_RUN_GROUP"
        [ -e "$ORCH_CHECKPOINTS/at" ] && exit
        [ -e saves ] && touch "$ORCH_CHECKPOINTS/at"; exit 1"#;
    let project = Project::new(1, script);
    let server = Server::start();
    start(&project, &server, "sweep r.toml", &[]).ends_with(1);
    start(&project, &server, "sweep r.toml --wandb p", &[]).ends_with(1);
    project.open_gate("saves");
    start(&project, &server, "resume", &[]).ends_with(1);
    run(&project, &server, "resume");
    let [without_wandb, failed, saved, continued] = &project.events("run")[..] else {
        panic!("not four attempts")
    };
    assert_eq!(without_wandb, "|||");
    assert!(failed != saved && saved == continued);
    let (id, rest) = saved.split_once('|').unwrap();
    let group = server.runs()[0].metadata["group"].clone();
    assert_eq!(rest, format!("allow|p|{}", group.as_str().unwrap()));
    assert!(!id.is_empty() && !server.state().runs.contains_key(id));
}
