//! Runs orders on a Slurm cluster. No runner talks to us from there, so all news comes from the
//! jobs' folders and from the queue.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use launch::slurm;

use super::Mission;
use super::board::tell;
use super::mission::Cluster;
use crate::cluster::{self, Draft, Fate, Reasons};
use crate::output::counted;
use crate::runner::AttemptSpec;

/// Jobs that become ready within this time go into one array.
const GATHERING: Duration = Duration::from_secs(5);

/// Why a job is no longer ours to watch.
pub enum News {
    Over(Fate),
    /// A process on this host has claimed it.
    Taken,
    /// It was never submitted, or is left to Slurm as it is.
    Dropped,
}

pub struct Remote<'a> {
    mission: &'a Mission<'a>,
    cluster: &'a Cluster,
    program: Option<PathBuf>,
    /// The most tasks in the next array. It shrinks while Slurm says that we have too many.
    array: usize,
    unsent: Vec<(usize, AttemptSpec)>,
    /// The submitted jobs, with what was last heard of them.
    watched: BTreeMap<usize, Fate>,
    stopping: BTreeSet<usize>,
    /// The user will not wait for a controller that is silent.
    hurried: bool,
    news: Vec<(usize, News)>,
    asked: Instant,
    next_submission: Instant,
    /// What Slurm last had to say in place of an answer, if it has not answered since.
    complaint: Option<slurm::Error>,
    /// Whether the last submission hit a per-user limit, and the user then had nothing queued.
    limited_while_idle: bool,
}

impl<'a> Remote<'a> {
    /// Adopts the jobs that are in Slurm already.
    pub fn new(mission: &'a Mission<'a>, cluster: &'a Cluster) -> Self {
        Self {
            mission,
            cluster,
            program: None,
            array: cluster.limits.array,
            unsent: Vec::new(),
            watched: mission
                .submitted()
                .map(|job| (job, Self::fresh()))
                .collect(),
            stopping: BTreeSet::new(),
            hurried: false,
            news: Vec::new(),
            asked: Instant::now(),
            next_submission: Instant::now(),
            complaint: None,
            limited_while_idle: false,
        }
    }

    fn fresh() -> Fate {
        Fate::Pending("not asked yet".to_owned())
    }

    pub fn launch(&mut self, job: usize, order: AttemptSpec) {
        self.unsent.push((job, order));
    }

    pub fn stop(&mut self, job: usize, at_once: bool) -> anyhow::Result<()> {
        if self
            .unsent
            .extract_if(.., |(unsent, _)| *unsent == job)
            .count()
            > 0
        {
            self.news.push((job, News::Dropped));
        } else if self.watched.contains_key(&job) {
            let folder = self.mission.folder(job);
            self.stopping.insert(job);
            self.hurried |= at_once;
            match folder.submission()? {
                // The sweep that submitted it still wants it.
                Some(submission) if submission.sweep != self.mission.sweep => {
                    self.end(job, News::Dropped)
                }
                Some(submission) if at_once => cluster::kill(&(folder, submission))?,
                _ => {}
            }
        }
        Ok(())
    }

    fn end(&mut self, job: usize, news: News) {
        self.watched.remove(&job);
        self.stopping.remove(&job);
        self.news.push((job, news));
    }

    /// The jobs that run on a node.
    pub fn running(&self) -> impl Iterator<Item = usize> {
        let running = self.watched.iter().filter(|(_, fate)| fate.is_running());
        running.map(|(job, _)| *job)
    }

    /// Why the others do not.
    pub fn reasons(&self) -> Reasons {
        let mut reasons = cluster::reasons(self.watched.values());
        if !self.unsent.is_empty() {
            reasons.insert("not submitted yet".to_owned(), self.unsent.len());
        }
        reasons
    }

    pub fn take_news(&mut self) -> Vec<(usize, News)> {
        std::mem::take(&mut self.news)
    }

    /// Does what is due. After an error, no job is left that would have to be waited for in vain.
    pub fn look(&mut self, halted: bool) -> anyhow::Result<()> {
        let watched = self.watch();
        if watched.is_err() {
            // They stay in Slurm, for the next command to adopt.
            let jobs: Vec<_> = self.watched.keys().copied().collect();
            jobs.into_iter()
                .for_each(|job| self.end(job, News::Dropped));
        }
        let sent = if halted || watched.is_err() {
            watched
        } else {
            self.send()
        };
        if halted || sent.is_err() {
            let unsent = self.unsent.drain(..);
            self.news
                .extend(unsent.map(|(job, _)| (job, News::Dropped)));
        }
        sent
    }

