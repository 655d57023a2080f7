//! The unimodal experts, whose judgments stand in for human labels of each modality alone.
//!
//! They run on the CPU: the fits are small and many, so a core each is the fastest way through.

pub mod bench;
mod fit;
mod network;

pub use fit::Fit;
pub use network::Network;

use anyhow::{Result, ensure};
use cover_protocol::corpus::Corpus;
use cover_protocol::masks::{self, FOLDS};
use cover_protocol::pattern::Modality;
use formats::files;
use nn::training::{self, Callbacks, Interrupted};
use std::cmp::Reverse;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// The judgments of text, audio and visual for the training, validation and test splits.
pub type Judgments = [[Vec<f32>; 3]; 3];

/// One fit. Without a fold it learns from the whole training split and judges the other two.
#[derive(Clone, Copy)]
struct Task {
    modality: Modality,
    seed: u32,
    fold: Option<usize>,
}

/// Judgments of some samples: the index of each one's split, its own index, and the value.
type Verdicts = Vec<(usize, usize, f32)>;

impl Task {
    fn name(self) -> String {
        let fold = self.fold.map_or("all".to_owned(), |fold| fold.to_string());
        format!("{}-seed{}-fold-{fold}", self.modality.name(), self.seed)
    }

    fn fit(
        self,
        corpus: &Corpus,
        epochs: usize,
        checkpoint: &Path,
        callbacks: &Callbacks,
    ) -> Result<Verdicts> {
        let visible = corpus.train().having(self.modality);
        let folds = masks::folds(visible.len(), self.seed)
            .map(|fold| Vec::from_iter(fold.into_iter().map(|index| visible[index])));
        let samples = (0..FOLDS)
            .filter(|&fold| Some(fold) != self.fold)
            .flat_map(|fold| folds[fold].iter().copied());
        let seed = self
            .fold
            .map_or(self.seed, |fold| 100 * self.seed + fold as u32);
        let fit = Fit::new(corpus, self.modality, samples.collect(), epochs, seed);
        let outcome = training::train(&fit, checkpoint, callbacks)?;
        let judged = match self.fold {
            Some(fold) => vec![(0, folds[fold].clone())],
            None => [1, 2]
                .map(|split| (split, (0..corpus.required()[split].len()).collect()))
                .into(),
        };
        let mut verdicts = Verdicts::new();
        for (split, samples) in judged {
            let values = fit.predict(&outcome.best, &corpus.required()[split], &samples)?;
            verdicts.extend(
                samples
                    .into_iter()
                    .zip(values)
                    .map(|(sample, value)| (split, sample, value)),
            );
        }
        Ok(verdicts)
    }

    /// The verdicts of an earlier attempt, or else new ones, which are kept for the next.
    fn verdicts(
        self,
        corpus: &Corpus,
        epochs: usize,
        folder: &Path,
        callbacks: &Callbacks,
    ) -> Result<Verdicts> {
        let [done, checkpoint] = ["json", "safetensors"]
            .map(|extension| folder.join(self.name()).with_extension(extension));
        if done.try_exists()? {
            return files::read_mapped(&done, |bytes| Ok(serde_json::from_slice(&bytes)?));
        }
        let verdicts = self.fit(corpus, epochs, &checkpoint, callbacks)?;
        files::write(&done, &serde_json::to_vec(&verdicts)?)?;
        if checkpoint.try_exists()? {
            std::fs::remove_file(checkpoint)?;
        }
        Ok(verdicts)
    }
}

/// Trains all experts side by side and averages their judgments over the seeds. Training samples
/// are judged out of fold. `folder` keeps unfinished work.
/// Besides rayon's threads it uses `spare_cores` more, as far as nothing else wants them.
///
/// Under permanent missingness an expert sees and judges only the training samples that have its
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
        let (samples, name) = (corpus.train().having(modality).len(), modality.name());
        ensure!(
            samples >= FOLDS,
            "the experts need {FOLDS} folds, and the training split has only {samples} samples with {name}"
        );
        ensure!(
            !corpus.valid().having(modality).is_empty(),
            "no validation sample has {name}, so its expert's epoch cannot be chosen"
        );
    }
    let whole = corpus.train().keys().is_none().then_some(None);
    let folds = || whole.into_iter().chain((0..FOLDS).map(Some));
    let of_modality = |modality| {
        (0..seeds).flat_map(move |seed| {
            folds().map(move |fold| Task {
                modality,
                seed,
                fold,
            })
        })
    };
    let mut tasks: Vec<Task> = Modality::ALL.into_iter().flat_map(of_modality).collect();
    tasks.sort_by_key(|task| Reverse(corpus.dims()[task.modality.index()]));

    let (next, finished, failed) = (
        AtomicUsize::new(0),
        AtomicUsize::new(0),
        AtomicBool::new(false),
    );
    let quiet = Callbacks {
        interrupt: callbacks.interrupt,
        ..Callbacks::NONE
    };
    let work = || -> Result<Vec<(usize, Verdicts)>> {
        let mut results = Vec::new();
        while !failed.load(Ordering::Relaxed) && !callbacks.interrupted() {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(task) = tasks.get(index) else { break };
            match task.verdicts(corpus, epochs, folder, &quiet) {
                Ok(verdicts) => results.push((index, verdicts)),
                // Another thread's failure must be the error that is reported.
                Err(error) if error.is::<Interrupted>() => break,
                Err(error) => {
                    failed.store(true, Ordering::Relaxed);
                    return Err(error.context(format!("the expert {}", task.name())));
                }
            }
            (callbacks.report)(
                finished.fetch_add(1, Ordering::Relaxed) as u64 + 1,
                tasks.len() as u64,
                &[],
            );
        }
        Ok(results)
    };
    let mut results = side_by_side(spare_cores, work)?.concat();
    ensure!(results.len() == tasks.len(), Interrupted);

    // Summed in the order of the tasks, whichever thread ended first.
    results.sort_by_key(|(index, _)| *index);
    let mut judgments: Judgments = std::array::from_fn(|split| {
        Modality::ALL.map(|_| vec![0.0; corpus.required()[split].len()])
    });
    for (task, (_, verdicts)) in tasks.iter().zip(results) {
        for (split, sample, value) in verdicts {
            judgments[split][task.modality.index()][sample] += value / seeds as f32;
        }
    }
    Ok(judgments)
}

/// Runs `work` once on each of the job's threads, and on `spare` more of the lowest priority. Each
/// gets a pool of its own, so that a fit's kernels stay on its core instead of waiting for the others'.
fn side_by_side<T: Send>(spare: usize, work: impl Fn() -> Result<T> + Sync) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let (own, work) = (rayon::current_num_threads(), &work);
        let alone = move |index| {
            if index >= own {
                // SAFETY: on Linux this changes only the calling thread and those that it starts.
                unsafe { libc::nice(19) };
            }
            rayon::ThreadPoolBuilder::new()
                .num_threads(1)
                .build()?
                .install(work)
        };
        let threads: Vec<_> = (0..own + spare)
            .map(|index| scope.spawn(move || alone(index)))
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
