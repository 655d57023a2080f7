//! How rows relate to each other: who attends to whom, and which rows make up which.

use std::ops::Range;

/// Sequences that begin alike: the rows of their common prefix, then each one's own rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group {
    pub start: usize,
    pub prefix: usize,
    /// How many sequences follow the prefix.
    pub count: usize,
    /// The rows of each.
    pub own: usize,
}

impl Group {
    pub fn end(&self) -> usize {
        self.start + self.prefix + self.count * self.own
    }

    /// The prefix and then each sequence's own part: its rows, and the position of the first.
    pub fn segments(self) -> impl Iterator<Item = (Range<usize>, usize)> {
        let first = self.start + self.prefix;
        let own = (0..self.count).map(move |i| {
            (
                first + i * self.own..first + (i + 1) * self.own,
                self.prefix,
            )
        });
        std::iter::once((self.start..first, 0))
            .chain(own)
            .filter(|(rows, _)| !rows.is_empty())
    }

    /// The row that holds `position` of sequence `index`.
    pub fn row(&self, index: usize, position: usize) -> usize {
        self.start
            + position
            + if position < self.prefix {
                0
            } else {
                index * self.own
            }
    }
}

/// A sparse matrix: each output row is a weighted sum of source rows.
#[derive(Clone, Debug)]
pub struct RowMix {
    /// Where each output row's terms begin, and where the last one's end.
    pub starts: Vec<u32>,
    pub sources: Vec<u32>,
    pub weights: Vec<f32>,
}

impl Default for RowMix {
    fn default() -> Self {
        Self {
            starts: vec![0],
            sources: Vec::new(),
            weights: Vec::new(),
        }
    }
}

impl RowMix {
    /// Each output row is a copy of one source row.
    pub fn gather(rows: impl IntoIterator<Item = usize>) -> Self {
        let mut mix = Self::default();
        rows.into_iter().for_each(|row| mix.push_mean([row]));
        mix
    }

    /// Adds an output row: the mean of `rows`, or zeros if there are none.
    pub fn push_mean(&mut self, rows: impl IntoIterator<Item = usize>) {
        self.sources.extend(rows.into_iter().map(|row| row as u32));
        let count = self.sources.len() - self.weights.len();
        self.weights.resize(self.sources.len(), 1.0 / count as f32);
        self.starts.push(self.sources.len() as u32);
    }

    pub fn rows(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn terms(&self, row: usize) -> impl Iterator<Item = (usize, f32)> {
        let terms = self.starts[row] as usize..self.starts[row + 1] as usize;
        terms.map(|term| (self.sources[term] as usize, self.weights[term]))
    }

    /// The mix that takes gradients back to a source of `rows` rows. It gathers where a scatter
    /// would need atomics, so its sums come out the same every time.
    pub fn transposed(&self, rows: usize) -> Self {
        let mut starts = vec![0; rows + 1];
        self.sources
            .iter()
            .for_each(|&source| starts[source as usize + 1] += 1);
        (0..rows).for_each(|row| starts[row + 1] += starts[row]);
        let mut next = starts.clone();
        let mut sources = vec![0; self.sources.len()];
        let mut weights = vec![0.0; self.sources.len()];
        for row in 0..self.rows() {
            for (source, weight) in self.terms(row) {
                let place = next[source] as usize;
                (sources[place], weights[place]) = (row as u32, weight);
                next[source] += 1;
            }
        }
        Self {
            starts,
            sources,
            weights,
        }
    }
}
