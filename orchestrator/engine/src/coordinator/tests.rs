//! Whole sweeps, run in this process with the fake executor.

use std::cell::RefCell;
use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use diagnostic::Diagnostic;
use results::{JobResults, Reporter};
use store::{ExitStatus, Metrics, Store, Sweep};
use sweeps::{
    GraphBuilder, Job, JobId, JobSpec, Overrides, Params, Plan, Recipe, Run, RunOutputs, Value,
};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::signals::StopSignal;
use super::{Observer, SweepConfig, SweepOutcome, SweepReport, prepare};
use crate::executor::fake::{Behaviour, FakeExecutor};
use crate::machine;
use crate::runner::AttemptSpec;
use crate::scheduler::Halt;
use crate::search::finished_rounds;
use crate::sessions::Request;
use crate::settings::{Devices, Settings};
use crate::status::{JobStatus, job_statuses};
use crate::workload::Workloads;

const FAIL: Behaviour = Behaviour::Exit(ExitStatus::Code(1));
const KILLED: Behaviour = Behaviour::Exit(ExitStatus::Signal(9));

/// One round over `x`, whose winner then runs with seed 2.
const SEARCH: &str = r#"
matrix = { seed = [2] }
select = [{ search = { x = [1, 2] }, seeds = [1], metric = "score", minimize = false }]
"#;

/// A workload whose runs have one job, `fit`. A run with the parameter `data` also needs a `prepare`
/// job, which it shares with the other runs of that value.
struct Toy;

impl sweeps::Workload for Toy {
    fn check_key(&self, _key: &str) -> Result<(), Diagnostic> {
        Ok(())
    }

    fn canonical(&self, _key: &str, value: &Value, _folder: &Path) -> Result<Value, Diagnostic> {
        Ok(value.clone())
    }

    fn add_run(
        &mut self,
        _variant: usize,
        params: &Params,
        graph: &mut GraphBuilder,
    ) -> Result<RunOutputs, Diagnostic> {
        let mut fit = JobSpec {
            stage: "fit".into(),
            params: params.clone(),
            ..JobSpec::default()
        };
        if let Some(data) = params.get("data") {
            let prepare = graph.job(JobSpec {
                stage: "prepare".into(),
                params: [("data".into(), data.clone())].into(),
                ..JobSpec::default()
            });
            fit.needs.insert("prepare".into(), prepare);
        }
        Ok(RunOutputs {
            jobs: [("fit".into(), graph.job(fit))].into(),
            ..RunOutputs::default()
        })
    }
}

impl Reporter for Toy {
    fn score(&self, _run: &Run, jobs: &JobResults<'_>, _store: &Store) -> anyhow::Result<Metrics> {
        Ok(jobs["fit"].metrics.clone())
    }
}

type LogHook = Box<dyn Fn(&str) + Send + Sync>;

/// Collects the messages, and passes each line of the log to a hook.
#[derive(Default)]
struct Messages {
    text: Mutex<String>,
    on_log: Option<LogHook>,
}

impl Observer for Messages {
    fn message(&self, text: &str) {
        *self.text.lock().unwrap() += &format!("{text}\n");
    }

    fn log(&self, text: &str) {
        if let Some(hook) = &self.on_log {
            hook(text);
        }
    }

    fn report(&self, _report: &SweepReport) {}
}

/// A job's stage and parameters, such as "fit seed=1 x=2".
fn name(spec: &AttemptSpec) -> String {
    let params = spec
        .job
        .params
        .iter()
        .map(|(key, value)| format!(" {key}={value}"));
    format!("{}{}", spec.job.stage, String::from_iter(params))
}

/// A recipe with its store.
struct Project {
    _folder: tempfile::TempDir,
    store: Store,
    plan: Plan,
    fail_fast: bool,
    max_jobs: usize,
    messages: Arc<Messages>,
    signal_sender: UnboundedSender<StopSignal>,
    signals: Option<UnboundedReceiver<StopSignal>>,
    /// The name and number of each attempt, in the order in which they started.
    attempts: Rc<RefCell<Vec<(String, u32)>>>,
}

