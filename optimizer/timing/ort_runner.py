"""Runs and times a model in ONNX Runtime."""

from __future__ import annotations

import functools
import json
import os
import time
import uuid
from collections import Counter
from collections.abc import Callable
from pathlib import Path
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
        traces: str | None = None,
    ):
        """With a folder for `traces`, the first call of `prepare` fills `profile`."""
        options = onnxruntime.SessionOptions()
        options.enable_profiling = self._tracing = traces is not None
        options.profile_file_prefix = os.path.join(traces or "", uuid.uuid4().hex)
        self.profile: dict[str, float] = {}
        """Each kind of kernel's share of a run, after the runtime's own rewriting."""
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
        if self._tracing:
            self._tracing = False
            self.profile = _shares(Path(self._session.end_profiling()))
        calls = max(1, min(_MOST_CALLS, int(_SAMPLE_SECONDS / warm)))
        return lambda: seconds(calls)


def _shares(trace: Path) -> dict[str, float]:
    try:
        events = json.loads(trace.read_text(errors="replace"), strict=False)
    except (OSError, ValueError):  # It writes the names of nodes without escaping them.
        return {}
    finally:
        trace.unlink(missing_ok=True)
    last_run = max((event["ts"] for event in events if event["name"] == "model_run"), default=0)
    times: Counter[str] = Counter()
    for event in events:
        if event["name"].endswith("_kernel_time") and event["ts"] >= last_run:
            times[event["args"]["op_name"]] += event["dur"]
    for parent in ("If", "Loop", "Scan"):  # The nodes of their bodies have events of their own.
        times.pop(parent, None)
    return {kind: spent / max(times.total(), 1) for kind, spent in times.most_common()}
