//! The display name, group and tag that a run gets in W&B.

use std::collections::HashMap;

use diagnostic::printable;
use results::{Reporter, config_key, hash_key, history, trials};
use sweeps::{Job, JobId, Plan, Run};

/// W&B's limit for a display name or a group.
const MAX_NAME_CHARS: usize = 128;
/// W&B's limit for a tag.
const MAX_TAG_CHARS: usize = 64;
/// The length of the digest that distinguishes groups with the same title.
const GROUP_DIGITS: usize = 6;

/// Names the runs of one plan.
pub struct Namer<'a> {
    plan: &'a Plan,
    jobs: HashMap<JobId, &'a Job>,
}

impl<'a> Namer<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        let jobs = plan.graph.jobs.iter().map(|job| (job.id, job)).collect();
        Self { plan, jobs }
    }

    /// A run's display name, such as "baseline lr=0.5 seed=1".
    pub fn name(&self, run: &Run) -> String {
        let seed = run.seed.as_ref().map(|seed| format!(" seed={seed}"));
        title_with_suffix(run, &seed.unwrap_or_default())
    }

    /// A run's group, which it shares with the runs that differ only in their seed. W&B averages
    /// over a group, so the name ends with a digest of the parameters and inputs: a smoke test or
    /// an edited script must get a different group.
    pub fn group(&self, run: &Run) -> String {
        let version_and_inputs = |id: &JobId| {
            let job = self.jobs[id];
            let contents = self.plan.inputs_of(job).map(|(_, input)| &input.content);
            (job.version, Vec::from_iter(contents))
        };
        let sources = hash_key(&Vec::from_iter(run.jobs.values().map(version_and_inputs)));
        let digest = blake3::hash(&[config_key(run), sources].concat()).to_hex();
        title_with_suffix(run, &format!(" ({})", &digest[..GROUP_DIGITS]))
    }

    /// The tag of all the plan's runs, which is the plan's name.
    pub fn tag(&self) -> String {
        printable(&self.plan.name)
            .chars()
            .take(MAX_TAG_CHARS)
            .collect()
    }
}

/// For each training job, the group and the name of the first run that it belongs to.
pub fn by_training_job(plan: &Plan, reporter: &dyn Reporter) -> HashMap<JobId, (String, String)> {
    let mut names = HashMap::new();
    for plan in plan.tables() {
        let namer = Namer::new(plan);
        let trial_plan = trials::as_plan(plan);
        let trials = trial_plan.iter().flat_map(|plan| &plan.table.runs);
        for run in trials.chain(&plan.table.runs) {
            if let Some(job) = history::training_job(reporter, run) {
                names
                    .entry(job)
                    .or_insert_with(|| (namer.group(run), namer.name(run)));
            }
        }
    }
    names
}

/// The run's label and axis values, truncated so that `suffix` fits after them.
fn title_with_suffix(run: &Run, suffix: &str) -> String {
    let axes = run
        .cell
        .iter()
        .map(|(key, value)| format!(" {key}={value}"));
    let title = printable(&format!("{}{}", run.label, String::from_iter(axes)));
    let max_chars = MAX_NAME_CHARS.saturating_sub(suffix.chars().count());
    title
        .chars()
        .take(max_chars)
        .chain(suffix.chars())
        .collect()
}
