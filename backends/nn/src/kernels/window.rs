//! Parts of a matrix that a product reads or writes without copying them.

use super::Matrix;
use std::ops::Range;

/// A batch of equally shaped matrices inside a buffer. All distances are in elements.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub offset: usize,
    pub rows: usize,
    pub columns: usize,
    pub row_stride: usize,
    pub column_stride: usize,
    pub batches: usize,
    pub batch_stride: usize,
}

impl Window {
    /// A row-major matrix that starts at `offset`.
    pub fn at(offset: usize, [rows, columns]: [usize; 2]) -> Self {
        Self {
            offset,
            rows,
            columns,
            row_stride: columns,
            column_stride: 1,
            batches: 1,
            batch_stride: 0,
        }
    }

    pub fn of(matrix: &Matrix) -> Self {
        Self::at(0, matrix.dims())
    }

    pub fn t(self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
            ..self
        }
    }

    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.rows);
        Self {
            offset: self.offset + range.start * self.row_stride,
            rows: range.len(),
            ..self
        }
    }

    pub fn columns(self, range: Range<usize>) -> Self {
        self.t().rows(range).t()
    }

    /// The rows cut into `batches` equal blocks.
    pub fn split(self, batches: usize) -> Self {
        let rows = self.rows / batches;
        Self {
            rows,
            batches,
            batch_stride: rows * self.row_stride,
            ..self
        }
    }

    /// One matrix of the batch.
    pub fn batch(self, index: usize) -> Self {
        Self {
            offset: self.offset + index * self.batch_stride,
            batches: 1,
            batch_stride: 0,
            ..self
        }
    }

    /// Panics unless `a · b` fits `self`, and each of the three its buffer of `lengths` elements.
    /// An operand of one matrix serves the whole batch.
    pub fn assert_product(self, a: Self, b: Self, lengths: [usize; 3]) {
        assert_eq!(
            (a.rows, a.columns, b.columns),
            (self.rows, b.rows, self.columns)
        );
        for (window, length) in [a, b, self].into_iter().zip(lengths) {
            assert!(window.batches == self.batches || window.batch_stride == 0);
            let last = window.offset
                + (window.rows - 1) * window.row_stride
                + (window.columns - 1) * window.column_stride
                + (window.batches - 1) * window.batch_stride;
            assert!(last < length, "{window:?} is outside its {length} elements");
        }
    }
}

/// One factor of a product.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub matrix: &'a Matrix,
    pub window: Window,
}

impl<'a> Operand<'a> {
    pub fn of(matrix: &'a Matrix) -> Self {
        Self::new(matrix, Window::of(matrix))
    }

    pub fn new(matrix: &'a Matrix, window: Window) -> Self {
        Self { matrix, window }
    }

    pub fn t(self) -> Self {
        Self::new(self.matrix, self.window.t())
    }
}
