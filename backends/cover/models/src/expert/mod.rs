//! The unimodal experts: small networks whose predictions from one modality (*judgments*) replace
//! human unimodal labels.
//!
//! The experts run on the CPU. They are small and many, so training one on each core is fastest.

pub mod bench;
mod network;
mod train;

pub use network::ExpertNetwork;
pub use train::ExpertTask;

use anyhow::{Result, ensure};
use cover_protocol::corpus::Corpus;
use cover_protocol::masks::{self, FOLDS};
use cover_protocol::modality::Modality;
use formats::files;
use nn::training::{self, Callbacks, Interrupted};
use std::cmp::Reverse;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// The judgments, indexed by split (training, validation, test), by modality and by sample.
pub type Judgments = [[Vec<f32>; 3]; 3];

/// Identifies one expert to train.
#[derive(Clone, Copy)]
struct ExpertId {
    modality: Modality,
    seed: u32,
    /// The fold of the training split that is held out and predicted. With `None` the expert trains
    /// on the whole split, and predicts the validation and test splits.
    fold: Option<usize>,
}

/// One expert's predictions, each as the split's index, the sample's index and the value.
type ExpertPredictions = Vec<(usize, usize, f32)>;

impl ExpertId {
    fn name(self) -> String {
        let fold = self.fold.map_or("all".to_owned(), |fold| fold.to_string());
        format!("{}-seed{}-fold-{fold}", self.modality.name(), self.seed)
    }

    /// Trains this expert, and predicts its held-out samples.
    fn fit(
        self,
        corpus: &Corpus,
        epochs: usize,
        checkpoint: &Path,
        callbacks: &Callbacks,
    ) -> Result<ExpertPredictions> {
        let visible = corpus.train().indices_with(self.modality);
        let folds = masks::folds(visible.len(), self.seed)
            .map(|fold| Vec::from_iter(fold.into_iter().map(|index| visible[index])));
        let samples = (0..FOLDS)
            .filter(|&fold| Some(fold) != self.fold)
            .flat_map(|fold| folds[fold].iter().copied());
        let seed = self
            .fold
            .map_or(self.seed, |fold| 100 * self.seed + fold as u32);
        let training = ExpertTask::new(corpus, self.modality, samples.collect(), epochs, seed);
        let output = training::train(&training, checkpoint, callbacks)?;
        let judged = match self.fold {
            Some(fold) => vec![(0, folds[fold].clone())],
            None => [1, 2]
                .map(|split| (split, (0..corpus.required()[split].len()).collect()))
                .into(),
        };
        let mut predictions = ExpertPredictions::new();
        for (split, samples) in judged {
            let values = training.predict(&output.best, &corpus.required()[split], &samples)?;
            predictions.extend(
                samples
                    .into_iter()
                    .zip(values)
                    .map(|(sample, value)| (split, sample, value)),
            );
        }
        Ok(predictions)
    }

    /// Loads this expert's predictions from `folder`, or else trains it and saves them there.
    fn load_or_fit(
        self,
        corpus: &Corpus,
        epochs: usize,
        folder: &Path,
        callbacks: &Callbacks,
    ) -> Result<ExpertPredictions> {
        let [done, checkpoint] = ["json", "safetensors"]
            .map(|extension| folder.join(self.name()).with_extension(extension));
        if done.try_exists()? {
            return files::read_mapped(&done, |bytes| Ok(serde_json::from_slice(&bytes)?));
        }
        let predictions = self.fit(corpus, epochs, &checkpoint, callbacks)?;
        files::write(&done, &serde_json::to_vec(&predictions)?)?;
        if checkpoint.try_exists()? {
            std::fs::remove_file(checkpoint)?;
        }
        Ok(predictions)
    }
}

