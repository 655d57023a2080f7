//! A user's folder with a recipe and a script, and the means to watch what `orch` does there.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

pub const ORCH: &str = env!("CARGO_BIN_EXE_orch");

/// Only a hung test waits this long.
const DEADLINE: Duration = Duration::from_secs(60);

/// What every script can use. `gate NAME` waits until the test opens that gate, or has ended.
/// It opens `ORCH_PARAMS`, so that a recipe may have axes that no argument passes.
const PRELUDE: &str = r#"
seed=$1 card=$CUDA_VISIBLE_DEVICES
note() { echo "$*" >> events; }
metric() { echo "{\"$1\": $2}" >> "$ORCH_METRICS"; }
gate() { until [ -e "$1" ]; do [ -e job.sh ] || exit 1; sleep 0.03; done; }
hold() { echo "$1" > "$FAKE_NVML/$ORCH_GPU_UUIDS.$$"; }
: < "$ORCH_PARAMS"
note start "$seed" $card
"#;

/// The folder of our stand-in for NVML. Every test loads it, so that none touches a real card.
static FAKE_NVML: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("fake-nvml");
    let draft = folder.join(format!("{}.so", std::process::id()));
    fs::create_dir_all(&folder).unwrap();
    let mut compiler = Command::new("cc");
    compiler
        .args(["-shared", "-fPIC", "-o"])
        .arg(&draft)
        .arg(fixture("fake_nvml.c"));
    assert!(compiler.status().unwrap().success());
    fs::rename(draft, folder.join("libnvidia-ml.so.1")).unwrap();
    folder
});

/// A file beside these tests.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../tests/pool")
        .join(name)
}

