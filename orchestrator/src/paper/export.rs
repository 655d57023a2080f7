//! `orch export`: finished trainings as run folders in the authors' layout.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use protocol::corpus::{Corpus, SplitName};
use protocol::diagnosis::Diagnosis;
use protocol::evaluate::Scorer;
use protocol::mrbench_h::{Answer, Clips};
use protocol::settings::{Evaluation, input, role, stage};
use protocol::table::PredictionTable;
use protocol::{RunConfig, annotations, files};
use runs::Store;
use serde_json::Value;
use sweeps::{Content, Input, JobId, Params, Plan, Run, from_params};

use super::stages::{BEST, CORPUS, HISTORY, PREDICTIONS};
use crate::exit::refuse;
use crate::names::find_sweep;
use crate::output::{clean, counted, emit, say};

const CONFIG: &str = "config.json";
/// The key of `config.json` that names the training in the store.
const JOB: &str = "orch_job";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A sweep's id, or a recipe's name or path [default: the latest sweep]
    sweep: Option<String>,
    /// Each training goes to DIR/<dataset>/<name>_s<seed>
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

/// A run whose jobs are all done.
struct Finished<'a> {
    run: &'a Run,
    /// Its jobs' output folders, by role.
    outputs: BTreeMap<&'a str, PathBuf>,
    corpus: Corpus,
}

/// What is to be written, by path.
#[derive(Default)]
struct Export {
    /// The trainings' folders.
    folders: HashMap<JobId, (PathBuf, String)>,
    /// By corpus and usual name, the settings that have asked for it.
    names: HashMap<(String, String), Vec<Value>>,
    texts: BTreeMap<PathBuf, String>,
    copies: BTreeMap<PathBuf, PathBuf>,
    listing: String,
}

pub fn run(args: &Args, store: &Store) -> Result<()> {
    let plan = find_sweep(store, args.sweep.as_deref())?.plan;
    let (mut export, mut left_out) = (Export::default(), 0);
    for run in plan.table_runs() {
        match finished(run, store)? {
            Some(finished) => export.add(&finished, &plan, &args.out)?,
            None => left_out += 1,
        }
    }
    if export.folders.is_empty() {
        refuse!(
            "`{}` has no finished training of one of the paper's methods",
            plan.name
        );
    }
    export.write()?;
    if left_out > 0 {
        say(&format!(
            "left out, as unfinished or a program of your own: {}",
            counted(left_out, "run")
        ));
    }
    Ok(emit(clean(&export.listing))?)
}

fn finished<'a>(run: &'a Run, store: &Store) -> Result<Option<Finished<'a>>> {
    let mut outputs = BTreeMap::new();
    for (role, &id) in &run.jobs {
        let job = store.job(id);
        let Some(success) = job.success()? else {
            return Ok(None);
        };
        outputs.insert(&**role, job.attempt(success.attempt).out().to_owned());
    }
    if !outputs.contains_key(stage::TRAIN) {
        return Ok(None);
    }
    let corpus = Corpus::open(&outputs[stage::PREPARE].join(CORPUS))?;
    Ok(Some(Finished {
        run,
        outputs,
        corpus,
    }))
}

/// The name that the authors give a run with these parameters.
fn usual_name(params: &Params) -> String {
    let text = |key: &str| params.get(key).map(ToString::to_string).unwrap_or_default();
    let (method, missing) = (text("method"), text("missing"));
    let parts = [
        (true, &*method),
        (
            text("preset") == "default" && method != "learned_gate",
            "default",
        ),
        (text("gate") == "false", "nogate"),
        (!["", "1"].contains(&&*text("conflict_weight")), "reweight"),
        (missing != "dynamic", &*missing),
    ];
    Vec::from_iter(
        parts
            .into_iter()
            .filter_map(|(wanted, part)| wanted.then_some(part)),
    )
    .join("_")
}

/// The input of this role of a job, or of those that it was made from.
fn source<'a>(plan: &'a Plan, job: JobId, role: &str) -> Option<&'a Input> {
    let job = plan.jobs.iter().find(|known| known.id == job)?;
    match job.inputs.get(role) {
        Some(id) => Some(&plan.inputs[id.0]),
        None => source(plan, *job.needs.get(stage::PREPARE)?, role),
    }
}

