"""Builds small models, and runs them in ONNX Runtime for reference."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper


def parse(text, opset=20, **initializers):
    """A model from ONNX's text syntax for a graph."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items()
    )
    return model


def reference(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_close(actual, expected):
    assert len(actual) == len(expected)
    for got, want in zip(actual, expected, strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


def real(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)
