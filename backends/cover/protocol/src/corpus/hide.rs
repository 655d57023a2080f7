//! The `hide` stage, for experiments in which each sample permanently lacks some modalities. The
//! stage writes a copy of the corpus without those features, so no method can read them by mistake.

use std::path::Path;

use anyhow::{Result, ensure};
use half::f16;

use super::{Corpus, Samples, Split, SplitName, write};
use crate::masks;
use crate::modality::Modality;
use crate::settings::{HideSettings, Missing};

/// Writes the required splits of `corpus`, with one fixed mask for each training and validation
/// sample. The features and unimodal labels of the masked modalities become 0.
pub fn hide(corpus: &Corpus, settings: HideSettings, out: &Path) -> Result<()> {
    ensure!(
        settings.missing != Missing::Dynamic,
        "dynamic missingness hides nothing from the corpus"
    );
    let splits = corpus.required().iter();
    let splits = splits
        .map(|split| (split.name(), masked_samples(split, settings)))
        .collect();
    write(out, corpus.description(), &splits, |writer| {
        for split in corpus.required() {
            let masks = splits[&split.name()].masks.as_ref();
            for modality in Modality::ALL {
                let zeros = vec![f16::ZERO; split.sample(modality, 0).len()];
                for index in 0..split.len() {
                    let features = if masks.is_none_or(|masks| masks[index].has(modality)) {
                        split.sample(modality, index)
                    } else {
                        &zeros
                    };
                    writer.write(split.name(), modality, index, features)?;
                }
            }
        }
        Ok(())
    })
}

/// A split's ids and labels with its permanent masks applied. The test split stays complete.
fn masked_samples(split: &Split, HideSettings { missing, mask_seed }: HideSettings) -> Samples {
    let incomplete = missing == Missing::PermanentIncomplete;
    let masks = (split.name() != SplitName::Test)
        .then(|| masks::permanent(split.len(), split.name(), mask_seed, incomplete));
    let mut unimodal = split.unimodal_labels().cloned();
    for (modality, labels) in Modality::ALL.into_iter().zip(unimodal.iter_mut().flatten()) {
        for (label, mask) in labels.iter_mut().zip(masks.iter().flatten()) {
            if !mask.has(modality) {
                *label = 0.0;
            }
        }
    }
    Samples {
        ids: split.ids().to_vec(),
        labels: split.labels().to_vec(),
        unimodal,
        masks,
    }
}
