"""One SGD step before and after, in JAX and in PyTorch. It needs the `torch` extra, and no network.

A step is the forward pass, a squared loss, the backward pass and the update.
"""

from __future__ import annotations

import argparse
import copy
import io
import logging
import time
import warnings
from collections.abc import Callable
from typing import Any

import common
import jax
import onnx
import torch
from torch import nn

import optimizer
from optimizer.timing.race import Race
from optimizer.torch import optimize_torch

_RATE = 1e-3
_STEPS_PER_SAMPLE = 3
"""The fastest counts. The first meets the threads of another runtime, still spinning."""


class RankingTowers(nn.Module):
    """A small tower for each of 48 features, and a head over all of them."""

    def __init__(self) -> None:
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(
                nn.Linear(32, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 16), nn.Tanh()
            )
            for _ in range(48)
        )
        self.head = nn.Sequential(nn.Linear(48 * 16, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = [part for half in x.chunk(2, 1) for part in half.split(32, 1)]
        towers = [tower(part) for tower, part in zip(self.towers, features, strict=True)]
        return self.head(torch.cat(torch.stack(towers, 1).unbind(1), 1))


def _conv(inputs: int, outputs: int, kernel: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


class Cnn(nn.Module):
    """An Inception block and a DenseNet transition."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _conv(3, 32, 3)
        self.branches = nn.ModuleList(
            [_conv(32, 32, 1), *(nn.Sequential(_conv(32, 16, 1), _conv(16, 16, k)) for k in (3, 5))]
        )
        self.tail = nn.Sequential(
            nn.Conv2d(64, 64, 1, bias=False),
            nn.AvgPool2d(2),
            _conv(64, 64, 3),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(64, 10),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x)
        return self.tail(torch.cat([branch(x) for branch in self.branches], 1))


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            f(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        mixed = nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = self.first(x + self.out(mixed))
        return self.second(x + self.feed(x))


class Transformer(nn.Module):
    """Two encoder layers, and a classifier on the first token."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(_Layer(128, 4), _Layer(128, 4))
        self.head = nn.Linear(128, 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(x)[:, 0])


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "ranking_towers": (RankingTowers, (16, 1536)),
    "cnn": (Cnn, (16, 3, 32, 32)),
    "transformer": (Transformer, (16, 64, 128)),
}


def timer(step: Callable[[], object]) -> Callable[[], float]:
    def once() -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    step()
    return lambda: min(once() for _ in range(_STEPS_PER_SAMPLE))


def torch_step(module: nn.Module, x: torch.Tensor) -> Callable[[], float]:
    sgd = torch.optim.SGD(module.parameters(), _RATE)

    def step() -> None:
        sgd.zero_grad()
        module(x).square().mean().backward()
        sgd.step()

    return timer(step)


def jax_step(model: onnx.ModelProto, x: torch.Tensor) -> Callable[[], float]:
    apply, params = optimizer.to_jax(model)
    inputs = jax.device_put({"x": x.numpy()})

    def loss(params: Any, inputs: Any) -> tuple[jax.Array, Any]:
        outputs, statistics = apply(params, inputs, statistics=True)
        return (outputs["y"] ** 2).mean(), statistics

    @jax.jit
    def update(params: Any, inputs: Any) -> Any:
        gradients, statistics = jax.grad(loss, has_aux=True)(params, inputs)
        return {name: p - _RATE * gradients[name] for name, p in params.items()} | statistics

    def step() -> None:
        params.update(update(params, inputs))
        next(iter(params.values())).block_until_ready()

    return timer(step)


def exported(module: nn.Module, x: torch.Tensor) -> onnx.ModelProto:
    """By the TorchScript exporter, since the newer one writes BatchNorm as for inference."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            copy.deepcopy(module),
            (x,),
            file,
            input_names=["x"],
            output_names=["y"],
            opset_version=20,
            dynamo=False,
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
        )
    return onnx.load_from_string(file.getvalue())


def _cell(race: Race) -> str:
    return f"{1e3 * race.after:.3g} ms, {common.ratio(race.speedup, race.low, race.high)}"


def in_jax(module: nn.Module, x: torch.Tensor, seconds: float) -> list[str]:
    model = exported(module, x)
    result = optimizer.optimize(model, mode="train", inputs={"x": x.numpy()})
    race = common.alternate(jax_step(model, x), {"": jax_step(result.model, x)}, seconds)[""]
    return [f"{1e3 * race.before:.3g} ms", _cell(race), result.status]


def in_torch(module: nn.Module, x: torch.Tensor, seconds: float) -> list[str]:
    rivals = {
        "inductor": torch.compile(copy.deepcopy(module)),
        "ours": optimize_torch(copy.deepcopy(module), x),
    }
    steps = {name: torch_step(rival, x) for name, rival in rivals.items()}
    races = common.alternate(torch_step(module, x), steps, seconds)
    return [f"{1e3 * races['ours'].before:.3g} ms", *map(_cell, races.values())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=MODELS)
    parser.add_argument("--only", choices=("jax", "torch"))
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()
    logging.getLogger("optimizer.torch").setLevel(logging.INFO)
    logging.getLogger("optimizer.torch").addHandler(logging.StreamHandler())
    tables = {
        "jax": (in_jax, ("Model", "JAX", "JAX, optimized", "Status")),
        "torch": (in_torch, ("Model", "Eager", "Inductor", "`optimize_torch`")),
    }
    for measure, heads in [tables[args.only]] if args.only else tables.values():
        rows = []
        for name in args.model or MODELS:
            torch.manual_seed(0)
            build, shape = MODELS[name]
            rows.append([name, *measure(build(), torch.randn(shape), args.seconds)])
        print(common.table(heads, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
