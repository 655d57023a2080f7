//! How `orch` behaves in a shell: flags, settings, pipes, colours and completions.

use std::fs::File;
use std::io::Read;

use nix::pty::openpty;

use crate::project::{Project, assert_has, fixture};

#[test]
#[cfg_attr(not(feature = "paper"), ignore = "needs the feature paper")]
fn every_command_tolerates_a_closed_pipe() {
    let project = Project::new(1, "echo hello; metric loss 1");
    let golden = fixture("../golden/cover/e2e");
    std::os::unix::fs::symlink(golden, project.path("e2e")).unwrap();
    project.write("tiny.toml", "params = { dataset = 'demo', backbone = 'demo', backbone_layers = 1, frames = 2, epochs = 1 }");
    project.run("sweep r.toml", 0);
    let show = format!("show {}", project.job(1));
    for (arguments, status) in [
        ("--help", 0),
        ("--version", 0),
        ("sweep --help", 0),
        ("sweep demo --dry-run", 0),
        ("sweep demo --dry-run --format json", 0),
        ("resume", 0),
        ("retry", 0),
        ("status --jobs", 0),
        ("status --watch", 0),
        ("results --format csv", 0),
        ("report --out r.html", 0),
        (&show, 0),
        ("logs -f", 0),
        ("gc", 0),
        ("wandb export --out offline", 0),
        ("sweep tiny.toml", 0),
        ("export --out out", 0),
        ("eval out/demo/cover_s42", 0),
        (
            "score mrbench-h --items e2e/mrbench_h/test.jsonl e2e/results/mrbench_h/cover_mosi_s42.jsonl",
            0,
        ),
        (
            "bench --device cpu --method misa --steps 1 --warmup 0 --batch 2 --valid-samples 0",
            0,
        ),
        ("doctor", 0),
        ("init", 0),
        ("schema", 0),
        ("completions zsh", 0),
        ("sweep tabel1", 2),
        ("cancel nothing", 2),
        ("devices add 0", 2),
        ("swep", 2),
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = project.command(arguments);
        command.stdout(writer.try_clone().unwrap()).stderr(writer);
        assert_eq!(
            command.status().unwrap().code(),
            Some(status),
            "{arguments}"
        );
    }
}

/// Runs `orch` on a pseudo-terminal, and returns everything that it writes there.
fn on_terminal(project: &Project, arguments: &str, no_color: Option<&str>) -> String {
    let terminal = openpty(None, None).unwrap();
    let mut command = project.command(arguments);
    command.env("TERM", "xterm-256color");
    command.envs(no_color.map(|value| ("NO_COLOR", value)));
    command
        .stdout(terminal.slave.try_clone().unwrap())
        .stderr(terminal.slave);
    let mut child = command.spawn().unwrap();
    drop(command);
    let mut screen = File::from(terminal.master);
    let mut shown = Vec::new();
    let mut bytes = [0; 4096];
    // Reading a pseudo-terminal fails with EIO once the process has closed it.
    while let Ok(count @ 1..) = screen.read(&mut bytes) {
        shown.extend(&bytes[..count]);
        if String::from_utf8_lossy(&shown).contains("1 running") {
            project.open_gate("go");
        }
    }
    child.wait().unwrap();
    String::from_utf8_lossy(&shown).into_owned()
}

/// Whether `text` has an escape code that sets a colour or a weight. Cursor movements do not count.
fn is_styled(text: &str) -> bool {
    let styles = |code: &str| {
        code.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';')
            .starts_with('m')
    };
    text.split("\x1b[").skip(1).any(styles)
}

#[test]
fn no_color_leaves_help_errors_and_the_live_view_plain() {
    // The job runs until it has appeared in the live view, or times out.
    let project = Project::with(1, "[resources]\ntimeout = '30s'", "gate go");
    project.write("bad.toml", "params.lrate = 1");
    assert!(is_styled(&on_terminal(&project, "--help", None)));
    for (arguments, text) in [
        ("--help", "Usage"),
        ("swep", "error"),
        ("sweep bad.toml", "lrate"),
        ("sweep r.toml", "] 0/1 jobs done, 1 running"),
        ("doctor", "store"),
    ] {
        let shown = on_terminal(&project, arguments, Some("1"));
        assert!(shown.contains(text) && !is_styled(&shown), "{shown:?}");
    }
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let project = Project::empty();
    project.write("orch.bash", &project.run("completions bash", 0).stdout);
    let offered = |line: &str| {
        let script = r#"source orch.bash; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
            _orch orch "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}""#;
        let mut bash = project.program("bash");
        bash.args(["-c", script, "bash"]).args(line.split(' '));
        project
            .spawn(&mut bash)
            .ends_with(0)
            .stdout
            .trim()
            .to_owned()
    };
    assert_eq!(offered("orch w"), "wandb");
    assert_eq!(offered("orch sweep --dr"), "--dry-run");
    assert_eq!(offered("orch results --st"), "--store");
    assert_eq!(offered("orch results --format l"), "latex");
    for shell in ["zsh", "fish"] {
        assert_has(
            &project.run(&format!("completions {shell}"), 0).stdout,
            &["dry-run"],
        );
    }
}

#[test]
fn a_folder_may_start_with_a_tilde_and_a_setting_may_be_in_quotes() {
    let project = Project::new(1, "");
    project.write("orch.toml", "jobs = '2'");
    project.run("sweep r.toml --store=~/store", 0);
    assert!(project.path("home/store/jobs").exists());
}

#[test]
fn a_bad_setting_is_traced_to_its_file_or_variable() {
    let project = Project::new(1, "");
    let mut sweep = project.command("sweep r.toml");
    let stderr = project.spawn(sweep.env("ORCH_JOBS", "many")).ends_with(2);
    assert_has(&stderr.stderr, &["ORCH_JOBS", "many"]);
    project.write("orch.toml", "slurm.partiton = 'gpu'");
    let stderr = project.run("sweep r.toml", 2).stderr;
    assert_has(
        &stderr,
        &["`slurm.partiton` in orch.toml", "mean `partition`"],
    );
}

#[test]
#[cfg_attr(not(feature = "paper"), ignore = "needs the feature paper")]
fn help_has_examples_and_no_hidden_command() {
    let project = Project::empty();
    assert_has(&project.run("", 2).stderr, &["orch sweep demo", "table1"]);
    assert_has(
        &project.run("help sweep", 0).stdout,
        &["Examples:", "--store"],
    );
    assert!(!project.run("run demo", 2).stderr.contains("runner"));
}
