//! Short ids and titles of jobs, as they are shown to people.

use std::collections::HashMap;
use std::fmt::Display;

use diagnostic::printable;
use sweeps::{Job, JobId, Plan, Run};

/// The number of hex digits of an id that are shown.
pub const SHORT_ID_LENGTH: usize = 10;

/// The prefix of an id that is shown to people.
pub fn short(id: impl Display) -> String {
    id.to_string().chars().take(SHORT_ID_LENGTH).collect()
}

/// Each job's position in its plan.
pub fn positions(plan: &Plan) -> HashMap<JobId, usize> {
    plan.graph
        .jobs
        .iter()
        .enumerate()
        .map(|(position, job)| (job.id, position))
        .collect()
}

/// Describes jobs by the first run that reads them.
pub struct Titles<'a> {
    runs: HashMap<JobId, &'a Run>,
}

impl<'a> Titles<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        let runs = plan
            .all_runs()
            .rev()
            .flat_map(|run| run.jobs.values().map(move |id| (*id, run)));
        Self {
            runs: runs.collect(),
        }
    }

    /// Such as "train CoVeR dataset=mosi seed=42".
    pub fn of(&self, job: &Job) -> String {
        let mut words = Vec::new();
        if job.is_built_in() {
            words.push(job.stage.to_string());
        }
        if let Some(run) = self.runs.get(&job.id) {
            // A job without a seed serves many rows: it prepares or annotates their corpus.
            let seed = job.params.get("seed");
            let own = seed.is_some() || !job.is_built_in();
            words.extend(own.then(|| run.label.to_string()));
            let axes = run
                .cell
                .iter()
                .filter(|(key, _)| &***key == "dataset" || job.params.contains_key(*key));
            words.extend(axes.map(|(key, value)| format!("{key}={value}")));
            words.extend(seed.map(|seed| format!("seed={seed}")));
        }
        printable(&words.join(" "))
    }

    /// The title without the words that a narrow column can spare.
    pub fn brief(&self, job: &Job) -> String {
        let title = self.of(job).replacen(" dataset=", " ", 1);
        let rest = title.strip_prefix("train ").filter(|_| job.is_built_in());
        rest.unwrap_or(&title).to_owned()
    }

    /// The title, after the start of the id.
    pub fn with_id(&self, job: &Job) -> String {
        format!("{} {}", short(job.id), self.of(job))
    }
}
