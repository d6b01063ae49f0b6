"""Rewrite rules for tensor programs: their language, their generation and their proofs."""

from rulegen.errors import RuleError, RulegenError

__all__ = ["RuleError", "RulegenError"]
