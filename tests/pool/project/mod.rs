//! A temporary project folder with a recipe and a script, in which tests run `orch`.

mod helpers;
mod running;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

pub use helpers::{assert_has, eventually, fixture, read_tree, require_program};
pub use running::{Output, Running};

/// The path of the binary under test.
pub const ORCH: &str = env!("CARGO_BIN_EXE_orch");

/// The start of every job script. It sets `$seed` and `$gpu`, and defines these shell functions:
///
/// - `note WORD…` appends a line to the file `events`, for [`Project::events`].
/// - `metric NAME VALUE` reports a metric.
/// - `gate NAME` waits for [`Project::open_gate`], or for the end of the test.
/// - `hold MIB` tells the fake NVML that the job uses this much GPU memory.
///
/// It also opens `ORCH_PARAMS`, so that a recipe may have axes that no argument passes.
const PRELUDE: &str = r#"
seed=$1 gpu=$CUDA_VISIBLE_DEVICES
note() { echo "$*" >> events; }
metric() { echo "{\"$1\": $2}" >> "$ORCH_METRICS"; }
gate() { until [ -e "$1" ]; do [ -e job.sh ] || exit 1; sleep 0.03; done; }
hold() { echo "$1" > "$FAKE_NVML/$ORCH_GPU_UUIDS.$$"; }
: < "$ORCH_PARAMS"
note start "$seed" $gpu
"#;

/// The folder of the fake NVML library. Every test loads it, so that none touches a real GPU.
static FAKE_NVML: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("fake-nvml");
    let temporary = folder.join(format!("{}.so", std::process::id()));
    fs::create_dir_all(&folder).unwrap();
    let mut compiler = Command::new("cc");
    compiler
        .args(["-shared", "-fPIC", "-o"])
        .arg(&temporary)
        .arg(fixture("fake_nvml.c"));
    assert!(compiler.status().unwrap().success());
    fs::rename(temporary, folder.join("libnvidia-ml.so.1")).unwrap();
    folder
});

/// A temporary project folder. Dropping it kills the processes that still run in it.
pub struct Project {
    folder: TempDir,
    /// The number of processes started so far, which names their output files.
    launches: AtomicUsize,
}

impl Project {
    /// A project whose recipe `r.toml` runs `script` for the seeds 1 to `seeds`.
    pub fn new(seeds: usize, script: &str) -> Self {
        Self::with(seeds, "", script)
    }

    /// As [`Self::new`], with `more` appended to the recipe, after the seeds in its `[matrix]`.
    pub fn with(seeds: usize, more: &str, script: &str) -> Self {
        let project = Self::empty();
        let seeds: Vec<_> = (1..=seeds).collect();
        let command = r#"run = ["sh", "job.sh", "{{seed}}"]"#;
        project.write("r.toml", &format!("[command]\n{command}\ninputs = [\"job.sh\"]\n\n[matrix]\nseed = {seeds:?}\n{more}\n"));
        project.write("job.sh", &format!("{PRELUDE}{script}\n"));
        project
    }

    /// An empty folder, whose name has a space and a non-ASCII letter.
    pub fn empty() -> Self {
        let folder = tempfile::Builder::new()
            .prefix("orch test é ")
            .tempdir()
            .unwrap();
        Self {
            folder,
            launches: AtomicUsize::new(0),
        }
    }

    /// Gives the fake NVML this many GPUs.
    pub fn gpus(self, count: usize) -> Self {
        self.write("nvml/count", &count.to_string());
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    /// A file's content, or an empty string if the file does not exist.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Lets the scripts that wait in `gate NAME` continue.
    pub fn open_gate(&self, name: &str) {
        self.write(name, "");
    }

    /// A command that runs in this folder, with none of the developer's settings.
    pub fn program(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.folder.path())
            .stdin(Stdio::null())
            .env_clear();
        command
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", self.path("home"));
        command
            .env("LD_LIBRARY_PATH", &*FAKE_NVML)
            .env("FAKE_NVML", self.path("nvml"));
        command
            .env("ORCH_GPU_LOCKS", self.path("locks"))
            .env("HF_HUB_OFFLINE", "1");
        command
    }

