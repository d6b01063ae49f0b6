"""Each lowering against ONNX Runtime."""

import jax
import numpy as np
import pytest
from lowering.cases import CASES
from lowering.models import assert_close, reference
from onnx import helper, numpy_helper

from optimizer.lowering import to_jax
from optimizer.lowering.evaluate import evaluate
from optimizer.lowering.graph import read
from optimizer.lowering.table import LOWERINGS


def build(case):
    """The case's model and its feed."""
    arrays = {f"x{i}": x for i, x in enumerate(case.inputs) if x is not None}
    constant = {f"x{i}" for i in LOWERINGS[case.op].static + case.constant}
    feed = {name: x for name, x in arrays.items() if name not in constant}
    inputs = ["" if x is None else f"x{i}" for i, x in enumerate(case.inputs)]
    outputs = [f"y{i}" for i in range(case.outputs)]
    graph = helper.make_graph(
        [helper.make_node(case.op, inputs, outputs, **case.attrs)],
        str(case),
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feed],
    )
    opsets = [helper.make_opsetid("", case.opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def test_every_lowering_has_a_case():
    assert {case.op for case in CASES} == set(LOWERINGS)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_jitted_lowering_agrees_with_onnxruntime(case):
    model, feed = build(case)
    expected = reference(model, feed)
    apply, params = to_jax(model)
    actual = list(jax.jit(apply)(params, feed).values())
    assert_close(actual, expected)
    assert [y.dtype for y in actual] == [jax.dtypes.canonicalize_dtype(y.dtype) for y in expected]
    with jax.enable_x64(True):
        wide = jax.eval_shape(apply, params, feed).values()
    assert [y.dtype for y in wide] == [y.dtype for y in expected]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_lowering_of_constants_agrees_with_onnxruntime(case):
    model, feed = build(case)
    expected = reference(model, feed)
    graph, initializers = read(model)
    actual = list(evaluate(graph.nodes[0], initializers | feed).values())
    assert all(isinstance(y, np.ndarray) for y in actual)
    assert [y.dtype for y in actual] == [y.dtype for y in expected]
    assert_close(actual, expected)
