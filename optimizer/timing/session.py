"""What runs in the worker process, where a runtime may crash or hang without harm."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, Protocol, TypeVar

import numpy as np

from optimizer.errors import TargetError
from optimizer.timing import accuracy, race
from optimizer.timing.race import Effort, Race
from rulegen.errors import RulegenError

Feed = dict[str, Any]
_P = ParamSpec("_P")
_T = TypeVar("_T")
_CACHE_BYTES = 96 << 20


class RunFailed(TargetError):
    """The runtime refused a model or its inputs."""


class Crashed(RunFailed):
    """The runtime took its process down."""


class TooSlow(Crashed):
    """The runtime was stopped, since it took too long."""


class Runner(Protocol):
    def prepare(self, feed: Feed) -> Callable[[], float]: ...

    def outputs(self, feed: Feed) -> list[Any]: ...


@dataclass(frozen=True)
class Runtime:
    name: str
    threads: int
    provider: str | None = None
    optimize: bool = True
    pack: bool = True
    """Packed weights are quicker, and a second copy in memory."""
    for_parts: bool = False
    """Set for every model in a process or for none."""
    train: bool = False
    """Time the backward pass too."""
    traces: str | None = None
    """A scratch folder, if ONNX Runtime should profile a model before timing it."""


_runners: dict[tuple[Runtime, str], Runner] = {}


def _runner(runtime: Runtime, path: str) -> Runner:
    if (runtime, path) not in _runners:
        if runtime.name == "jax":
            from optimizer.timing.jax_runner import JaxRunner

            _runners[runtime, path] = JaxRunner(path, train=runtime.train, part=runtime.for_parts)
        else:
            from optimizer.timing.ort_runner import OrtRunner, share_threads

            if runtime.for_parts:
                share_threads(runtime.threads)
            _runners[runtime, path] = OrtRunner(
                path,
                runtime.provider,
                runtime.threads,
                optimize=runtime.optimize,
                pack=runtime.pack,
                traces=runtime.traces,
            )
    return _runners[runtime, path]


def _reporting(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """The runtimes' exceptions share no base class, and not all of them can leave the process."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if type(error) is TargetError:
                raise
            text = str(error) if isinstance(error, RulegenError) else " ".join(str(error).split())
            raise RunFailed(text[:500] or type(error).__name__) from None

    return call


def forget(path: str) -> None:
    for key in [key for key in _runners if key[1] == path]:
        del _runners[key]


@_reporting
def describe(runtime: Runtime) -> dict[str, str]:
    if runtime.name == "jax":
        from optimizer.timing import jax_runner

        return jax_runner.describe()
    from optimizer.timing import ort_runner

    return ort_runner.describe(runtime.provider)


@_reporting
def load(runtime: Runtime, path: str) -> None:
    _runner(runtime, path)


@_reporting
def outputs(runtime: Runtime, path: str, feed: Feed) -> list[Any]:
    return _runner(runtime, path).outputs(feed)


def profile(runtime: Runtime, path: str) -> dict[str, float]:
    """Each kind of kernel's share of a model that has been timed. JAX gives none."""
    return dict(getattr(_runners.get((runtime, path)), "profile", {}))


@_reporting
def error_between(runtime: Runtime, old: str, new: str, feed: Feed) -> float:
    return accuracy.relative_error(*(_runner(runtime, path).outputs(feed) for path in (old, new)))


@_reporting
def seconds(runtime: Runtime, path: str, feed: Feed) -> float:
    """The time of a model that runs alone, from a few runs."""
    timer = _runner(runtime, path).prepare(feed)
    if runtime.name == "jax":
        # XLA's times scatter more, and the least of many predicts better than the median of few.
        return min(_samples(timer, count=40, total=0.1))
    return statistics.median(_samples(timer, count=9, total=0.02))


def _samples(timer: Callable[[], float], count: int, total: float) -> list[float]:
    times = [timer()]
    while len(times) < count and sum(times) < total:
        times.append(timer())
    return times


@_reporting
def compare(runtime: Runtime, old: str, new: str, feed: Feed, effort: Effort, cold: bool) -> Race:
    """With `cold`, weights come from memory each time, as they do inside a large model."""
    timers = [_runner(runtime, path).prepare(feed) for path in (old, new)]
    first, second = (functools.partial(_after_eviction, t) if cold else t for t in timers)
    return race.race(first, second, effort)


def _after_eviction(timer: Callable[[], float]) -> float:
    _ballast()[::8].sum()
    return timer()


@functools.cache
def _ballast() -> Any:
    return np.ones(_CACHE_BYTES // 8, np.int64)
