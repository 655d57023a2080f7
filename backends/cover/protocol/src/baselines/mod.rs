//! The nine baselines without their tensors: each one's parameters, presets and limits.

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

/// In the order of the paper's tables.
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

/// The baseline whose `method` is this.
pub fn find(method: &str) -> Option<&'static Baseline> {
    BASELINES.iter().find(|baseline| baseline.name == method)
}

/// What every baseline's training has beside its own [`Settings`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CommonSettings {
    pub method: String,
    pub seed: u64,
    /// Left out for a method that never reads them.
    #[serde(default)]
    pub hidden_features: HiddenFeatures,
}

#[deprecated(note = "use CommonSettings")]
pub type Common = CommonSettings;
