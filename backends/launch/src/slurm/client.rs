//! Runs Slurm's commands, each with a timeout.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, thread};

use diagnostic::Diagnostic;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::{Array, Config, Error, Resources, Settings, Task, flags, parse};

/// How long a command may take by default. On a full cluster, `sbatch` would retry for ever.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// How soon a running command notices that its timeout was lowered.
const TIMEOUT_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Runs Slurm's commands. Every call blocks until its command ends or times out.
///
/// Clones share one timeout, so one thread can cut another's wait short.
#[derive(Clone, Debug)]
pub struct Client {
    timeout_millis: Arc<AtomicU64>,
}

impl Default for Client {
    fn default() -> Self {
        Self::new(DEFAULT_TIMEOUT)
    }
}

impl Client {
    /// A client that kills a command after `timeout`.
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout_millis: Arc::new(AtomicU64::new(timeout.as_millis() as u64)),
        }
    }

    /// How long a command may take.
    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_millis.load(Ordering::Relaxed))
    }

    /// Lowers the timeout, also for a command that is already running.
    pub fn lower_timeout(&self, timeout: Duration) {
        self.timeout_millis
            .fetch_min(timeout.as_millis() as u64, Ordering::Relaxed);
    }

    /// Reads the configuration of the cluster.
    pub fn config(&self) -> Result<Config, Error> {
        Ok(Config::parse(&self.run("scontrol", &["show", "config"])?))
    }

    /// Asks whether a job with these settings would be accepted, without submitting one. Returns a
    /// description of the cluster's limits.
    pub fn check(&self, settings: &Settings) -> Result<String, Error> {
        for program in ["sbatch", "squeue", "scancel"] {
            self.run(program, &["--version"])?;
        }
        let config = self.config()?;
        for gpus in 0..=u32::from(config.has_gpus) {
            let array = Array {
                settings,
                name: "orch-check",
                resources: Resources {
                    gpus,
                    ..Resources::default()
                },
                command: &[],
                folders: Vec::new(),
                log_name: "",
                link_folder: None,
            };
            self.sbatch(&array, &["--test-only"])?;
        }
        let has = if config.has_gpus { "has" } else { "has no" };
        Ok(format!(
            "the cluster would take a job; it {has} GPUs, and arrays of up to {}",
            config.max_array_size
        ))
    }

    /// Submits an array, and returns its job id.
    pub fn submit(&self, array: &Array<'_>) -> Result<u64, Error> {
        parse::parse_job_id(&self.sbatch(array, &[])?)
    }

    /// Lists every task of these users that the controller remembers, with one `squeue` call.
    pub fn queue(&self, users: impl IntoIterator<Item = u32>) -> Result<Vec<Task>, Error> {
        let users: Vec<_> = users.into_iter().map(|user| user.to_string()).collect();
        let arguments = [
            "--noheader",
            // Without `--all`, the jobs of hidden partitions would seem to be gone.
            "--all",
            "--array",
            "--states=all",
            parse::QUEUE_FORMAT,
            &format!("--user={}", users.join(",")),
        ];
        Ok(parse::parse_queue(&self.run("squeue", &arguments)?))
    }

    /// Cancels tasks. Running tasks get SIGTERM, and SIGKILL after the cluster's `KillWait`.
    pub fn cancel(&self, task_ids: &[String]) -> Result<(), Error> {
        let arguments: Vec<_> = task_ids.iter().map(String::as_str).collect();
        self.run("scancel", &arguments).map(drop)
    }

    fn sbatch(&self, array: &Array<'_>, extra_arguments: &[&str]) -> Result<String, Error> {
        let mut command = command("sbatch");
        command.args(array.arguments()).args(extra_arguments);
        if array.resources.gpus == 0 {
            for (name, value) in env::vars_os() {
                if flags::is_gpu_variable(&name.to_string_lossy(), &value.to_string_lossy()) {
                    command.env_remove(name);
                }
            }
        }
        self.output(command, array.script())
    }

    /// Runs a command without input, and returns its standard output.
    pub(super) fn run(&self, program: &str, arguments: &[&str]) -> Result<String, Error> {
        let mut command = command(program);
        command.args(arguments);
        self.output(command, Vec::new())
    }

    fn output(&self, mut command: Command, input: Vec<u8>) -> Result<String, Error> {
        let program = command.get_program().display().to_string();
        tracing::debug!(program, arguments = ?command.get_args(), "running a Slurm command");
        // A process group of its own keeps Ctrl-C from interrupting a submission.
        command
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|cause| {
            Error::NotInstalled(
                Diagnostic::new(format!("cannot run `{program}`: {cause}"))
                    .hint("Slurm's commands must be on the PATH, as on a login node"),
            )
        })?;
        let group = Pid::from_raw(child.id().cast_signed());
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            if let Some(mut stdin) = child.stdin.take() {
                // A command that rejects its arguments reads nothing, and reports why on stderr.
                let _ = stdin.write_all(&input);
            }
            sender.send(child.wait_with_output())
        });
        let output = self
            .wait(&receiver, group)
            .map_err(|cause| Error::Unreachable(format!("{program}: {cause}")))?;
        match output.status.code() {
            Some(0) => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
            Some(_) => Err(parse::parse_error(&String::from_utf8_lossy(&output.stderr))),
            None => Err(Error::Unreachable(format!("{program} was killed"))),
        }
    }

    /// Waits for a command's output, and kills its process group at the timeout.
    fn wait(&self, output: &Receiver<io::Result<Output>>, group: Pid) -> io::Result<Output> {
        let started = Instant::now();
        loop {
            if let Ok(output) = output.recv_timeout(TIMEOUT_CHECK_INTERVAL) {
                return output;
            }
            if started.elapsed() >= self.timeout() {
                let _ = killpg(group, Signal::SIGKILL);
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
    }
}

/// A command without the environment variables that would interfere with orch.
fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        if interferes(&name.to_string_lossy()) {
            command.env_remove(name);
        }
    }
    command
}

/// Whether a variable would filter a listing, make a command wait, send a job or its errors where
/// orch does not look, or conflict with `--cpus-per-task`.
fn interferes(variable: &str) -> bool {
    const SBATCH_OPTIONS: [&str; 5] = ["WAIT", "CLUSTERS", "ARRAY_INX", "ERROR", "CPUS_PER_GPU"];
    variable.starts_with("SQUEUE_")
        || variable.starts_with("SCANCEL_")
        || variable
            .strip_prefix("SBATCH_")
            .is_some_and(|option| SBATCH_OPTIONS.contains(&option))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lowering_the_timeout_ends_a_command_that_hangs() {
        let client = Client::default();
        let clone = client.clone();
        let command = thread::spawn(move || clone.run("sleep", &["600"]));
        thread::sleep(Duration::from_millis(20));
        let lowered = Instant::now();
        client.lower_timeout(Duration::ZERO);
        let result = command.join().unwrap();
        assert!(matches!(result, Err(Error::Unreachable(_))), "{result:?}");
        assert!(lowered.elapsed() < DEFAULT_TIMEOUT / 2);
    }
}
