//! Single attempts of the runner, with shell scripts as the workload.
//!
//! These tests have their own binary, because a runner redirects its process's stderr and reaps all
//! its process's children.

use std::fs;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, bail};
use engine::runner::channel::ControlChannel;
use engine::runner::{AttemptResult, AttemptSpec, attempt};
use engine::workload::Workload;
use launch::{GpuReservations, MemoryRequest, ProcessTag};
use store::{
    Attempt, AttemptFolder, ExitStatus, FailureCause, FinalMetrics, JobFolder, JobState, Outcome,
    Store,
};
use sweeps::{Action, Digest, Job, JobId};
use tempfile::TempDir;

/// A workload that runs a shell script, and then calls a function to collect its output.
#[derive(Debug)]
struct Script {
    text: &'static str,
    collect: fn() -> Result<FinalMetrics>,
}

impl Script {
    fn new(text: &'static str) -> Self {
        Self {
            text,
            collect: || Ok(FinalMetrics::default()),
        }
    }
}

impl Workload for Script {
    fn executes(&self, _job: &Job) -> bool {
        true
    }

    fn command(&self, _spec: &AttemptSpec, _files: &AttemptFolder) -> Result<Command> {
        let mut command = Command::new("sh");
        command.args(["-c", self.text]);
        Ok(command)
    }

    fn collect(&self, _spec: &AttemptSpec, _attempt: &Attempt) -> Result<FinalMetrics> {
        (self.collect)()
    }
}

/// A store with one job of a built-in stage.
struct Fixture {
    spec: AttemptSpec,
    _folder: TempDir,
}

impl Fixture {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let id: Digest = "1".repeat(32).parse().unwrap();
        let job = Job {
            id: JobId(id),
            stage: "test".into(),
            version: 1,
            params: Default::default(),
            needs: Default::default(),
            inputs: Default::default(),
            action: Action::BuiltIn,
            resources: Default::default(),
            cost: 1.0,
            gpu: false,
        };
        let spec = AttemptSpec {
            store: Store::open(folder.path()).unwrap(),
            sweep: id,
            git_commit: None,
            job,
            inputs: Default::default(),
            needs: Default::default(),
            known_attempt: 0,
            wandb: Default::default(),
            reservations: GpuReservations::new(folder.path().join("reservations")),
            gpus: Vec::new(),
            gpu_memory: MemoryRequest::Whole,
            threads: 1,
            tag: ProcessTag::random(),
            node: None,
        };
        Self {
            spec,
            _folder: folder,
        }
    }

    fn job(&self) -> JobFolder {
        self.spec.store.job(self.spec.job.id)
    }

    fn run(&self, workload: &dyn Workload) -> Result<AttemptResult> {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _guard = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        attempt::run(&self.spec, workload, &mut ControlChannel::disconnected()?)
    }

    /// Runs the job, and returns the record of the attempt that has ended.
    #[track_caller]
    fn run_to_end(&self, workload: &dyn Workload) -> Attempt {
        match self.run(workload).unwrap() {
            AttemptResult::Ended(attempt) => *attempt,
            other => panic!("the attempt has not ended: {other:?}"),
        }
    }

    fn log(&self) -> String {
        fs::read_to_string(self.job().attempt(1).log()).unwrap()
    }
}

#[test]
fn a_finished_job_is_not_run_again() {
    let fixture = Fixture::new();
    assert!(fixture.run_to_end(&Script::new("true")).success().is_some());
    let again = fixture.run_to_end(&Script::new("false"));
    assert!(again.success().is_some());
    assert_eq!(again.number, 1);
}

#[test]
fn a_failure_is_repeated_only_once_the_coordinator_has_seen_it() {
    let mut fixture = Fixture::new();
    let failing = Script::new("exit 3");
    assert_eq!(fixture.run_to_end(&failing).number, 1);
    assert_eq!(fixture.run_to_end(&failing).number, 1);
    fixture.spec.known_attempt = 1;
    assert_eq!(fixture.run_to_end(&failing).number, 2);
}

#[test]
fn a_failure_has_its_exit_status_and_cause() {
    for (script, status, cause) in [
        ("exit 3", ExitStatus::Code(3), FailureCause::Error),
        ("kill -USR1 $$", ExitStatus::Signal(10), FailureCause::Error),
        (
            "echo 'CUDA out of memory'; exit 1",
            ExitStatus::Code(1),
            FailureCause::OutOfMemory,
        ),
    ] {
        let attempt = Fixture::new().run_to_end(&Script::new(script));
        let failure = attempt.failure().unwrap();
        assert_eq!(
            (failure.exit_status, failure.cause),
            (Some(status), cause),
            "{script}"
        );
    }
}

#[test]
fn a_worker_that_suspends_itself_has_not_failed() {
    let attempt = Fixture::new().run_to_end(&Script::new("exit 75"));
    assert_eq!(attempt.end.unwrap().outcome, Outcome::Stopped);
}

#[test]
fn a_locked_job_is_left_alone() {
    let fixture = Fixture::new();
    let _lock = fixture.job().try_lock().unwrap().unwrap();
    let result = fixture.run(&Script::new("true")).unwrap();
    assert!(matches!(result, AttemptResult::AlreadyClaimed));
}

#[test]
fn output_that_the_workload_rejects_fails_the_job() {
    let attempt = Fixture::new().run_to_end(&Script {
        text: "true",
        collect: || bail!("no predictions"),
    });
    assert_eq!(attempt.failure().unwrap().message, "no predictions");
}

#[test]
fn a_panic_fails_the_job_and_is_in_its_log() {
    let fixture = Fixture::new();
    let attempt = fixture.run_to_end(&Script {
        text: "echo trained",
        collect: || panic!("index {} is out of range", 7),
    });
    for text in [&attempt.failure().unwrap().message, &fixture.log()] {
        assert!(text.contains("runner panicked"), "{text}");
        assert!(text.contains("index 7 is out of range"), "{text}");
    }
    assert!(fixture.log().starts_with("trained\n"));
}

#[test]
fn an_error_of_the_runner_is_in_the_log_and_leaves_the_job_pending() {
    let fixture = Fixture::new();
    let unsupported = engine::workload::Workloads(&[]).of(&fixture.spec.job);
    let error = fixture.run(unsupported).unwrap_err();
    assert_eq!(fixture.log(), format!("orch runner: error: {error}\n"));
    assert!(matches!(fixture.job().state().unwrap(), JobState::Pending));
}