impl Project {
    fn new(recipe: &str) -> Self {
        // In memory, the store's syncs cost nothing.
        let folder = tempfile::tempdir_in("/dev/shm")
            .or_else(|_| tempfile::tempdir())
            .unwrap();
        let path = folder.path().join("r.toml");
        fs::write(&path, recipe).unwrap();
        let store = Store::open(&folder.path().join("store")).unwrap();
        let context = machine::planning_host(&store, false);
        let recipe = Recipe::load(&path).unwrap();
        let (signal_sender, signals) = unbounded_channel();
        Self {
            plan: sweeps::plan(&recipe, &Overrides::default(), &mut Toy, &context).unwrap(),
            _folder: folder,
            store,
            fail_fast: false,
            max_jobs: 8,
            messages: Arc::default(),
            signal_sender,
            signals: Some(signals),
            attempts: Rc::default(),
        }
    }

    /// Runs the sweep. `script` gets the [`name`] of a job and the number of its attempt.
    fn run(&mut self, mut script: impl FnMut(&str, u32) -> Behaviour + 'static) -> SweepOutcome {
        let config = SweepConfig {
            store: self.store.clone(),
            sweep: Sweep {
                id: self.plan.id(),
                name: self.plan.name.clone(),
                recipe: self.plan.recipe.clone(),
                own: true,
                runs: 0,
                started: store::now(),
                sequence: 1,
                host: store::hostname(),
                settings: serde_json::Map::new(),
                flags: serde_json::Map::new(),
            },
            plan: self.plan.clone(),
            only_job: None,
            fail_fast: self.fail_fast,
            planner: Box::new(Toy),
            workloads: Workloads(&[]),
            reporter: &Toy,
            program_envs: Box::new(|_| Ok([].into())),
            observer: self.messages.clone(),
        };
        let mut settings = Settings::default();
        settings.devices = Devices::Cpu;
        settings.jobs = NonZeroUsize::new(self.max_jobs);
        let attempts = self.attempts.clone();
        let executor = FakeExecutor::new(move |spec, number| {
            let attempt = (name(spec), number);
            if !attempts.borrow().contains(&attempt) {
                attempts.borrow_mut().push(attempt.clone());
            }
            script(&attempt.0, number)
        });
        let signals = self.signals.take().unwrap_or_else(|| unbounded_channel().1);
        let sweep = prepare(config, &settings).unwrap().run_with(
            executor,
            signals,
            Duration::from_millis(1),
        );
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let outcome =
            runtime.block_on(async { tokio::time::timeout(Duration::from_secs(30), sweep).await });
        outcome.expect("the sweep hangs").unwrap()
    }

    /// The names of all attempts so far, sorted.
    fn started(&self) -> Vec<String> {
        let mut names: Vec<_> = self
            .attempts
            .borrow()
            .iter()
            .map(|(name, _)| name.clone())
            .collect();
        names.sort();
        names
    }

    /// The job with this seed and value of `x`.
    fn job(&self, seed: u32, x: u32) -> JobId {
        let has = |job: &Job, key, value: u32| job.params[key].to_string() == value.to_string();
        let mut jobs = self.plan.graph.jobs.iter();
        jobs.find(|job| has(job, "seed", seed) && has(job, "x", x))
            .unwrap()
            .id
    }

    /// The status of each job of the stored plan.
    fn statuses(&self) -> Vec<JobStatus> {
        let plan = self.store.plan(self.plan.id()).unwrap();
        job_statuses(&plan, &self.store.index().states(&plan).unwrap())
    }

    /// The winning value of `x` in each round of the stored plan.
    fn winners(&self) -> Vec<String> {
        let plan = self.store.plan(self.plan.id()).unwrap();
        let rounds = finished_rounds(&plan);
        rounds
            .map(|round| round.candidates[round.winner.unwrap()].values["x"].to_string())
            .collect()
    }

