//! Planning the paper's runs, from a recipe to a plan.

mod backbones;
mod baselines;
mod data_files;
mod hub;
mod parameters;
mod published;
mod saved_run;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use cover_protocol::{CoverPlanner, DataFolder};
use formats::hub::Hub;
use sweeps::{Job, JobId, Overrides, Plan, PlanContext, Recipe};

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../..")
        .join(path)
}

fn golden(path: &str) -> PathBuf {
    repository("tests/golden/cover").join(path)
}

/// A temporary project folder with its own data folder and hub cache. The hub is offline.
struct Project {
    folder: tempfile::TempDir,
    files: BTreeMap<String, PathBuf>,
    variables: BTreeMap<&'static str, String>,
    cpu: bool,
    dry_run: bool,
}

impl Project {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let home = folder.path().join("hf").display().to_string();
        let variables = [("HF_HOME", home), ("HF_HUB_OFFLINE", "1".into())].into();
        Self {
            folder,
            files: BTreeMap::new(),
            variables,
            cpu: false,
            dry_run: true,
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().canonicalize().unwrap().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// Copies one of the reference vectors into the project.
    fn copy(&self, vector: &str, name: &str) {
        self.write(name, fs::read(golden(vector)).unwrap());
    }

    fn planner(&self) -> CoverPlanner {
        let data = DataFolder {
            root: self.path("data"),
            files: self.files.clone(),
        };
        CoverPlanner::with_hub(
            data,
            self.cpu,
            Hub::from_variables(|name| self.variables.get(name).cloned()),
        )
    }

    fn context(&self) -> PlanContext {
        PlanContext {
            store: self.path("store"),
            digests: self.path("store/digests"),
            dry_run: self.dry_run,
        }
    }

    /// Plans a recipe file. `set` holds `KEY=VALUE` overrides, separated by spaces.
    fn plan_file(&self, recipe: &Path, set: &str) -> Result<Plan, String> {
        let overrides = Overrides {
            set: set.split_whitespace().map(String::from).collect(),
            only: Vec::new(),
        };
        let plan = Recipe::load(recipe).and_then(|recipe| {
            let mut planner = command::CommandPlanner::new(self.planner());
            sweeps::plan(&recipe, &overrides, &mut planner, &self.context())
        });
        plan.map_err(|error| format!("{error:#}"))
    }

    /// Plans a recipe with these `[params]`. `;` stands for a line break.
    fn plan(&self, params: &str) -> Result<Plan, String> {
        self.write("r.toml", format!("[params]\n{}", params.replace(';', "\n")));
        self.plan_file(&self.path("r.toml"), "")
    }

    fn table1(&self, set: &str) -> Plan {
        self.plan_file(&repository("recipes/table1.toml"), set)
            .unwrap()
    }

    #[track_caller]
    fn assert_rejects(&self, params: &str, expected: &str) {
        assert_mentions(self.plan(params).map(|plan| plan.table.runs), expected);
    }
}

#[track_caller]
fn assert_mentions<T: std::fmt::Debug>(result: Result<T, impl std::fmt::Display>, expected: &str) {
    let message = format!("{:#}", result.expect_err(expected));
    assert!(
        message.contains(expected),
        "expected `{expected}` in: {message}"
    );
}

/// The plan's jobs of one stage.
fn stage<'a>(plan: &'a Plan, stage: &str) -> Vec<&'a Job> {
    plan.graph
        .jobs
        .iter()
        .filter(|job| &*job.stage == stage)
        .collect()
}

fn ids(plan: &Plan) -> BTreeSet<JobId> {
    plan.graph.jobs.iter().map(|job| job.id).collect()
}
