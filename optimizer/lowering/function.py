"""A whole model as one JAX function."""

import os
from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax
import onnx

from optimizer.errors import OptionError
from optimizer.lowering.evaluate import dependents, evaluate, require_lowering, static_values
from optimizer.lowering.graph import Graph, read
from optimizer.lowering.tensors import Tensor, is_float, traced

Apply: TypeAlias = Callable[[Mapping[str, Tensor], Mapping[str, Tensor]], dict[str, jax.Array]]


def to_jax(model: str | os.PathLike[str] | onnx.ModelProto) -> tuple[Apply, dict[str, jax.Array]]:
    """Turns an ONNX model into a function that can be jitted and differentiated.

    Returns:
        `apply` and `params`. `apply(params, inputs)` takes and returns dicts by name. `params`
        holds the float initializers, except those that an operator needs while tracing.

    Raises:
        ModelError: The model cannot be read.
        LoweringError: An operator has no lowering, or a shape depends on data. `apply` raises it
            too, for an attribute or element type that a lowering does not cover.
    """
    graph, constants = read(model)
    dynamic = dependents(graph.nodes, graph.inputs)
    for node in graph.nodes:
        require_lowering(node, {name: name in dynamic for name in node.reads})

    fixed = static_values(graph.nodes, graph.inputs)
    # As a parameter, the 2 of x**2 would make a general power of it, with a NaN gradient for x < 0.
    exponents = {node.inputs[1] for node in graph.nodes if node.op == "Pow"}
    fixed.update(name for name in exponents & constants.keys() if constants[name].ndim == 0)
    trainable = [name for name, x in constants.items() if is_float(x) and name not in fixed]
    initial = {name: jax.device_put(constants.pop(name)) for name in trainable}

    def apply(params: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> dict[str, jax.Array]:
        check_inputs(graph, inputs)
        if missing := [name for name in trainable if name not in params]:
            raise OptionError(f"missing parameters: {', '.join(missing)}")
        given = {name: params[name] for name in trainable} | dict(inputs)
        values: dict[str, Tensor] = dict(constants)
        values.update((name, traced(x)) for name, x in given.items())
        for node in graph.nodes:
            values.update(evaluate(node, values))
        return {name: traced(values[name]) for name in graph.outputs}

    return apply, initial


def check_inputs(graph: Graph, inputs: Mapping[str, object]) -> None:
    """Raises `OptionError` unless these are the names of the graph's inputs."""
    if missing := [name for name in graph.inputs if name not in inputs]:
        raise OptionError(f"missing inputs: {', '.join(missing)}")
    if unknown := sorted(inputs.keys() - graph.inputs - graph.defaults):
        raise OptionError(f"the model has no input {unknown[0]!r}; it takes {graph.inputs}")