fn json(value: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

impl Export {
    /// Adds a run's training, unless another row has, and the files of the run's own evaluation.
    fn add(&mut self, finished: &Finished, plan: &Plan, out: &Path) -> Result<()> {
        let Finished {
            run,
            outputs,
            corpus,
        } = finished;
        let (job, evaluation): (_, Evaluation) =
            (run.jobs[stage::TRAIN], from_params(&run.evaluation)?);
        let seed = run
            .seed
            .as_ref()
            .and_then(|seed| seed.as_f64())
            .unwrap_or_default() as u64;
        let cases = annotations::cases(&outputs[stage::ANNOTATE], corpus, corpus.test())?;
        let scorer = Scorer {
            cases: Some(&cases),
            ..Scorer::new(corpus.label_range(), corpus.test().labels())
        };
        let table = |role| PredictionTable::load(&outputs[role].join(PREDICTIONS));
        let trained = table(stage::TRAIN)?;
        let results =
            |tau| json(&scorer.results(&trained.test, tau, Some(evaluation.rate_streams))?);
        if !self.folders.contains_key(&job) {
            self.add_training(finished, plan, out, seed)?;
            self.texts.insert(
                self.folders[&job].0.join("results.json"),
                results(trained.tau)?,
            );
        }
        let (folder, name) = self.folders[&job].clone();
        if evaluation.tau_test.is_some() && evaluation.tau_test != trained.tau {
            self.add_text(
                run,
                &folder,
                "results_override",
                "json",
                results(evaluation.tau_test)?,
            );
        }
        let steered = outputs.contains_key(stage::PREDICT);
        if steered {
            let table = table(stage::PREDICT)?;
            let results = scorer
                .steering_results(&table.test, table.steering.context("it is not steered")?)?;
            self.add_text(run, &folder, "results_steering", "json", json(&results)?);
        }
        if let Some(diagnosis) = outputs.get(role::DIAGNOSIS) {
            let diagnosis = Diagnosis::load(diagnosis)?;
            self.add_text(
                run,
                &folder,
                &format!("diagnosis_{}", diagnosis.pattern),
                "json",
                json(&diagnosis)?,
            );
        }
        if let Some(clips) = outputs.get(role::CLIPS) {
            // Rows of one model replace each other when they are pooled.
            let model = match evaluation.tau_test.filter(|&tau| Some(tau) != trained.tau) {
                Some(tau) => format!("{name}_tau{tau}"),
                None => name,
            };
            let answers = Clips::load(clips)?.answers(&model, seed, evaluation.tau_test)?;
            if let Some(first) = answers.first() {
                let stem = format!("{}_{}_s{seed}", first.model(), corpus.name());
                self.add_text(
                    run,
                    &out.join("mrbench_h"),
                    &stem,
                    "jsonl",
                    Answer::lines(&answers)?,
                );
            }
        }
        Ok(())
    }

    fn add_training(
        &mut self,
        finished: &Finished,
        plan: &Plan,
        out: &Path,
        seed: u64,
    ) -> Result<()> {
        let Finished {
            run,
            outputs,
            corpus,
        } = finished;
        let (job, mut config) = (run.jobs[stage::TRAIN], RunConfig::export(&run.params)?);
        let mut setting = config.clone();
        setting.shift_remove("seed");
        let name = self.name(corpus.name(), usual_name(&run.params), setting.into());
        let folder = out.join(corpus.name()).join(format!("{name}_s{seed}"));
        config.insert("name".into(), name.as_str().into());
        config.insert(JOB.into(), job.to_string().into());
        if let Some(file) = source(plan, job, input::CORPUS) {
            config.insert("corpus_file".into(), file.path.to_string_lossy().into());
        }
        if let Some(Content::Revision(commit)) =
            source(plan, job, input::BACKBONE).map(|input| &input.content)
        {
            config.insert("llm_revision".into(), commit.as_str().into());
        }
        self.texts.insert(folder.join(CONFIG), json(&config)?);
        for file in [BEST, HISTORY] {
            self.copies
                .insert(folder.join(file), outputs[stage::TRAIN].join(file));
        }
        let [to, from] = [
            &folder.join(RunConfig::ANNOTATIONS),
            &outputs[stage::ANNOTATE],
        ]
        .map(|folder| annotations::file(folder, corpus.name(), SplitName::Test));
        self.copies.insert(to, from);
        self.list(&folder, run);
        self.folders.insert(job, (folder, name));
        Ok(())
    }

    /// The authors' tools average the folders of one name, so each setting gets its own.
    fn name(&mut self, corpus: &str, usual: String, setting: Value) -> String {
        let settings = self
            .names
            .entry((corpus.into(), usual.clone()))
            .or_default();
        let place = settings
            .iter()
            .position(|known| *known == setting)
            .unwrap_or_else(|| {
                settings.push(setting);
                settings.len() - 1
            });
        numbered(&usual, place)
    }

    /// Adds a file, with a number after its stem if another has its name.
    fn add_text(&mut self, run: &Run, folder: &Path, stem: &str, extension: &str, text: String) {
        let mut paths =
            (0..).map(|place| folder.join(format!("{}.{extension}", numbered(stem, place))));
        let free = paths.find(|path| self.texts.get(path).is_none_or(|known| *known == text));
        let path = free.expect("the numbers do not end");
        self.list(&path, run);
        self.texts.insert(path, text);
    }

    /// Notes which row went to a folder or a file.
    fn list(&mut self, path: &Path, run: &Run) {
        let cell = run
            .cell
            .iter()
            .map(|(key, value)| format!(" {key}={value}"));
        self.listing += &format!(
            "{}  {}{}\n",
            path.display(),
            run.label,
            String::from_iter(cell)
        );
    }

    /// Writes everything, unless one of the folders holds another run.
    fn write(&self) -> Result<()> {
        for (job, (folder, _)) in &self.folders {
            let config = fs::read(folder.join(CONFIG)).ok();
            let owner = |config: Vec<u8>| {
                serde_json::from_slice::<Value>(&config).unwrap_or_default()[JOB].take()
            };
            if config
                .map(owner)
                .is_some_and(|owner| owner != job.to_string())
            {
                refuse!(
                    "{} holds another run\n(hint: name an empty folder with --out)",
                    folder.display()
                );
            }
        }
        for (path, text) in &self.texts {
            files::write(path, text.as_bytes())?;
        }
        for (to, from) in &self.copies {
            let mut from =
                File::open(from).with_context(|| format!("cannot read {}", from.display()))?;
            files::write_with(to, |mut file| {
                Ok(std::io::copy(&mut from, &mut file).map(drop)?)
            })?;
        }
        Ok(())
    }
}

fn numbered(name: &str, place: usize) -> String {
    match place {
        0 => name.into(),
        _ => format!("{name}_{}", place + 1),
    }
}
