//! Runs one sweep: carries out the scheduler's actions, and turns what happens into its events.

mod activity;
pub mod board;
mod local;
mod mission;
mod remote;
mod report;
mod signals;
mod view;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use launch::{Ledger, Load};
use runs::{Attempt, JobFolder, Outcome, Session, Store, SweepId};
use serde::{Deserialize, Serialize};
use sweeps::JobId;
use tokio::runtime::Runtime;
use tokio::time::{MissedTickBehavior, interval};

use crate::cluster::Fate;
use crate::runner::Reply;
use crate::scheduler::{Action, End, Event, Halt, Launch, Measure, Scheduler, Standing, Wait};
use crate::{exit, machine};
use activity::{Activity, Tracker};
use local::Local;
pub use mission::{Mission, clear_abandoned};
use remote::{News, Remote};
pub use report::{CardReport, Report, describe_load, describe_progress, describe_wait, progress};
use signals::Signals;
use view::View;

/// How often requests, other sweeps' jobs and the cards are looked at.
const TICK: Duration = Duration::from_millis(500);
/// The report is rewritten this often even if only the time left has changed.
const REPORT_INTERVAL: f64 = 5.0;

/// What another terminal can ask of a running sweep.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Cancel {
        at_once: bool,
    },
    CancelJob(JobId),
    /// One job, or all that have failed.
    Retry(Option<JobId>),
    AddCard {
        uuid: String,
    },
    RemoveCard {
        uuid: String,
        evict: bool,
    },
}

/// What lasts from one round of a sweep to the next, so that no signal, no request and no change
/// to the pool is lost between them.
pub struct Shift {
    signals: Signals,
    session: Session,
    /// No other coordinator ran the sweep when this one began.
    alone: bool,
    /// By UUID.
    standings: HashMap<String, Standing>,
    runtime: Runtime,
}

impl Shift {
    pub fn begin(store: &Store, sweep: SweepId) -> anyhow::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        Ok(Self {
            signals: runtime.block_on(async { Signals::listen() })?,
            alone: store
                .sessions()?
                .iter()
                .all(|session| session.sweep != sweep),
            session: store.begin_session(sweep)?,
            standings: HashMap::new(),
            runtime,
        })
    }

    /// Runs the mission's jobs. Returns why it stopped early, if it did.
    pub fn run(&mut self, mission: &mut Mission<'_>) -> anyhow::Result<Option<Halt>> {
        for (card, standing) in mission.gpus.cards.iter().zip(&mut mission.gpus.standings) {
            *standing = self.standings.get(&card.uuid).copied().unwrap_or(*standing);
        }
        let scheduler = self.runtime.block_on(async {
            // A signal from between two rounds is heard only once the runtime has had a turn.
            tokio::task::yield_now().await;
            Coordinator::new(mission, &mut self.session, self.alone)
                .run(&mut self.signals)
                .await
        });
        let cards = mission.gpus.cards.iter().enumerate();
        self.standings.extend(
            cards.map(|(position, card)| (card.uuid.clone(), scheduler.standing(position))),
        );
        Ok(scheduler.halt())
    }
}

