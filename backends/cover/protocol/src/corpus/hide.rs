//! Permanent missingness, as a corpus of its own: no method can read what is not in its file.

use std::path::Path;

use anyhow::{Result, ensure};
use half::f16;

use super::{Corpus, Samples, Split, SplitName, write};
use crate::masks;
use crate::modality::Modality;
use crate::settings::{HideSettings, Missing};

/// Writes `corpus` without its pool, and with one pattern for each training and validation sample.
/// The features and unimodal labels of what a sample lacks become 0.
pub fn hide(corpus: &Corpus, settings: HideSettings, out: &Path) -> Result<()> {
    ensure!(
        settings.missing != Missing::Dynamic,
        "dynamic missingness hides nothing from the corpus"
    );
    let splits = corpus.required().iter();
    let splits = splits
        .map(|split| (split.name(), samples(split, settings)))
        .collect();
    write(out, corpus.description(), &splits, |writer| {
        for split in corpus.required() {
            let keys = splits[&split.name()].keys.as_ref();
            for modality in Modality::ALL {
                let zeros = vec![f16::ZERO; split.sample(modality, 0).len()];
                for index in 0..split.len() {
                    let features = match keys.is_none_or(|keys| keys[index].has(modality)) {
                        true => split.sample(modality, index),
                        false => &zeros,
                    };
                    writer.write(split.name(), modality, index, features)?;
                }
            }
        }
        Ok(())
    })
}

fn samples(split: &Split, HideSettings { missing, mask_seed }: HideSettings) -> Samples {
    let incomplete = missing == Missing::PermanentIncomplete;
    let keys = (split.name() != SplitName::Test)
        .then(|| masks::permanent(split.len(), split.name(), mask_seed, incomplete));
    let mut unimodal = split.unimodal_labels().cloned();
    for (modality, labels) in Modality::ALL.into_iter().zip(unimodal.iter_mut().flatten()) {
        for (label, key) in labels.iter_mut().zip(keys.iter().flatten()) {
            if !key.has(modality) {
                *label = 0.0;
            }
        }
    }
    Samples {
        ids: split.ids().to_vec(),
        labels: split.labels().to_vec(),
        unimodal,
        keys,
    }
}
