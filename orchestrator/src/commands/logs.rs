//! `orch logs`: prints a job's output.

use std::fs::File;
use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use anyhow::bail;
use diagnostic::UsageError;
use engine::sessions::sessions_of;
use store::{JobFolder, JobState, Store};
use sweeps::Job;

use crate::built_in::REPORTER;
use crate::names::{Found, JobTitles, find_sweep_or_job};
use crate::output::{emit, ignore_broken_pipe, say};

/// How often `--follow` checks for new output.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A job's id; or a sweep, for its running, failed or last finished job [default: the latest sweep]
    target: Option<String>,
    /// Keep printing until the job has ended
    #[arg(long, short)]
    follow: bool,
}

/// Prints a job's output, and with `--follow` keeps printing it while the job runs.
pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    let found = find_sweep_or_job(store, args.target.as_deref())?;
    let job = loop {
        let may_start = args.follow && !sessions_of(store, found.sweep.id)?.is_empty();
        match select_job(&found, store)? {
            Some(job) => break job,
            None if may_start => thread::sleep(POLL_INTERVAL),
            None => bail!(UsageError::new(
                "there is no output yet: no such job has started"
            )),
        }
    };
    if found.job.is_none() {
        let title = JobTitles::new(&found.plan, REPORTER).with_id(job);
        say(&format!("output of {title}"));
    }
    let mut printer = LogPrinter {
        folder: store.job(job.id),
        attempt: 0,
        log: None,
    };
    loop {
        // The state is read before the log, so that a job's last output is still printed.
        let follow = args.follow && matches!(printer.folder.state()?, JobState::Running(_));
        let printed = printer.print_up_to(printer.folder.latest_attempt_number()?);
        if printed.is_err() || !follow {
            ignore_broken_pipe(printed)?;
            break;
        }
        thread::sleep(POLL_INTERVAL);
    }
    // A job that fails before its process starts, as in Slurm's `setup`, has no log of its own.
    if printer.log.is_none()
        && let JobState::Failed(attempt) = printer.folder.state()?
        && let Some(failure) = attempt.failure()
    {
        say(&failure.message);
        emit(&failure.tail)?;
    }
    Ok(())
}

/// Which of a sweep's jobs is shown, from the lowest priority to the highest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    Done,
    Stopped,
    Failed,
    Running,
}

/// The named job if it has started. For a sweep, a job of the highest [`Priority`]: the one that
/// has been running longest, or that failed or finished last.
fn select_job<'a>(found: &'a Found, store: &Store) -> anyhow::Result<Option<&'a Job>> {
    let jobs = &found.plan.graph.jobs;
    let has_started = |job: &Job| anyhow::Ok(store.job(job.id).latest_attempt_number()? > 0);
    if let Some(position) = found.job {
        let job = &jobs[position];
        return Ok(has_started(job)?.then_some(job));
    }
    let mut candidates = Vec::new();
    for (job, state) in jobs.iter().zip(store.index().states(&found.plan)?) {
        candidates.push(match state {
            JobState::Running(attempt) => (Priority::Running, -attempt.started, job),
            JobState::Failed(attempt) => (Priority::Failed, attempt.started, job),
            JobState::Done(success) => (Priority::Done, success.at, job),
            JobState::Pending if has_started(job)? => (Priority::Stopped, 0.0, job),
            JobState::Pending => continue,
        });
    }
    let best = candidates
        .into_iter()
        .max_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
    Ok(best.map(|(.., job)| job))
}

/// Copies the logs of a job's attempts to stdout, in order.
struct LogPrinter {
    folder: JobFolder,
    /// The number of the attempt that is being printed; 0 before the first.
    attempt: u32,
    /// The log of `attempt`, at the position up to which it has been printed.
    log: Option<File>,
}

impl LogPrinter {
    /// Prints the output that is new since the last call, up to the end of the attempt `latest`.
    fn print_up_to(&mut self, latest: u32) -> io::Result<()> {
        let mut stdout = io::stdout().lock();
        loop {
            // An attempt has no log until its process starts.
            if self.log.is_none() {
                self.log = File::open(self.folder.attempt(self.attempt).log()).ok();
            }
            if let Some(log) = &mut self.log {
                io::copy(log, &mut stdout)?;
                stdout.flush()?;
            }
            if self.attempt >= latest {
                return Ok(());
            }
            self.attempt += 1;
            self.log = None;
            if latest > 1 {
                say(&format!("attempt {}:", self.attempt));
            }
        }
    }
}
