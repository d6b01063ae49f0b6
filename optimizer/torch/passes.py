"""A model's forward and backward pass as two jitted functions of PyTorch's tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import torch
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from optimizer.errors import LoweringError
from optimizer.lowering import to_jax
from optimizer.torch.capture import Behaviour, Capture


class Passes:
    """The float32 weights cross over as one array, and so do their gradients.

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
        self._packed = [n for n in capture.weights if tensors[n].dtype == torch.float32]
        self._loose = sorted(set(range(len(tensors))).difference(self._packed))
        self._varied = [n for n in (*self._packed, *self._loose) if tensors[n].requires_grad]
        self._packed_varied = [n for n in self._packed if tensors[n].requires_grad]
        self._shapes = [tuple(tensors[n].shape) for n in self._packed]
        self._templates = [torch.empty(()).expand(tensors[n].shape) for n in self._packed_varied]
        self._forward, self._backward = jax.jit(self._traced_forward), jax.jit(self._traced_back)

    def forward(self, tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], Any]:
        """The model's outputs, and what `backward` needs. Call both with gradients off."""
        flat = _flatten_dense_tensors([torch.empty(0), *(tensors[n] for n in self._packed)])
        loose = [_copied(tensors[n]) for n in self._loose]
        seed = torch.randint(2**62, ()).numpy() if self._behaviour.draws else None
        with jax.enable_x64(True), jax.default_device(self._device):
            outputs, residuals = self._forward(flat.numpy(), loose, seed)
        return list(map(_to_torch, outputs)), residuals

    def backward(self, residuals: Any, seeds: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        """The gradients by position, given those of the differentiable results."""
        with jax.enable_x64(True), jax.default_device(self._device):
            flat, loose = self._backward(residuals, list(map(_copied, seeds)))
        packed = _unflatten_dense_tensors(_to_torch(flat), self._templates)
        return dict(zip(self._varied, (*packed, *map(_to_torch, loose)), strict=True))

    def _traced_forward(
        self, flat: jax.Array, loose: list[jax.Array], seed: jax.Array | None
    ) -> tuple[list[jax.Array], Any]:
        pieces = jnp.split(flat, list(itertools.accumulate(map(math.prod, self._shapes))))
        given = dict(zip(self._loose, loose, strict=True))
        for n, piece, shape in zip(self._packed, pieces, self._shapes, strict=False):
            given[n] = piece.reshape(shape)

        def run(varied: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            values = given | dict(zip(self._varied, varied, strict=True))
            named = {self._names[n]: x for n, x in values.items()}
            inputs = {name: named[name] for name in self._inputs}
            key = None if seed is None else jax.random.key(seed)
            found = self._apply(self._constants | named, inputs, key)
            outputs = [found[name] for name in self._outputs]
            return [outputs[k] for k in self._behaviour.differentiable], outputs

        _, residuals, outputs = jax.vjp(run, [given[n] for n in self._varied], has_aux=True)
        return outputs, residuals

    def _traced_back(self, residuals: Any, seeds: list[jax.Array]) -> tuple[jax.Array, Any]:
        (gradients,) = residuals(seeds)
        count = len(self._packed_varied)
        packed = [jnp.zeros(0, np.float32), *(g.reshape(-1) for g in gradients[:count])]
        return jnp.concatenate(packed), gradients[count:]


def _copied(x: torch.Tensor) -> Any:
    return x.detach().clone(memory_format=torch.contiguous_format).numpy()


def _to_torch(x: jax.Array) -> torch.Tensor:
    return torch.from_numpy(np.array(x))
