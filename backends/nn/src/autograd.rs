//! Custom autograd functions: operations with a hand-written backward pass in burn's graph.

use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::{Autodiff, Backend, DispatchKindConversion, DispatchTensor, Flex};
use burn::tensor::Tensor;
use std::fmt;

/// Maps the gradient of an output to the gradient of each input, or `None` if it needs none.
type BackwardFn<const D: usize, const N: usize> =
    Box<dyn FnOnce(Tensor<D>) -> [Option<Tensor<D>>; N] + Send>;

/// A backward function, wrapped as a node of burn's autodiff graph.
struct Node<const D: usize, const N: usize>(BackwardFn<D, N>);

impl<const D: usize, const N: usize> fmt::Debug for Node<D, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a hand-written backward pass")
    }
}

impl<B: Backend, const D: usize, const N: usize> Backward<B, N> for Node<D, N>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = ();

    fn backward(self, ops: Ops<(), N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let grad_inputs = (self.0)(Tensor::<D>::from_primitive::<B>(
            gradients.consume::<B>(&ops.node),
        ));
        for (parent, gradient) in ops.parents.into_iter().zip(grad_inputs) {
            if let Some((parent, gradient)) = parent.zip(gradient) {
                gradients.register::<B>(
                    parent.id,
                    gradient.try_into_primitive::<B>().expect("one device"),
                );
            }
        }
    }
}

/// [`with_backward`] for one burn backend.
fn attach<B: Backend, const D: usize, const N: usize>(
    inputs: [Tensor<D>; N],
    output: Tensor<D>,
    node: Node<D, N>,
) -> Tensor<D>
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
    let prepared = <Node<D, N> as Backward<B, N>>::prepare::<NoCheckpointing>(node, parents);
    Tensor::<D>::from_primitive::<Autodiff<B>>(match prepared.compute_bound().stateful() {
        OpsKind::Tracked(op) => op.finish((), output),
        OpsKind::UnTracked(op) => op.finish(output),
    })
}

/// Whether the backward pass will compute a gradient for this tensor.
pub fn requires_grad<const D: usize>(tensor: &Tensor<D>) -> bool {
    tensor.is_autodiff() && tensor.is_tracked()
}

/// Records `output`, which was computed from `inputs` without autodiff, as one operation of the
/// graph. `backward` maps the gradient of `output` to the gradients of `inputs`.
pub fn with_backward<const D: usize, const N: usize>(
    inputs: [Tensor<D>; N],
    output: Tensor<D>,
    backward: impl FnOnce(Tensor<D>) -> [Option<Tensor<D>>; N] + Send + 'static,
) -> Tensor<D> {
    if !inputs.iter().any(requires_grad) {
        return output;
    }
    let node = Node(Box::new(backward));
    #[cfg(feature = "cuda")]
    if output.clone().try_into_primitive::<Flex>().is_err() {
        return attach::<burn_cubecl::CubeBackend, D, N>(inputs, output, node);
    }
    attach::<Flex, D, N>(inputs, output, node)
}
