//! How a baseline declares its parameters, once for both planning and training.

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use sweeps::{Params, Value};

pub(super) use crate::parameters::types::COUNT;
use crate::parameters::types::ParamType;
pub(super) use crate::parameters::types::ParamType::*;

/// The `epochs` of a method that ends only by its early stop.
pub(super) const NO_LIMIT: usize = 100_000;

/// Declares a struct of settings. Each field is a parameter of recipes, written `name: RustType =
/// ParamType => [presets]`, with one preset or five: for MOSI, MOSEI, CH-SIMS, CH-SIMSv2 and
/// IEMOCAP. Methods that share a parameter's name must give it the same `ParamType`.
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
    /// The preset for the corpus with this index among the five.
    pub(super) preset: fn(usize) -> serde_json::Value,
}

/// The list of a settings struct's parameters. `settings!` implements this trait.
pub trait DeclaredParameters: DeserializeOwned {
    const PARAMETERS: &[BaselineParameter];
}

/// A baseline's settings. A method of one stage has `epochs`, one of two has `stage1_epochs` and
/// `stage2_epochs`, and each has `batch`.
pub trait Settings: DeclaredParameters {
    /// The value of `method`.
    const NAME: &str;
    /// The method's name as the paper spells it.
    const TITLE: &str;
    /// Part of a training's id. Raise it whenever the method's arithmetic changes.
    const VERSION: u32;
    /// The peak GPU memory of a training on MOSEI, as `tests/paper/cuda/counts.rs` counts it.
    const GPU_MIB: u64;
    /// Whether `hidden_features` changes the method's training.
    const READS_HIDDEN: bool;
    /// Whether the method runs on the CPU by default, because a step is so many small kernels that
    /// launching them on a GPU takes longer than one core needs for the arithmetic.
    const PREFERS_CPU: bool = false;
    /// Whether the weights are updated after every batch, even if the method has `accumulate`.
    const UPDATES_EACH_BATCH: bool = false;

    /// Checks that the sizes fit each other, and fit sequences of `frames` steps.
    fn check(&self, frames: usize) -> Result<()>;
}

/// A baseline's declaration without its settings type. The fields are documented in [`Settings`].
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
    /// The baseline that the settings type `S` declares.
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

    /// The defaults of the baseline's own parameters on a corpus. The demo and a user's own corpus
    /// take MOSI's.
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

/// Checks that a number of heads or groups divides a width. Each argument is a parameter's name and
/// value.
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

/// Checks the sizes of MulT's encoder, whose positional encoding needs at least two pairs of
/// channels.
pub(super) fn check_encoder(width: usize, heads: usize) -> Result<()> {
    ensure!(
        width >= 4 && width.is_multiple_of(2),
        "`width` is {width}, and the position code needs an even number from 4 up"
    );
    check_divides(("heads", heads), ("width", width))
}
