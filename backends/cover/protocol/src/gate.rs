//! The disagreement gate: a confident audio or visual prediction that contradicts the text's
//! overrides the fused prediction.

use crate::modality::{Modality, ModalityMask};

/// The weights of the audio and the visual single view, for a sample with `mask`. A view fires if
/// it is at least `tau / 2` from neutral, on the other side from the text.
///
/// `singles` are the sample's text, audio and visual single-view predictions on the [0,1] scale. If
/// the sample lacks text, the first is the empty view's prediction, and the gate can still fire.
pub fn weights(mask: ModalityMask, singles: [f32; 3], tau: f64) -> [f32; 2] {
    let text = singles[Modality::Text.index()] - 0.5;
    let margin = (tau / 2.0) as f32;
    let fired = [Modality::Audio, Modality::Visual].map(|modality| {
        let judgment = singles[modality.index()] - 0.5;
        f32::from(mask.has(modality) && judgment * text < 0.0 && judgment.abs() >= margin)
    });
    let total = (fired[0] + fired[1]).max(1.0);
    fired.map(|gate| gate / total)
}

/// The prediction in robust mode: the full view's, replaced by the single views that fire.
pub fn robust(mask: ModalityMask, full: f32, singles: [f32; 3], tau: f64) -> f32 {
    let [audio, visual] = weights(mask, singles, tau);
    full + audio * (singles[1] - full) + visual * (singles[2] - full)
}
