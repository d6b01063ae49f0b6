"""Gradients by PyTorch's own autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from optimizer.torch.capture import Capture


def gradients_of(
    results: Sequence[Any], tensors: Sequence[torch.Tensor], seeds: Sequence[Any], *, graph: bool
) -> list[torch.Tensor | None]:
    """One for each tensor, given those of the results. With `graph`, they are differentiable."""
    used = [k for k, seed in enumerate(seeds) if seed is not None]
    varied = [x for x in tensors if x.requires_grad]
    found = iter(
        torch.autograd.grad(
            [results[k] for k in used],
            varied,
            [seeds[k] for k in used],
            create_graph=graph,
            allow_unused=True,
        )
        if used
        else [None] * len(varied)
    )
    return [next(found) if x.requires_grad else None for x in tensors]


def recomputed(
    capture: Capture, tensors: Sequence[torch.Tensor], seeds: Sequence[Any]
) -> list[torch.Tensor | None]:
    """The backward pass of an autograd function, from running the original after all."""
    graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Stopping at views keeps the tensors' own hooks from firing twice.
        views = [x.view_as(x) for x in tensors]
        return gradients_of(capture(views), views, seeds, graph=graph)
