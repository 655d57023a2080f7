//! Rows that the command line has made one experiment.

use std::collections::{HashMap, HashSet};

use indexmap::{IndexMap, IndexSet};

use crate::Digest;
use crate::digest::Encoder;
use crate::grid::Draft;

/// The rows that have a run in common, for each run that several have.
pub(crate) struct Twins(IndexSet<Vec<usize>>);

impl Twins {
    /// The drafts are in the order of their rows.
    pub fn of(drafts: &[Draft]) -> Self {
        let mut owners: IndexMap<Digest, Vec<usize>> = IndexMap::new();
        if drafts.first().map(|draft| draft.row) != drafts.last().map(|draft| draft.row) {
            for draft in drafts {
                let run = Encoder::new("run").params(&draft.params).finish();
                let rows = owners.entry(run).or_default();
                rows.extend((rows.last() != Some(&draft.row)).then_some(draft.row));
            }
        }
        Self(owners.into_values().filter(|rows| rows.len() > 1).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Two rows that have a run in common here, and had none `before`.
    pub fn new_pair(&self, before: &Self) -> Option<(usize, usize)> {
        let mut groups: HashMap<usize, HashSet<usize>> = HashMap::new();
        for (group, rows) in before.0.iter().enumerate() {
            for &row in rows {
                groups.entry(row).or_default().insert(group);
            }
        }
        let were_apart = |(a, b): &(usize, usize)| {
            (groups.get(a).zip(groups.get(b))).is_none_or(|(a, b)| a.is_disjoint(b))
        };
        let changed = self.0.difference(&before.0);
        changed.flat_map(|rows| pairs(rows)).find(were_apart)
    }
}

fn pairs(rows: &[usize]) -> impl Iterator<Item = (usize, usize)> {
    (1..)
        .zip(rows)
        .flat_map(|(next, &a)| rows[next..].iter().map(move |&b| (a, b)))
}
