"""The table of lowerings, keyed by operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from optimizer.lowering.tensors import Tensor

Rule: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
_R = TypeVar("_R", bound=Rule)


@dataclass(frozen=True)
class Lowering:
    """How one operator is computed. The tuples hold positions among its inputs."""

    rule: Rule
    """Takes the node and then its inputs, with None for an omitted one."""
    static: tuple[int, ...] = ()
    """Inputs that must be known while tracing, as a rule because they decide a shape."""
    literal: tuple[int, ...] = ()
    """Inputs that stay in NumPy when they are known, as a JAX user would write a literal."""
    shape_only: tuple[int, ...] = ()
    """Inputs of which only the shape and the type are read."""
    keyed: bool = False
    """Whether the rule takes the keyword `key`: the run's random key, or None if it has none."""


LOWERINGS: dict[str, Lowering] = {}


def lowers(
    *ops: str,
    static: tuple[int, ...] = (),
    literal: tuple[int, ...] = (),
    shape_only: tuple[int, ...] = (),
    keyed: bool = False,
) -> Callable[[_R], _R]:
    """Enters the decorated function in the table as the rule of the given operators."""

    def enter(rule: _R) -> _R:
        LOWERINGS.update(dict.fromkeys(ops, Lowering(rule, static, literal, shape_only, keyed)))
        return rule

    return enter