struct Coordinator<'a> {
    mission: &'a Mission<'a>,
    scheduler: Scheduler,
    local: Local,
    /// Takes the jobs in place of `local`, if there is a cluster.
    remote: Option<Remote<'a>>,
    session: &'a mut Session,
    ledger: Ledger,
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
        Self {
            scheduler: Scheduler::new(
                mission.tasks(alone),
                &mission.gpus.standings,
                mission.limits,
            ),
            local: Local::new(),
            remote: mission
                .cluster
                .as_ref()
                .map(|cluster| Remote::new(mission, cluster)),
            session,
            ledger: machine::ledger(),
            view: View::new(mission),
            git_commit: machine::git_commit(&mission.plan.recipe),
            started: Instant::now(),
            events: VecDeque::new(),
            known_attempts: mission.known_attempts(),
            foreign: mission.running().collect(),
            loads: vec![None; mission.gpus.cards.len()],
            trackers: HashMap::new(),
            published: None,
            mission,
        }
    }

    async fn run(mut self, signals: &mut Signals) -> Scheduler {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !self.scheduler.is_over() {
            let mut ticked = false;
            let looked = tokio::select! {
                biased;
                halt = signals.next() => {
                    if self.remote.is_some() && !signals.typed {
                        self.view.line("leaving: the jobs that Slurm has go on");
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
            self.events.push_front(Event::Halt(Halt::Trouble));
        }
    }

    fn now(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    fn folder(&self, job: usize) -> JobFolder {
        self.mission.store.job(self.mission.plan.jobs[job].id)
    }

    fn halt(&mut self, halt: Halt) {
        if self.scheduler.halt() < Some(Halt::Interrupted) && halt == Halt::Interrupted {
            self.view
                .line("stopping: running jobs may save first (Ctrl-C again kills them)");
        }
        self.events.push_back(Event::Halt(halt));
    }

    /// Requests go before all else, so that a job or a card is never used after it was withdrawn.
    fn take_requests(&mut self) -> anyhow::Result<()> {
        let requests = self.session.requests()?;
        let later = std::mem::take(&mut self.events);
        requests.into_iter().for_each(|request| self.obey(request));
        self.events.extend(later);
        Ok(())
    }

    async fn work_off_events(&mut self) {
        let taken = self.take_requests();
        self.survive(taken);
        while let Some(event) = self.events.pop_front() {
            for action in self.scheduler.step(event, self.now()) {
                let done = match action {
                    Action::Launch(launch) => self.launch(&launch).await,
                    Action::Stop { job, at_once } => self.stop(job, at_once).await,
                    Action::Tell(notice) => {
                        self.view.notice(notice);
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
            self.known_attempts[launch.job],
            self.git_commit.clone(),
        );
        if let Some(remote) = &mut self.remote {
            remote.launch(launch.job, order);
            return Ok(());
        }
        let launched = self.local.launch(launch.job, order).await;
        match launched {
            Ok(()) => self.view.started(launch),
            Err(_) => self
                .events
                .push_back(Event::Ended(launch.job, End::Stopped)),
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
        let folder = self.folder(job);
        Ok(folder
            .attempt(folder.latest_number()?)
            .request_stop(at_once)?)
    }

    /// Takes in a runner's reply; `None` if it died.
    fn hear(&mut self, job: usize, reply: Option<Reply>) -> anyhow::Result<()> {
        // A runner may have died between its commit and its reply.
        let reply = reply.or_else(|| {
            self.last_ended(job)
                .ok()?
                .map(|attempt| Reply::Ended(attempt.into()))
        });
        let end = match reply {
            Some(Reply::Ended(attempt)) => self.account(job, &attempt),
            Some(Reply::Taken) => {
                self.foreign.insert(job);
                End::Taken
            }
            Some(Reply::NoRoom) => End::NoRoom,
            Some(Reply::Trouble(message)) => {
                self.survive(Err(anyhow::Error::msg(message)));
                End::Stopped
            }
            None => End::Lost,
        };
        self.view.ended(job, end);
        // The reading comes first, so that the card that has just been freed is used at once.
        let read = if end == End::NoRoom {
            Ok(())
        } else {
            self.read_cards()
        };
        self.events.push_back(Event::Ended(job, end));
        read
    }

    /// The job's latest attempt, if it has ended and is news to us.
    fn last_ended(&self, job: usize) -> anyhow::Result<Option<Attempt>> {
        let last = self.folder(job).attempts()?.pop();
        Ok(last.filter(|last| last.end.is_some() && last.number > self.known_attempts[job]))
    }

    fn account(&mut self, job: usize, attempt: &Attempt) -> End {
        self.known_attempts[job] = attempt.number;
        self.view.outcome(job, attempt);
        match attempt
            .end
            .as_ref()
            .map(|end| (&end.outcome, end.gpu_memory))
        {
            Some((Outcome::Succeeded(_), gpu_memory)) => End::Succeeded(Measure {
                seconds: attempt.seconds(),
                gpu_memory,
            }),
            Some((Outcome::Failed(failure), _)) => End::Failed(failure.cause),
            Some((Outcome::Stopped, _)) | None => End::Stopped,
        }
    }

    /// Takes in what has become of a job that was meant for Slurm.
    fn hear_from_slurm(&mut self, job: usize, news: News) -> anyhow::Result<()> {
        let end = match news {
            News::Taken => return self.hear(job, Some(Reply::Taken)),
            News::Dropped => End::Suspended,
            News::Over(Fate::Cancelled) => {
                if self.scheduler.halt().is_none() {
                    self.view.line(&format!("stopped {}", self.view.title(job)));
                    self.events.push_back(Event::Cancel(job));
                }
                End::Stopped
            }
            News::Over(Fate::Unfinished(why)) => {
                self.view.line(&format!(
                    "{} goes back to the queue: {why}",
                    self.view.title(job)
                ));
                End::Suspended
            }
            News::Over(_) => match self.last_ended(job) {
                Ok(Some(last)) if last.success().is_some() || last.failure().is_some() => {
                    self.account(job, &last)
                }
                Ok(_) => End::Suspended,
                Err(error) => {
                    self.survive(Err(error));
                    End::Stopped
                }
            },
        };
        self.events.push_back(Event::Ended(job, end));
        Ok(())
    }

    fn look_around(&mut self) -> anyhow::Result<()> {
        if let Some(remote) = &mut self.remote {
            let (looked, news) = (
                remote.look(self.scheduler.halt().is_some()),
                remote.take_news(),
            );
            self.survive(looked);
            for (job, news) in news {
                let heard = self.hear_from_slurm(job, news);
                self.survive(heard);
            }
        }
        for job in self.foreign.clone() {
            if !self.folder(job).is_claimed().unwrap_or(false) {
                self.foreign.remove(&job);
                // If its folder cannot be read, our own runner will say why.
                let ended = self.last_ended(job).ok().flatten();
                let end = ended.map_or(End::Stopped, |attempt| self.account(job, &attempt));
                self.view.ended(job, end);
                self.events.push_back(Event::Ended(job, end));
            }
        }
        self.events.push_back(Event::Tick);
        if self.scheduler.wants_cards() || self.report_is_due() {
            self.read_cards()?;
        }
        Ok(())
    }

    fn obey(&mut self, request: Request) {
        let job = |id| self.mission.positions.get(&id).copied();
        let card = |uuid| {
            self.mission
                .gpus
                .cards
                .iter()
                .position(|card| card.uuid == uuid)
        };
        let event = match request {
            Request::Cancel { at_once } => {
                return self.halt(if at_once {
                    Halt::Killed
                } else {
                    Halt::Interrupted
                });
            }
            Request::CancelJob(id) => job(id).map(Event::Cancel),
            Request::Retry(None) => Some(Event::Retry(None)),
            Request::Retry(Some(id)) => job(id).map(|job| Event::Retry(Some(job))),
            Request::AddCard { uuid } => card(uuid).map(Event::AddCard),
            Request::RemoveCard { uuid, evict } => {
                card(uuid).map(|card| Event::RemoveCard { card, evict })
            }
        };
        self.events.extend(event);
    }

    fn read_cards(&mut self) -> anyhow::Result<()> {
        if self.loads.is_empty() {
            return Ok(());
        }
        self.loads = match self.ledger.loads(&self.mission.gpus.cards) {
            Err(busy) if busy.kind() == std::io::ErrorKind::WouldBlock => {
                vec![None; self.loads.len()]
            }
            read => read?,
        };
        self.events.push_back(Event::Loads(self.loads.clone()));
        Ok(())
    }

    fn report_is_due(&self) -> bool {
        self.published
            .as_ref()
            .is_none_or(|report| runs::now() - report.at > REPORT_INTERVAL)
    }

    /// The seconds that running jobs say they still need, and what each is doing.
    fn activities(
        &mut self,
        running: &[usize],
        cards: &[CardReport],
    ) -> (HashMap<usize, f64>, Vec<Activity>) {
        self.trackers.retain(|job, _| running.contains(job));
        let (mut reported, mut activities) = (HashMap::new(), Vec::new());
        for &position in running {
            let (job, folder) = (&self.mission.plan.jobs[position], self.folder(position));
            if let Some(seen) = self
                .trackers
                .entry(position)
                .or_default()
                .look(job, &folder, cards)
            {
                reported.extend(seen.seconds_left.map(|left| (position, left)));
                activities.push(Activity {
                    title: self.view.titles.brief(job),
                    seconds_left: seen
                        .seconds_left
                        .or(self.scheduler.job_left(position, self.now())),
                    ..seen
                });
            }
        }
        (reported, activities)
    }

    /// Brings the live view and the report for other terminals up to date.
    fn show(&mut self) {
        let cards = self
            .mission
            .gpus
            .cards
            .iter()
            .enumerate()
            .map(|(position, card)| CardReport {
                card: card.clone(),
                standing: self.scheduler.standing(position),
                load: self.loads[position],
            });
        let cards: Vec<_> = cards.collect();
        let mut running: Vec<_> = self
            .local
            .jobs()
            .chain(self.foreign.iter().copied())
            .chain(self.remote.iter().flat_map(Remote::running))
            .collect();
        running.sort_unstable();
        let (reported, jobs) = self.activities(&running, &cards);
        let mut outlook = self.scheduler.outlook(self.now(), &reported);
        let slurm = self
            .remote
            .as_ref()
            .map(Remote::reasons)
            .unwrap_or_default();
        if let pending @ 1.. = slurm.values().sum::<usize>().min(outlook.running) {
            // Nobody knows when they will start.
            (outlook.running, outlook.seconds_left) = (outlook.running - pending, None);
            outlook.waiting.insert(0, (Wait::Slurm, pending));
        }
        let report = Report {
            at: runs::now(),
            outlook,
            slurm,
            cards,
            jobs,
        };
        self.view.refresh(&report, &running);
        if self.report_is_due()
            || self
                .published
                .as_ref()
                .is_some_and(|last| last.differs_from(&report))
        {
            // On a full disk the runners say so. A stale report is the lesser harm.
            let _ = self.session.publish(&report);
            self.published = Some(report);
        }
    }
}
