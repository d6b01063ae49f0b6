"""Whole models as JAX functions."""

import re
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
from lowering.models import assert_close, parse, real, reference

from optimizer.errors import LoweringError, ModelError, OptionError
from optimizer.lowering import to_jax
from optimizer.lowering.table import LOWERINGS

MANUAL = Path(__file__).parents[2] / "docs" / "jax.md"


def dense():
    return parse(
        """g (float[N, 4] x) => (float[N, 3] y) {
            h = MatMul(x, w)
            s = Add(h, b)
            y = Pow(s, two)
        }""",
        w=real(4, 3),
        b=real(3),
        two=np.float32(2),
    )


def test_gradients_are_right_for_every_parameter():
    apply, params = to_jax(dense())
    x = real(5, 4)
    gradients = jax.jit(jax.grad(lambda p: apply(p, {"x": x})["y"].sum()))(params)
    slope = 2 * (x @ real(4, 3) + real(3))
    assert set(gradients) == {"w", "b"}
    assert_close([gradients["w"], gradients["b"]], [x.T @ slope, slope.sum(0)])


def test_gradients_pass_through_convolution_and_pooling():
    model = parse(
        """g (float[1, 2, 9] x) => (float[1, 4, 2] y) {
            c = Conv<group = 2, pads = [1, 1]>(x, w)
            m = MaxPool<kernel_shape = [2], strides = [2], ceil_mode = 1>(c)
            y = AveragePool<kernel_shape = [3], strides = [2]>(m)
        }""",
        w=real(4, 1, 3),
    )
    apply, params = to_jax(model)
    total, gradients = jax.jit(
        jax.value_and_grad(lambda p: apply(p, {"x": real(1, 2, 9)})["y"].sum())
    )(params)
    # The output scales with w, so Euler's identity gives it back from the gradient.
    np.testing.assert_allclose(np.vdot(gradients["w"], params["w"]), total, rtol=1e-4)


def test_shape_arithmetic_traces_at_any_size():
    model = parse(
        """g (float[B, T] x) => (float[B, U] y) {
            length = Shape<start = 1>(x)
            exact = Cast<to = 1>(length)
            scaled = Mul(exact, half)
            start = Cast<to = 7>(scaled)
            positions = Slice(table, zero, length)
            shifted = Add(x, positions)
            y = Slice(shifted, start, last, one)
        }""",
        table=real(16),
        half=np.float32([0.5]),
        zero=[0],
        one=[1],
        last=[2**63 - 1],
    )
    apply, params = to_jax(model)
    assert set(params) == {"table"}
    for x in (real(1, 4), real(3, 9)):
        assert_close([jax.jit(apply)(params, {"x": x})["y"]], reference(model, {"x": x}))


def test_external_data_is_found_from_another_directory(tmp_path):
    onnx.save(dense(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    apply, params = to_jax(tmp_path / "m.onnx")
    feed = {"x": real(2, 4)}
    assert_close([apply(params, feed)["y"]], reference(dense(), feed))


def test_an_input_overrides_its_default():
    model = parse("g (float[2] x, float[2] b) => (float[2] y) { y = Add(x, b) }", b=real(2))
    apply, params = to_jax(model)
    x = np.float32([1, 2])
    assert_close([apply(params, {"x": x})["y"]], [x + real(2)])
    assert_close([apply(params, {"x": x, "b": x})["y"]], [2 * x])


def test_local_functions_are_inlined_and_dead_nodes_ignored():
    model = parse(
        """g (float[2] x) => (float[2] y) {
            unused = NonZero(x)
            y = local.Twice(x)
        }
        <domain: "local", opset_import: ["": 20]>
        Twice (a) => (b) { b = Add(a, a) }"""
    )
    apply, params = to_jax(model)
    assert_close([apply(params, {"x": real(2)})["y"]], [2 * real(2)])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Det(x)", "Det .* has no JAX lowering"),
        ("y = com.microsoft.Gelu(x)", "com.microsoft.Gelu .* has no JAX lowering"),
        ("y = RandomNormalLike(x)", "RandomNormalLike"),
        ("y = NonZero(x)", "NonZero .* depends on data"),
        ("s = ArgMax<keepdims = 0>(x) y = Expand(x, s)", "Expand .* needs 's'"),
    ],
)
def test_to_jax_names_the_operator_it_cannot_lower(body, message):
    with pytest.raises(LoweringError, match=message):
        to_jax(parse(f"g (float[2, 2] x) => (y) {{ {body} }}"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Cast<to = 8>(x)", "Cast .* STRING"),
        ("m, y = MaxPool<kernel_shape = [2]>(x)", "MaxPool .* output 'y'"),
        ("y = Dropout(x, , yes)", "Dropout .* random"),
    ],
)
def test_apply_names_the_operator_whose_variant_it_cannot_lower(body, message):
    apply, params = to_jax(parse(f"g (float[1, 2, 3] x) => (y) {{ {body} }}", yes=True))
    with pytest.raises(LoweringError, match=message):
        apply(params, {"x": real(1, 2, 3)})


def test_opsets_before_7_are_refused():
    with pytest.raises(LoweringError, match="at opset 6"):
        to_jax(parse("g (float[2] x) => (y) { y = Add(x, x) }", opset=6))


def test_wrong_names_are_reported():
    apply, params = to_jax(dense())
    x = real(1, 4)
    with pytest.raises(OptionError, match="missing inputs: x"):
        apply(params, {})
    with pytest.raises(OptionError, match="no input 'w'"):
        apply(params, {"x": x, "w": x})
    with pytest.raises(OptionError, match="missing parameters: b"):
        apply({"w": params["w"]}, {"x": x})


def test_broken_models_are_reported(tmp_path):
    with pytest.raises(ModelError, match="cannot read"):
        to_jax(tmp_path / "absent.onnx")
    with pytest.raises(ModelError, match="nothing in the model computes 'z'"):
        to_jax(parse("g (float[2] x) => (y) { y = Add(x, z) }"))
    with pytest.raises(ModelError, match="cycle through Neg"):
        to_jax(parse("g (float[2] x) => (y) { z = Neg(y) y = Add(x, z) }"))


def test_the_manual_lists_every_operator():
    assert set(LOWERINGS) <= set(re.findall(r"\w+", MANUAL.read_text()))


def test_the_manual_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(dense(), "model.onnx")
    scope = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1], scope)
    assert scope["gradients"].keys() == scope["params"].keys()
