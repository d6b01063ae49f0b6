"""Times a model as jitted JAX code: on the GPU if JAX has one, else on the CPU."""

import os

# By default JAX takes most of the GPU's memory when it starts, and leaves ONNX Runtime none.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import functools
import hashlib
import pickle
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jaxlib.version
import numpy as np
import numpy.typing as npt

from optimizer.lowering.regions import Program, Region

# A region shorter than this is called several times per sample, up to _MOST_CALLS.
_SAMPLE_SECONDS = 500e-6
_MOST_CALLS = 64
# What a region costs at least, since noise can make it look faster than an empty call.
FLOOR_SECONDS = 1e-7


def describe() -> dict[str, str]:
    """What a timing depends on, besides the model and its inputs."""
    device = jax.devices()[0]
    return {
        "device": f"{device.platform} ({device.device_kind})",
        "platform": device.platform,
        "versions": f"jax {jax.__version__}, jaxlib {jaxlib.version.__version__}",
        "precision": str(jax.config.values["jax_default_matmul_precision"] or "default"),
    }


class JaxRunner:
    """Runs and times one ONNX file.

    A node that JAX cannot express is a boundary between regions. ONNX Runtime computes it once, and
    it adds nothing to the time.

    With `train`, a run is the forward and the backward pass. The inputs of a `part` of a model
    need gradients too, whereas those of a whole model do not.
    """

    def __init__(self, path: str, train: bool = False, *, part: bool = False) -> None:
        self._program = Program(path, train=train, part=part)
        self._compiled: dict[bytes, list[Region]] = {}

    def prepare(self, feed: dict[str, npt.NDArray[Any]]) -> Callable[[], float]:
        """Compiles for this feed and warms up. Each call of the result gives one run's seconds."""
        # A model is raced several times, and compiling takes longer than a race.
        if (key := hashlib.sha256(pickle.dumps(feed)).digest()) not in self._compiled:
            self._compiled[key] = self._program.run(feed).regions
        regions = self._compiled[key]
        with jax.enable_x64(True):
            timers = [_timer(region) for region in regions]

        def sample() -> float:
            with jax.enable_x64(True):
                return max(sum(timer() for timer in timers), FLOOR_SECONDS)

        return sample

    def outputs(self, feed: dict[str, npt.NDArray[Any]]) -> list[npt.NDArray[Any]]:
        """The graph's outputs, computed without the GPU's reduced-precision matrix products."""
        with jax.default_matmul_precision("highest"):
            return self._program.run(feed, backward=False).outputs


def _timer(region: Region) -> Callable[[], float]:
    seconds = _seconds_per_call(region, 1)
    if seconds < 10 * _SAMPLE_SECONDS:
        # A call this short may have been mostly warm-up.
        seconds = min(_seconds_per_call(region, 1) for _ in range(3))
    calls = 1
    while calls < _MOST_CALLS and calls * seconds < _SAMPLE_SECONDS:
        calls *= 2
    overhead = _dispatch_seconds(calls)
    return lambda: max(_seconds_per_call(region, calls) - overhead, FLOOR_SECONDS)


def _seconds_per_call(region: Region, calls: int) -> float:
    """Queues the calls and waits for the last, since a device runs them in order."""
    function, arguments = region.function, region.arguments
    start = time.perf_counter()
    for _ in range(calls):
        results = function(*arguments)
    for result in results.values():
        result.block_until_ready()
    return (time.perf_counter() - start) / calls


@functools.cache
def _dispatch_seconds(calls: int) -> float:
    """The cost of an empty call. Queued calls share one wait, so it depends on their number."""
    return statistics.median(_seconds_per_call(_empty_region(), calls) for _ in range(21))


@functools.cache
def _empty_region() -> Region:
    # JAX may answer an identity function without going to the device, so this negates one number.
    x = jax.device_put(np.float32(0))
    return Region(jax.jit(lambda x: {"y": -x}).lower(x).compile(), [x])
