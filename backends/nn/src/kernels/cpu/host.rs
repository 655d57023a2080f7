//! Flex tensors as slices and back, without copies.

use crate::kernels::Matrix;
use burn::backend::{Flex, flex::FlexTensor};
use burn::tensor::{Device, TensorData};
use std::ops::Deref;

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

/// A matrix's values in row-major order.
pub struct Values(FlexTensor);

impl Values {
    pub fn of(matrix: &Matrix) -> Self {
        Self(flex(matrix.clone().without_autodiff()))
    }
}

impl Deref for Values {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.0.as_slice().expect("a contiguous f32 tensor")
    }
}

pub fn matrix(values: Vec<f32>, shape: [usize; 2]) -> Matrix {
    Matrix::from_data(TensorData::new(values, shape), &Device::flex())
}

/// Changes a matrix's values. They are copied first if another tensor shares them.
pub fn modify(target: &mut Matrix, change: impl FnOnce(&mut [f32])) {
    let mut tensor = flex(std::mem::replace(target, matrix(vec![0.0], [1, 1])));
    let (start, end) = tensor
        .layout()
        .contiguous_offsets()
        .expect("a contiguous tensor");
    change(&mut tensor.storage_mut()[start..end]);
    *target = Matrix::from_primitive::<Flex>(tensor);
}