    /// The command `orch` with these space-separated arguments.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(ORCH);
        command.args(arguments.split_whitespace());
        command
    }

    pub fn spawn(&self, command: &mut Command) -> Running {
        let launch = self.launches.fetch_add(1, Ordering::Relaxed);
        Running::spawn(command, &self.path(&launch.to_string()))
    }

    /// Starts `orch` with these space-separated arguments.
    pub fn start(&self, arguments: &str) -> Running {
        self.spawn(&mut self.command(arguments))
    }

    /// Runs `orch`, and asserts its exit status.
    #[track_caller]
    pub fn run(&self, arguments: &str, status: i32) -> Output {
        self.start(arguments).ends_with(status)
    }

    /// Runs `orch` with `--format json`, and parses its output.
    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        self.stdout_json(&format!("{arguments} --format json"))
    }

    /// Runs an `orch` command that always prints JSON, and parses its output.
    #[track_caller]
    pub fn stdout_json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(arguments, 0).stdout).unwrap()
    }

    /// The rest of each line that the scripts have written with `note WORD`.
    pub fn events(&self, word: &str) -> Vec<String> {
        let rest = |line: &str| Some(line.strip_prefix(word)?.trim().to_owned());
        self.read("events").lines().filter_map(rest).collect()
    }

    /// Waits until the scripts have called `note WORD` at least `count` times.
    #[track_caller]
    pub fn await_events(&self, word: &str, count: usize) {
        eventually(&format!("{count} × `{word}`"), || {
            self.events(word).len() >= count
        });
    }

    /// The seed of every started attempt, sorted.
    pub fn started(&self) -> Vec<usize> {
        let seed = |line: &String| line.split(' ').next().unwrap().parse().unwrap();
        let mut seeds: Vec<_> = self.events("start").iter().map(seed).collect();
        seeds.sort_unstable();
        seeds
    }

    /// The largest number of jobs that were between their `start` and `end` events at once.
    pub fn max_concurrency(&self) -> usize {
        let mut running = 0;
        let mut peak = 0;
        for line in self.read("events").lines() {
            if line.starts_with("start") {
                running += 1;
            } else if line.starts_with("end") {
                running -= 1;
            }
            peak = peak.max(running);
        }
        peak
    }

    /// The first cell's values of a metric, by seed.
    pub fn values(&self, metric: &str) -> Value {
        self.json("results")[0]["metrics"][metric]["values"].clone()
    }

    /// The id of the latest sweep's job with this seed.
    pub fn job(&self, seed: usize) -> String {
        let status = self.json("status");
        let has_seed = |job: &&Value| {
            job["title"]
                .as_str()
                .unwrap()
                .ends_with(&format!("seed={seed}"))
        };
        status["jobs"]
            .as_array()
            .unwrap()
            .iter()
            .find(has_seed)
            .unwrap()["id"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    /// Waits until `orch status` prints `text`.
    #[track_caller]
    pub fn await_status(&self, text: &str) {
        eventually(&format!("status says `{text}`"), || {
            self.start("status").end().stdout.contains(text)
        });
    }

    /// The processes whose working directory is this folder, with their command lines.
    pub fn processes(&self) -> Vec<(Pid, String)> {
        let here = self.folder.path().canonicalize().unwrap();
        let process = |entry: fs::DirEntry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
            if fs::read_link(entry.path().join("cwd")).ok()? != here {
                return None;
            }
            let command_line = fs::read_to_string(entry.path().join("cmdline")).ok()?;
            Some((pid, command_line.replace('\0', " ")))
        };
        fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(process)
            .collect()
    }

    /// Kills the project's processes whose command line contains `text`.
    pub fn kill_all(&self, text: &str) {
        for (pid, command_line) in self.processes() {
            if command_line.contains(text) {
                let _ = kill(pid, Signal::SIGKILL);
            }
        }
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        self.kill_all("");
    }
}
