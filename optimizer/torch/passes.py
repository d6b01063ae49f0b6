"""A model's forward and backward pass as two jitted functions of PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import torch

from optimizer.errors import LoweringError
from optimizer.lowering import to_jax
from optimizer.torch.capture import Behaviour, Capture


class Passes:
    """Weights of one shape and type cross over as one array, and so do their gradients.

    Handing over a tensor takes longer than copying a small one, and models have hundreds.
    Everything is copied, since JAX takes its arrays to be immutable.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        capture: Capture,
        behaviour: Behaviour,
        tensors: Sequence[torch.Tensor],
    ) -> None:
        self._device = jax.devices("cpu")[0]
        with jax.enable_x64(True), jax.default_device(self._device):
            self._apply, params = to_jax(model)
        self._names, self._behaviour = capture.names, behaviour
        self._inputs = [value.name for value in model.graph.input]
        self._outputs = [value.name for value in model.graph.output]
        self._constants = {name: x for name, x in params.items() if name not in capture.names}
        for tensor in model.graph.initializer:
            if tensor.name in capture.names and tensor.name not in params:
                raise LoweringError(f"the weight {tensor.name} decides a shape")
        weights = set(capture.weights)
        alike: dict[Any, list[int]] = {}
        for n, x in enumerate(tensors):
            joins = n in weights and x.ndim
            alike.setdefault((x.shape, x.dtype, x.requires_grad) if joins else n, []).append(n)
        self._groups = list(alike.values())
        self._varied = [group for group in self._groups if tensors[group[0]].requires_grad]
        self._forward, self._backward = jax.jit(self._traced_forward), jax.jit(self._traced_back)

    def forward(self, tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], Any]:
        """The model's outputs, and what `backward` needs. Call both with gradients off."""
        joined = [_joined([tensors[n] for n in group]) for group in self._groups]
        seed = torch.randint(2**62, ()).numpy() if self._behaviour.draws else None
        with jax.enable_x64(True), jax.default_device(self._device):
            outputs, residuals = self._forward(joined, seed)
        return list(map(_to_torch, outputs)), residuals

    def backward(self, residuals: Any, seeds: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        """The gradients by position, given those of the differentiable results."""
        with jax.enable_x64(True), jax.default_device(self._device):
            joined = self._backward(residuals, [_joined([seed]) for seed in seeds])
        found: dict[int, torch.Tensor] = {}
        for group, array in zip(self._varied, joined, strict=True):
            found.update(zip(group, _to_torch(array).unbind(), strict=True))
        return found

    def _traced_forward(
        self, joined: list[jax.Array], seed: jax.Array | None
    ) -> tuple[list[jax.Array], Any]:
        given: dict[int, jax.Array] = {}
        for group, x in zip(self._groups, joined, strict=True):
            given.update(zip(group, jnp.split(x, len(group)) if group[1:] else [x], strict=True))
        positions = [n for group in self._varied for n in group]

        def run(varied: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            values = given | dict(zip(positions, varied, strict=True))
            named = {self._names[n]: x for n, x in values.items()}
            inputs = {name: named[name] for name in self._inputs}
            key = None if seed is None else jax.random.key(seed)
            found = self._apply(self._constants | named, inputs, key)
            outputs = [found[name] for name in self._outputs]
            return [outputs[k] for k in self._behaviour.differentiable], outputs

        _, residuals, outputs = jax.vjp(run, [given[n] for n in positions], has_aux=True)
        return outputs, residuals

    def _traced_back(self, residuals: Any, seeds: list[jax.Array]) -> list[jax.Array]:
        gradients = iter(residuals(seeds)[0])
        return [jnp.stack([next(gradients) for _ in group]) for group in self._varied]


def _joined(tensors: list[torch.Tensor]) -> Any:
    """Along the first axis, since `torch.stack` would make a view of each tensor first."""
    copy = torch.cat(tensors) if tensors[1:] else tensors[0].clone()
    return copy.detach().contiguous().numpy()


def _to_torch(x: jax.Array) -> torch.Tensor:
    return torch.from_numpy(np.array(x))
