//! The seam between recipes and what they run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::{Diagnostic, GraphBuilder, Input, JobId, Name, Params, Value};

/// Says which parameters exist and which jobs a run needs.
pub trait Workload {
    /// Checks that a parameter of this name exists.
    fn check_key(&self, key: &str) -> Result<(), Diagnostic>;

    /// Checks a value and gives its one spelling. A path is relative to `folder`.
    fn canonical(&self, key: &str, value: &Value, folder: &Path) -> Result<Value, Diagnostic>;

    /// Whether one value of this key is a list of numbers, so that such a list is not an axis.
    fn takes_list(&self, _key: &str) -> bool {
        false
    }

    /// Checks that a metric of this name can exist.
    fn check_metric(&self, _name: &str) -> Result<(), Diagnostic> {
        Ok(())
    }

    /// Checks that a search may choose by this metric.
    fn check_selection(&self, metric: &str) -> Result<(), Diagnostic> {
        self.check_metric(metric)
    }

    /// Whether a key means the same for a user's scored program as for the workload's own runs.
    fn shares(&self, _key: &str) -> bool {
        false
    }

    /// Adds the jobs that a user's scored program needs, and those that score it.
    fn add_scoring(
        &mut self,
        _params: &Params,
        _graph: &mut GraphBuilder,
    ) -> Result<ScoringSetup, Diagnostic> {
        Err(Diagnostic::new(
            "there is nothing to score this program with",
        ))
    }

    /// Adds the default of each key that was not given.
    fn fill_defaults(&self, _params: &mut Params) {}

    /// Drops the keys that this run does not read. It must not look at the machine.
    fn keep_read(&self, _params: &mut Params) {}

    /// Which runs would read a key, for the user who gave it to runs that do not.
    fn who_reads(&self, _key: &str) -> Option<String> {
        None
    }

    /// Called before the first run of each graph: ids from an earlier graph mean nothing in it.
    fn begin(&mut self) {}

    /// Adds the jobs of one run, given the parameters that it reads.
    fn add_run(
        &mut self,
        params: &Params,
        graph: &mut GraphBuilder,
    ) -> Result<RunOutputs, Diagnostic>;

    /// Learns enough about one of [`crate::Plan::downloads`] to pin it. It is called only once the
    /// recipe is known to be sound and no file is missing, and never in a dry run.
    fn pin_download(&mut self, _name: &str) -> Result<(), Diagnostic> {
        Ok(())
    }

    /// Completes an input's download, if it has one. Call it before resolving the inputs of jobs
    /// that are yet to run. `progress` is told of each file as it starts.
    fn fetch(&self, _input: &Input, _progress: &mut dyn FnMut(&str)) -> Result<(), Diagnostic> {
        Ok(())
    }

    /// The places where an input could be on this host.
    fn locate(&self, _input: &Input) -> Vec<PathBuf> {
        Vec::new()
    }
}

/// Where a run's result comes from.
#[derive(Debug, Default)]
pub struct RunOutputs {
    /// The jobs, by role.
    pub jobs: BTreeMap<Name, JobId>,
    /// The parameters that say how to score them.
    pub evaluation: Params,
}

/// How a user's program joins a workload's table.
#[derive(Debug, Default)]
pub struct ScoringSetup {
    /// The parameters that the program gets.
    pub params: Params,
    /// The jobs that it waits for, by role.
    pub needs: BTreeMap<Name, JobId>,
    /// What its result is read from, besides its own job.
    pub reads: RunOutputs,
}
