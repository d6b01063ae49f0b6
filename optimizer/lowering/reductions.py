"""Reductions and running sums."""

from collections.abc import Callable

import jax
import numpy as np

from optimizer.lowering.graph import Node
from optimizer.lowering.layout import listed
from optimizer.lowering.table import lowers
from optimizer.lowering.tensors import Static, Tensor, cast, is_float, namespace, widen


def _bounds(x: Tensor) -> tuple[float, float]:
    """The least and greatest value of x's type: the maximum and minimum of no elements."""
    if is_float(x):
        return -np.inf, np.inf
    if x.dtype == bool:
        return False, True
    return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max


# Each takes `axis` and `keepdims` as keywords.
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceL1": lambda x, **over: abs(x).sum(**over),
    "ReduceL2": lambda x, **over: namespace(x).sqrt((x * x).sum(**over)),
    "ReduceLogSum": lambda x, **over: namespace(x).log(x.sum(**over)),
    "ReduceLogSumExp": jax.nn.logsumexp,
    "ReduceMax": lambda x, **over: x.max(**over, initial=None if x.size else _bounds(x)[0]),
    "ReduceMean": lambda x, **over: x.mean(**over),
    "ReduceMin": lambda x, **over: x.min(**over, initial=None if x.size else _bounds(x)[1]),
    "ReduceProd": lambda x, **over: x.prod(**over),
    "ReduceSum": lambda x, **over: x.sum(**over),
    "ReduceSumSquare": lambda x, **over: (x * x).sum(**over),
}


@lowers(*_REDUCTIONS, static=(1,))
def reduce(node: Node, x: Tensor, axes: Static | None = None) -> Tensor:
    axis = tuple(listed(node, "axes", axes))
    if not axis and not node.attrs.get("noop_with_empty_axes"):
        axis = tuple(range(x.ndim))
    y = _REDUCTIONS[node.op](widen(x), axis=axis, keepdims=bool(node.attrs["keepdims"]))
    return cast(y, x.dtype)


@lowers("ArgMax", "ArgMin")
def arg_extreme(node: Node, x: Tensor) -> Tensor:
    xp, axis, keepdims = namespace(x), node.attrs["axis"], bool(node.attrs["keepdims"])
    find = xp.argmax if node.op == "ArgMax" else xp.argmin
    if node.attrs.get("select_last_index"):
        return cast(x.shape[axis] - 1 - find(xp.flip(x, axis), axis, keepdims=keepdims), np.int64)
    return cast(find(x, axis, keepdims=keepdims), np.int64)


@lowers("CumSum", static=(1,))
def cumulative_sum(node: Node, x: Tensor, axis: Static) -> Tensor:
    xp, along = namespace(x), int(axis.item()) % x.ndim
    if node.attrs["reverse"]:
        x = xp.flip(x, along)
    exclusive = bool(node.attrs["exclusive"])
    sums = xp.cumulative_sum(x, axis=along, dtype=x.dtype, include_initial=exclusive)
    sums = sums[(slice(None),) * along + (slice(x.shape[along]),)]
    return xp.flip(sums, along) if node.attrs["reverse"] else sums