    #[track_caller]
    fn assert_said(&self, text: &str) {
        let messages = self.messages.text.lock().unwrap();
        assert!(messages.contains(text), "no `{text}` in:\n{messages}");
    }
}

fn send(store: &Store, request: &Request) {
    store.sessions().unwrap()[0].send(request).unwrap();
}

fn is_complete(outcome: &SweepOutcome) -> bool {
    matches!(
        outcome,
        SweepOutcome::Finished {
            is_complete: true,
            halt: None,
            ..
        }
    )
}

/// Succeeds with the job's `x` as its score.
fn score_x(job: &str) -> Behaviour {
    Behaviour::Succeed(job.split_once("x=").unwrap().1.parse().unwrap())
}

#[test]
fn a_job_starts_after_its_dependency_and_is_blocked_by_its_failure() {
    let mut project = Project::new("matrix = { data = ['good', 'bad'] }");
    let outcome = project.run(|job, _| match job {
        "prepare data=bad" => FAIL,
        _ => Behaviour::Succeed(0.0),
    });
    assert!(!is_complete(&outcome));
    assert_eq!(project.attempts.borrow().last().unwrap().0, "fit data=good");
    use JobStatus::{Blocked, Done, Failed};
    assert_eq!(project.statuses(), [Done, Done, Failed, Blocked]);

    assert!(is_complete(&project.run(|_, _| Behaviour::Succeed(0.0))));
    project.assert_said("2 jobs to run, 2 done before");
    assert_eq!(project.started().len(), 5);
}

#[test]
fn a_failed_job_is_retried_as_often_as_its_recipe_says() {
    let mut project = Project::new("matrix = { x = [1, 2] }\nresources = { retries = 2 }");
    project.run(|job, attempt| match (job, attempt) {
        ("fit x=1", 2) => Behaviour::Succeed(0.0),
        _ => FAIL,
    });
    assert_eq!(
        project.started(),
        ["fit x=1", "fit x=1", "fit x=2", "fit x=2", "fit x=2"]
    );
    assert_eq!(project.statuses(), [JobStatus::Done, JobStatus::Failed]);
}

#[test]
fn a_job_whose_runner_died_runs_again() {
    let mut project = Project::new("params = { x = 1 }");
    let outcome = project.run(|job, attempt| {
        if attempt == 1 {
            Behaviour::Crash
        } else {
            score_x(job)
        }
    });
    assert!(is_complete(&outcome));
    project.assert_said("its runner was killed");
}

#[test]
fn fail_fast_starts_nothing_after_a_failure() {
    let mut project = Project::new("matrix = { x = [1, 2, 3] }");
    project.fail_fast = true;
    project.max_jobs = 1;
    let outcome = project.run(|_, _| FAIL);
    assert!(matches!(
        outcome,
        SweepOutcome::Finished {
            halt: Some(Halt::FailFast),
            ..
        }
    ));
    assert_eq!(project.started().len(), 1);
}

#[test]
fn an_interrupted_sweep_stops_its_jobs_and_continues_later() {
    let mut project = Project::new("matrix = { x = [1, 2, 3] }");
    project.max_jobs = 2;
    let signals = project.signal_sender.clone();
    let outcome = project.run(move |_, _| {
        signals.send(StopSignal::Terminate).unwrap();
        Behaviour::Run
    });
    assert!(matches!(outcome, SweepOutcome::Interrupted));
    assert_eq!(project.started().len(), 2);
    assert_eq!(project.statuses(), [JobStatus::Pending; 3]);
    assert!(project.store.sessions().unwrap().is_empty());

    assert!(is_complete(&project.run(|job, _| score_x(job))));
}

#[test]
fn an_executor_that_hangs_cannot_hold_up_a_cancellation() {
    let mut project = Project::new("params = { x = 1 }");
    let store = project.store.clone();
    let outcome = project.run(move |_, _| {
        send(&store, &Request::Cancel { kill: true });
        Behaviour::Hang
    });
    assert!(matches!(outcome, SweepOutcome::Interrupted));
    project.assert_said("has not ended in time");
}

#[test]
fn a_search_runs_its_rounds_in_one_sweep() {
    let mut project = Project::new(SEARCH);
    assert!(is_complete(&project.run(|job, _| score_x(job))));
    assert_eq!(project.winners(), ["2"]);
    assert_eq!(
        project.started(),
        ["fit seed=1 x=1", "fit seed=1 x=2", "fit seed=2 x=2"]
    );
    project.assert_said("chose x=2");
}

#[test]
fn a_cell_does_not_wait_for_the_rounds_of_another() {
    let mut project =
        Project::new(&SEARCH.replace("seed = [2]", "seed = [2], cell = ['fast', 'slow']"));
    let mut fast_cell_has_ended = false;
    let outcome = project.run(move |job, _| {
        fast_cell_has_ended |= job.starts_with("fit cell=fast seed=2");
        if job.contains("slow") && !fast_cell_has_ended {
            Behaviour::Run
        } else {
            score_x(job)
        }
    });
    assert!(is_complete(&outcome));
    assert_eq!(project.winners(), ["2", "2"]);
}

#[test]
fn a_round_waits_for_a_failed_trial_that_has_a_retry_left() {
    let mut project = Project::new(&format!("resources = {{ retries = 1 }}\n{SEARCH}"));
    project.max_jobs = 1;
    let outcome = project.run(|job, attempt| match (job, attempt) {
        ("fit seed=1 x=2", 1) => FAIL,
        _ => score_x(job),
    });
    assert!(is_complete(&outcome));
    assert!(!project.started().contains(&"fit seed=2 x=1".to_owned()));
    assert_eq!(project.winners(), ["2"]);
}

#[test]
fn a_failed_trial_loses_and_a_killed_trial_runs_again() {
    for (status, winner) in [(ExitStatus::Code(1), "1"), (ExitStatus::Signal(15), "2")] {
        let mut project = Project::new(SEARCH);
        project.run(move |job, attempt| match (job, attempt) {
            ("fit seed=1 x=2", 1) => Behaviour::Exit(status),
            _ => score_x(job),
        });
        assert_eq!(project.winners(), [winner], "{status:?}");
    }
}

#[test]
fn a_trial_that_is_always_killed_loses_in_the_end() {
    let mut project = Project::new(SEARCH);
    project.run(|job, _| {
        if job == "fit seed=1 x=2" {
            KILLED
        } else {
            score_x(job)
        }
    });
    assert_eq!(project.winners(), ["1"]);
    let kills = project
        .started()
        .iter()
        .filter(|job| *job == "fit seed=1 x=2")
        .count();
    assert_eq!(kills, 4);
}

#[test]
fn a_cancelled_trial_loses() {
    let mut project = Project::new(SEARCH);
    let store = project.store.clone();
    let trial = project.job(1, 2);
    project.run(move |job, _| {
        if job != "fit seed=1 x=2" {
            return score_x(job);
        }
        store.job(trial).record_cancellation().unwrap();
        send(&store, &Request::CancelJob(trial));
        Behaviour::Run
    });
    assert_eq!(project.winners(), ["1"]);
}

#[test]
fn a_halted_search_is_incomplete_without_its_winners_jobs() {
    let mut project = Project::new(SEARCH);
    project.fail_fast = true;
    let outcome = project.run(|job, _| match job {
        "fit seed=1 x=2" => FAIL,
        _ => score_x(job),
    });
    assert!(!is_complete(&outcome));
    // The first winner's job halts the sweep, and the retried trial then wins.
    let mut has_halted = false;
    let outcome = project.run(move |job, _| match job {
        "fit seed=2 x=1" => {
            has_halted = true;
            FAIL
        }
        _ if has_halted => score_x(job),
        _ => Behaviour::Run,
    });
    assert_eq!(project.winners(), ["2"]);
    assert!(matches!(
        outcome,
        SweepOutcome::Finished {
            is_complete: false,
            ..
        }
    ));
}

