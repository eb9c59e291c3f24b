//! A bounds-checked interface to `matrixmultiply`. This is the crate's only unsafe code.

/// A view of a slice as a matrix. Every element of the view lies within `values`.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    values: &'a [f32],
    rows: usize,
    columns: usize,
    row_stride: usize,
    column_stride: usize,
}

impl<'a> Matrix<'a> {
    /// Views `values` in row-major order.
    pub(super) fn new(values: &'a [f32], rows: usize, columns: usize) -> Self {
        assert_eq!(Some(values.len()), rows.checked_mul(columns));
        Self {
            values,
            rows,
            columns,
            row_stride: columns,
            column_stride: 1,
        }
    }

    /// Narrows the view to `count` columns, beginning with column `start`.
    pub(super) fn columns(self, start: usize, count: usize) -> Self {
        assert!(start <= self.columns && count <= self.columns - start);
        Self {
            values: &self.values[start * self.column_stride..],
            columns: count,
            ..self
        }
    }

    pub(super) fn transposed(self) -> Self {
        Self {
            values: self.values,
            rows: self.columns,
            columns: self.rows,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
        }
    }
}

/// Adds the product of `left` and `right` to `output`, whose rows start `row_stride` apart.
#[expect(unsafe_code)]
pub(super) fn add_product(output: &mut [f32], row_stride: usize, left: Matrix, right: Matrix) {
    assert_eq!(left.columns, right.rows);
    assert!(left.rows > 0 && right.columns <= row_stride);
    let last_row = (left.rows - 1).saturating_mul(row_stride);
    assert!(last_row.saturating_add(right.columns) <= output.len());
    // SAFETY: Each view stays within its slice. The assertions show that the shapes agree, and that
    // the output's rows lie within `output` and do not overlap. `output` is borrowed exclusively.
    unsafe {
        matrixmultiply::sgemm(
            left.rows,
            left.columns,
            right.columns,
            1.0,
            left.values.as_ptr(),
            left.row_stride as isize,
            left.column_stride as isize,
            right.values.as_ptr(),
            right.row_stride as isize,
            right.column_stride as isize,
            1.0,
            output.as_mut_ptr(),
            row_stride as isize,
            1,
        );
    }
}
