"""Scripts that were written for TASO."""

import numpy as np
import onnx
import pytest
from small_models import assert_same, build, feed_for, linear_chain, operators, session

import optimizer
import optimizer.taso as taso


def test_a_taso_script_runs(tmp_path, capsys):
    onnx.save(model := linear_chain(512), path := tmp_path / "m.onnx")
    old = taso.load_onnx(str(path))
    new = taso.optimize(old, alpha=1.05, budget=100, print_subst=True)
    assert "matmul" in capsys.readouterr().out
    onnx.checker.check_model(exported := taso.export_onnx(new))
    assert_same(model, exported)
    assert operators(taso.export_onnx(old)) == operators(model)
    assert 0 < new.cost() < old.cost()
    assert min(new.run_time(), new.run_forward()) > 0
    new.build_graph()
    feed = feed_for(model)
    (expected,) = session(model).run(None, feed)
    np.testing.assert_allclose(new.taso_forward(feed["x"]), expected, atol=1e-4)


def test_a_budget_of_zero_changes_nothing():
    graph = taso.optimize(taso.load_onnx(model := linear_chain()), budget=0)
    assert operators(taso.export_onnx(graph)) == operators(model)


def test_data_may_be_flat_and_size_shapes_the_output():
    graph, x = taso.load_onnx(linear_chain(4)), np.arange(8.0)
    y = graph.taso_forward(x.reshape(2, 4))
    assert (y.shape, y.dtype) == ((2, 4), np.float32)
    np.testing.assert_array_equal(graph.taso_forward(x, 8), y.ravel())
    np.testing.assert_array_equal(graph.taso_forward(x, (4, 2)), y.reshape(4, 2))


def test_several_inputs_and_outputs():
    model = build(
        "(float[2] a, float[2] b) => (float[2] s, float[2] d)", "s = Add(a, b); d = Sub(a, b)"
    )
    graph = taso.load_onnx(model)
    for data in ([[3, 4], [1, 1]], {"b": [1, 1], "a": [3, 4]}):
        np.testing.assert_array_equal(graph.taso_forward(data), [[4, 5], [2, 3]])
    with pytest.raises(optimizer.OptionError, match="inputs a, b"):
        graph.taso_forward(np.ones(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda graph: taso.load_onnx("absent.onnx"), "cannot read absent.onnx"),
        (lambda graph: taso.optimize("m.onnx"), "expected a graph from load_onnx, got str"),
        (lambda graph: taso.optimize(graph, alpha=0), "alpha must be positive"),
        (lambda graph: graph.taso_forward(np.ones((2, 5))), r"\[2, 5\] does not fit"),
        (lambda graph: graph.taso_forward(np.ones((2, 4)), 7), "not size 7"),
    ],
)
def test_mistakes_get_a_message(call, message):
    with pytest.raises(optimizer.RulegenError, match=message):
        call(taso.load_onnx(linear_chain(4)))
