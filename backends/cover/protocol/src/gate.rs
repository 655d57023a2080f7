//! The disagreement gate: a confident voice or face that contradicts the words overrides them.

use crate::modality::{Modality, ModalityMask};

/// The weights of the audio and the visual view, for a sample that has `key`.
///
/// `singles` are its text, audio and visual single-view predictions on the [0,1] scale. Where the
/// sample lacks text, the first is the empty view's prediction, and the gate can still fire.
pub fn weights(key: ModalityMask, singles: [f32; 3], tau: f64) -> [f32; 2] {
    let text = singles[Modality::Text.index()] - 0.5;
    let margin = (tau / 2.0) as f32;
    let fired = [Modality::Audio, Modality::Visual].map(|modality| {
        let own = singles[modality.index()] - 0.5;
        f32::from(key.has(modality) && own * text < 0.0 && own.abs() >= margin)
    });
    let total = (fired[0] + fired[1]).max(1.0);
    fired.map(|gate| gate / total)
}

/// The robust-mode prediction, from the full view's and the single views'.
pub fn robust(key: ModalityMask, full: f32, singles: [f32; 3], tau: f64) -> f32 {
    let [audio, visual] = weights(key, singles, tau);
    full + audio * (singles[1] - full) + visual * (singles[2] - full)
}
