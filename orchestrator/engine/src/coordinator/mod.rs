//! Runs one sweep: carries out the scheduler's actions, and turns what happens into its events.

mod activity;
pub mod board;
mod local;
mod mission;
mod news;
mod publish;
mod remote;
mod report;
mod requests;
mod shift;
mod signals;
mod view;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use launch::Load;
use store::Session;
use tokio::time::{MissedTickBehavior, interval};

use crate::scheduler::{Action, Event, Halt, JobEnd, JobIndex, Launch, Scheduler};
use crate::{exit, machine};
use activity::{Activity, Tracker};
use board::tell;
use local::Local;
pub use mission::Mission;
use remote::Remote;
pub use report::{CardReport, Report, describe_load, describe_progress, describe_wait, progress};
pub use requests::Request;
pub use shift::Shift;
use signals::Signals;
use view::View;

/// How often requests, other sweeps' jobs and the cards are looked at.
const TICK: Duration = Duration::from_millis(500);

struct Coordinator<'a> {
    mission: &'a Mission<'a>,
    scheduler: Scheduler,
    local: Local,
    /// Takes the jobs in place of `local`, if there is a cluster.
    remote: Option<Remote<'a>>,
    session: &'a mut Session,
    monitor: machine::GpuMonitor,
    view: View<'a>,
    git_commit: Option<String>,
    started: Instant,
    events: VecDeque<Event>,
    /// Each job's latest attempt that is accounted for.
    known_attempts: Vec<u32>,
    /// The jobs that are held by runners other than ours.
    foreign: BTreeSet<usize>,
    loads: Vec<Option<Load>>,
    trackers: HashMap<usize, Tracker>,
    published: Option<Report>,
}

impl<'a> Coordinator<'a> {
    fn new(mission: &'a Mission<'a>, session: &'a mut Session, alone: bool) -> Self {
        let mut scheduler = Scheduler::new(&mission.gpus.states, mission.limits);
        scheduler.add_jobs(mission.tasks(alone), 0.0);
        Self {
            scheduler,
            local: Local::new(),
            remote: mission
                .cluster
                .as_ref()
                .map(|cluster| Remote::new(mission, cluster)),
            session,
            monitor: machine::GpuMonitor::start(mission.gpus.devices.clone()),
            view: View::new(mission),
            git_commit: machine::git_commit(&mission.plan.recipe),
            started: Instant::now(),
            events: VecDeque::new(),
            known_attempts: mission.known_attempts(),
            foreign: mission.running().collect(),
            loads: vec![None; mission.gpus.devices.len()],
            trackers: HashMap::new(),
            published: None,
            mission,
        }
    }

    async fn run(mut self, signals: &mut Signals) -> Scheduler {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !self.scheduler.is_idle() {
            let mut ticked = false;
            let looked = tokio::select! {
                biased;
                halt = signals.next() => {
                    if self.remote.is_some() && !signals.typed {
                        tell("leaving: the jobs that Slurm has go on");
                        let _unheeded = self.scheduler.step(Event::Halt(halt), self.now());
                        break;
                    }
                    self.halt(halt);
                    Ok(())
                }
                _ = ticks.tick() => {
                    ticked = true;
                    self.look_around()
                }
                reading = self.monitor.recv() => reading.map_err(Into::into).map(|reading| {
                    self.loads.clone_from(&reading);
                    self.events.push_back(Event::GpuUsage(reading));
                }),
                (job, reply) = self.local.ended() => self.hear(job, reply),
            };
            self.survive(looked);
            self.work_off_events().await;
            if ticked {
                self.show();
            }
        }
        self.view.finish();
        self.local.close().await;
        self.scheduler
    }

    /// Whatever goes wrong here, the running jobs are seen to their end.
    fn survive(&mut self, result: anyhow::Result<()>) {
        if let Err(error) = result {
            self.view.trouble(&exit::explain(&error));
            self.events.push_front(Event::Halt(Halt::StoreError));
        }
    }

    fn now(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    fn halt(&mut self, halt: Halt) {
        if self.scheduler.halt() < Some(Halt::Interrupted) && halt == Halt::Interrupted {
            tell("stopping: running jobs may save first (Ctrl-C again kills them)");
        }
        self.events.push_back(Event::Halt(halt));
    }

    async fn work_off_events(&mut self) {
        let taken = self.take_requests();
        self.survive(taken);
        while let Some(event) = self.events.pop_front() {
            let frees_gpus = matches!(event, Event::Ended(_, end) if end != JobEnd::GpuFull);
            let actions = self.scheduler.step(event, self.now());
            if frees_gpus {
                self.monitor.request(self.scheduler.held_gpus());
            }
            for action in actions {
                let done = match action {
                    Action::Launch(launch) => self.launch(&launch).await,
                    Action::Stop { job, kill } => self.stop(job.0, kill).await,
                    Action::Notify(notice) => {
                        self.view.notice(&notice);
                        Ok(())
                    }
                };
                self.survive(done);
            }
        }
    }

    async fn launch(&mut self, launch: &Launch) -> anyhow::Result<()> {
        let order = self.mission.order(
            launch,
            self.known_attempts[launch.job.0],
            self.git_commit.clone(),
        );
        if let Some(remote) = &mut self.remote {
            remote.launch(launch.job.0, order);
            return Ok(());
        }
        let launched = self.local.launch(launch.job.0, order).await;
        match launched {
            Ok(()) => self.view.started(launch),
            Err(_) => self
                .events
                .push_back(Event::Ended(JobIndex(launch.job.0), JobEnd::Stopped)),
        }
        launched
    }

    async fn stop(&mut self, job: usize, at_once: bool) -> anyhow::Result<()> {
        if !self.foreign.contains(&job) {
            return match &mut self.remote {
                Some(remote) => remote.stop(job, at_once),
                None => self.local.stop(job, at_once).await,
            };
        }
        let folder = self.mission.folder(job);
        Ok(folder
            .attempt(folder.latest_number()?)
            .request_stop(at_once)?)
    }

    fn look_around(&mut self) -> anyhow::Result<()> {
        self.look_at_slurm();
        self.look_at_others();
        self.events.push_back(Event::Tick);
        if self.scheduler.needs_gpu_usage() || self.report_is_due() {
            self.monitor.request(self.scheduler.held_gpus());
        }
        Ok(())
    }
}
