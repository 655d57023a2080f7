//! Finds variants that have an identical run, which `--set` can cause by overriding the very
//! parameter in which they differ.

use std::collections::{HashMap, HashSet};

use indexmap::{IndexMap, IndexSet};

use super::grid::RunConfig;
use crate::Digest;
use crate::digest::Encoder;

/// Groups of two or more rows. The rows of a group all have a run with the same parameters.
#[derive(Default)]
pub(super) struct DuplicateVariants {
    groups: IndexSet<Vec<usize>>,
}

impl DuplicateVariants {
    /// `configs` must be ordered by row.
    pub fn find(configs: &[RunConfig]) -> Self {
        if configs.iter().all(|config| config.row == configs[0].row) {
            return Self::default();
        }
        let mut rows_by_params: IndexMap<Digest, Vec<usize>> = IndexMap::new();
        for config in configs {
            let params = Encoder::new("run").params(&config.params).finish();
            let rows = rows_by_params.entry(params).or_default();
            if rows.last() != Some(&config.row) {
                rows.push(config.row);
            }
        }
        Self {
            groups: rows_by_params
                .into_values()
                .filter(|rows| rows.len() > 1)
                .collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// The first two rows that share a run here but shared none in `before`.
    pub fn first_new_pair(&self, before: &Self) -> Option<(usize, usize)> {
        let mut groups_by_row: HashMap<usize, HashSet<usize>> = HashMap::new();
        for (group, rows) in before.groups.iter().enumerate() {
            for &row in rows {
                groups_by_row.entry(row).or_default().insert(group);
            }
        }
        let shared_a_run = |a, b| match (groups_by_row.get(a), groups_by_row.get(b)) {
            (Some(a), Some(b)) => !a.is_disjoint(b),
            _ => false,
        };
        for rows in self.groups.difference(&before.groups) {
            for (position, a) in rows.iter().enumerate() {
                if let Some(b) = rows[position + 1..].iter().find(|&b| !shared_a_run(a, b)) {
                    return Some((*a, *b));
                }
            }
        }
        None
    }
}
