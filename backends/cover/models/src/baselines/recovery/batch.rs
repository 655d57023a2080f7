//! The bookkeeping of a second-stage batch: which modalities it has, and which must be recovered.

use crate::baselines::mult::MultNetwork;
use crate::baselines::{Batch, RowView};
use cover_protocol::modality::Modality;
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::layers::Linear;
use nn::operations::rows::select_sequences;

/// For each target modality, the order in which its two sources are concatenated.
const SOURCE_ORDER: [[usize; 2]; 3] = [[2, 1], [0, 2], [0, 1]];

/// A batch in the second stage. A *request* asks for a target modality to be recovered from the
/// modalities in its mask. It is *supervised* if the true projection may be read.
pub struct RecoveryBatch<'a> {
    pub batch: &'a Batch,
    /// Every row's projections without gradient, with zeros for those that may not be read.
    pub projected: [Matrix; 3],
    /// For each modality, the rows whose projections may be read.
    pub readable: [Vec<usize>; 3],
    /// The views to predict.
    pub views: Vec<RowView>,
    /// For each target modality, the views that lack it, followed by any that hold it out for
    /// training.
    pub requests: [Vec<RowView>; 3],
    /// For each target modality, the index from which its requests are supervised.
    first_supervised: [usize; 3],
}

impl<'a> RecoveryBatch<'a> {
    /// A batch that reads only the modalities in each row's mask, and has no supervised requests.
    pub fn evaluation(
        ctx: &ForwardCtx,
        network: &MultNetwork,
        batch: &'a Batch,
        views: Vec<RowView>,
    ) -> Self {
        let projected = network.cross_modal.project_masked(ctx, batch);
        Self::new(batch, projected, views)
    }

    fn new(batch: &'a Batch, projected: [Matrix; 3], views: Vec<RowView>) -> Self {
        let requests =
            [0, 1, 2].map(|m| Vec::from_iter(views.iter().copied().filter(|view| !view.has(m))));
        Self {
            batch,
            projected,
            readable: Modality::ALL.map(|modality| batch.rows_with(modality)),
            first_supervised: requests.each_ref().map(Vec::len),
            requests,
            views,
        }
    }

    /// A batch with supervised requests. If hidden features may not be read, each available
    /// modality is held out in turn. With uniform masks, that trains each pair of target and
    /// sources equally often.
    pub fn training(
        ctx: &ForwardCtx,
        network: &MultNetwork,
        batch: &'a Batch,
        reads_hidden: bool,
    ) -> Self {
        if reads_hidden {
            let rows = Vec::from_iter(0..batch.size());
            let projected =
                Modality::ALL.map(|m| network.cross_modal.project(ctx, batch, m, &rows));
            return Self {
                readable: [0, 1, 2].map(|_| rows.clone()),
                first_supervised: [0; 3],
                ..Self::new(batch, projected, RowView::from_batch(batch))
            };
        }
        let mut recovery = Self::evaluation(ctx, network, batch, RowView::from_batch(batch));
        for (target, requests) in recovery.requests.iter_mut().enumerate() {
            requests.extend(
                recovery
                    .views
                    .iter()
                    .filter_map(|view| view.holding_out(target)),
            );
        }
        recovery
    }

    /// A target's supervised requests, or `None` if there are none.
    pub fn supervised(&self, target: usize) -> Option<&[RowView]> {
        Some(&self.requests[target][self.first_supervised[target]..])
            .filter(|requests| !requests.is_empty())
    }

    /// The true projections that these supervised requests should recover.
    pub fn ground_truth(&self, ctx: &ForwardCtx, target: usize, supervised: &[RowView]) -> Matrix {
        let rows = supervised.iter().map(|request| request.row);
        select_sequences(ctx, self.projected[target].clone(), self.batch.size(), rows)
    }

    /// A sequence for each request: its one source, or its two sources combined by `joiner`.
    /// `sources` has a sequence for each row, and `convert` is applied once to those that a request
    /// needs.
    pub fn merge(
        &self,
        ctx: &ForwardCtx,
        (target, requests): (usize, &[RowView]),
        sources: &[Matrix; 3],
        convert: impl FnOnce(Matrix) -> Matrix,
        joiner: &Linear,
    ) -> Matrix {
        let rows = self.batch.size();
        let sources_of = |request: &RowView| {
            let present = SOURCE_ORDER[target].into_iter().filter(|&m| request.has(m));
            Vec::from_iter(present.map(|m| m * rows + request.row))
        };
        let request_sources: Vec<_> = requests.iter().map(sources_of).collect();
        let mut needed = request_sources.concat();
        needed.sort_unstable();
        needed.dedup();
        let index = |source: usize| needed.partition_point(|&other| other < source);

        let all = Matrix::cat(sources.to_vec(), 0);
        let mut pool = convert(select_sequences(ctx, all, 3 * rows, needed.iter().copied()));
        let pairs: Vec<_> = request_sources
            .iter()
            .filter(|list| list.len() == 2)
            .collect();
        if !pairs.is_empty() {
            let halves = [0, 1].map(|half| {
                let indices = pairs.iter().map(|pair| index(pair[half]));
                select_sequences(ctx, pool.clone(), needed.len(), indices)
            });
            let joined = joiner.forward(ctx, Matrix::cat(halves.to_vec(), 1));
            pool = Matrix::cat(vec![pool, joined], 0);
        }
        let mut next_pair = needed.len()..;
        let indices = request_sources.iter().map(|list| match list[..] {
            [only] => Some(index(only)),
            _ => next_pair.next(),
        });
        select_sequences(ctx, pool, needed.len() + pairs.len(), indices)
    }

    /// Each view's three sequences: projected if it has the modality, and otherwise recovered.
    pub fn completed(&self, ctx: &ForwardCtx, recovered: &[Option<Matrix>; 3]) -> [Matrix; 3] {
        let rows = self.batch.size();
        [0, 1, 2].map(|m| {
            let pool = [Some(self.projected[m].clone()), recovered[m].clone()];
            let pool = Matrix::cat(pool.into_iter().flatten().collect(), 0);
            let mut next_request = rows..;
            let indices = self.views.iter().map(|view| {
                if view.has(m) {
                    Some(view.row)
                } else {
                    next_request.next()
                }
            });
            select_sequences(ctx, pool, rows + self.requests[m].len(), indices)
        })
    }
}
