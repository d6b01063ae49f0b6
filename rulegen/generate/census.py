"""Which rules of a database the others make needless."""

from __future__ import annotations

import random

from rulegen import sampling
from rulegen.generate.derivation import Instance, reaches
from rulegen.generate.examples import shapes_of
from rulegen.rewriting.saturate import RuleSet
from rulegen.rules import Rule
from rulegen.terms import Apply, Name

_TRIES, _EXAMPLES = 300, 8


def is_reached(rule: Rule, rules: tuple[Rule, ...]) -> bool:
    """Whether, on random matches, the others always lead from its left side to its right."""
    others = RuleSet(other for other in rules if other.name != rule.name)
    for direction in rule.directions():
        examples = _examples(direction)
        if not examples or not all(reaches(others, example) for example in examples):
            return False
    return True


def _examples(rule: Rule) -> list[Instance]:
    matches = list(sampling.matches(rule, random.Random(0), _TRIES))[-_EXAMPLES:]
    for env in matches:
        for guard in rule.guards:
            match guard:
                case Apply("const", (Name(name),)):
                    env[name] = env[name]._replace(const=True, finite=True)
    return [Instance.of(rule, env) for env in matches if shapes_of(rule.right, env) is not None]
