//! The live view, on a terminal of 80 columns.

use std::fs::File;
use std::io::Read;
use std::process::{Child, Stdio};

use nix::pty::{Winsize, openpty};

use crate::project::{Project, assert_has, eventually};

/// Starts `orch` on a terminal, and waits until it has drawn all of `wanted`. Returns the process, the
/// terminal, which must stay open, and the lines drawn.
fn drawn(project: &Project, arguments: &str, wanted: &[&str]) -> (Child, File, Vec<String>) {
    let size = Winsize {
        ws_row: 24,
        ws_col: 80,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    let terminal = openpty(&size, None).unwrap();
    let mut command = project.command(arguments);
    command
        .env("TERM", "xterm")
        .stdout(Stdio::null())
        .stderr(terminal.slave);
    let child = command.spawn().unwrap();
    drop(command);
    let mut screen = File::from(terminal.master);
    let mut shown = Vec::new();
    eventually(&format!("{wanted:?} is drawn"), || {
        let mut bytes = [0; 4096];
        let count = screen.read(&mut bytes).unwrap();
        shown.extend(&bytes[..count]);
        wanted
            .iter()
            .all(|text| String::from_utf8_lossy(&shown).contains(text))
    });
    let shown = console::strip_ansi_codes(&String::from_utf8_lossy(&shown)).into_owned();
    let unwrapped = shown
        .split(['\r', '\n'])
        .map(|line| line.chars().collect::<Vec<_>>());
    let lines =
        unwrapped.flat_map(|line| line.chunks(80).map(String::from_iter).collect::<Vec<_>>());
    (child, screen, lines.collect())
}

#[test]
fn a_sweep_and_its_watcher_show_each_gpu() {
    let script = r#"
        hold 2048
        for row in '1, "loss": 2, "val_acc": 0.75' '2, "loss": 0.5, "val_acc": 0.25'; do metric epoch "$row"; done
        [ $seed = 1 ] || gate go"#;
    let label = "[params]\nepochs = 9\n[[variant]]\nlabel = 'a label that is much too long for the room that is left to it'";
    let project = Project::with(2, label, script).gpus(2);
    let wanted = [
        "[======      ] 1/2 jobs done, 1 running",
        "(idle)",
        "seed=2  2/9    0.5000  0.7500  2.0 GiB",
        // The cursor leaves the right edge, where the echo of a Ctrl-C would start a new line.
        "\r\x1b[3A",
    ];
    let (mut sweep, _screen, lines) = drawn(&project, "sweep r.toml", &wanted);
    let (mut watcher, _screen, watched) = drawn(&project, "status --watch", &wanted);
    project.open_gate("go");
    assert!(sweep.wait().unwrap().success() && watcher.wait().unwrap().success());
    for lines in [&lines, &watched] {
        let fits = |line: &String| line.starts_with("GPU") && line.contains("2.0 GiB");
        assert!(lines.iter().any(fits), "{lines:#?}");
    }
    assert_has(
        &watched.join("\n"),
        &["epoch  loss    best    memory", "a label that", "…"],
    );
}

#[test]
fn without_a_terminal_a_watcher_writes_lines_and_ends_with_the_sweep() {
    let project = Project::new(1, "gate go");
    let sweep = project.start("sweep r.toml");
    project.await_events("start", 1);
    let watcher = project.start("status --watch");
    watcher.await_text("0/1 jobs done, 1 running");
    project.open_gate("go");
    sweep.ends_with(0);
    assert_has(&watcher.ends_with(0).stdout, &["1 job: 1 done"]);
}
