//! `orch logs`.

use std::fs::File;
use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use store::{JobFolder, JobState, Store};

use super::sessions_of;
use crate::exit::refuse;
use crate::names::{Found, Titles, find_sweep_or_job};
use crate::output::{emit, say, unless_closed};

const INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A job's id; or a sweep, for its running, failed or last finished job [default: the latest sweep]
    target: Option<String>,
    /// Keep printing until the job has ended
    #[arg(long, short)]
    follow: bool,
}

pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    let found = find_sweep_or_job(store, args.target.as_deref())?;
    let is_live = || Ok::<_, anyhow::Error>(!sessions_of(store, found.sweep.id)?.is_empty());
    let job = loop {
        let may_come = args.follow && is_live()?;
        match choose(&found, store)? {
            Some(job) => break &found.plan.graph.jobs[job],
            None if may_come => thread::sleep(INTERVAL),
            None => refuse!("there is no output yet: no such job has started"),
        }
    };
    if found.job.is_none() {
        say(&format!(
            "output of {}",
            Titles::new(&found.plan).with_id(job)
        ));
    }
    let mut reader = Reader {
        folder: store.job(job.id),
        attempt: 0,
        log: None,
    };
    loop {
        // Asked first, so that what the job writes as it ends is still printed.
        let goes_on = args.follow && matches!(reader.folder.state()?, JobState::Running(_));
        let latest = reader.folder.latest_number()?;
        let copied = reader.copy_up_to(latest);
        if copied.is_err() || !goes_on {
            unless_closed(copied)?;
            break;
        }
        thread::sleep(INTERVAL);
    }
    // A job that fails before its process starts, as in Slurm's `setup`, has no log of its own.
    if reader.log.is_none()
        && let JobState::Failed(attempt) = reader.folder.state()?
        && let Some(failure) = attempt.failure()
    {
        say(&failure.message);
        emit(&failure.tail)?;
    }
    Ok(())
}

/// The named job once it has started, or else the sweep's job that is of most interest.
fn choose(found: &Found, store: &Store) -> anyhow::Result<Option<usize>> {
    let has_started = |job: usize| {
        store
            .job(found.plan.graph.jobs[job].id)
            .latest_number()
            .map(|number| number > 0)
    };
    if let Some(job) = found.job {
        return Ok(has_started(job)?.then_some(job));
    }
    let mut candidates = Vec::new();
    for (job, state) in store.index().states(&found.plan)?.into_iter().enumerate() {
        candidates.extend(match state {
            JobState::Running(attempt) => Some((3, -attempt.started, job)),
            JobState::Failed(attempt) => Some((2, attempt.started, job)),
            JobState::Done(success) => Some((0, success.at, job)),
            JobState::Pending => has_started(job)?.then_some((1, 0.0, job)),
        });
    }
    Ok(candidates
        .into_iter()
        .max_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)))
        .map(|(.., job)| job))
}

/// Reads a job's logs, one attempt after the other.
struct Reader {
    folder: JobFolder,
    attempt: u32,
    log: Option<File>,
}

impl Reader {
    fn copy_up_to(&mut self, latest: u32) -> io::Result<()> {
        let mut out = io::stdout().lock();
        loop {
            // An attempt has no log until its process starts.
            self.log = self
                .log
                .take()
                .or_else(|| File::open(self.folder.attempt(self.attempt).log()).ok());
            if let Some(log) = &mut self.log {
                io::copy(log, &mut out)?;
                out.flush()?;
            }
            if self.attempt >= latest {
                return Ok(());
            }
            (self.attempt, self.log) = (self.attempt + 1, None);
            if latest > 1 {
                say(&format!("attempt {}:", self.attempt));
            }
        }
    }
}
