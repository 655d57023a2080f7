//! The instruction in front of every view. It is a model input: one changed byte changes results.

use cover_protocol::pattern::{Key, Modality};

/// The prompt for a sample that has `key`. It ends with a space.
pub fn text(key: Key) -> String {
    let list = |present: bool, otherwise: &str| {
        let names: Vec<_> = Modality::ALL
            .into_iter()
            .filter(|&modality| key.has(modality) == present)
            .map(Modality::name)
            .collect();
        if names.is_empty() {
            otherwise.to_owned()
        } else {
            names.join(", ")
        }
    };
    let (available, missing) = (list(true, "no available modality"), list(false, "none"));
    format!(
        "Given the available {available} features from a video clip. The {missing} modality is \
         missing. Based on the available modalities, please infer and reconstruct the useful \
         latent representations for the missing {missing} modalities at the designated positions. \
         Then integrate and enhance all multimodal features for multimodal sentiment analysis. \
         Output the fused multi-dimensional feature representations at the designated feature \
         dimension positions: "
    )
}
