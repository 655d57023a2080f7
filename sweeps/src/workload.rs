//! The interface between recipes and the code that they run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::{
    Diagnostic, GraphBuilder, Input, JobGraph, JobId, Name, Params, PlanContext, Recipe,
    RecipeError, Value,
};

/// The planning half of a workload: which parameters exist, and which jobs a run needs.
///
/// [`crate::plan()`] calls [`load_recipe`](Self::load_recipe) and checks the recipe's keys and
/// values. For each run it then calls [`fill_defaults`](Self::fill_defaults),
/// [`keep_read`](Self::keep_read) and [`add_run`](Self::add_run), and at the end
/// [`finish`](Self::finish). A `variant` argument is a position in [`Recipe::variants`].
pub trait Workload {
    /// Selects the recipe that the following calls are about. `set_keys` are the keys of `--set`.
    /// Only a workload that reads tables of its own from a recipe needs this.
    fn load_recipe(
        &mut self,
        _recipe: &Recipe,
        _set_keys: &[Name],
        _context: &PlanContext,
    ) -> Result<(), RecipeError> {
        Ok(())
    }

    /// Checks that a parameter of this name exists.
    fn check_key(&self, key: &str) -> Result<(), Diagnostic>;

    /// Whether the key has no declared type, so that its values are passed on as written, unchecked.
    /// A `variant` of `None` asks whether that holds in every variant.
    fn is_untyped(&self, _variant: Option<usize>, _key: &str) -> bool {
        false
    }

    /// Checks a value and returns its canonical form. A relative path starts at `folder`.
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

    /// Whether a key also applies, with the same meaning, to a user's command that this workload scores.
    fn shares(&self, _key: &str) -> bool {
        false
    }

    /// Adds the jobs that a user's scored command depends on, and the jobs that score it.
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
    fn fill_defaults(&self, _variant: usize, _params: &mut Params) {}

    /// Removes the keys that a run does not read. The result must not depend on the machine.
    fn keep_read(&self, _variant: usize, _params: &mut Params) {}

    /// A hint that says which runs would read a key, for the error that none does.
    fn who_reads(&self, _key: &str) -> Option<String> {
        None
    }

    /// Called before a recipe's first run is added. Ids from an earlier graph must be forgotten.
    fn begin(&mut self) {}

    /// Adds the jobs of one run, given the parameters that the run reads.
    fn add_run(
        &mut self,
        variant: usize,
        params: &Params,
        graph: &mut GraphBuilder,
    ) -> Result<RunOutputs, Diagnostic>;

    /// Called with the complete graph of these recipes, to set fields that are in no job's id.
    fn finish(&self, _graph: &mut JobGraph, _recipes: &[&Recipe]) {}

    /// Looks up the revision of one of [`crate::Preview::downloads`], so that planning again can
    /// pin it. Called only if the recipe is valid and no file is missing, and never in a dry run.
    fn pin_download(&mut self, _name: &str) -> Result<(), Diagnostic> {
        Ok(())
    }

    /// Completes an input's download, if it has one. Call this before [`Input::resolve`] for jobs
    /// that are yet to run. `progress` receives a message as each file starts.
    fn fetch(&self, _input: &Input, _progress: &mut dyn FnMut(&str)) -> Result<(), Diagnostic> {
        Ok(())
    }

    /// The paths at which an input could be on this host.
    fn locate(&self, _input: &Input) -> Vec<PathBuf> {
        Vec::new()
    }
}

/// The jobs from whose outputs a run's result is computed.
#[derive(Debug, Default)]
pub struct RunOutputs {
    /// The jobs, by role.
    pub jobs: BTreeMap<Name, JobId>,
    /// The parameters that say how to score the outputs.
    pub evaluation: Params,
}

/// How a workload scores one run of a user's command.
#[derive(Debug, Default)]
pub struct ScoringSetup {
    /// The parameters that the command receives.
    pub params: Params,
    /// The jobs that the command depends on, by role.
    pub needs: BTreeMap<Name, JobId>,
    /// The run's outputs, apart from the command's own job.
    pub outputs: RunOutputs,
}
