//! Keeps the live view, and the report for other terminals, up to date.

use std::collections::HashMap;

use super::{Activity, CardReport, Coordinator, Remote, Report};
use crate::scheduler::{JobIndex, WaitReason};

/// The report is rewritten this often even if only the time left has changed.
const REPORT_INTERVAL: f64 = 5.0;

impl Coordinator<'_> {
    pub(super) fn report_is_due(&self) -> bool {
        self.published
            .as_ref()
            .is_none_or(|report| store::now() - report.at > REPORT_INTERVAL)
    }

    /// The seconds that running jobs say they still need, and what each is doing.
    fn activities(
        &mut self,
        running: &[usize],
        cards: &[CardReport],
    ) -> (HashMap<JobIndex, f64>, Vec<Activity>) {
        self.trackers.retain(|job, _| running.contains(job));
        let (mut reported, mut activities) = (HashMap::new(), Vec::new());
        for &position in running {
            let (job, folder) = (
                &self.mission.plan.graph.jobs[position],
                self.mission.folder(position),
            );
            if let Some(seen) = self
                .trackers
                .entry(position)
                .or_default()
                .look(job, &folder, cards)
            {
                reported.extend(seen.seconds_left.map(|left| (JobIndex(position), left)));
                activities.push(Activity {
                    title: self.view.titles.brief(job),
                    seconds_left: seen
                        .seconds_left
                        .or(self.scheduler.seconds_left(JobIndex(position), self.now())),
                    ..seen
                });
            }
        }
        (reported, activities)
    }

    pub(super) fn show(&mut self) {
        let cards = self
            .mission
            .gpus
            .devices
            .iter()
            .enumerate()
            .map(|(position, card)| CardReport {
                card: card.clone(),
                standing: self
                    .scheduler
                    .gpu_state(crate::scheduler::GpuIndex(position)),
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
        let mut outlook = self.scheduler.progress(self.now(), &reported);
        let slurm = self
            .remote
            .as_ref()
            .map(Remote::reasons)
            .unwrap_or_default();
        if let pending @ 1.. = slurm.values().sum::<usize>().min(outlook.running) {
            // Nobody knows when they will start.
            (outlook.running, outlook.seconds_left) = (outlook.running - pending, None);
            outlook.waiting.insert(0, (WaitReason::Slurm, pending));
        }
        let report = Report {
            at: store::now(),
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