#[test]
fn a_reopened_round_shows_its_running_jobs_and_holds_back_its_queued_jobs() {
    for (retry_score, winner, runs_of_first_winner) in [(0.0, "1", 4), (2.0, "2", 2)] {
        let mut project = Project::new(&SEARCH.replace("seed = [2]", "seed = [2, 3, 4, 5]"));
        project.max_jobs = 2;
        let (store, sweep) = (project.store.clone(), project.plan.id());
        let (first, second) = (project.job(2, 1), project.job(3, 1));
        let (trial, last) = (project.job(1, 2), project.job(5, 1));
        let outcome = project.run(move |job, attempt| {
            let plan = store.plan(sweep).unwrap();
            let is_stored = |id| plan.graph.jobs.iter().any(|job| job.id == id);
            match (job, attempt) {
                ("fit seed=1 x=2", 1) => FAIL,
                ("fit seed=1 x=2", _) if is_stored(last) => Behaviour::Run,
                ("fit seed=1 x=2", _) => Behaviour::Succeed(retry_score),
                // The job keeps its slot until the retry has reopened the round.
                ("fit seed=2 x=1", _) if is_stored(last) => {
                    send(&store, &Request::Retry(Some(trial)));
                    Behaviour::Run
                }
                ("fit seed=3 x=1", _) => {
                    assert!(is_stored(second));
                    if store.job(trial).is_done() && store.job(first).is_done() {
                        score_x(job)
                    } else {
                        Behaviour::Run
                    }
                }
                _ => score_x(job),
            }
        });
        assert!(is_complete(&outcome));
        assert_eq!(project.winners(), [winner]);
        assert_eq!(project.statuses(), [JobStatus::Done; 6]);
        let started = project.started();
        let with_first_winner = started.iter().filter(|job| job.ends_with("x=1"));
        assert_eq!(with_first_winner.count(), 1 + runs_of_first_winner);
    }
}

#[test]
fn a_cancellation_spares_a_job_that_another_sweep_has_just_claimed() {
    let mut project = Project::new("matrix = { seed = [1], x = [1] }");
    project.run(|_, _| FAIL);
    let folder = project.store.job(project.job(1, 1));
    let _other_sweeps_lock = folder.try_lock().unwrap().unwrap();
    let store = project.store.clone();
    let cancel = move |line: &str| {
        if line.contains("is left to the sweep that has it") {
            send(&store, &Request::Cancel { kill: true });
        }
    };
    Arc::get_mut(&mut project.messages).unwrap().on_log = Some(Box::new(cancel));
    assert!(matches!(
        project.run(|_, _| FAIL),
        SweepOutcome::Interrupted
    ));
    assert_eq!(folder.attempt(1).stop_requested(), None);
}

#[test]
fn a_cancelled_trial_that_is_retried_and_then_killed_runs_again() {
    let mut project = Project::new(SEARCH);
    let store = project.store.clone();
    let trial = project.job(1, 2);
    project.run(move |job, attempt| match (job, attempt) {
        ("fit seed=1 x=2", 1) => {
            store.job(trial).record_cancellation().unwrap();
            send(&store, &Request::CancelJob(trial));
            Behaviour::Run
        }
        ("fit seed=1 x=2", 2) => Behaviour::Exit(ExitStatus::Signal(15)),
        ("fit seed=2 x=1", _) if store.job(trial).latest_attempt_number().unwrap() == 1 => {
            send(&store, &Request::Retry(None));
            Behaviour::Run
        }
        _ => score_x(job),
    });
    assert_eq!(project.winners(), ["2"]);
}
