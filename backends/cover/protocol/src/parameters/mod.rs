//! The parameters that a recipe can set for the paper's runs.
//!
//! `declarations.rs` declares each parameter once, and each baseline declares its own with
//! `settings!`. Validation, defaults, the JSON Schema and typed access all follow from there.

#[macro_use]
mod macros;

pub mod choices;
pub mod declarations;
mod read_by;
pub mod schema;
mod typed;
pub mod types;

use std::sync::LazyLock;

use sweeps::{Diagnostic, Name, Params, Value};

pub use read_by::ReadBy;
pub use typed::{BenchmarkFile, RunParams};

use crate::baselines::BASELINES;
use types::ParamType;

/// The first stage whose job id includes a parameter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Prepare,
    Annotate,
    Train,
    Predict,
    /// The parameter is in no job id: it says how a prediction table is scored.
    Evaluate,
    /// The parameter only selects other parameters or extra jobs, or has no effect.
    Plan,
}

type DefaultFn = Box<dyn Fn(RunParams) -> Option<Value> + Send + Sync>;

/// One parameter's declaration, without its Rust type.
pub struct Parameter {
    pub name: Name,
    pub param_type: ParamType,
    stage: Stage,
    read_by: ReadBy,
    /// Computes the default from the parameters that are declared earlier.
    default: DefaultFn,
    /// Whether the parameter also applies to a user's program that orch scores.
    pub shared: bool,
    /// The key in the authors' `config.json`, if it differs from `name`.
    pub authors_name: Option<&'static str>,
}

impl Parameter {
    fn new(name: &str, param_type: ParamType, stage: Stage, read_by: ReadBy) -> Self {
        Self {
            name: name.into(),
            param_type,
            stage,
            read_by,
            default: Box::new(|_| None),
            shared: false,
            authors_name: None,
        }
    }

    /// Completes the sentence "it is read by …".
    pub fn describe_readers(&self) -> String {
        let mut readers = Vec::from_iter(self.read_by.describe().map(String::from));
        if self.read_by != ReadBy::All {
            let baselines = BASELINES.iter().filter(|baseline| baseline.has(&self.name));
            readers.extend(baselines.map(|baseline| format!("`{}`", baseline.name)));
        }
        readers.join(", ")
    }
}

/// Every parameter: first those of `declarations.rs`, then those that only baselines have.
static PARAMETERS: LazyLock<Vec<Parameter>> = LazyLock::new(|| {
    let mut all = declarations::all();
    for own in BASELINES.iter().flat_map(|baseline| baseline.parameters) {
        match all.iter().find(|known| &*known.name == own.name) {
            Some(known) => assert_eq!(
                known.param_type, own.param_type,
                "`{}` has two types",
                own.name
            ),
            None => all.push(Parameter::new(
                own.name,
                own.param_type,
                Stage::Train,
                ReadBy::Baselines,
            )),
        }
    }
    all
});

/// Looks up a parameter by name. The error for an unknown name suggests a known one.
pub fn find(key: &str) -> Result<&'static Parameter, Diagnostic> {
    let found = PARAMETERS.iter().find(|parameter| &*parameter.name == key);
    found.ok_or_else(|| {
        let unknown = Diagnostic::new(format!("unknown parameter `{key}`"));
        match find_by_authors_name(key) {
            Some(parameter) => unknown.suggest(&parameter.name, [&parameter.name]),
            None => unknown.suggest(key, PARAMETERS.iter().map(|parameter| &parameter.name)),
        }
    })
}

/// Looks up a parameter by the different name that the authors use for it.
pub fn find_by_authors_name(key: &str) -> Option<&'static Parameter> {
    PARAMETERS
        .iter()
        .find(|parameter| parameter.authors_name == Some(key))
}

/// Adds the default of each parameter that `params` lacks. `cpu` is true if the user chose the CPU.
pub fn fill_defaults(params: &mut Params, cpu: bool) {
    if let Some(baseline) = RunParams(params).baseline() {
        baseline.fill_defaults(params);
    }
    if cpu {
        params.entry("precision".into()).or_insert("f32".into());
    }
    for parameter in PARAMETERS.iter() {
        if !params.contains_key(&parameter.name)
            && let Some(value) = (parameter.default)(RunParams(params))
        {
            params.insert(parameter.name.clone(), value);
        }
    }
}

/// Removes the parameters that the run does not read.
pub fn retain_read(params: &mut Params) {
    let baseline = RunParams(params).baseline();
    for parameter in PARAMETERS.iter() {
        if params.contains_key(&parameter.name)
            && !parameter.read_by.includes(RunParams(params))
            && !baseline.is_some_and(|baseline| baseline.has(&parameter.name))
        {
            params.remove(&parameter.name);
        }
    }
}

impl RunParams<'_> {
    /// The run's parameters that belong to `stage`.
    pub fn of_stage(self, stage: Stage) -> Params {
        PARAMETERS
            .iter()
            .filter(|parameter| parameter.stage == stage)
            .filter_map(|parameter| self.0.get_key_value(&parameter.name))
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    }

    /// The names of the parameters of `stage` that the run sets to something other than the default.
    pub fn non_default(self, stage: Stage) -> impl Iterator<Item = &'static str> {
        let differs = move |parameter: &&Parameter| {
            let value = self.0.get(&parameter.name);
            parameter.stage == stage
                && value.is_some()
                && value != (parameter.default)(self).as_ref()
        };
        PARAMETERS
            .iter()
            .filter(differs)
            .map(|parameter| &*parameter.name)
    }
}
