"""Rules for given left sides, such as the small subgraphs that occur in a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rulegen.errors import RuleError
from rulegen.generate.arithmetic import ORDERED
from rulegen.generate.candidates import agree_on, merged
from rulegen.generate.derivation import Instance
from rulegen.generate.enumeration import Enumeration
from rulegen.generate.examples import shapes_of
from rulegen.generate.graphs import INPUT, Candidate, Dims, Graph, evaluate, parts, renamed, size_of
from rulegen.generate.pipeline import rules_from
from rulegen.generate.runner import Progress, Runner
from rulegen.generate.vocabulary import Entry
from rulegen.generate.worlds import World
from rulegen.ops import OPS, Attr
from rulegen.rules import Rule
from rulegen.shapes import Shape
from rulegen.tensors import Tensor
from rulegen.terms import Term, tensors_in
from rulegen.workers import Mapper

_DEPTH = 3
_MOST_ELEMENTS = 2000
_MOST_EQUIVALENTS = 12
_HELPERS = ("add", "mul")
"""Operators that a right side may use though the left side does not."""


def rules_for(
    subgraphs: Iterable[tuple[Term, Mapping[str, Sequence[int]]]],
    pool: Mapper,
    *,
    known: Sequence[Rule] = (),
    seed: int = 0,
    progress: Progress | None = None,
) -> list[Rule]:
    """Proved rules that rewrite these terms, and that do not follow from the `known` rules.

    Each term has literal attributes, and comes with a shape for each of its tensors. The shapes
    are only an example, so make them small, with few sizes equal by accident.
    """
    instances = dict.fromkeys(_instance(term, shapes) for term, shapes in subgraphs)
    runner = Runner(pool, progress)
    found = runner.results(equivalents, [(instance, seed) for instance in instances])
    candidates = merged(candidate for some in found for candidate in some or ())
    given = tuple(rule for rule in known if not rule.axiom)
    return rules_from(candidates, runner, seed, Counter(), given)


def _instance(term: Term, shapes: Mapping[str, Sequence[int]]) -> Instance:
    if missing := set(tensors_in(term)) - set(shapes):
        raise RuleError(f"{min(missing)} has no shape, in {term}")
    env = {name: Tensor(Shape.of(shapes[name])) for name in tensors_in(term)}
    if any(np.prod(shapes[name]) > _MOST_ELEMENTS for name in env):
        raise RuleError(f"an example may have {_MOST_ELEMENTS} elements at most, in {term}")
    if shapes_of([term], env) is None:
        raise RuleError(f"{term} is not valid for the shapes {dict(shapes)}")
    return Instance.of(Rule("subgraph", (term,), (term,)), env)


def _entries(graph: Graph, axes: Dims) -> list[Entry]:
    """The graph's own operators, with their own attributes and on other axes."""
    uses: dict[tuple[str, tuple[Any, ...]], None] = {("zip", (name,)): None for name in _HELPERS}
    for part in parts([graph]):
        if part.args:
            uses[part.op, part.attrs] = None
            if OPS[part.op].attrs[:1] == (Attr.AXIS,):
                uses |= {(part.op, (axis, *part.attrs[1:])): None for axis in axes}
    return [Entry.always(op, *attrs) for op, attrs in uses]


def equivalents(instance: Instance, seed: int) -> list[Candidate]:
    """Other graphs, no larger than the left side, with its value on random tensors."""
    (left,) = instance.left
    shapes = instance.shapes
    axes = tuple(range(-max(map(len, shapes), default=0), 0))
    world = World("subgraph", shapes, axes, (), ordered=True)
    rng = np.random.default_rng(seed)
    depth = max(min(size_of(instance.left), _DEPTH), 1)
    enumeration = Enumeration(world, depth, rng, _entries(left, axes))
    inputs = {Graph(INPUT, (n,)): enumeration.values[n] for n in range(len(shapes))}
    with np.errstate(all="ignore"):
        members = enumeration.equal_to(evaluate(left, ORDERED, dict(inputs)))
    fresh = {graph: ORDERED.draw(rng, value.shape) for graph, value in inputs.items()}
    others = [g for g in members if g != left and agree_on((left,), (g,), ORDERED, fresh)]
    pairs = (renamed((left,), (other,)) for other in others[:_MOST_EQUIVALENTS])
    return [Candidate(a, b, (tuple(shapes[n] for n in numbers),)) for a, b, numbers in pairs]
