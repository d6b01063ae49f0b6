"""Which rules of a database the others make needless."""

from __future__ import annotations

import random
from collections.abc import Sequence
from pathlib import Path

from rulegen import database, sampling
from rulegen.generate import output
from rulegen.generate.derivation import Instance, reaches
from rulegen.generate.examples import shapes_of
from rulegen.generate.rulebook import Book, book_of, rule_set
from rulegen.generate.runner import Progress, Runner
from rulegen.rewriting.saturate import RuleSet
from rulegen.rules import Rule
from rulegen.terms import Apply, Name
from rulegen.workers import Mapper

_TRIES, _EXAMPLES = 300, 8


def is_reached(rule: Rule, rules: tuple[Rule, ...]) -> bool:
    """Whether, on random matches, the others always lead from its left side to its right."""
    return _follows(rule, RuleSet(other for other in rules if other.name != rule.name))


def _follows(rule: Rule, others: RuleSet) -> bool:
    for direction in rule.directions():
        examples = _examples(direction)
        if not examples or not all(reaches(others, example) for example in examples):
            return False
    return True


def follows_from(rule: Rule, others: Book) -> bool:
    """The same, in a form that is cheap to send to a worker."""
    return _follows(rule, rule_set(others))


def needless(rules: Sequence[Rule], suspects: Sequence[Rule], runner: Runner) -> list[Rule]:
    """Those suspects that can go, in their order, each being reached by the rules that are left."""
    pages = dict(zip((rule.name for rule in rules), book_of(rules), strict=True))

    def reached(some: Sequence[Rule]) -> list[Rule]:
        calls = [(r, tuple(page for name, page in pages.items() if name != r.name)) for r in some]
        return [r for r, yes in zip(some, runner.results(follows_from, calls), strict=True) if yes]

    suspects, dropped = reached(suspects), []
    # Two rules may each be reached only while the other stays, so they go one at a time.
    for done, rule in enumerate(suspects, 1):
        if reached([rule]):
            del pages[rule.name]
            dropped.append(rule)
        runner.progress("Dropping needless rules", done, len(suspects))
    return dropped


def prune(folder: Path, pool: Mapper, progress: Progress | None = None) -> list[Rule]:
    """Delete from the generator's files what the folder's other rules reach, the latest first."""
    rules = [rule for rule in database.load([folder]) if not rule.axiom]
    files = list(filter(output.is_generated, database.rule_files(folder)))
    cited = {name for rule in rules for name in rule.by or ()}
    suspects = [rule for rule in reversed(database.load(files)) if rule.name not in cited]
    dropped = needless(rules, suspects, Runner(pool, progress))
    output.remove({rule.name for rule in dropped}, files)
    return dropped


def _examples(rule: Rule) -> list[Instance]:
    matches = list(sampling.matches(rule, random.Random(0), _TRIES))[-_EXAMPLES:]
    for env in matches:
        for guard in rule.guards:
            match guard:
                case Apply("const", (Name(name),)):
                    env[name] = env[name]._replace(const=True, finite=True)
    return [Instance.of(rule, env) for env in matches if shapes_of(rule.right, env) is not None]
