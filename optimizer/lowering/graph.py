"""Reads an ONNX model into the plain records that lowerings work on."""

import copy
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from optimizer.errors import ModelError
from optimizer.lowering.tensors import Static
from optimizer.model import graphs


@dataclass(frozen=True, eq=False)
class Node:
    """One use of an operator. An omitted input or output has an empty name."""

    op: str
    """The operator's name, with its domain unless that is the standard one."""
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    reads: tuple[str, ...]
    """The inputs that are present, and the outer values that the node's subgraphs use."""
    attrs: Mapping[str, Any]
    """Attribute values, with the defaults of the model's opset filled in."""
    is_random: bool
    proto: onnx.NodeProto

    def __str__(self) -> str:
        return f"{self.op} (node {self.proto.name or next(filter(None, self.outputs))!r})"


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]
    """The nodes that the outputs need, each after those that it reads."""
    inputs: list[str]
    """The inputs that a caller must give."""
    defaults: frozenset[str]
    """The initializers that a caller may override."""
    containers: dict[str, onnx.TypeProto]
    """The types of the inputs that are not tensors."""
    outputs: list[str]
    opsets: dict[str, int]
    ir_version: int
    directory: str
    """Where external data lies."""


def read(source: str | os.PathLike[str] | onnx.ModelProto) -> tuple[Graph, dict[str, Static]]:
    """A model's graph and its initializers. The graph does not keep the weights alive."""
    try:
        if isinstance(source, onnx.ModelProto):
            return _convert(source, "")
        path = os.path.abspath(source)
        return _convert(onnx.load(path, load_external_data=False), os.path.dirname(path))
    except (OSError, DecodeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"cannot read the model: {error}") from error


def _convert(model: onnx.ModelProto, directory: str) -> tuple[Graph, dict[str, Static]]:
    if not model.graph.output:
        raise ModelError("the model has no outputs")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    graph = model.graph
    opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
    initializers = {t.name: numpy_helper.to_array(t, directory) for t in graph.initializer}
    initializers |= {t.values.name: _dense(t, directory) for t in graph.sparse_initializer}
    declared = [value.name for value in graph.input]
    outputs = [value.name for value in graph.output]
    nodes = [_node(proto, opsets, directory) for proto in graphs.schedule(graph)]
    # Before IR 4 every initializer had to be listed as an input, which did not make it one.
    defaults = initializers.keys() & declared if model.ir_version >= 4 else set()
    return Graph(
        nodes=nodes,
        inputs=[name for name in declared if name not in initializers],
        defaults=frozenset(defaults),
        containers={
            value.name: copy.deepcopy(value.type)
            for value in graph.input
            if not value.type.HasField("tensor_type")
        },
        outputs=outputs,
        opsets=opsets,
        ir_version=model.ir_version,
        directory=directory,
    ), initializers


def _node(source: onnx.NodeProto, opsets: Mapping[str, int], directory: str) -> Node:
    # A view into the model would keep all of its weights in memory.
    proto = copy.deepcopy(source)
    domain = _domain(proto.domain)
    opset = opsets.get(domain, 0)
    given = {attribute.name: _value(attribute, directory) for attribute in proto.attribute}
    return Node(
        op=f"{domain}.{proto.op_type}" if domain else proto.op_type,
        opset=opset,
        inputs=tuple(proto.input),
        outputs=tuple(proto.output),
        reads=tuple(dict.fromkeys(graphs.reads(proto))),
        attrs=_default_attributes(proto.op_type, opset, domain) | given,
        is_random=graphs.is_random(proto),
        proto=proto,
    )


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


@functools.cache
def _default_attributes(op: str, opset: int, domain: str) -> dict[str, Any]:
    try:
        schema = onnx.defs.get_schema(op, opset, domain)
    except onnx.defs.SchemaError:
        return {}
    return {
        name: _value(attribute.default_value, "")
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type != onnx.AttributeProto.UNDEFINED
    }


def _value(attribute: onnx.AttributeProto, directory: str) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value, directory)
    if isinstance(value, onnx.SparseTensorProto):
        return _dense(value, directory)
    return value


def _dense(tensor: onnx.SparseTensorProto, directory: str) -> Static:
    values = numpy_helper.to_array(tensor.values, directory)
    indices = numpy_helper.to_array(tensor.indices, directory)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    if indices.ndim == 1:
        dense.flat[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense
