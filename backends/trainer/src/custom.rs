//! Operations with a hand-written backward pass, as nodes of burn's autodiff graph.

use crate::kernels::Matrix;
use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::{Autodiff, Backend, DispatchKindConversion, DispatchTensor, Flex};
use std::fmt;

/// From the gradient of the output to that of each input, or `None` where it was not wanted.
type Pullback<const N: usize> = Box<dyn FnOnce(Matrix) -> [Option<Matrix>; N] + Send>;

struct Node<const N: usize>(Pullback<N>);

impl<const N: usize> fmt::Debug for Node<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a hand-written backward pass")
    }
}

impl<B: Backend, const N: usize> Backward<B, N> for Node<N>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = ();

    fn backward(self, ops: Ops<(), N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let below = (self.0)(Matrix::from_primitive::<B>(
            gradients.consume::<B>(&ops.node),
        ));
        for (parent, gradient) in ops.parents.into_iter().zip(below) {
            if let Some((parent, gradient)) = parent.zip(gradient) {
                gradients.register::<B>(
                    parent.id,
                    gradient.try_into_primitive::<B>().expect("one device"),
                );
            }
        }
    }
}

fn attach<B: Backend, const N: usize>(inputs: [Matrix; N], output: Matrix, node: Node<N>) -> Matrix
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B>>,
{
    let parents = inputs.map(|input| {
        input
            .autodiff()
            .try_into_primitive::<Autodiff<B>>()
            .expect("one device")
            .node()
    });
    let output = output.try_into_primitive::<B>().expect("one device");
    let prepared = <Node<N> as Backward<B, N>>::prepare::<NoCheckpointing>(node, parents);
    Matrix::from_primitive::<Autodiff<B>>(match prepared.compute_bound().stateful() {
        OpsKind::Tracked(op) => op.finish((), output),
        OpsKind::UnTracked(op) => op.finish(output),
    })
}

/// Whether a gradient will be asked of this tensor.
pub fn tracked(tensor: &Matrix) -> bool {
    tensor.is_autodiff() && tensor.is_tracked()
}

/// Makes `output`, computed from `inputs` without autodiff, one operation of the graph.
pub fn with_gradient<const N: usize>(
    inputs: [Matrix; N],
    output: Matrix,
    pullback: impl FnOnce(Matrix) -> [Option<Matrix>; N] + Send + 'static,
) -> Matrix {
    if !inputs.iter().any(tracked) {
        return output;
    }
    let node = Node(Box::new(pullback));
    #[cfg(feature = "gpu")]
    if output.clone().try_into_primitive::<Flex>().is_err() {
        return attach::<burn_cubecl::CubeBackend, N>(inputs, output, node);
    }
    attach::<Flex, N>(inputs, output, node)
}
