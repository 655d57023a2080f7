//! Descriptions of a packed batch's rows: which attend to which, and how rows are gathered and
//! pooled.

use std::ops::Range;

/// Sequences with a common prefix. The prefix's rows are stored once, followed by each sequence's
/// suffix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrefixGroup {
    /// The first row.
    pub start: usize,
    /// The length of the prefix.
    pub prefix: usize,
    /// The number of sequences.
    pub count: usize,
    /// The length of each suffix.
    pub suffix: usize,
}

impl PrefixGroup {
    /// One past the last row.
    pub fn end(&self) -> usize {
        self.start + self.prefix + self.count * self.suffix
    }

    /// The prefix and then each suffix, if not empty: its rows, and the position of its first
    /// token.
    pub fn segments(self) -> impl Iterator<Item = (Range<usize>, usize)> {
        let first = self.start + self.prefix;
        let suffix = (0..self.count).map(move |i| {
            (
                first + i * self.suffix..first + (i + 1) * self.suffix,
                self.prefix,
            )
        });
        std::iter::once((self.start..first, 0))
            .chain(suffix)
            .filter(|(rows, _)| !rows.is_empty())
    }

    /// The row that holds `position` of sequence `index`.
    pub fn row(&self, index: usize, position: usize) -> usize {
        self.start
            + position
            + if position < self.prefix {
                0
            } else {
                index * self.suffix
            }
    }
}

/// A sparse matrix in compressed sparse row format. Multiplying a source matrix by it makes each
/// output row a weighted sum of source rows.
#[derive(Clone, Debug)]
pub struct CsrMatrix {
    /// Where each row's entries begin in `sources` and `weights`, and where the last row's end.
    pub row_offsets: Vec<u32>,
    /// Each entry's column: the source row that it reads.
    pub sources: Vec<u32>,
    pub weights: Vec<f32>,
}

impl Default for CsrMatrix {
    fn default() -> Self {
        Self {
            row_offsets: vec![0],
            sources: Vec::new(),
            weights: Vec::new(),
        }
    }
}

impl CsrMatrix {
    /// The matrix that copies these source rows, in this order.
    pub fn gather(rows: impl IntoIterator<Item = usize>) -> Self {
        let mut sparse = Self::default();
        for row in rows {
            sparse.push_mean([row]);
        }
        sparse
    }

    /// Appends an output row: the mean of the source rows `rows`, or zeros if there are none.
    pub fn push_mean(&mut self, rows: impl IntoIterator<Item = usize>) {
        self.sources.extend(rows.into_iter().map(|row| row as u32));
        let count = self.sources.len() - self.weights.len();
        self.weights.resize(self.sources.len(), 1.0 / count as f32);
        self.row_offsets.push(self.sources.len() as u32);
    }

    pub fn rows(&self) -> usize {
        self.row_offsets.len() - 1
    }

    /// The source rows and weights of one output row.
    pub fn entries(&self, row: usize) -> impl Iterator<Item = (usize, f32)> {
        let entries = self.row_offsets[row] as usize..self.row_offsets[row + 1] as usize;
        entries.map(|entry| (self.sources[entry] as usize, self.weights[entry]))
    }

    /// The transpose, which maps gradients back to a source of `rows` rows. It gathers where a
    /// scatter would need atomics, so the result is deterministic.
    pub fn transposed(&self, rows: usize) -> Self {
        let mut row_offsets = vec![0; rows + 1];
        for &source in self.sources.iter() {
            row_offsets[source as usize + 1] += 1;
        }
        for row in 0..rows {
            row_offsets[row + 1] += row_offsets[row];
        }
        let mut next = row_offsets.clone();
        let mut sources = vec![0; self.sources.len()];
        let mut weights = vec![0.0; self.sources.len()];
        for row in 0..self.rows() {
            for (source, weight) in self.entries(row) {
                let position = next[source] as usize;
                (sources[position], weights[position]) = (row as u32, weight);
                next[source] += 1;
            }
        }
        Self {
            row_offsets,
            sources,
            weights,
        }
    }
}
