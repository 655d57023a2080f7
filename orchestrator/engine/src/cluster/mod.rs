//! Jobs that are in Slurm's hands. Any command can take stock of them, since all that is known of
//! one is in its folder and in the queue.

mod ending;
pub mod heartbeat;
mod missing;
mod submit;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::thread;
use std::time::Duration;

use launch::slurm::{self, Task};
use store::{JobFolder, Store, Submission};
use sweeps::Plan;

use crate::output::{counted, say};
pub use ending::Fate;
use ending::Listing;
pub use submit::{Draft, pin_program};

/// The time between two looks at the queue, while someone waits for jobs to stop.
pub const STOPPING_POLL: Duration = Duration::from_secs(2);

/// A job's folder, with its submission as it stood before Slurm was asked.
pub type Submitted = (JobFolder, Submission);

/// How many jobs are pending for each of Slurm's reasons.
pub type Reasons = BTreeMap<String, usize>;

/// The plan's jobs that are in Slurm's hands, as far as the store knows.
pub fn submitted(store: &Store, plan: &Plan) -> anyhow::Result<Vec<Submitted>> {
    let mut found = Vec::new();
    for folder in plan.graph.jobs.iter().map(|job| store.job(job.id)) {
        found.extend(folder.submission()?.map(|submission| (folder, submission)));
    }
    Ok(found)
}

/// Asks about all of `jobs` in one call, cancels those that `unwanted` picks by their position, and
/// records the end of those that are over. Without an answer, nothing is concluded.
pub fn review(jobs: &[Submitted], unwanted: impl Fn(usize) -> bool) -> anyhow::Result<Vec<Fate>> {
    if jobs.is_empty() {
        return Ok(Vec::new());
    }
    let users: BTreeSet<_> = jobs.iter().map(|(_, submission)| submission.user).collect();
    let (asked, tasks) = (store::now(), slurm::queue(users)?);
    // `sbatch` itself may have sent a request twice, so a job can have several tasks.
    let mut listed: HashMap<_, Vec<&Task>> = HashMap::new();
    for task in &tasks {
        listed
            .entry((&*task.name, task.index))
            .or_default()
            .push(task);
    }
    let (mut fates, mut doomed) = (Vec::new(), Vec::new());
    let mut config = None;
    for (position, job) in jobs.iter().enumerate() {
        let own = listed
            .remove(&(&*job.1.name, job.1.index))
            .unwrap_or_default();
        let state = deciding(job, &own)?.map(|task| &task.state);
        if unwanted(position) {
            let alive = own.iter().filter(|task| task.state.is_alive());
            doomed.extend(alive.map(|task| task.id.clone()));
        }
        let listing = match state {
            Some(state) => Listing::Listed(state),
            None if unwanted(position) => Listing::Cancelled,
            None => {
                let config = match &config {
                    Some(config) => config,
                    None => config.insert(slurm::limits()?),
                };
                missing::hidden(&job.1, config).map_or(Listing::Missing, Listing::Hidden)
            }
        };
        fates.push(match state {
            Some(state) if unwanted(position) && state.is_alive() => Fate::Running,
            _ => ending::settle(job, listing, asked)?,
        });
    }
    if !doomed.is_empty() {
        slurm::cancel(&doomed)?;
    }
    Ok(fates)
}

/// Records the end of those of `jobs` that are over. For a job that `squeue` lacks, this waits
/// until it has shown a sign of life or has certainly ended.
pub fn reconcile(mut jobs: Vec<Submitted>) -> anyhow::Result<()> {
    let mut is_first = true;
    loop {
        let mut fates = review(&jobs, |_| false)?.into_iter();
        jobs.retain(|_| matches!(fates.next(), Some(Fate::Missing { .. })));
        if jobs.is_empty() {
            return Ok(());
        }
        if std::mem::take(&mut is_first) {
            say(&format!(
                "`squeue` does not list {}; waiting up to {} for a sign of life",
                counted(jobs.len(), "submitted job"),
                humantime::format_duration(heartbeat::TIMEOUT)
            ));
        }
        thread::sleep(STOPPING_POLL);
    }
}

/// The one of a job's tasks that has taken it, or else one that still may.
fn deciding<'a>(
    (folder, submission): &Submitted,
    tasks: &[&'a Task],
) -> anyhow::Result<Option<&'a Task>> {
    let assigned = folder.task(&submission.name)?;
    let rank = |task: &&Task| {
        (
            assigned.as_ref() == Some(&task.number),
            task.state.is_alive(),
        )
    };
    Ok(tasks.iter().copied().max_by_key(rank))
}

/// Counts the pending ones among `fates`.
pub fn reasons<'a>(fates: impl IntoIterator<Item = &'a Fate>) -> Reasons {
    let mut reasons = Reasons::new();
    for fate in fates {
        let reason = match fate {
            Fate::Pending(reason) => reason,
            Fate::Missing { started: false } => "`squeue` does not list it",
            _ => continue,
        };
        *reasons.entry(reason.to_owned()).or_default() += 1;
    }
    reasons
}

/// A line for each reason.
pub fn describe(reasons: &Reasons) -> String {
    let line = |(reason, count)| format!("{count} pending in Slurm: {reason}\n");
    reasons.iter().map(line).collect()
}

/// Has a running job killed by its own runner, which does not wait as Slurm does.
pub fn kill((folder, submission): &Submitted) -> anyhow::Result<()> {
    let number = folder.latest_number()?;
    if number > submission.after {
        folder.attempt(number).request_stop(true)?;
    }
    Ok(())
}

/// Cancels jobs, and returns once Slurm is through with them.
pub fn cancel(mut jobs: Vec<Submitted>, at_once: bool) -> anyhow::Result<()> {
    if at_once {
        jobs.iter().try_for_each(kill)?;
    }
    loop {
        let mut fates = review(&jobs, |_| true)?.into_iter();
        jobs.retain(|_| fates.next().is_some_and(|fate| !fate.is_over()));
        if jobs.is_empty() {
            return Ok(());
        }
        thread::sleep(STOPPING_POLL);
    }
}
