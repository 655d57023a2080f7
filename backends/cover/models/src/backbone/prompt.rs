//! The instruction that precedes every view. It is a model input, so changing one byte changes
//! results.

use cover_protocol::modality::{Modality, ModalityMask};

/// The prompt for a sample with the modalities `mask`. It ends with a space.
pub fn text(mask: ModalityMask) -> String {
    let list = |present: bool, otherwise: &str| {
        let names: Vec<_> = Modality::ALL
            .into_iter()
            .filter(|&modality| mask.has(modality) == present)
            .map(Modality::name)
            .collect();
        if names.is_empty() {
            otherwise.to_owned()
        } else {
            names.join(", ")
        }
    };
    let available = list(true, "no available modality");
    let missing = list(false, "none");
    format!(
        "Given the available {available} features from a video clip. The {missing} modality is \
         missing. Based on the available modalities, please infer and reconstruct the useful \
         latent representations for the missing {missing} modalities at the designated positions. \
         Then integrate and enhance all multimodal features for multimodal sentiment analysis. \
         Output the fused multi-dimensional feature representations at the designated feature \
         dimension positions: "
    )
}