/// Trains all experts in parallel, and averages their judgments over the seeds. Training samples
/// are judged out of fold. `folder` keeps unfinished work, so that an interrupted call can be
/// resumed. Besides rayon's threads, this uses `spare_cores` more at the lowest priority.
///
/// Under permanent missingness, an expert sees and judges only the training samples that have its
/// modality. Every other judgment is 0.
pub fn judge(
    corpus: &Corpus,
    epochs: usize,
    seeds: u32,
    spare_cores: usize,
    folder: &Path,
    callbacks: &Callbacks,
) -> Result<Judgments> {
    for modality in Modality::ALL {
        let samples = corpus.train().indices_with(modality).len();
        let name = modality.name();
        ensure!(
            samples >= FOLDS,
            "the experts need {FOLDS} folds, and the training split has only {samples} samples with {name}"
        );
        ensure!(
            !corpus.valid().indices_with(modality).is_empty(),
            "no validation sample has {name}, so its expert's epoch cannot be chosen"
        );
    }
    let mut experts = Vec::new();
    for modality in Modality::ALL {
        for seed in 0..seeds {
            // Under permanent missingness only the training split is judged.
            if corpus.train().masks().is_none() {
                experts.push(ExpertId {
                    modality,
                    seed,
                    fold: None,
                });
            }
            for fold in 0..FOLDS {
                experts.push(ExpertId {
                    modality,
                    seed,
                    fold: Some(fold),
                });
            }
        }
    }
    // The widest features take longest, so they start first.
    experts.sort_by_key(|expert| Reverse(corpus.dims()[expert.modality.index()]));

    let next = AtomicUsize::new(0);
    let finished = AtomicUsize::new(0);
    let failed = AtomicBool::new(false);
    let quiet = Callbacks {
        interrupt: callbacks.interrupt,
        ..Callbacks::NONE
    };
    let work = || -> Result<Vec<(usize, ExpertPredictions)>> {
        let mut results = Vec::new();
        while !failed.load(Ordering::Relaxed) && !callbacks.interrupted() {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(expert) = experts.get(index) else {
                break;
            };
            match expert.load_or_fit(corpus, epochs, folder, &quiet) {
                Ok(predictions) => results.push((index, predictions)),
                // Another thread's failure must be the error that is reported.
                Err(error) if error.is::<Interrupted>() => break,
                Err(error) => {
                    failed.store(true, Ordering::Relaxed);
                    return Err(error.context(format!("the expert {}", expert.name())));
                }
            }
            (callbacks.report)(
                finished.fetch_add(1, Ordering::Relaxed) as u64 + 1,
                experts.len() as u64,
                &[],
            );
        }
        Ok(results)
    };
    let mut results = run_on_each_core(spare_cores, work)?.concat();
    ensure!(results.len() == experts.len(), Interrupted);

    // Sum in a fixed order, whichever thread finished first.
    results.sort_by_key(|(index, _)| *index);
    let mut judgments: Judgments = std::array::from_fn(|split| {
        Modality::ALL.map(|_| vec![0.0; corpus.required()[split].len()])
    });
    for (expert, (_, predictions)) in experts.iter().zip(results) {
        for (split, sample, value) in predictions {
            judgments[split][expert.modality.index()][sample] += value / seeds as f32;
        }
    }
    Ok(judgments)
}

/// Runs `work` on as many threads as rayon has, and on `spare` more at the lowest priority. Each
/// thread gets a rayon pool of its own, so that its kernels do not wait for other experts' kernels.
fn run_on_each_core<T: Send>(spare: usize, work: impl Fn() -> Result<T> + Sync) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let own_threads = rayon::current_num_threads();
        let work = &work;
        let run_thread = move |index| {
            if index >= own_threads {
                // SAFETY: on Linux this changes only the calling thread and those that it starts.
                unsafe { libc::nice(19) };
            }
            rayon::ThreadPoolBuilder::new()
                .num_threads(1)
                .build()?
                .install(work)
        };
        let threads: Vec<_> = (0..own_threads + spare)
            .map(|index| scope.spawn(move || run_thread(index)))
            .collect();
        threads
            .into_iter()
            .map(|thread| {
                thread
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
            .collect()
    })
}
