//! The recipe language, through the crate's public interface.

mod commands;
mod includes;
mod language;
mod mistakes;
mod properties;
mod searches;
mod stored;
mod values;

use std::fs;
use std::path::{Path, PathBuf};

use command::CommandPlanner;
use sweeps::{
    Diagnostic, GraphBuilder, JobId, JobSpec, Overrides, Params, Plan, PlanContext, Recipe,
    RecipeError, RunOutputs, Value, Workload,
};

/// A small workload. The default of `epochs` depends on `model`, only the model `deep` reads
/// `depth`, and `cutoff` affects only the scoring.
struct Toy;

impl Workload for Toy {
    fn check_key(&self, key: &str) -> Result<(), Diagnostic> {
        const KEYS: [&str; 8] = [
            "model", "corpus", "seed", "lr", "depth", "epochs", "cutoff", "range",
        ];
        if KEYS.contains(&key) {
            return Ok(());
        }
        Err(Diagnostic::new(format!("unknown parameter `{key}`")).suggest(key, KEYS))
    }

    fn canonical(&self, key: &str, value: &Value, _folder: &Path) -> Result<Value, Diagnostic> {
        match key {
            "lr" if value.as_f64().is_none() => Err(Diagnostic::new("`lr` must be a number")),
            _ => Ok(value.clone()),
        }
    }

    fn takes_list(&self, key: &str) -> bool {
        key == "range"
    }

    fn fill_defaults(&self, _variant: usize, params: &mut Params) {
        let deep = *params.entry("model".into()).or_insert("linear".into()) == "deep".into();
        params
            .entry("epochs".into())
            .or_insert(Value::Int(if deep { 30 } else { 10 }));
    }

    fn keep_read(&self, _variant: usize, params: &mut Params) {
        if params["model"] != "deep".into() {
            params.remove("depth");
        }
    }

    fn add_run(
        &mut self,
        _variant: usize,
        params: &Params,
        graph: &mut GraphBuilder,
    ) -> Result<RunOutputs, Diagnostic> {
        if params["epochs"] == Value::Int(13) {
            return Err(Diagnostic::new("unlucky").about(&["epochs"]));
        }
        let (evaluation, params) = params
            .clone()
            .into_iter()
            .partition(|(key, _)| key.as_ref() == "cutoff");
        let fit = graph.job(JobSpec {
            stage: "fit".into(),
            params,
            ..JobSpec::default()
        });
        Ok(RunOutputs {
            jobs: [("fit".into(), fit)].into(),
            evaluation,
        })
    }
}

/// A temporary folder with recipes and a store.
struct Project(tempfile::TempDir);

impl Project {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self
    }

    fn context(&self) -> PlanContext {
        PlanContext {
            store: self.path("store"),
            digests: self.path("store/digests"),
            dry_run: false,
        }
    }

    /// Plans a recipe file. A flag is a `--set`, or `--only LABEL`.
    fn plan_file(&self, name: &str, flags: &[&str]) -> Result<Plan, RecipeError> {
        let mut overrides = Overrides::default();
        for flag in flags {
            match flag.strip_prefix("--only ") {
                Some(label) => overrides.only.push(label.into()),
                None => overrides.set.push(flag.to_string()),
            }
        }
        sweeps::plan(
            &Recipe::load(&self.path(name))?,
            &overrides,
            &mut CommandPlanner::new(Toy),
            &self.context(),
        )
    }

    /// Writes the recipe to `r.toml`, and plans it.
    fn plan(&self, recipe: &str, flags: &[&str]) -> Result<Plan, RecipeError> {
        self.write("r.toml", recipe).plan_file("r.toml", flags)
    }
}

/// Plans a valid recipe in a project of its own.
fn plan(recipe: &str, flags: &[&str]) -> Plan {
    Project::new().plan(recipe, flags).unwrap()
}

/// Each run's values of these keys, such as `a 1 -`, with a dash for a key that the run lacks.
fn values(plan: &Plan, keys: &[&str]) -> Vec<String> {
    let row = |run: &sweeps::Run| {
        let value = |key: &&str| run.params.get(*key).map_or("-".into(), Value::to_string);
        keys.iter().map(value).collect::<Vec<_>>().join(" ")
    };
    plan.table.runs.iter().map(row).collect()
}

/// The ids of a plan's jobs.
fn ids(plan: &Plan) -> std::collections::BTreeSet<JobId> {
    plan.graph.jobs.iter().map(|job| job.id).collect()
}
