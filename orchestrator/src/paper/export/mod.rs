//! `orch export`: writes finished trainings as run folders in the authors' layout.

mod files;
mod names;
mod paths;

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use cover_protocol::SavedRunConfig;
use cover_protocol::annotations::{self, Case};
use cover_protocol::corpus::{Corpus, SplitName};
use cover_protocol::diagnosis::Diagnosis;
use cover_protocol::evaluate::Scorer;
use cover_protocol::mrbench_h::{Answer, Clips};
use cover_protocol::outputs::{BEST_WEIGHTS, CORPUS, HISTORY, PREDICTIONS};
use cover_protocol::prediction_table::PredictionTable;
use cover_protocol::settings::{EvalSettings, input, role, stage};
use diagnostic::UsageError;
use engine::names::positions;
use serde_json::Value;
use store::Store;
use sweeps::{Fingerprint, JobId, Plan, Run, from_params};

use super::stored_inputs;
use crate::names::find_sweep;
use crate::output::{clean, counted, emit, say};
use files::ExportFiles;
use names::FolderNames;
use paths::PublicPaths;

const CONFIG: &str = "config.json";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A sweep's id, or a recipe's name or path [default: the latest sweep]
    sweep: Option<String>,
    /// Each training goes to DIR/<dataset>/<name>_s<seed>
    #[arg(long, short, value_name = "DIR")]
    out: PathBuf,
}

/// Writes the folders of the sweep's finished trainings, and lists them.
pub fn run(args: &Args, store: &Store) -> Result<()> {
    let plan = find_sweep(store, args.sweep.as_deref())?.plan;
    let mut export = Export {
        plan: &plan,
        positions: positions(&plan),
        out: &args.out,
        folders: HashMap::new(),
        names: FolderNames::default(),
        paths: PublicPaths::new()?,
        files: ExportFiles::default(),
    };
    let mut corpora = CorpusCache::new();
    let mut left_out = 0;
    for run in plan.table_runs() {
        match FinishedRun::load(run, store, &mut corpora)? {
            Some(finished) => export.add(&finished)?,
            None => left_out += 1,
        }
    }
    if export.folders.is_empty() {
        let name = &plan.name;
        bail!(UsageError::new(format!(
            "`{name}` has no finished training of one of the paper's methods"
        )));
    }
    export.check_folders()?;
    export.files.write()?;
    if left_out > 0 {
        let runs = counted(left_out, "run");
        say(&format!(
            "left out, as unfinished or a program of your own: {runs}"
        ));
    }
    Ok(emit(clean(&export.files.listing))?)
}

/// The corpora that have been read, by the ids of their `prepare` and `annotate` jobs.
type CorpusCache = HashMap<[JobId; 2], Rc<AnnotatedCorpus>>;

/// A corpus with the annotations of its test split.
struct AnnotatedCorpus {
    corpus: Corpus,
    cases: Vec<Case>,
}

/// A run whose jobs are all done.
struct FinishedRun<'a> {
    run: &'a Run,
    /// The output folders of the run's jobs, by role.
    outputs: BTreeMap<&'a str, PathBuf>,
    data: Rc<AnnotatedCorpus>,
    evaluation: EvalSettings,
    /// The predictions of the `train` job, which are not steered.
    table: PredictionTable,
}

