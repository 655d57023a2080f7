//! How a baseline states its parameters, once for the planner and the trainer.

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use sweeps::{Params, Value};

pub(super) use crate::parameters::types::COUNT;
use crate::parameters::types::ParamType;
pub(super) use crate::parameters::types::ParamType::*;

/// The `epochs` of a method that ends only by its early stop.
pub(super) const NO_LIMIT: usize = 100_000;

/// Declares a struct of settings. Each field is a parameter of recipes, written
/// `name: type = kind => [presets]`, with one preset or five: those of MOSI, MOSEI, CH-SIMS,
/// CH-SIMSv2 and IEMOCAP. Methods that share a name must give it the same kind.
macro_rules! settings {
    ($(#[$attribute:meta])* pub struct $name:ident {
        $($(#[$doc:meta])* $field:ident: $type:ty = $param_type:expr => [$($preset:expr),+],)*
    }) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, PartialEq, serde::Deserialize)]
        pub struct $name {
            $($(#[$doc])* pub $field: $type,)*
        }

        impl $crate::baselines::declare::DeclaredParameters for $name {
            const PARAMETERS: &[$crate::baselines::BaselineParameter] = &[$($crate::baselines::BaselineParameter {
                name: stringify!($field),
                param_type: $param_type,
                preset: |column| {
                    let presets: &[$type] = &[$($preset),+];
                    serde_json::json!(presets[if presets.len() == 1 { 0 } else { column }])
                },
            },)*];
        }
    };
}

/// One parameter of a baseline.
pub struct BaselineParameter {
    pub name: &'static str,
    pub(crate) param_type: ParamType,
    pub(super) preset: fn(usize) -> serde_json::Value,
}

/// What `settings!` implements.
pub trait DeclaredParameters: DeserializeOwned {
    const PARAMETERS: &[BaselineParameter];
}

/// A baseline's settings. A method of one stage has `epochs`, one of two has `stage1_epochs` and
/// `stage2_epochs`, and each has `batch`.
pub trait Settings: DeclaredParameters {
    /// The value of `method`.
    const NAME: &str;
    /// As the paper spells it.
    const TITLE: &str;
    /// Part of a training's id. Raise it whenever the method's arithmetic changes.
    const VERSION: u32;
    /// The peak GPU memory of a training on MOSEI, as `tests/paper/cuda/counts.rs` counts it.
    const GPU_MIB: u64;
    /// Whether `hidden_features` changes its training.
    const READS_HIDDEN: bool;
    /// Whether a step is so many small kernels that launching them takes longer than a CPU core
    /// needs for the arithmetic.
    const PREFERS_CPU: bool = false;
    /// Whether its weights move after every batch, even if it has `accumulate`.
    const UPDATES_EACH_BATCH: bool = false;

    /// Refuses sizes that do not fit each other, or sequences of this many frames.
    fn check(&self, frames: usize) -> Result<()>;
}

/// A baseline as the planner knows it. The fields are those of [`Settings`].
pub struct Baseline {
    pub name: &'static str,
    pub title: &'static str,
    pub version: u32,
    pub gpu_mib: u64,
    pub reads_hidden: bool,
    pub prefers_cpu: bool,
    pub updates_each_batch: bool,
    pub parameters: &'static [BaselineParameter],
    pub(crate) check: fn(&Params, usize) -> Result<()>,
}

impl Baseline {
    pub(super) const fn of<S: Settings>() -> Self {
        Self {
            name: S::NAME,
            title: S::TITLE,
            version: S::VERSION,
            gpu_mib: S::GPU_MIB,
            reads_hidden: S::READS_HIDDEN,
            prefers_cpu: S::PREFERS_CPU,
            updates_each_batch: S::UPDATES_EACH_BATCH,
            parameters: S::PARAMETERS,
            check: |params, frames| sweeps::from_params::<S>(params)?.check(frames),
        }
    }

    /// Whether the baseline declares a parameter of this name.
    pub(crate) fn has(&self, key: &str) -> bool {
        self.parameters.iter().any(|own| own.name == key)
    }

    /// Its own parameters on a corpus. The demo and a user's own corpus take MOSI's.
    pub fn preset(&self, dataset: &str) -> Params {
        let column = match dataset {
            "mosei" => 1,
            "sims" => 2,
            "simsv2" => 3,
            "iemocap" | "meld" | "mustardpp" => 4,
            _ => 0,
        };
        let entry = |parameter: &BaselineParameter| {
            let value = Value::try_from((parameter.preset)(column));
            (
                parameter.name.into(),
                value.expect("a preset is a scalar").normalized(),
            )
        };
        self.parameters.iter().map(entry).collect()
    }
}

/// Refuses a width that its heads do not divide. Each comes with its name in recipes.
pub(super) fn check_divides(
    (heads_key, heads): (&str, usize),
    (key, width): (&str, usize),
) -> Result<()> {
    ensure!(
        width.is_multiple_of(heads),
        "`{key}` is {width}, which is not a multiple of `{heads_key}`, {heads}"
    );
    Ok(())
}

/// Refuses what MulT's encoder cannot be built with: its position code needs two pairs of channels.
pub(super) fn check_encoder(width: usize, heads: usize) -> Result<()> {
    ensure!(
        width >= 4 && width.is_multiple_of(2),
        "`width` is {width}, and the position code needs an even number from 4 up"
    );
    check_divides(("heads", heads), ("width", width))
}
