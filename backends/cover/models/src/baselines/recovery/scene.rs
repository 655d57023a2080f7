//! Which sequences a batch has, and which must be recovered from which.

use crate::baselines::mult::Network;
use crate::baselines::{Batch, Case};
use cover_protocol::pattern::Modality;
use nn::kernels::Matrix;
use nn::layers::Linear;
use nn::operations::rows::select;
use nn::pass::Pass;

/// For each target, the order in which its two sources are joined.
const JOINED: [[usize; 2]; 3] = [[2, 1], [0, 2], [0, 1]];

/// One batch in the second stage.
pub struct Scene<'a> {
    pub batch: &'a Batch,
    /// Every row's projections, which carry no gradient. Zeros where they may not be read.
    pub projected: [Matrix; 3],
    /// The rows whose projections may be read.
    pub readable: [Vec<usize>; 3],
    /// What is to be predicted.
    pub cases: Vec<Case>,
    /// For each target, what it is recovered from: the cases that lack it, then any that hold it out.
    pub jobs: [Vec<Case>; 3],
    /// For each target, the first of the jobs whose truth may be read.
    first_lesson: [usize; 3],
}

impl<'a> Scene<'a> {
    /// It reads only what the rows' own patterns have, and has no lessons.
    pub fn evaluation(pass: &Pass, network: &Network, batch: &'a Batch, cases: Vec<Case>) -> Self {
        let projected = network.crossing.project_masked(pass, batch);
        Self::new(batch, projected, cases)
    }

    fn new(batch: &'a Batch, projected: [Matrix; 3], cases: Vec<Case>) -> Self {
        let jobs = [0, 1, 2].map(|m| Vec::from_iter(cases.iter().copied().filter(|c| !c.has(m))));
        Self {
            batch,
            projected,
            readable: Modality::ALL.map(|modality| batch.having(modality)),
            first_lesson: jobs.each_ref().map(Vec::len),
            jobs,
            cases,
        }
    }

    /// If hidden features may not be read, each available modality is held out in turn. Under
    /// uniform patterns, that teaches each pair of target and sources just as often.
    pub fn training(pass: &Pass, network: &Network, batch: &'a Batch, reads_hidden: bool) -> Self {
        if reads_hidden {
            let rows = Vec::from_iter(0..batch.size());
            let projected = Modality::ALL.map(|m| network.crossing.project(pass, batch, m, &rows));
            return Self {
                readable: [0, 1, 2].map(|_| rows.clone()),
                first_lesson: [0; 3],
                ..Self::new(batch, projected, Case::own(batch))
            };
        }
        let mut scene = Self::evaluation(pass, network, batch, Case::own(batch));
        for (target, jobs) in scene.jobs.iter_mut().enumerate() {
            jobs.extend(scene.cases.iter().filter_map(|c| c.holding_out(target)));
        }
        scene
    }

    /// The last of a target's jobs, which the losses are taken on, if there are any.
    pub fn lessons(&self, target: usize) -> Option<&[Case]> {
        Some(&self.jobs[target][self.first_lesson[target]..]).filter(|jobs| !jobs.is_empty())
    }

    /// What these lessons should recover.
    pub fn truth(&self, pass: &Pass, target: usize, lessons: &[Case]) -> Matrix {
        let rows = lessons.iter().map(|job| job.row);
        select(
            pass,
            self.projected[target].clone(),
            self.batch.size(),
            rows,
        )
    }

    /// A sequence for each job: its one source, or its two under `joiner`. `sources` have a
    /// sequence for each row, and `convert` is applied once to those that some job needs.
    pub fn merge(
        &self,
        pass: &Pass,
        (target, jobs): (usize, &[Case]),
        sources: &[Matrix; 3],
        convert: impl FnOnce(Matrix) -> Matrix,
        joiner: &Linear,
    ) -> Matrix {
        let rows = self.batch.size();
        let of_job = |job: &Case| {
            let present = JOINED[target].into_iter().filter(|&m| job.has(m));
            Vec::from_iter(present.map(|m| m * rows + job.row))
        };
        let wanted: Vec<_> = jobs.iter().map(of_job).collect();
        let mut needed = wanted.concat();
        needed.sort_unstable();
        needed.dedup();
        let place = |source: usize| needed.partition_point(|&other| other < source);

        let all = Matrix::cat(sources.to_vec(), 0);
        let mut pool = convert(select(pass, all, 3 * rows, needed.iter().copied()));
        let pairs: Vec<_> = wanted.iter().filter(|own| own.len() == 2).collect();
        if !pairs.is_empty() {
            let halves = [0, 1].map(|half| {
                let places = pairs.iter().map(|pair| place(pair[half]));
                select(pass, pool.clone(), needed.len(), places)
            });
            let joined = joiner.forward(pass, Matrix::cat(halves.to_vec(), 1));
            pool = Matrix::cat(vec![pool, joined], 0);
        }
        let mut next_pair = needed.len()..;
        let places = wanted.iter().map(|own| match own[..] {
            [only] => Some(place(only)),
            _ => next_pair.next(),
        });
        select(pass, pool, needed.len() + pairs.len(), places)
    }

    /// Each case's three sequences: projected if it has the modality, and otherwise recovered.
    pub fn completed(&self, pass: &Pass, recovered: &[Option<Matrix>; 3]) -> [Matrix; 3] {
        let rows = self.batch.size();
        [0, 1, 2].map(|m| {
            let pool = [Some(self.projected[m].clone()), recovered[m].clone()];
            let pool = Matrix::cat(pool.into_iter().flatten().collect(), 0);
            let mut next_job = rows..;
            let places = self.cases.iter().map(|case| match case.has(m) {
                true => Some(case.row),
                false => next_job.next(),
            });
            select(pass, pool, rows + self.jobs[m].len(), places)
        })
    }
}
