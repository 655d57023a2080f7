//! Parses the output of Slurm's commands.

use super::Error;

/// The columns that `squeue` is asked for. The reason comes last, since it may contain a `|`.
pub(super) const QUEUE_FORMAT: &str = "--format=%A|%i|%T|%j|%r";

/// One job, or one task of an array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Task {
    /// The id that `scancel` takes, such as `17` or `17_3`.
    pub id: String,
    /// The task's `SLURM_JOB_ID`, once it has started.
    pub job_id: String,
    /// The job name, which all tasks of an array share.
    pub name: String,
    /// The index within the array.
    pub index: usize,
    /// The state that `squeue` reports.
    pub state: TaskState,
}

/// A task's state in `squeue`. Exit codes are left out: `0:0` also comes with a task that was cut off.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TaskState {
    /// Waiting to start, with Slurm's reason.
    Pending(String),
    /// Running, or in any other state that is not known to be final.
    Active,
    /// The batch script exited with 0.
    Completed,
    /// The batch script failed, or could not be started.
    Failed,
    /// Cancelled with `scancel`.
    Cancelled,
    /// Ended at its time limit.
    Timeout,
    /// Preempted, and not requeued.
    Preempted,
    /// Killed for using more memory than it had requested.
    OutOfMemory,
    /// The node failed, or did not boot.
    NodeFailure,
    /// Unable to finish before its `--deadline`.
    Deadline,
}

impl TaskState {
    fn parse(state: &str, reason: &str) -> Self {
        match state {
            "PENDING" if reason == "None" => Self::Pending("no reason given yet".to_owned()),
            "PENDING" => Self::Pending(reason.to_owned()),
            "REQUEUE_HOLD" | "RESV_DEL_HOLD" | "SPECIAL_EXIT" => Self::Pending(state.to_owned()),
            "COMPLETED" => Self::Completed,
            "FAILED" => Self::Failed,
            "CANCELLED" => Self::Cancelled,
            "TIMEOUT" => Self::Timeout,
            "PREEMPTED" => Self::Preempted,
            "OUT_OF_MEMORY" => Self::OutOfMemory,
            "NODE_FAIL" | "BOOT_FAIL" => Self::NodeFailure,
            "DEADLINE" => Self::Deadline,
            _ => Self::Active,
        }
    }

    /// Whether the task is running or may still run.
    pub fn is_alive(&self) -> bool {
        matches!(self, Self::Pending(_) | Self::Active)
    }
}

/// Parses the output of the `squeue` call in [`super::Client::queue`].
pub fn parse_queue(text: &str) -> Vec<Task> {
    let tasks = |line: &str| {
        let [job_id, id, state, name, reason] = line
            .trim()
            .splitn(5, '|')
            .collect::<Vec<_>>()
            .try_into()
            .ok()?;
        let (array, indices) = id.split_once('_').unzip();
        let task = |index| Task {
            id: array.map_or_else(|| id.to_owned(), |array| format!("{array}_{index}")),
            job_id: job_id.to_owned(),
            name: name.to_owned(),
            index,
            state: TaskState::parse(state, reason),
        };
        Some(
            expand_indices(indices.unwrap_or("0"))
                .map(task)
                .collect::<Vec<_>>(),
        )
    };
    text.lines().filter_map(tasks).flatten().collect()
}

/// The array indices in `3` or `[0-2,5%4]`.
fn expand_indices(indices: &str) -> impl Iterator<Item = usize> {
    let list = indices.trim_matches(['[', ']']).split('%').next();
    let ranges = list.unwrap_or_default().split(',').filter_map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse().ok()?)
    });
    ranges.flatten()
}

/// Parses `sbatch`'s `17` or `17;cluster`, skipping any banner that the site prints first.
pub(super) fn parse_job_id(text: &str) -> Result<u64, Error> {
    let id = text
        .lines()
        .rev()
        .find_map(|line| line.split(';').next()?.trim().parse().ok());
    id.ok_or_else(|| Error::Unreachable(format!("sbatch gave no id: {}", text.trim())))
}

/// Classifies the standard error of a command that has failed.
pub(super) fn parse_error(text: &str) -> Error {
    let message = text.trim().lines().collect::<Vec<_>>().join("; ");
    let mentions = |phrases: &[&str]| {
        phrases
            .iter()
            .any(|phrase| message.to_lowercase().contains(phrase))
    };
    if mentions(&[
        "timed out",
        "unable to contact",
        "zero bytes",
        "connection",
        "communication",
        "standby mode",
        "unexpected message",
    ]) {
        Error::Unreachable(message)
    } else if mentions(&["maxsubmit", "grpsubmit", "temporarily"]) {
        Error::QueueLimit(message)
    } else {
        Error::Refused(message)
    }
}

