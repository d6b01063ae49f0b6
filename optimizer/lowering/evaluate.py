"""Applies lowerings to nodes, and works out which values are known while tracing."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from optimizer.errors import LoweringError
from optimizer.lowering.graph import Node
from optimizer.lowering.table import LOWERINGS, Lowering
from optimizer.lowering.tensors import Tensor, is_tensor, traced

OLDEST_OPSET = 7


def lowering_of(node: Node) -> Lowering | None:
    return LOWERINGS.get(node.op) if node.opset >= OLDEST_OPSET else None


def static_inputs(node: Node) -> list[str]:
    """The inputs whose values the node's lowering needs while tracing."""
    lowering = lowering_of(node)
    positions = lowering.static if lowering else ()
    return [name for i, name in enumerate(node.inputs) if name and i in positions]


def data_inputs(node: Node) -> list[str]:
    """The values whose elements the node reads, as opposed to only their shapes."""
    lowering = lowering_of(node)
    if lowering is None:
        return list(node.reads)
    return [name for i, name in enumerate(node.inputs) if name and i not in lowering.shape_only]


def dependents(nodes: Sequence[Node], sources: Iterable[str]) -> set[str]:
    """The values that depend on chance or on the elements of `sources`, and the sources."""
    found = set(sources)
    for node in nodes:
        if node.is_random or not found.isdisjoint(data_inputs(node)):
            found.update(node.outputs)
    return found


def static_values(nodes: Sequence[Node], inputs: Iterable[str]) -> set[str]:
    """The values that must stay in NumPy, because a lowering needs them or what follows from them.

    A need that depends on `inputs` cannot be met, so it holds nothing back.
    """
    dynamic = dependents(nodes, inputs)
    needed: set[str] = set()
    for node in reversed(nodes):
        needed.update(name for name in static_inputs(node) if name not in dynamic)
        if not needed.isdisjoint(node.outputs):
            needed.update(data_inputs(node))
    return needed


def require_lowering(node: Node, is_dynamic: Mapping[str, bool]) -> Lowering:
    """The node's lowering. `is_dynamic` says which of its inputs are known only at run time."""
    lowering = lowering_of(node)
    if lowering is None:
        age = f" at opset {node.opset}" if node.op in LOWERINGS else ""
        raise LoweringError(f"{node} has no JAX lowering{age}")
    for name in static_inputs(node):
        if is_dynamic[name]:
            raise LoweringError(f"{node} needs {name!r} while tracing, but it depends on data")
    return lowering


def check(node: Node, values: Mapping[str, Any]) -> Lowering:
    """The node's lowering, if it accepts these values. Computes nothing."""
    is_dynamic = {name: isinstance(values[name], jax.Array) for name in node.reads}
    lowering = require_lowering(node, is_dynamic)
    for name in node.reads:
        if not is_tensor(values[name]):
            kind = getattr(values[name], "dtype", type(values[name]).__name__)
            raise LoweringError(f"{node} reads {name!r} of type {kind}, which is not supported")
    return lowering


def is_dropping(node: Node, values: Mapping[str, Any]) -> bool:
    """Whether the node is a Dropout in training mode."""
    mode = node.inputs[2] if node.op == "Dropout" and len(node.inputs) > 2 else ""
    return bool(mode and values[mode].item())


def is_static(node: Node, values: Mapping[str, Any]) -> bool:
    """Whether the node's result is known while tracing."""
    known = not any(isinstance(values[name], jax.Array) for name in data_inputs(node))
    return known and not is_dropping(node, values)


def evaluate(
    node: Node, values: Mapping[str, Any], key: jax.Array | None = None
) -> dict[str, Tensor]:
    """The node's outputs by name: NumPy arrays if the node is static, else JAX arrays."""
    lowering = check(node, values)
    operands = [values[name] if name else None for name in node.inputs]
    results: list[Tensor]
    try:
        if is_static(node, values):
            # A rule with no NumPy form calls JAX, which must then compute at once, and in 64 bits.
            with jax.ensure_compile_time_eval(), jax.enable_x64(True), np.errstate(all="ignore"):
                results = [np.asarray(y) for y in _apply(lowering, node, operands, None)]
        else:
            kept = lowering.static + lowering.literal + lowering.shape_only
            operands = [x if x is None or i in kept else traced(x) for i, x in enumerate(operands)]
            results = [traced(y) for y in _apply(lowering, node, operands, key)]
    except (LoweringError, TypeError, ValueError, IndexError, NotImplementedError) as error:
        raise LoweringError(f"{node} cannot be lowered: {error}") from error
    for name in filter(None, node.outputs[len(results) :]):
        raise LoweringError(f"{node} has no JAX lowering for its output {name!r}")
    return {name: y for name, y in zip(node.outputs, results, strict=False) if name}


def _apply(
    lowering: Lowering, node: Node, operands: list[Any], key: jax.Array | None
) -> Sequence[Tensor]:
    result = lowering.rule(node, *operands, **({"key": key} if lowering.keyed else {}))
    return result if isinstance(result, Sequence) else [result]