impl<'a> FinishedRun<'a> {
    /// Loads a run's outputs. Returns `None` if a job is unfinished, or the run has no `train` job.
    fn load(run: &'a Run, store: &Store, corpora: &mut CorpusCache) -> Result<Option<Self>> {
        let mut outputs = BTreeMap::new();
        for (role, &id) in &run.jobs {
            let Some(folder) = store.job(id).finished_output()? else {
                return Ok(None);
            };
            outputs.insert(role.as_ref(), folder);
        }
        let Some(training) = outputs.get(stage::TRAIN) else {
            return Ok(None);
        };
        let data = match corpora.entry([stage::PREPARE, stage::ANNOTATE].map(|role| run.jobs[role]))
        {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let corpus = Corpus::open(&outputs[stage::PREPARE].join(CORPUS))?;
                let cases = annotations::cases(&outputs[stage::ANNOTATE], &corpus, corpus.test())?;
                entry.insert(Rc::new(AnnotatedCorpus { corpus, cases }))
            }
        };
        Ok(Some(Self {
            run,
            table: PredictionTable::load(&training.join(PREDICTIONS))?,
            outputs,
            data: data.clone(),
            evaluation: from_params(&run.evaluation)?,
        }))
    }

    fn seed(&self) -> u64 {
        let seed = self.run.seed.as_ref().and_then(sweeps::Value::as_f64);
        seed.unwrap_or_default() as u64
    }

    /// The run's `tau_test`, if that differs from the τ that the model was trained with.
    fn override_tau(&self) -> Option<f64> {
        self.evaluation
            .tau_test
            .filter(|&tau| Some(tau) != self.table.tau)
    }

    /// The scorer of the run's test split, with its annotated cases.
    fn scorer(&self) -> Scorer<'_> {
        let AnnotatedCorpus { corpus, cases } = &*self.data;
        Scorer {
            cases: Some(cases),
            ..Scorer::new(corpus.label_range(), corpus.test().labels())
        }
    }

    /// The text of a `results.json`, which includes robust mode if `tau` is given.
    fn results(&self, tau: Option<f64>) -> Result<String> {
        let streams = Some(self.evaluation.rate_streams);
        pretty_json(&self.scorer().results(&self.table.test, tau, streams)?)
    }

    /// The name and text of each file that this run's evaluation adds to its training's folder.
    fn evaluation_files(&self) -> Result<Vec<(String, String)>> {
        let mut files = Vec::new();
        if let Some(tau) = self.override_tau() {
            files.push(("results_override.json".into(), self.results(Some(tau))?));
        }
        if let Some(steered) = self.outputs.get(stage::PREDICT) {
            let table = PredictionTable::load(&steered.join(PREDICTIONS))?;
            let steering = table.steering.context("the predictions are not steered")?;
            let results = self.scorer().steering_results(&table.test, steering)?;
            files.push(("results_steering.json".into(), pretty_json(&results)?));
        }
        if let Some(diagnosis) = self.outputs.get(role::DIAGNOSIS) {
            let diagnosis = Diagnosis::load(diagnosis)?;
            files.push((
                format!("diagnosis_{}.json", diagnosis.pattern),
                pretty_json(&diagnosis)?,
            ));
        }
        Ok(files)
    }

    /// The file name and text of the run's MR-Bench-H predictions, if it has any. `name` is the name of
    /// its training's folder, without the seed.
    fn clips_file(&self, name: &str) -> Result<Option<(String, String)>> {
        let Some(clips) = self.outputs.get(role::CLIPS) else {
            return Ok(None);
        };
        // Each τ needs its own model name, since pooling keeps only one row per model, seed and item.
        let model = self
            .override_tau()
            .map_or(name.into(), |tau| format!("{name}_tau{tau}"));
        let seed = self.seed();
        let answers = Clips::load(clips)?.answers(&model, seed, self.evaluation.tau_test)?;
        let Some(first) = answers.first() else {
            return Ok(None);
        };
        let file = format!(
            "{}_{}_s{seed}.jsonl",
            first.model(),
            self.data.corpus.name()
        );
        Ok(Some((file, Answer::to_jsonl(&answers)?)))
    }
}

fn pretty_json(value: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

/// An export in the making. Nothing is written until every run has been added.
struct Export<'a> {
    plan: &'a Plan,
    /// The index of each job in the plan.
    positions: HashMap<JobId, usize>,
    out: &'a Path,
    /// For each `train` job, its folder and that folder's name without the seed.
    folders: HashMap<JobId, (PathBuf, String)>,
    names: FolderNames,
    paths: PublicPaths,
    files: ExportFiles,
}

