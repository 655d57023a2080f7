//! Times an expert's epoch on random features of MOSI's size.

use super::ExpertTask;
use crate::bench::{DIMS, FRAMES};
use anyhow::Result;
use cover_protocol::corpus::{self, Corpus, CorpusMetadata, LabelRange, Samples, SplitName};
use cover_protocol::modality::Modality;
use half::vec::HalfFloatVecExt;
use nn::parameters::Init;
use nn::rng::RngKey;
use nn::training::{self, Callbacks};
use std::path::Path;
use std::time::Instant;

/// The sizes of MOSI's training and validation splits, and a test split that is never read.
const SAMPLES: [usize; 3] = [1284, 229, 1];

fn random(length: usize) -> Vec<f32> {
    Init::Uniform(1.0).sample(length, RngKey::new(length as u64))
}

/// Writes a prepared corpus of random features and labels.
fn write_corpus(path: &Path) -> Result<()> {
    let description = CorpusMetadata {
        name: "random".into(),
        label_range: LabelRange::symmetric(1.0),
        frames: FRAMES,
        dims: DIMS,
    };
    let splits = SplitName::REQUIRED.into_iter().zip(SAMPLES);
    let samples = |count: usize| Samples {
        ids: (0..count).map(|id| id.to_string()).collect(),
        labels: random(count),
        unimodal: None,
        masks: None,
    };
    corpus::write(
        path,
        &description,
        &splits
            .clone()
            .map(|(name, count)| (name, samples(count)))
            .collect(),
        |writer| {
            for (name, count) in splits {
                for (modality, width) in Modality::ALL.into_iter().zip(DIMS) {
                    writer.write(
                        name,
                        modality,
                        0,
                        &Vec::from_f32_slice(&random(count * FRAMES * width)),
                    )?;
                }
            }
            Ok(())
        },
    )
}

/// The mean seconds of an epoch with its validation, over `epochs` epochs after `warmup` untimed
/// ones. Files are written to the folder `scratch`.
pub fn epoch_seconds(
    modality: Modality,
    warmup: usize,
    epochs: usize,
    scratch: &Path,
) -> Result<f64> {
    write_corpus(&scratch.join("corpus"))?;
    let corpus = Corpus::open(&scratch.join("corpus"))?;
    let time = |epochs: usize, checkpoint: &str| {
        let training = ExpertTask::new(&corpus, modality, (0..SAMPLES[0]).collect(), epochs, 0);
        let start = Instant::now();
        training::train(&training, &scratch.join(checkpoint), &Callbacks::NONE)
            .map(|_| start.elapsed().as_secs_f64())
    };
    time(warmup, "warmup")?;
    Ok(time(epochs, "timed")? / epochs as f64)
}
