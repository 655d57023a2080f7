//! Slurm, through its own commands. What they are told and what they answer is plain text, which
//! the submodules write and read without running anything.

mod answers;
mod array;
mod flags;
mod settings;
mod steps;

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

pub use answers::{Config, State, Task, parse_queue};
pub use array::Array;
pub use settings::Settings;
pub(crate) use steps::terminate_steps;

/// No command gets longer. On a cluster that is full, `sbatch` would try for ever.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Why a command came to nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// It could not be started.
    #[error(
        "cannot run `{program}`: {cause}\n(hint: Slurm's commands must be on the PATH, as on a login node)"
    )]
    Missing {
        /// Such as `sbatch`.
        program: String,
        /// What the system said.
        cause: String,
    },
    /// There was no answer, so it may have taken effect or not.
    #[error("Slurm does not answer: {0}")]
    Silent(String),
    /// The user may have no more jobs in the queue for now.
    #[error("Slurm takes no more jobs for now: {0}")]
    Full(String),
    /// The answer was no.
    #[error("Slurm refuses: {0}")]
    Refused(String),
}

impl Error {
    /// Whether Slurm named a limit on the user's own jobs, which other users' jobs do not fill.
    pub fn is_per_user_limit(&self) -> bool {
        let limits = ["AssocMaxSubmitJobLimit", "QOSMaxSubmitJobPerUserLimit"];
        matches!(self, Self::Full(reason) if limits.iter().any(|limit| reason.contains(limit)))
    }
}

/// The configuration of the cluster that Slurm's commands reach from here.
pub fn limits() -> Result<Config, Error> {
    run("scontrol", &["show", "config"]).map(|text| Config::parse(&text))
}

/// Asks whether a job with these settings would be taken, and submits none. Returns the cluster's
/// limits in words.
pub fn check(settings: &Settings) -> Result<String, Error> {
    for program in ["sbatch", "squeue", "scancel"] {
        run(program, &["--version"])?;
    }
    let limits = limits()?;
    for gpus in 0..=u32::from(limits.has_gpus) {
        let array = Array {
            settings,
            name: "orch-check",
            gpus,
            command: &[],
            folders: Vec::new(),
            log: "",
            links: None,
        };
        sbatch(&array, &["--test-only"])?;
    }
    let gpus = if limits.has_gpus { "has" } else { "has no" };
    Ok(format!(
        "the cluster would take a job; it {gpus} GPUs, and arrays of up to {}",
        limits.array
    ))
}

/// Submits an array, and returns its id.
pub fn submit(array: &Array<'_>) -> Result<u64, Error> {
    answers::parse_id(&sbatch(array, &[])?)
}

fn sbatch(array: &Array<'_>, more_flags: &[&str]) -> Result<String, Error> {
    let mut command = command("sbatch");
    command.args(array.flags()).args(more_flags);
    for (name, value) in env::vars_os() {
        let is_for_gpus = flags::is_gpu_variable(&name.to_string_lossy(), &value.to_string_lossy());
        if array.gpus == 0 && is_for_gpus {
            command.env_remove(name);
        }
    }
    output(command, &array.script())
}

/// Every task of these users that the controller remembers, in one call.
pub fn queue(users: impl IntoIterator<Item = u32>) -> Result<Vec<Task>, Error> {
    let users: Vec<_> = users.into_iter().map(|user| user.to_string()).collect();
    // Without `--all`, the jobs of hidden partitions would seem to be gone.
    let flags = [
        "--noheader",
        "--all",
        "--array",
        "--states=all",
        answers::QUEUE_FORMAT,
        &format!("--user={}", users.join(",")),
    ];
    run("squeue", &flags).map(|text| parse_queue(&text))
}

/// Takes tasks out of the queue. Those that run get SIGTERM, and a little later SIGKILL.
pub fn cancel(ids: &[String]) -> Result<(), Error> {
    run("scancel", &Vec::from_iter(ids.iter().map(String::as_str))).map(drop)
}

/// Whether a variable would filter a listing, make a command wait, send a job or its errors where
/// we do not look, or conflict with `--cpus-per-task`.
fn interferes(name: &str) -> bool {
    const OF_SBATCH: [&str; 5] = ["WAIT", "CLUSTERS", "ARRAY_INX", "ERROR", "CPUS_PER_GPU"];
    name.starts_with("SQUEUE_")
        || name.starts_with("SCANCEL_")
        || name
            .strip_prefix("SBATCH_")
            .is_some_and(|name| OF_SBATCH.contains(&name))
}

fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os().filter(|(name, _)| interferes(&name.to_string_lossy())) {
        command.env_remove(name);
    }
    command
}

fn run(program: &str, arguments: &[&str]) -> Result<String, Error> {
    let mut command = command(program);
    command.args(arguments);
    output(command, &[])
}

fn output(mut command: Command, input: &[u8]) -> Result<String, Error> {
    let program = command.get_program().display().to_string();
    // In a group of its own, a submission is not cut in half by Ctrl-C.
    command.process_group(0);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|cause| Error::Missing {
        program: program.clone(),
        cause: cause.to_string(),
    })?;
    let (group, input) = (Pid::from_raw(child.id().cast_signed()), input.to_vec());
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        // A command that rejects its flags reads nothing, and says why itself.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(&input));
        sender.send(child.wait_with_output())
    });
    let output = receiver.recv_timeout(TIMEOUT).unwrap_or_else(|_| {
        let _ = killpg(group, Signal::SIGKILL);
        Err(io::ErrorKind::TimedOut.into())
    });
    let output = output.map_err(|cause| Error::Silent(format!("{program}: {cause}")))?;
    match output.status.code() {
        Some(0) => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        Some(_) => Err(answers::parse_error(&String::from_utf8_lossy(
            &output.stderr,
        ))),
        None => Err(Error::Silent(format!("{program} was killed"))),
    }
}
