//! Strided views, through which a matmul reads or writes part of a buffer without a copy.

use super::Matrix;
use std::ops::Range;

/// A batch of equally shaped matrices inside a buffer. The offset and strides are in elements.
#[derive(Clone, Copy, Debug)]
pub struct StridedView {
    pub offset: usize,
    pub rows: usize,
    pub columns: usize,
    pub row_stride: usize,
    pub column_stride: usize,
    pub batches: usize,
    pub batch_stride: usize,
}

impl StridedView {
    /// A row-major matrix that starts at `offset`.
    pub fn row_major(offset: usize, [rows, columns]: [usize; 2]) -> Self {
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

    /// The view of all of `matrix`.
    pub fn whole(matrix: &Matrix) -> Self {
        Self::row_major(0, matrix.dims())
    }

    /// The transpose.
    pub fn t(self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
            ..self
        }
    }

    /// Narrows the view to a range of its rows.
    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.rows);
        Self {
            offset: self.offset + range.start * self.row_stride,
            rows: range.len(),
            ..self
        }
    }

    /// Narrows the view to a range of its columns.
    pub fn columns(self, range: Range<usize>) -> Self {
        self.t().rows(range).t()
    }

    /// Splits the rows into a batch of `batches` equal matrices.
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

    /// Panics unless `a · b` has the shape of `self`, and `a`, `b` and `self` lie within buffers of
    /// `lengths` elements. An operand with a single matrix is broadcast over the batch.
    pub fn assert_matmul(self, a: Self, b: Self, lengths: [usize; 3]) {
        assert_eq!(
            (a.rows, a.columns, b.columns),
            (self.rows, b.rows, self.columns)
        );
        for (view, length) in [a, b, self].into_iter().zip(lengths) {
            assert!(view.batches == self.batches || view.batch_stride == 0);
            let last = view.offset
                + (view.rows - 1) * view.row_stride
                + (view.columns - 1) * view.column_stride
                + (view.batches - 1) * view.batch_stride;
            assert!(last < length, "{view:?} is outside its {length} elements");
        }
    }
}

/// One input of a matmul: a buffer and the view of it to read.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub matrix: &'a Matrix,
    pub view: StridedView,
}

impl<'a> Operand<'a> {
    /// All of `matrix`.
    pub fn whole(matrix: &'a Matrix) -> Self {
        Self::new(matrix, StridedView::whole(matrix))
    }

    pub fn new(matrix: &'a Matrix, view: StridedView) -> Self {
        Self { matrix, view }
    }

    /// The transpose.
    pub fn t(self) -> Self {
        Self::new(self.matrix, self.view.t())
    }
}
