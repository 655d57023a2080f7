//! Short ids and titles of jobs, as they are shown to people.

use std::collections::HashMap;
use std::fmt::Display;

use diagnostic::printable;
use results::{Reporter, reporter_for};
use sweeps::{Job, JobId, Plan, Run, SEED};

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

/// Makes a title for each of a plan's jobs, from the first run that reads the job.
pub struct JobTitles<'a> {
    first_runs: HashMap<JobId, &'a Run>,
    reporter: &'a dyn Reporter,
}

impl<'a> JobTitles<'a> {
    /// `built_in` is the reporter of the built-in workload.
    pub fn new(plan: &'a Plan, built_in: &'a dyn Reporter) -> Self {
        // A later entry replaces an earlier one, so the runs are visited from last to first.
        let runs = plan.all_runs().rev();
        let entries = runs.flat_map(|run| run.jobs.values().map(move |id| (*id, run)));
        Self {
            first_runs: entries.collect(),
            reporter: reporter_for(&[plan], built_in),
        }
    }

    /// The stage of a built-in job, the label, the axes and the seed, such as
    /// "train resnet dataset=cifar10 seed=1".
    pub fn full(&self, job: &Job) -> String {
        self.title(job, false)
    }

    /// A title for a narrow column, without the training stage and the names of facets, such as
    /// "resnet cifar10 seed=1".
    pub fn brief(&self, job: &Job) -> String {
        self.title(job, true)
    }

    /// The short id, followed by the full title.
    pub fn with_id(&self, job: &Job) -> String {
        format!("{} {}", short(job.id), self.full(job))
    }

    /// The text of [`Self::brief`] or of [`Self::full`].
    fn title(&self, job: &Job, brief: bool) -> String {
        let mut words = Vec::new();
        if let Some(run) = self.first_runs.get(&job.id) {
            let seed = job.params.get(SEED);
            // A built-in job without a seed, such as one that prepares data, serves many labels.
            if seed.is_some() || !job.is_built_in() {
                words.push(run.label.to_string());
            }
            for (key, value) in &run.cell {
                let is_facet = self.reporter.facets().contains(&key.as_ref());
                if is_facet && brief {
                    words.push(value.to_string());
                } else if is_facet || job.params.contains_key(key) {
                    words.push(format!("{key}={value}"));
                }
            }
            if let Some(seed) = seed {
                words.push(format!("seed={seed}"));
            }
        }
        let is_training = self.reporter.training_stage() == Some(&job.stage);
        let omits_stage = brief && is_training && !words.is_empty();
        if job.is_built_in() && !omits_stage || words.is_empty() {
            words.insert(0, job.stage.to_string());
        }
        printable(&words.join(" "))
    }
}