/// Whether an outside program can be run. Its test is left out where it cannot, unless `.ci/run` wants all.
pub fn is_installed(program: &str) -> bool {
    let on_path = |folder: PathBuf| folder.join(program).is_file();
    let found = std::env::split_paths(&std::env::var_os("PATH").unwrap()).any(on_path);
    assert!(
        found || std::env::var_os("ORCH_TEST_ALL").is_none(),
        "ORCH_TEST_ALL needs `{program}` on the PATH"
    );
    if !found {
        // The test harness would hide what `eprintln!` writes.
        let line = format!("left out: a test that needs `{program}`\n");
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
    found
}

/// Polls until `reached`, and fails the test if that never happens.
#[track_caller]
pub fn eventually(what: &str, mut reached: impl FnMut() -> bool) {
    let start = Instant::now();
    while !reached() {
        assert!(start.elapsed() < DEADLINE, "never happened: {what}");
        thread::sleep(Duration::from_millis(3));
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no `{part}` in:\n{text}");
    }
}

pub struct Project {
    folder: TempDir,
    launches: AtomicUsize,
}

impl Project {
    /// `r.toml` runs `script` for the seeds 1 to `seeds`.
    pub fn new(seeds: usize, script: &str) -> Self {
        Self::with(seeds, "", script)
    }

    /// `more` goes at the end of the recipe, right after the seeds in its `[matrix]`.
    pub fn with(seeds: usize, more: &str, script: &str) -> Self {
        let project = Self::empty();
        let seeds: Vec<_> = (1..=seeds).collect();
        let command = r#"run = ["sh", "job.sh", "{{seed}}"]"#;
        project.write("r.toml", &format!("[command]\n{command}\ninputs = [\"job.sh\"]\n\n[matrix]\nseed = {seeds:?}\n{more}\n"));
        project.write("job.sh", &format!("{PRELUDE}{script}\n"));
        project
    }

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

    pub fn cards(self, count: usize) -> Self {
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

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn open_gate(&self, name: &str) {
        self.write(name, "");
    }

    /// A program that runs in this folder and sees none of the developer's settings.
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

    /// `orch` with these words as its arguments.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(ORCH);
        command.args(arguments.split_whitespace());
        command
    }

    pub fn spawn(&self, command: &mut Command) -> Running {
        let launch = self.launches.fetch_add(1, Ordering::Relaxed);
        let (stdout, stderr) = (
            self.path(&format!("{launch}.stdout")),
            self.path(&format!("{launch}.stderr")),
        );
        command
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap());
        // Tests that run under `nohup` would hand its deafness on.
        let hear_hangups = || {
            // SAFETY: the default is no handler of ours.
            unsafe { signal(Signal::SIGHUP, SigHandler::SigDfl) }?;
            Ok(())
        };
        // SAFETY: `signal` may be called between fork and exec.
        unsafe { command.pre_exec(hear_hangups) };
        Running {
            child: command.spawn().unwrap(),
            stdout,
            stderr,
        }
    }

    pub fn start(&self, arguments: &str) -> Running {
        self.spawn(&mut self.command(arguments))
    }

    /// Runs `orch` to its end, which must be with this status.
    #[track_caller]
    pub fn run(&self, arguments: &str, status: i32) -> Output {
        self.start(arguments).ends_with(status)
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} --format json"), 0).stdout).unwrap()
    }

    /// The rest of each line that the scripts have noted with this word.
    pub fn noted(&self, word: &str) -> Vec<String> {
        let rest = |line: &str| Some(line.strip_prefix(word)?.trim().to_owned());
        self.read("events").lines().filter_map(rest).collect()
    }

    #[track_caller]
    pub fn await_noted(&self, word: &str, count: usize) {
        eventually(&format!("{count} × `{word}`"), || {
            self.noted(word).len() >= count
        });
    }

    /// The seeds of all launches, sorted.
    pub fn started(&self) -> Vec<usize> {
        let seed = |line: &String| line.split(' ').next().unwrap().parse().unwrap();
        let mut seeds: Vec<_> = self.noted("start").iter().map(seed).collect();
        seeds.sort_unstable();
        seeds
    }

    /// The most jobs that were between their `start` and their `end` at one time.
    pub fn most_at_once(&self) -> usize {
        let (mut now, mut most) = (0, 0);
        for line in self.read("events").lines() {
            now =
                now + usize::from(line.starts_with("start")) - usize::from(line.starts_with("end"));
            most = most.max(now);
        }
        most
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

    #[track_caller]
    pub fn await_status(&self, text: &str) {
        eventually(&format!("status says `{text}`"), || {
            self.start("status").end().stdout.contains(text)
        });
    }

    /// The living processes that work in this folder, with their command lines.
    pub fn processes(&self) -> Vec<(Pid, String)> {
        let here = self.folder.path().canonicalize().unwrap();
        let process = |entry: fs::DirEntry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
            (fs::read_link(entry.path().join("cwd")).ok()? == here).then_some(())?;
            Some((
                pid,
                fs::read_to_string(entry.path().join("cmdline"))
                    .ok()?
                    .replace('\0', " "),
            ))
        };
        fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(process)
            .collect()
    }

    /// Kills those of [`Self::processes`] whose command line has this text.
    pub fn kill_all(&self, text: &str) {
        for (pid, _) in self
            .processes()
            .into_iter()
            .filter(|(_, line)| line.contains(text))
        {
            let _ = kill(pid, Signal::SIGKILL);
        }
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        self.kill_all("");
    }
}

pub struct Running {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

pub struct Output {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits until it has printed this, on either stream.
    #[track_caller]
    pub fn await_text(&self, text: &str) {
        let has = |path| fs::read_to_string(path).is_ok_and(|printed| printed.contains(text));
        eventually(&format!("it prints `{text}`"), || {
            has(&self.stdout) || has(&self.stderr)
        });
    }

    #[track_caller]
    pub fn end(mut self) -> Output {
        eventually("it ends", || self.has_ended());
        let [stdout, stderr] =
            [&self.stdout, &self.stderr].map(|path| fs::read_to_string(path).unwrap());
        Output {
            status: self.child.wait().unwrap().code(),
            stdout,
            stderr,
        }
    }

    #[track_caller]
    pub fn ends_with(self, status: i32) -> Output {
        let output = self.end();
        assert_eq!(
            output.status,
            Some(status),
            "{}{}",
            output.stderr,
            output.stdout
        );
        output
    }

    /// `kill -9`.
    pub fn kill(mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

/// Every file below a folder with its content, sorted.
pub fn snapshot(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let mut files = Vec::new();
    for path in fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        match path.is_dir() {
            true => files.extend(snapshot(&path)),
            false => files.push((path.clone(), fs::read(path).unwrap())),
        }
    }
    files.sort();
    files
}
