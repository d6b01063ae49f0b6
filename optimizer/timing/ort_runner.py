"""Runs and times a model in ONNX Runtime."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import onnxruntime

from optimizer.errors import TargetError

CPU = "CPUExecutionProvider"
_SAMPLE_SECONDS = 300e-6
_MOST_CALLS = 32


def provider_named(name: str | None) -> str:
    available: list[str] = onnxruntime.get_available_providers()
    for provider in available:
        if (name or CPU).lower() in (
            provider.lower(),
            provider.lower().removesuffix("executionprovider"),
        ):
            return provider
    raise TargetError(f"ONNX Runtime has no provider {name!r}; it has {', '.join(available)}")


def describe(provider: str | None) -> dict[str, str]:
    return {
        "provider": provider_named(provider),
        "versions": f"onnxruntime {onnxruntime.__version__}",
    }


@functools.cache
def share_threads(threads: int) -> None:
    """Give all of this process's sessions one pool, which is awake when a run starts.

    That is how a part runs inside a model. Waking a pool can take longer than a small part does.
    """
    onnxruntime.set_global_thread_pool_sizes(threads, 1)


class OrtRunner:
    def __init__(
        self,
        path: str,
        provider: str | None,
        threads: int,
        *,
        optimize: bool = True,
        pack: bool = True,
    ):
        options = onnxruntime.SessionOptions()
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.use_per_session_threads = not share_threads.cache_info().currsize
        if options.use_per_session_threads:
            options.intra_op_num_threads = threads
        # An idle session that spins would take a core from the one being timed.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.disable_prepacking", str(int(not pack)))
        provider = provider_named(provider)
        self._session = onnxruntime.InferenceSession(
            path, options, providers=[provider], enable_fallback=False
        )
        if provider not in self._session.get_providers():
            raise TargetError(f"{provider} did not start, and timing the CPU instead would mislead")

    def outputs(self, feed: dict[str, Any]) -> list[Any]:
        return list(self._session.run(None, feed))

    def prepare(self, feed: dict[str, Any]) -> Callable[[], float]:
        """Warms up. Each call of the result gives one run's seconds."""

        def seconds(calls: int) -> float:
            start = time.perf_counter()
            for _ in range(calls):
                self._session.run(None, feed)
            return (time.perf_counter() - start) / calls

        # The first run plans the memory, and the second is the first to use that plan.
        warm = min(seconds(1), seconds(1))
        calls = max(1, min(_MOST_CALLS, int(_SAMPLE_SECONDS / warm)))
        return lambda: seconds(calls)