    fn watch(&mut self) -> anyhow::Result<()> {
        let (mut positions, mut jobs) = (Vec::new(), Vec::new());
        for (job, fate) in self.watched.clone() {
            let folder = self.mission.folder(job);
            let Some(submission) = folder.submission()? else {
                // It has its result, or another command has seen to its end.
                self.end(job, News::Over(Fate::Ended));
                continue;
            };
            if fate == Self::fresh() && folder.latest_number()? > submission.after {
                self.watched.insert(job, Fate::Running);
            }
            positions.push(job);
            jobs.push((folder, submission));
        }
        let mut interval = self.cluster.settings.poll();
        if !self.stopping.is_empty() {
            interval = interval.min(cluster::STOPPING_POLL);
        }
        if self.asked.elapsed() < interval {
            return Ok(());
        }
        let reviewed = cluster::review(&jobs, |at| self.stopping.contains(&positions[at]));
        self.asked = Instant::now();
        let fates = match reviewed {
            Ok(fates) => fates,
            Err(error) if self.hurried => return Err(error),
            Err(error) => {
                self.complain(error.downcast()?);
                return Ok(());
            }
        };
        self.complaint
            .take_if(|complaint| !matches!(complaint, slurm::Error::Full(_)));
        for (job, fate) in positions.into_iter().zip(fates) {
            if fate.is_over() {
                self.end(job, News::Over(fate));
            } else {
                self.watched.insert(job, fate);
            }
        }
        Ok(())
    }

    fn complain(&mut self, error: slurm::Error) {
        if self.complaint.as_ref() != Some(&error) {
            tell(&format!("{error}; waiting"));
        }
        self.complaint = Some(error);
    }

    /// Submits one array, so that signals and requests are heard between two.
    fn send(&mut self) -> anyhow::Result<()> {
        let is_silent = matches!(self.complaint, Some(slurm::Error::Silent(_)));
        if self.unsent.is_empty() || is_silent || Instant::now() < self.next_submission {
            return Ok(());
        }
        let program = match &self.program {
            Some(program) => program.clone(),
            None => self
                .program
                .insert(cluster::pin_program(self.mission.store)?)
                .clone(),
        };
        let gpus = self.unsent[0].1.gpu_count();
        let alike = self
            .unsent
            .extract_if(.., |(_, order)| order.gpu_count() == gpus);
        let mut batch: Vec<_> = alike.take(self.array).collect();
        let sent = self.submit(&mut batch, &program, gpus);
        let poll = self.cluster.settings.poll();
        match sent.map_err(anyhow::Error::downcast) {
            Ok(()) => {}
            Err(Ok(silent @ slurm::Error::Silent(_))) => self.complain(silent),
            Err(Ok(full @ slurm::Error::Full(_))) => {
                let size = batch.len();
                self.unsent.splice(..0, batch);
                return self.back_off(full, size);
            }
            Err(error) => {
                self.unsent.extend(batch);
                return Err(error.map_or_else(|other| other, anyhow::Error::from));
            }
        }
        self.limited_while_idle = false;
        self.watched
            .extend(batch.iter().map(|(job, _)| (*job, Self::fresh())));
        if self.unsent.is_empty() {
            (self.array, self.next_submission) = (
                self.cluster.limits.array,
                Instant::now() + GATHERING.min(poll),
            );
        }
        Ok(())
    }

    /// Prepares the next try after Slurm has turned down an array of `size` tasks for a limit.
    /// Fails if waiting cannot help: many sites give a user's default account a limit of 0.
    fn back_off(&mut self, limit: slurm::Error, size: usize) -> anyhow::Result<()> {
        let is_idle = limit.is_per_user_limit()
            && slurm::queue([nix::unistd::getuid().as_raw()])
                .is_ok_and(|tasks| tasks.iter().all(|task| !task.state.is_alive()));
        // One such answer is no proof, since a job may have ended between `sbatch` and `squeue`.
        if let slurm::Error::Full(reason) = &limit
            && is_idle
            && self.limited_while_idle
            && size == 1
        {
            return Err(slurm::Error::Refused(format!(
                "{reason}\n(hint: you have no job in the queue, so this account or QOS may not \
                 submit at all; check `account`, `partition` and `--qos` in [slurm])"
            ))
            .into());
        }
        self.limited_while_idle = is_idle;
        self.array = size.div_ceil(2);
        if !is_idle {
            self.next_submission = Instant::now() + self.cluster.settings.poll();
        }
        self.complain(limit);
        Ok(())
    }

    /// Submits the batch, less the jobs that turn out to be done or in other hands.
    fn submit(
        &mut self,
        batch: &mut Vec<(usize, AttemptSpec)>,
        program: &Path,
        gpus: u32,
    ) -> anyhow::Result<()> {
        let (mut draft, mut next) = (Draft::new(&self.cluster.limits), 0);
        while let Some((job, order)) = batch.get(next) {
            let (job, folder) = (*job, self.mission.folder(*job));
            let claim = folder.claim()?;
            let has_failed = |last: store::Attempt| {
                last.failure().is_some() && last.number > order.known_attempt
            };
            if folder.submission()?.is_some() {
                self.watched.insert(job, Self::fresh());
            } else if folder.is_done() || folder.attempts()?.pop().is_some_and(has_failed) {
                self.end(job, News::Over(Fate::Ended));
            } else if let Some(claim) = claim {
                draft.add(claim, order)?;
                next += 1;
                continue;
            } else {
                self.news.push((job, News::Taken));
            }
            batch.remove(next);
        }
        if !batch.is_empty() {
            let id = draft.send(&self.cluster.settings, program, gpus)?;
            self.complaint = None;
            tell(&format!(
                "submitted {} as Slurm job {id}",
                counted(batch.len(), "job")
            ));
        }
        Ok(())
    }
}
