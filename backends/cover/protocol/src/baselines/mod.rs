//! The parameters, presets and size limits of the nine baselines. Their networks are in
//! `cover-models`.

#[macro_use]
mod declare;

pub mod dicmor;
pub mod imder;
pub mod lnln;
pub mod misa;
pub mod mmin;
pub mod momke;
pub mod mplmm;
pub mod mult;
pub mod tfr_net;

pub use crate::parameters::choices::HiddenFeatures;
pub use declare::{Baseline, BaselineParameter, Settings};

use serde::{Deserialize, Serialize};

/// Every baseline, in the order of the paper's tables.
pub const BASELINES: &[Baseline] = &[
    Baseline::of::<mult::Mult>(),
    Baseline::of::<misa::Misa>(),
    Baseline::of::<mmin::Mmin>(),
    Baseline::of::<tfr_net::TfrNet>(),
    Baseline::of::<imder::Imder>(),
    Baseline::of::<dicmor::Dicmor>(),
    Baseline::of::<momke::Momke>(),
    Baseline::of::<lnln::Lnln>(),
    Baseline::of::<mplmm::Mplmm>(),
];

/// Looks up a baseline by its value of `method`.
pub fn find(method: &str) -> Option<&'static Baseline> {
    BASELINES.iter().find(|baseline| baseline.name == method)
}

/// The settings that every baseline's training has in addition to its own [`Settings`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CommonSettings {
    pub method: String,
    pub seed: u64,
    /// Absent from the job of a method that never reads hidden features.
    #[serde(default)]
    pub hidden_features: HiddenFeatures,
}
