//! Access to burn's CPU tensors as slices, without copies.

use crate::kernels::Matrix;
use burn::backend::{Flex, flex::FlexTensor};
use burn::tensor::{Device, TensorData};
use std::ops::Deref;

/// The matrix as a contiguous tensor of burn's CPU backend.
fn flex(matrix: Matrix) -> FlexTensor {
    let tensor = matrix
        .try_into_primitive::<Flex>()
        .expect("a CPU tensor without autodiff");
    if tensor.as_slice::<f32>().is_some() {
        tensor
    } else {
        tensor.to_contiguous()
    }
}

/// A CPU matrix's values, which dereference to a row-major slice.
pub struct HostSlice(FlexTensor);

impl HostSlice {
    pub fn new(matrix: &Matrix) -> Self {
        Self(flex(matrix.clone().without_autodiff()))
    }
}

impl Deref for HostSlice {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.0.as_slice().expect("a contiguous f32 tensor")
    }
}

/// A CPU matrix of these row-major values.
pub fn matrix(values: Vec<f32>, shape: [usize; 2]) -> Matrix {
    Matrix::from_data(TensorData::new(values, shape), &Device::flex())
}

/// Changes a matrix's values in place. They are copied first if another tensor shares them.
pub fn modify(target: &mut Matrix, change: impl FnOnce(&mut [f32])) {
    let mut tensor = flex(std::mem::replace(target, matrix(vec![0.0], [1, 1])));
    let (start, end) = tensor
        .layout()
        .contiguous_offsets()
        .expect("a contiguous tensor");
    change(&mut tensor.storage_mut()[start..end]);
    *target = Matrix::from_primitive::<Flex>(tensor);
}