/// A cluster's name and limits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// The `ClusterName`.
    pub name: Option<String>,
    /// Whether `squeue` shows users only their own jobs.
    pub hides_other_users: bool,
    /// The most tasks in one submission.
    pub max_array_size: usize,
    /// The most jobs that the controller holds, for all users together.
    pub max_job_count: usize,
    /// Whether GPUs can be requested.
    pub has_gpus: bool,
}

impl Config {
    /// Parses the output of `scontrol show config`.
    pub(super) fn parse(config: &str) -> Self {
        let value = |key: &str| {
            let mut entries = config.lines().filter_map(|line| line.split_once('='));
            entries
                .find(|(name, _)| name.trim() == key)
                .map(|(_, value)| value.trim())
        };
        let items = |key| value(key).unwrap_or_default().split(',');
        let number = |text: Option<&str>| text.and_then(|text| text.parse().ok());
        let tasks =
            items("SchedulerParameters").find_map(|item| item.strip_prefix("max_array_tasks="));
        let size: usize = number(value("MaxArraySize")).unwrap_or(1);
        Self {
            name: value("ClusterName").map(str::to_owned),
            hides_other_users: items("PrivateData").any(|kind| kind == "jobs"),
            max_array_size: size.min(number(tasks).unwrap_or(size)).max(1),
            max_job_count: number(value("MaxJobCount")).unwrap_or(usize::MAX),
            has_gpus: items("GresTypes").any(|kind| kind == "gpu"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_gives_each_task_even_of_a_folded_array() {
        let listing = "11|7_1|RUNNING|orch-a|None\n8|8|PENDING|orch-b|ReqNodeNotAvail, UnavailableNodes:n[1-2]\n\
                       9|9_[0-1,3%2]|CANCELLED|orch-c|None\nCLUSTER: other\n10|10|NEW_STATE|orch-d|None\n";
        let tasks = parse_queue(listing);
        let seen: Vec<_> = tasks
            .iter()
            .map(|task| (&*task.id, task.index, task.state.is_alive()))
            .collect();
        assert_eq!(
            seen,
            [
                ("7_1", 1, true),
                ("8", 0, true),
                ("9_0", 0, false),
                ("9_1", 1, false),
                ("9_3", 3, false),
                ("10", 0, true)
            ]
        );
        assert_eq!(
            tasks[1].state,
            TaskState::Pending("ReqNodeNotAvail, UnavailableNodes:n[1-2]".into())
        );
    }

    #[test]
    fn only_an_answer_is_a_refusal() {
        let error = |text| {
            parse_error(&format!(
                "sbatch: error: Batch job submission failed: {text}\n"
            ))
        };
        assert!(matches!(
            error("Socket timed out on send/recv operation"),
            Error::Unreachable(_)
        ));
        assert!(matches!(
            error("Unable to contact slurm controller (connect failure)"),
            Error::Unreachable(_)
        ));
        assert!(matches!(
            error("Invalid partition name specified"),
            Error::Refused(_)
        ));
        assert!(matches!(
            parse_error("sbatch: error: QOSMaxSubmitJobPerUserLimit"),
            Error::QueueLimit(_)
        ));
        assert_eq!(parse_job_id("Welcome\n17;north\n"), Ok(17));
        assert!(matches!(parse_job_id(""), Err(Error::Unreachable(_))));
    }

    #[test]
    fn an_array_keeps_to_the_lower_limit() {
        let config = "GresTypes               = gpu,mps\nMaxArraySize            = 1001\nMaxJobCount             = 10000\n\
                      SchedulerParameters     = bf_interval=2,max_array_tasks=50\n\
                      ClusterName             = north\nPrivateData             = accounts,jobs\n";
        assert_eq!(
            Config::parse(config),
            Config {
                name: Some("north".to_owned()),
                hides_other_users: true,
                max_array_size: 50,
                max_job_count: 10_000,
                has_gpus: true
            }
        );
        let bare = Config::parse("GresTypes = (null)\nMaxArraySize = 0\n");
        assert_eq!((bare.max_array_size, bare.has_gpus), (1, false));
    }
}
