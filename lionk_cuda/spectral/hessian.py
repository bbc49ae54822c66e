"""Products with the Hessian of a model's loss, which leave no trace in the model."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

# Graph nodes that `autograd.grad` can pass by without a word, leaving out part of the Hessian.
SILENT_OBSTACLES = {
    "torch::autograd::Error": "a once_differentiable function: use its plain torch form",
    "CheckpointFunctionBackward": "a reentrant checkpoint: pass use_reentrant=False",
}


class Hessian:
    """Of one evaluation of the loss, so that every product sees the same batch and dropout mask.

    It spans the `weights` that get a gradient, which are those that an optimizer would step.
    Vectors are flat and on the CPU, wherever the weights are.
    """

    def __init__(self, loss: Tensor, weights: Sequence[Tensor]) -> None:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"the closure must return the loss as a 1-element tensor; got {got}")
        if not loss.isfinite():
            raise ValueError(f"the loss must be finite; got {loss.item()}")
        if not loss.requires_grad:
            raise ValueError("the loss has no graph: the closure must not detach it")
        _check_graph([loss])
        # With a seed that requires a gradient, even a constant gradient has a graph.
        seed = torch.ones_like(loss, requires_grad=True)
        gradients = torch.autograd.grad(loss, weights, seed, create_graph=True, allow_unused=True)
        self.weights = [w for w, g in zip(weights, gradients, strict=True) if g is not None]
        self.gradients = [g for g in gradients if g is not None]
        self.sizes = [weight.numel() for weight in self.weights]
        self.size = sum(self.sizes)
        if not self.size:
            raise ValueError("the loss depends on none of the parameters")
        if any(gradient.is_sparse for gradient in self.gradients):
            raise ValueError("sparse gradients are not supported: use sparse=False")
        _check_graph(self.gradients)
        all_double = all(weight.dtype == torch.float64 for weight in self.weights)
        self.dtype = torch.float64 if all_double else torch.float32

    def __matmul__(self, vector: Tensor) -> Tensor:
        parts = zip(self.gradients, vector.split(self.sizes), strict=True)
        slope = sum((g * v.view(g.shape).to(g)).sum().cpu() for g, v in parts if g.requires_grad)
        if not isinstance(slope, Tensor):
            return torch.zeros_like(vector)
        products = torch.autograd.grad(
            slope, self.weights, retain_graph=True, materialize_grads=True
        )
        product = torch.cat([part.detach().flatten().to(vector) for part in products])
        if not product.isfinite().all():
            raise ValueError("the Hessian holds a NaN or an infinity at these weights")
        return product


@contextlib.contextmanager
def hessian_of(
    model: nn.Module, closure: Callable[[], Tensor], weights: Sequence[Tensor]
) -> Iterator[Hessian]:
    """Products belong inside the block: activation checkpointing runs the model again in them."""
    with torch.inference_mode(False), torch.enable_grad(), _preserved(model), _plain_kernels():
        loss = closure()
        if any(weight.grad is not None for weight in model.parameters()):
            raise ValueError("the closure must return the loss without calling backward")
        yield Hessian(loss, weights)


@contextlib.contextmanager
def _plain_kernels() -> Iterator[None]:
    """Fused attention, cuDNN's recurrent layers and compiled graphs have no second derivative."""
    with (
        sdpa_kernel(SDPBackend.MATH),
        torch.compiler.set_stance("force_eager"),
        torch.backends.cudnn.flags(enabled=False),
    ):
        yield


@contextlib.contextmanager
def _preserved(model: nn.Module) -> Iterator[None]:
    """Undoes what a forward pass can do to the model and to torch's random state."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        for device in {tensor.device for tensor in (*model.parameters(), *model.buffers())}:
            if device.type != "cpu":
                undo.enter_context(torch.random.fork_rng([device], device_type=device.type))
        for weight in model.parameters():
            undo.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
            # Embedding(max_norm=...) rescales its weight in the forward pass.
            undo.callback(weight.data.copy_, weight.detach().clone())
        for module in model.modules():
            # A cache's buffer must stay in step with the attribute that records its length.
            undo.callback(vars(module).update, dict(vars(module)))
            for name, buffer in list(module._buffers.items()):
                undo.callback(module._buffers.__setitem__, name, buffer)
                module._buffers[name] = None if buffer is None else buffer.clone()
        yield


def _check_graph(outputs: Sequence[Tensor]) -> None:
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        if obstacle := SILENT_OBSTACLES.get(node.name()):
            raise ValueError(f"the loss has no second derivative through {obstacle}")
        seen.add(node)
        pending.extend(following for following, _ in node.next_functions)