impl Export<'_> {
    /// Adds the files of a run's evaluation, and its training's folder unless another run has added it.
    fn add(&mut self, finished: &FinishedRun) -> Result<()> {
        let job = finished.run.jobs[stage::TRAIN];
        if !self.folders.contains_key(&job) {
            self.add_training(job, finished)?;
        }
        let (folder, name) = &self.folders[&job];
        let mut files = Vec::new();
        for (file, text) in finished.evaluation_files()? {
            files.push((folder.join(file), text));
        }
        if let Some((file, text)) = finished.clips_file(name)? {
            files.push((self.out.join("mrbench_h").join(file), text));
        }
        for (path, text) in files {
            let path = self.files.add(path, text);
            self.files.list(&path, finished.run);
        }
        Ok(())
    }

    /// Names a training's folder, and adds its config, results, weights, history and annotations.
    fn add_training(&mut self, job: JobId, finished: &FinishedRun) -> Result<()> {
        let FinishedRun { run, outputs, .. } = finished;
        let corpus = finished.data.corpus.name();
        let mut config = SavedRunConfig::export(&run.params)?;
        let mut seedless = config.clone();
        seedless.shift_remove("seed");
        let name = self
            .names
            .name(corpus, &run.params, pretty_json(&seedless)?);
        let folder = self
            .out
            .join(corpus)
            .join(format!("{name}_s{}", finished.seed()));
        config.insert("name".into(), name.as_str().into());
        config.insert(SavedRunConfig::JOB.into(), job.to_string().into());
        self.describe_inputs(job, &mut config);
        let files = &mut self.files;
        files.add(folder.join(CONFIG), pretty_json(&config)?);
        files.add(
            folder.join("results.json"),
            finished.results(finished.table.tau)?,
        );
        for file in [BEST_WEIGHTS, HISTORY] {
            files.copy(outputs[stage::TRAIN].join(file), folder.join(file));
        }
        let test = |folder: &Path| annotations::file(folder, corpus, SplitName::Test);
        files.copy(
            test(&outputs[stage::ANNOTATE]),
            test(&folder.join(SavedRunConfig::ANNOTATIONS)),
        );
        files.list(&folder, run);
        self.folders.insert(job, (folder, name));
        Ok(())
    }

    /// Records in a training's `config.json` which corpus and backbone it read, without absolute paths.
    fn describe_inputs(&self, job: JobId, config: &mut serde_json::Map<String, Value>) {
        for key in ["dataset", "llm_path"] {
            if let Some(Value::String(written)) = config.get_mut(key)
                && Path::new(written).is_absolute()
            {
                *written = self.paths.relative(Path::new(written));
            }
        }
        let input = |role| stored_inputs::in_plan(self.plan, &self.positions, job, role);
        if let Some(corpus) = input(input::CORPUS)
            && let Fingerprint::File(digest) = corpus.content
        {
            config.insert(
                "corpus_file".into(),
                self.paths.relative(&corpus.path).into(),
            );
            config.insert("corpus_digest".into(), digest.to_string().into());
        }
        if let Some(backbone) = input(input::BACKBONE)
            && let Fingerprint::Revision(commit) = &backbone.content
        {
            config.insert("llm_revision".into(), commit.as_str().into());
        }
    }

    /// Fails if one of the target folders already holds a different training.
    fn check_folders(&self) -> Result<()> {
        for (job, (folder, _)) in &self.folders {
            if let Ok(config) = fs::read(folder.join(CONFIG))
                && serde_json::from_slice::<Value>(&config).unwrap_or_default()[SavedRunConfig::JOB]
                    != job.to_string()
            {
                let message = format!("{} holds another run", folder.display());
                bail!(UsageError::new(message).hint("name an empty folder with --out"));
            }
        }
        Ok(())
    }
}
