//! `orch export`: finished trainings as run folders in the authors' layout.

mod files;
mod names;
mod paths;

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result};
use cover_protocol::RunConfig;
use cover_protocol::annotations::{self, Case};
use cover_protocol::corpus::{Corpus, SplitName};
use cover_protocol::diagnosis::Diagnosis;
use cover_protocol::evaluate::Scorer;
use cover_protocol::mrbench_h::{Answer, Clips};
use cover_protocol::settings::{Evaluation, input, role, stage};
use cover_protocol::table::PredictionTable;
use serde_json::Value;
use store::Store;
use sweeps::{Content, JobId, Plan, Run, from_params};

use super::stages::{BEST, CORPUS, HISTORY, PREDICTIONS};
use super::stored_inputs;
use crate::exit::refuse;
use crate::names::{find_sweep, positions};
use crate::output::{clean, counted, emit, say};
use files::Files;
use names::Names;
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

pub fn run(args: &Args, store: &Store) -> Result<()> {
    let plan = find_sweep(store, args.sweep.as_deref())?.plan;
    let mut export = Export {
        plan: &plan,
        positions: positions(&plan),
        out: &args.out,
        folders: HashMap::new(),
        names: Names::default(),
        paths: PublicPaths::new()?,
        files: Files::default(),
    };
    let (mut corpora, mut left_out) = (HashMap::new(), 0);
    for run in plan.table_runs() {
        match Finished::find(run, store, &mut corpora)? {
            Some(finished) => export.add(&finished)?,
            None => left_out += 1,
        }
    }
    if export.folders.is_empty() {
        let name = &plan.name;
        refuse!("`{name}` has no finished training of one of the paper's methods");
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

/// A corpus and the cases of its test split, which many runs share.
struct Annotated {
    corpus: Corpus,
    cases: Vec<Case>,
}

/// A run whose jobs are all done.
struct Finished<'a> {
    run: &'a Run,
    /// Its jobs' output folders, by role.
    outputs: BTreeMap<&'a str, PathBuf>,
    data: Rc<Annotated>,
    evaluation: Evaluation,
    /// The training's own predictions.
    table: PredictionTable,
}

impl<'a> Finished<'a> {
    /// `known` has the corpora that have been read, by their `prepare` and `annotate` jobs.
    fn find(
        run: &'a Run,
        store: &Store,
        known: &mut HashMap<[JobId; 2], Rc<Annotated>>,
    ) -> Result<Option<Self>> {
        let mut outputs = BTreeMap::new();
        for (role, &id) in &run.jobs {
            let job = store.job(id);
            let Some(success) = job.success()? else {
                return Ok(None);
            };
            outputs.insert(&**role, job.output(&success)?);
        }
        let Some(training) = outputs.get(stage::TRAIN) else {
            return Ok(None);
        };
        let data = match known.entry([stage::PREPARE, stage::ANNOTATE].map(|role| run.jobs[role])) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let corpus = Corpus::open(&outputs[stage::PREPARE].join(CORPUS))?;
                let cases = annotations::cases(&outputs[stage::ANNOTATE], &corpus, corpus.test())?;
                new.insert(Rc::new(Annotated { corpus, cases }))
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

    /// Its threshold at test time, if that is not the training's.
    fn other_tau(&self) -> Option<f64> {
        self.evaluation
            .tau_test
            .filter(|&tau| Some(tau) != self.table.tau)
    }

    fn scorer(&self) -> Scorer<'_> {
        let Annotated { corpus, cases } = &*self.data;
        Scorer {
            cases: Some(cases),
            ..Scorer::new(corpus.label_range(), corpus.test().labels())
        }
    }

    fn results(&self, tau: Option<f64>) -> Result<String> {
        let streams = Some(self.evaluation.rate_streams);
        json(&self.scorer().results(&self.table.test, tau, streams)?)
    }

    /// The files that this row adds to its training's folder, by name.
    fn own_files(&self) -> Result<Vec<(String, String)>> {
        let mut files = Vec::new();
        if let Some(tau) = self.other_tau() {
            files.push(("results_override.json".into(), self.results(Some(tau))?));
        }
        if let Some(steered) = self.outputs.get(stage::PREDICT) {
            let table = PredictionTable::load(&steered.join(PREDICTIONS))?;
            let steering = table.steering.context("it is not steered")?;
            let results = self.scorer().steering_results(&table.test, steering)?;
            files.push(("results_steering.json".into(), json(&results)?));
        }
        if let Some(diagnosis) = self.outputs.get(role::DIAGNOSIS) {
            let diagnosis = Diagnosis::load(diagnosis)?;
            files.push((
                format!("diagnosis_{}.json", diagnosis.pattern),
                json(&diagnosis)?,
            ));
        }
        Ok(files)
    }

    /// The name and the text of its MR-Bench-H predictions, if it has any. `name` is its folder's.
    fn clips_file(&self, name: &str) -> Result<Option<(String, String)>> {
        let Some(clips) = self.outputs.get(role::CLIPS) else {
            return Ok(None);
        };
        // Rows of one model replace each other when they are pooled.
        let model = self
            .other_tau()
            .map_or(name.into(), |tau| format!("{name}_tau{tau}"));
        let (corpus, seed) = (self.data.corpus.name(), self.seed());
        let answers = Clips::load(clips)?.answers(&model, seed, self.evaluation.tau_test)?;
        let name = |first: &Answer| format!("{}_{corpus}_s{seed}.jsonl", first.model());
        Ok(answers
            .first()
            .map(name)
            .zip(Some(Answer::lines(&answers)?)))
    }
}

fn json(value: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

struct Export<'a> {
    plan: &'a Plan,
    positions: HashMap<JobId, usize>,
    out: &'a Path,
    /// Each training's folder, and its name without the seed.
    folders: HashMap<JobId, (PathBuf, String)>,
    names: Names,
    paths: PublicPaths,
    files: Files,
}

impl Export<'_> {
    /// Adds a run's training, unless another row has, and the files of the run's own evaluation.
    fn add(&mut self, finished: &Finished) -> Result<()> {
        let job = finished.run.jobs[stage::TRAIN];
        if !self.folders.contains_key(&job) {
            self.add_training(job, finished)?;
        }
        let (folder, name) = &self.folders[&job];
        let own = finished
            .own_files()?
            .into_iter()
            .map(|(file, text)| (folder.join(file), text));
        let clips = finished
            .clips_file(name)?
            .map(|(file, text)| (self.out.join("mrbench_h").join(file), text));
        for (path, text) in own.chain(clips) {
            let path = self.files.add(path, text);
            self.files.list(&path, finished.run);
        }
        Ok(())
    }

    fn add_training(&mut self, job: JobId, finished: &Finished) -> Result<()> {
        let Finished { run, outputs, .. } = finished;
        let (corpus, mut config) = (finished.data.corpus.name(), RunConfig::export(&run.params)?);
        let mut setting = config.clone();
        setting.shift_remove("seed");
        let name = self.names.of(corpus, &run.params, json(&setting)?);
        let folder = self
            .out
            .join(corpus)
            .join(format!("{name}_s{}", finished.seed()));
        config.insert("name".into(), name.as_str().into());
        config.insert(RunConfig::JOB.into(), job.to_string().into());
        self.describe_inputs(job, &mut config);
        let files = &mut self.files;
        files.add(folder.join(CONFIG), json(&config)?);
        files.add(
            folder.join("results.json"),
            finished.results(finished.table.tau)?,
        );
        for file in [BEST, HISTORY] {
            files.copy(outputs[stage::TRAIN].join(file), folder.join(file));
        }
        let test = |folder: &Path| annotations::file(folder, corpus, SplitName::Test);
        files.copy(
            test(&outputs[stage::ANNOTATE]),
            test(&folder.join(RunConfig::ANNOTATIONS)),
        );
        files.list(&folder, run);
        self.folders.insert(job, (folder, name));
        Ok(())
    }

    /// Says in a training's `config.json` which corpus and backbone it read, with no absolute path.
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
            && let Content::File(digest) = corpus.content
        {
            config.insert(
                "corpus_file".into(),
                self.paths.relative(&corpus.path).into(),
            );
            config.insert("corpus_digest".into(), digest.to_string().into());
        }
        if let Some(backbone) = input(input::BACKBONE)
            && let Content::Revision(commit) = &backbone.content
        {
            config.insert("llm_revision".into(), commit.as_str().into());
        }
    }

    /// Refuses if one of the folders holds another run.
    fn check_folders(&self) -> Result<()> {
        for (job, (folder, _)) in &self.folders {
            if let Ok(config) = fs::read(folder.join(CONFIG))
                && serde_json::from_slice::<Value>(&config).unwrap_or_default()[RunConfig::JOB]
                    != job.to_string()
            {
                let folder = folder.display();
                refuse!("{folder} holds another run\n(hint: name an empty folder with --out)");
            }
        }
        Ok(())
    }
}
